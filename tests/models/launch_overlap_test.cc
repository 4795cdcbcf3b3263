// On Hopper, kernels of several layers are resident at once and reuse each other's scratch. No test of one op
// can see a kernel that reads too soon, but a whole model must give the same bits as when every launch waits
// for the last.

#include <gtest/gtest.h>

#include "backends/cuda/cuda_backend.h"
#include "base/random.h"
#include "tests/models/model_driver.h"

namespace katydid::testing {
namespace {

constexpr int32_t kVocabulary = 512;
constexpr int32_t kPrompt = 125;  // the steps after it cross index_topk
constexpr int32_t kSteps = 12;

constexpr const char* kSizes = R"({"vocab_size": 512, "hidden_size": 1024, "intermediate_size": 1024,
  "num_hidden_layers": 6, "max_position_embeddings": 256, "moe_intermediate_size": 256, "num_experts_per_tok": 2})";
constexpr const char* kSparse =
    R"({"model_type": "deepseek_v32", "num_attention_heads": 16, "num_key_value_heads": 16,
  "q_lora_rank": 512, "index_topk": 128, "first_k_dense_replace": 1, "n_routed_experts": 8, "n_group": 2,
  "topk_group": 1})";
constexpr const char* kDenseLatent = R"({"model_type": "deepseek_v2", "num_attention_heads": 16,
  "num_key_value_heads": 16, "q_lora_rank": null, "n_routed_experts": 8})";
constexpr const char* kGrouped =
    R"({"model_type": "qwen3_moe", "num_attention_heads": 8, "num_key_value_heads": 2,
  "head_dim": 128, "num_experts": 8})";
constexpr const char* kFloat8 =
    R"({"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}})";

// The log-probability of each greedy choice, from a prompt and then from replayed decode steps on random
// tokens.
std::vector<float> scores(const Config& config, int32_t sequences, bool overlap) {
  ModelDriver driver(make_cuda_backend({.overlap_launches = overlap}), config, nullptr, sequences,
                     kPrompt + kSteps, read_quantization(config));
  driver.warm_up();
  std::vector<int32_t> tokens(size_t{1} * sequences * (kPrompt + kSteps));
  for (size_t index = 0; index < tokens.size(); ++index)
    tokens[index] = static_cast<int32_t>(random_bits(1, index) % kVocabulary);
  std::vector<float> found;
  for (int32_t first = 0; first < kPrompt + kSteps; first = std::max(first + 1, kPrompt)) {
    std::vector<ModelDriver::Piece> pieces;
    pieces.reserve(sequences);
    for (int32_t sequence = 0; sequence < sequences; ++sequence)
      pieces.push_back(
          {sequence, first,
           std::span(tokens).subspan(sequence * (kPrompt + kSteps) + first, first == 0 ? kPrompt : 1)});
    for (const ScoredToken& chosen : driver.choose(pieces)) found.push_back(chosen.logprob);
  }
  return found;
}

TEST(LaunchOverlap, ChangesNoBitOn_cuda) {
  if (const auto obstacle = cuda_obstacle()) GTEST_SKIP() << *obstacle;
  for (const char* family : {kSparse, kDenseLatent, kGrouped}) {
    for (const char* precision : {"{}", kFloat8}) {
      const Config config = Config::from_text(kSizes).overridden(family).overridden(precision);
      for (const int32_t sequences : {1, 20, 70}) {
        const std::vector<float> expected = scores(config, sequences, false);
        EXPECT_NE(expected.front(), expected.back());
        EXPECT_EQ(scores(config, sequences, true), expected) << sequences << " of " << family << precision;
      }
    }
  }
}

}  // namespace
}  // namespace katydid::testing
