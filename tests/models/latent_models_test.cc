// What agreement with transformers does not show about models with latent attention.

#include <gtest/gtest.h>

#include <cmath>
#include <iostream>
#include <numeric>

#include "base/format.h"
#include "checkpoint/safetensors.h"
#include "models/latent_attention.h"
#include "models/latent_layers.h"
#include "tests/backends/backends.h"
#include "tests/models/given_selection.h"
#include "tests/models/seeded_models.h"
#include "tests/support/errors.h"
#include "tests/support/files.h"

namespace katydid::testing {
namespace {

double relative_error(const std::vector<float>& values, const std::vector<float>& exact) {
  double errors = 0;
  double squares = 0;
  for (size_t index = 0; index < exact.size(); ++index) {
    errors += std::pow(values.at(index) - exact[index], 2);
    squares += std::pow(exact[index], 2);
  }
  return std::sqrt(errors / squares);
}

// A letter for each state: L for latent, and i for index.
std::string states_of(const Config& config) {
  const Model model(config);
  std::string letters;
  for (const LayerState& state : model.facts().states)
    letters += state.kind == StateKind::kLatent ? 'L' : 'i';
  return letters;
}

TEST(LatentConfig, RefusesWhatItCannotHonourByName) {
  const std::pair<const char*, const char*> cases[] = {
      {R"({"swiglu_limit": 10})", "swiglu_limit is not supported"},
      {R"({"attention_bias": true})", "attention_bias is not supported"},
      {R"({"mlp_bias": true})", "mlp_bias is not supported"},
      {R"({"kv_lora_rank": 1024})", "kv_lora_rank must be at most 512"},
      {R"({"qk_rope_head_dim": 128})", "qk_rope_head_dim must be at most 64"},
      {R"({"v_head_dim": 24})", "v_head_dim must be a multiple of 16"},
      {R"({"q_lora_rank": null})", "q_lora_rank must not be null"},
      {R"({"index_topk": 0})", "index_topk must be at least 1"},
      {R"({"index_n_heads": 65})", "index_n_heads must be at most 64"},
      {R"({"index_head_dim": 48})", "index_head_dim must be a power of two"},
      {R"({"index_head_dim": 8})", "no less than qk_rope_head_dim"},
      {R"({"indexer_types": ["shared", "full"]})", "indexer_types must give the first layer"},
      {R"({"indexer_types": ["full"]})", "indexer_types is shorter"},
      {R"({"index_topk_pattern": "F"})", "index_topk_pattern is shorter"},
      {R"({"index_topk_pattern": "FX"})", "index_topk_pattern has FX"},
      {R"({"layer_types": ["sliding_attention"]})", "layer_types has sliding_attention"},
      {R"({"mlp_layer_types": ["dense", "hash"]})", "mlp_layer_types has hash"},
      {R"({"moe_layer_freq": 2})", "moe_layer_freq must be 1"},
      {R"({"scoring_func": "softmax"})", "scoring_func is softmax"},
      {R"({"topk_method": "greedy"})", "topk_method is greedy"},
      {R"({"n_group": 3})", "n_group is 3, which does not divide n_routed_experts 8"},
      {R"({"n_group": 8})", "n_group must leave at least two"},
      {R"({"topk_group": 3})", "topk_group is 3"},
      {R"({"num_experts_per_tok": 5})", "topk_group keeps fewer"},
      {R"({"n_shared_experts": -1})", "n_shared_experts must not be negative"},
  };
  for (const auto& one : cases) {
    EXPECT_FAILS_WITH(const Model model(config_of("deepseek_v32_yarn", one.first)), one.second) << one.first;
  }
  EXPECT_FAILS_WITH(const Model model(config_of("deepseek_v2_greedy", R"({"norm_topk_prob": true})")),
                    "norm_topk_prob must be false");
  EXPECT_FAILS_WITH(const Model model(config_of("deepseek_v3_yarn"), {.float8_cache = true}),
                    "kv_lora_rank must be 512 for --kv-cache-dtype");
}

// The sizes are those of transformers' own default models, at two bytes an element in a matrix and four in a
// vector.
TEST(LatentConfig, DefaultsAreThoseOfTransformers) {
  const std::tuple<const char*, int64_t, int32_t> cases[] = {
      {"deepseek_v2", 77225279488, 2048},
      {"deepseek_v3", 1342054881280, 4096},
      {"deepseek_v32", 1343757962240, 163840},
      {"glm_moe_dsa", 1487824843776, 202752},
  };
  for (const auto& [type, bytes, positions] : cases) {
    const Model model(
        Config::from_text(formatted(R"({{"model_type": "{}", "num_experts_per_tok": 8}})", type)));
    EXPECT_EQ(static_cast<int64_t>(model.weight_bytes(0)), bytes) << type;
    EXPECT_EQ(model.facts().context_limit, positions) << type;
  }
}

TEST(LatentConfig, OnlyLayersWithAnIndexerKeepItsKeys) {
  const auto states = [](std::string_view overrides) {
    return states_of(config_of("glm_shared_indexers", R"({"indexer_types": null})").overridden(overrides));
  };
  EXPECT_EQ(states(""), "LiLiLiLi");
  for (const char* spelling :
       {R"({"indexer_types": ["full", "full", "shared", "full", "shared"]})",
        R"({"index_topk_pattern": "FFSF"})", R"({"index_topk_pattern": ["full", "full", "shared", "full"]})",
        R"({"index_topk_freq": 2})"}) {
    EXPECT_EQ(states(spelling), "LiLiLLi") << spelling;
  }
  EXPECT_EQ(states_of(config_of("deepseek_v3_yarn")), "LL");
  EXPECT_EQ(Model(config_of("glm_kernel_sizes")).facts().state_bytes_per_token(), 2 * 1152 + 132);
  EXPECT_EQ(Model(config_of("glm_kernel_sizes"), {.float8_cache = true}).facts().state_bytes_per_token(),
            2 * 656 + 132);
}

TEST(LatentModels, SkipOnlyThePredictionLayers) {
  SeededCheckpoint checkpoint = seeded("deepseek_v3_yarn");
  EXPECT_FAILS_WITH(logits_of(checkpoint, R"({"num_nextn_predict_layers": 0})"), "holds model.layers.2.");
  checkpoint.tensors.back().name = "model.layers.3.enorm.weight";
  EXPECT_FAILS_WITH(logits_of(checkpoint), "holds model.layers.3.enorm.weight");
  EXPECT_NE(logits_of(checkpoint, R"({"num_hidden_layers": 1})"),
            logits_of(checkpoint, R"({"num_nextn_predict_layers": 2})"));
}

TEST(LatentModels, MemoryIsKnownBeforeLoading) {
  size_t bytes = 0;
  for (const SeededTensor& tensor : seeded("fp8_block_glm").tensors) {
    const bool widened =
        tensor.name.find("kv_b_proj") != std::string::npos || tensor.name.find(".wk.") != std::string::npos;
    const bool matrix = tensor.name.ends_with("weight") && tensor.shape.size() == 2;
    if (widened && !matrix) continue;
    const DType type = widened ? DType::kBFloat16 : tensor.type.value_or(DType::kBFloat16);
    bytes += std::accumulate(tensor.shape.begin(), tensor.shape.end(), int64_t{1}, std::multiplies()) *
             size_of(matrix ? type : DType::kFloat32);
  }
  const auto backend = make_reference_backend();
  Model model(config_of("fp8_block_glm"));
  EXPECT_EQ(model.weight_bytes(0), bytes);
  const Capacity capacity{.tokens = 200, .logit_rows = 1};
  const size_t before = model.activation_bytes(capacity, *backend);
  model.load(nullptr, *backend, 8);
  EXPECT_EQ(model.activation_bytes(capacity, *backend), before);
}

constexpr int32_t kRows = 16;

// Runs `forward` on one prompt, with an arena, the model's states and a random input.
template <typename Run>
std::vector<float> output_of(Backend& backend, const ModelFacts& facts, int32_t hidden, const Run& forward) {
  std::vector<float> input(size_t{kRows} * hidden);
  for (size_t index = 0; index < input.size(); ++index) input[index] = random_signed(1, index);
  std::vector<float> out(input.size());
  std::vector<Buffer> states;
  states.reserve(facts.states.size());
  for (const LayerState& state : facts.states)
    states.push_back(backend.allocate(state.bytes_per_token * kRows));
  const Buffer arena = backend.allocate(size_t{1} << 20);
  backend.reserve({.tokens = kRows,
                   .slots = 1,
                   .logit_rows = 1,
                   .context = kRows,
                   .page_size = kRows,
                   .vocabulary = 1,
                   .latent_shape = facts.latent_shape});
  backend.launch({.sequences = {{.new_tokens = kRows}}, .tokens = std::vector<int32_t>(kRows), .pages = {0}},
                 [&](const StepShape& /*shape*/) {
                   forward(LatentLayers::Operands{.arena = arena.get(),
                                                  .states = states,
                                                  .input = {input.data(), DType::kFloat32, kRows, hidden},
                                                  .out = {out.data(), DType::kFloat32, kRows, hidden}});
                 });
  backend.collect();
  return out;
}

// One rank's share of the first attention layer, with dummy weights.
std::vector<float> rank_output(const Config& config, Rank rank) {
  const auto backend = make_reference_backend();
  Parameters parameters;
  ModelFacts facts{.placement = {{rank.count}, rank.index}};
  const Loader root(parameters, facts);
  const Extent hidden = read_extent(config, "hidden_size", 0);
  const LatentSettings settings = read_latent_settings(
      config, root, {.index_heads = config.size("index_n_heads", 0)}, hidden, kRows, 1e-6);
  const LatentLayer layer(root.at("model.layers.0.self_attn"), settings, settings.top_k > 0);
  parameters.load(nullptr, *backend, kRows);
  return output_of(*backend, facts, hidden.size, [&](const LatentLayers::Operands& operands) {
    Step step({.token_rows = kRows}, *backend, operands.arena, operands.states);
    step.take_selection(settings.top_k);
    layer.forward(step, operands.input, operands.out);
  });
}

TEST(LatentModels, TheRanksTogetherComputeTheLayerThatIsTimed) {
  for (const char* name : {"deepseek_v2_greedy", "deepseek_v32_yarn"}) {
    const Config config = config_of(name);
    const auto backend = make_reference_backend();
    const LatentLayers layers(config, {}, 1, *backend, kRows);
    const std::vector<float> whole =
        output_of(*backend, layers.facts(), layers.hidden(),
                  [&](const LatentLayers::Operands& operands) { layers.forward(0, operands); });
    std::vector<float> sum = rank_output(config, {0, 2});
    const std::vector<float> second = rank_output(config, {1, 2});
    for (size_t index = 0; index < sum.size(); ++index) sum[index] += second[index];
    EXPECT_LT(relative_error(sum, whole), 1e-5) << name;
  }
}

using LatentFloat8 = BackendTest;
KATYDID_ON_EVERY_BACKEND(LatentFloat8);

// Prints the error of the logits, as a share of their root mean square. All runs attend to the same tokens.
TEST_P(LatentFloat8, StaysNearSixteenBits) {
  // FP8 rounds by about 3%. The cache does so once in each of two layers, and weights, with their inputs on a
  // GPU, in ten products.
  constexpr double kCacheBound = 0.1;
  constexpr double kWeightsBound = 0.3;
  const Expected expected =
      read_expected(repository_path("tests/oracle/expected/seeded/glm_kernel_sizes.json"), false);
  const TemporaryFolder folder;
  seeded("glm_kernel_sizes").write(folder.path());
  const auto logits_as = [&](const Quantization& quantization) {
    const std::vector<ModelDriver::Piece> pieces{{.tokens = expected.sequences.front().tokens}};
    auto backend = std::make_unique<GivenSelection>(GetParam().make(), expected.sequences);
    backend->announce(pieces);
    Safetensors tensors(folder.path());
    return ModelDriver(std::move(backend), config_of("glm_kernel_sizes"), &tensors, 1,
                       static_cast<int32_t>(pieces.front().tokens.size()), quantization)
        .logits(pieces);
  };
  const std::vector<float> exact = logits_as({});
  const double cache = relative_error(logits_as({.float8_cache = true}), exact);
  const double weights = relative_error(logits_as({.at_load = true}), exact);
  const double both = relative_error(logits_as({.at_load = true, .float8_cache = true}), exact);
  std::cout << formatted("FP8 cache {:.1f}%, weights {:.1f}%, both {:.1f}%\n", 100 * cache, 100 * weights,
                         100 * both);
  EXPECT_GT(cache, 0);
  EXPECT_LT(cache, kCacheBound);
  EXPECT_GT(weights, 0);
  EXPECT_LT(std::max(weights, both), kWeightsBound);
}

}  // namespace
}  // namespace katydid::testing
