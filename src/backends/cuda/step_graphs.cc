#include "backends/cuda/step_graphs.h"

#include <algorithm>

#include "backends/cuda/knob.h"

namespace katydid::cuda {
namespace {

// Beyond this, a step runs for longer than the host takes to launch it.
constexpr int32_t kMostMixedTokens = 256;
// The head takes no longer for these than for one.
constexpr int32_t kMixedLogitRows = 64;

// A step is padded to the next of these sizes. Small steps are bound by the weights, so their padding is
// free.
std::vector<int32_t> padded_sizes(int32_t largest, int32_t coarseness) {
  std::vector<int32_t> sizes;
  for (int32_t size = coarseness == 1 ? 1 : 8 * coarseness; size < largest;
       size += std::min(size, coarseness * (size < 64    ? 8
                                            : size < 256 ? 16
                                                         : 32))) {
    sizes.push_back(size);
  }
  if (largest > 0) sizes.push_back(largest);
  return sizes;
}

}  // namespace

bool GraphShape::serves(const Batch& batch) const {
  return std::ssize(batch.tokens) <= shape.token_rows && std::ssize(batch.sampling) <= shape.logit_rows &&
         (form == StepForm::kMixed ? std::ssize(batch.sequences) <= shape.logit_rows
                                   : batch.sequences.size() == batch.tokens.size());
}

std::vector<GraphShape> graph_shapes(const Capacity& capacity, int32_t max_graph_batch) {
  std::vector<GraphShape> shapes;
  for (const int32_t size : padded_sizes(std::min(max_graph_batch, capacity.slots), 1))
    shapes.push_back({{size, size}, StepForm::kDecode});
  // Latent attention's launches depend on its prompts.
  if (capacity.latent_shape || knob("NOMIXED")) return shapes;
  for (const int32_t size : padded_sizes(std::min({max_graph_batch, kMostMixedTokens, capacity.tokens}), 2))
    shapes.push_back({{size, std::min({size, kMixedLogitRows, capacity.logit_rows})}, StepForm::kMixed});
  return shapes;
}

}  // namespace katydid::cuda
