#include "backends/cuda/step_graphs.h"

#include <algorithm>

namespace katydid::cuda {
namespace {

// Beyond this, a step runs for longer than the host takes to launch it.
constexpr int32_t kMostMixedTokens = 256;
// The head takes no longer for these than for one.
constexpr int32_t kMixedLogitRows = 64;

// A step is padded to the next of these sizes. Small steps are bound by the weights, so their padding is
// free.
std::vector<int32_t> padded_sizes(int32_t largest, int32_t smallest, int32_t coarseness) {
  std::vector<int32_t> sizes;
  for (int32_t size = smallest; size < largest; size += std::min(size, coarseness * (size < 64    ? 8
                                                                                     : size < 256 ? 16
                                                                                                  : 32))) {
    sizes.push_back(size);
  }
  if (largest > 0) sizes.push_back(largest);
  return sizes;
}

}  // namespace

bool GraphShape::serves(const Batch& batch, int32_t group_tokens) const {
  if (batch.program != shape.program || group_tokens > shape.group_rows ||
      std::ssize(batch.tokens) > shape.token_rows || std::ssize(batch.sampling) > shape.logit_rows)
    return false;
  if (form == StepForm::kMixed) return std::ssize(batch.sequences) <= shape.logit_rows;
  return std::ranges::all_of(batch.sequences, [&](const BatchSequence& sequence) {
    return sequence.new_tokens <= 1 + draft_tokens;
  });
}

std::vector<GraphShape> graph_shapes(const Capacity& capacity, int32_t max_graph_batch) {
  std::vector<GraphShape> shapes;
  const int32_t most_verified =
      capacity.draft_tokens > 0 ? std::min({max_graph_batch, capacity.tokens, capacity.logit_rows}) : 0;
  for (int32_t program = 0; program < capacity.programs; ++program) {
    // A drafter's steps are short, and their padding matters little.
    for (const int32_t size :
         padded_sizes(std::min(max_graph_batch, capacity.slots), 1, program == 0 ? 1 : 4))
      shapes.push_back({{size, size, program}, StepForm::kDecode});
    for (const int32_t size : padded_sizes(most_verified, 4, program == 0 ? 2 : 4))
      shapes.push_back({{size, size, program}, StepForm::kDrafts, capacity.draft_tokens});
  }
  // Latent attention's launches depend on its prompts.
  const int32_t most_mixed =
      capacity.latent_shape ? 0 : std::min({max_graph_batch, kMostMixedTokens, capacity.tokens});
  for (const int32_t size : padded_sizes(most_mixed, 16, 2))
    shapes.push_back({{size, std::min({size, kMixedLogitRows, capacity.logit_rows})}, StepForm::kMixed});
  if (capacity.attention_groups == 1) return shapes;
  // Room for twice an even share, and a batch that is less even takes a larger graph. One prompt may bring
  // all of a mixed step's tokens.
  for (GraphShape& graph : shapes) {
    const int32_t rows = graph.shape.token_rows;
    const int32_t share = std::max(2 * divide_up(rows, capacity.attention_groups), 1 + graph.draft_tokens);
    graph.shape.group_rows = graph.form == StepForm::kMixed ? rows : std::min(rows, share);
  }
  return shapes;
}

}  // namespace katydid::cuda
