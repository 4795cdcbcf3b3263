#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "base/dtype.h"

// The files that tests/oracle/generate.py writes, and the checkpoints that they describe.

namespace katydid::testing {

// Of each position's logits this many are kept, drawn by random_bits under the sequence's index.
inline constexpr int32_t kSamplesPerPosition = 8;

// Our errors may be this many times those of transformers' BF16 run.
inline constexpr double kAllowance = 2;

// A prompt and its continuation, as transformers computes them in FP32.
struct ExpectedSequence {
  std::vector<int32_t> tokens;
  // The greedy choice in the place of each token of the continuation; that token, unless it was picked to
  // keep a router clear of ties.
  std::vector<int32_t> choices;
  std::vector<float> leads;   // of each choice, over the runner-up's logit
  std::vector<float> logits;  // [tokens, kSamplesPerPosition]
  // For each indexer and each position from top_k on, a mark for every visible token: '#' if it is selected
  // and '.' if not, or '+' and '-' if it is no further from the cut-off than kAllowance times the furthest
  // token that the BF16 run swaps.
  std::vector<std::vector<std::string>> selections;

  int32_t prompt_size() const { return static_cast<int32_t>(tokens.size() - leads.size()); }
};

struct LogitError {
  double root_mean_square = 0;
  double largest = 0;
};

// For sparse attention, the BF16 run has an FP8 indexer as the model was made to.
struct ExpectedSelection {
  int64_t swaps = 0;  // tokens on which it and the FP32 run differ
  // Its errors when it attends to its own selection.
  LogitError error;
  double lead_error = 0;
  bool rope_interleave = false;  // the indexer's, to perturb
};

struct Expected {
  std::string quantization;  // --quantization
  std::vector<ExpectedSequence> sequences;
  // How far transformers' own BF16 run is from its FP32 run, when both attend to the same tokens.
  LogitError bfloat16_error;
  double bfloat16_lead_error = 0;
  std::optional<ExpectedSelection> selection;
  // What to perturb, to show that the comparison would notice.
  std::string norm_gain;  // the end of a tensor's name
  float gain_offset = 0;  // what the model adds to that tensor
  std::optional<double> rope_theta;
  int32_t experts_per_token = 0;
};

// With `float8_input`, the values for a backend that gives FP8 weights FP8 activations.
Expected read_expected(const std::filesystem::path& file, bool float8_input);

// Its elements are mean + amplitude * random_signed(seed, index).
struct SeededTensor {
  std::string name;
  std::vector<int64_t> shape;
  uint64_t seed = 0;
  float mean = 0;
  float amplitude = 1;
  std::optional<DType> type;  // by default, the checkpoint's
  bool bytes = false;         // U8, rounded down
};

// The recipe for a checkpoint, which the files in tests/oracle/expected/seeded hold too.
struct SeededCheckpoint {
  std::string config;
  DType storage = DType::kBFloat16;
  size_t shards = 1;
  std::vector<SeededTensor> tensors;
  std::string modelopt_file;  // optional

  void write(const std::filesystem::path& folder) const;
};

SeededCheckpoint read_seeded_checkpoint(const std::filesystem::path& file);

// Copies a checkpoint, with the tensor whose name ends in `ending` changed so that its sum with `offset` is
// multiplied by `factor`.
void copy_with_scaled_tensor(const std::filesystem::path& from, const std::filesystem::path& to,
                             const std::string& ending, float factor, float offset = 0);

}  // namespace katydid::testing
