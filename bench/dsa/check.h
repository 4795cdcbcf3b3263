#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "bench/dsa/cases.h"
#include "bench/dsa/op_tap.h"
#include "models/latent_layers.h"
#include "ops/reference/reference_backend.h"

namespace katydid::bench {

// `count` such layers with dummy weights, which are the same on every backend.
std::unique_ptr<LatentLayers> load_layers(const DsaLayer& layer, int32_t count, Backend& backend,
                                          int32_t longest_sequence);

// What the first of those layers read and wrote for one token.
struct TokenTrace {
  int32_t position = 0;
  std::vector<float> input;
  std::vector<float> projected;
  // The sequence's pages in order, so that a token's slot is its position.
  std::vector<std::byte> latents;
  std::vector<std::byte> index_keys;
  std::vector<int32_t> selected;  // positions, or -1 for a slot of another sequence; empty below top_k
  std::vector<float> values;
  bool float8_values = false;
  std::vector<float> out;
};

// Reads it from the backend, after the step. The batch's pages hold kPageSize tokens.
TokenTrace trace_token(OpTap& tap, const Batch& batch, int32_t row);

// Holds traces to the scalar reference. Each stage starts from what the backend gave the one before, since a
// selection may rightly differ near its cut-off, and an FP8 value by a whole step.
class LayerChecker {
 public:
  LayerChecker(const DsaLayer& layer, const ReferenceOptions& options, int32_t longest_sequence);

  // Fails with the name of the first stage that is wrong.
  void check(TokenTrace trace, bool with_first_projection) const;

 private:
  DType cache_type_;
  OpTap tap_;
  std::unique_ptr<LatentLayers> layers_;
};

}  // namespace katydid::bench
