// What agreement with transformers does not show about FP8 weights and experts.

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "backends/cpu/cpu_backend.h"
#include "base/format.h"
#include "ops/forwarding_backend.h"
#include "ops/reference/reference_backend.h"
#include "tests/models/model_driver.h"
#include "tests/models/seeded_models.h"
#include "tests/support/errors.h"

namespace katydid::testing {
namespace {

struct Observations {
  std::string packed;   // a letter for each matrix in turn: 8 for FP8, and w for wider
  std::string scaling;  // likewise: t for a scale for each tensor, c for each channel, and - for neither
  int32_t quantize_ops = 0;
  std::vector<std::vector<int32_t>> favourites;  // for each layer, how many tokens liked each expert best
};

class ObservedBackend final : public ForwardingBackend {
 public:
  ObservedBackend(std::unique_ptr<Backend> host, Observations& seen)
      : ForwardingBackend(std::move(host)), seen_(seen) {}

  using ForwardingBackend::run;

  std::unique_ptr<Weight> pack(const HostWeight& weight) override {
    seen_.packed += weight.float8() ? '8' : 'w';
    const HostScales& scales = weight.parts.front().scales;
    seen_.scaling += scales.values == nullptr ? '-' : scales.block_rows == 1 ? 'c' : 't';
    return ForwardingBackend::pack(weight);
  }

  void run(const Linear& op) override {
    EXPECT_EQ(op.input.type == DType::kFloat8, op.weight->float8_input);
    ForwardingBackend::run(op);
  }

  void run(const Quantize& op) override {
    ++seen_.quantize_ops;
    ForwardingBackend::run(op);
  }

  void run(const MixtureOfExperts& op) override {
    const Tensor& logits = op.router_logits;
    std::vector<int32_t>& counts = seen_.favourites.emplace_back(logits.columns);
    for (int64_t row = 0; row < logits.rows; ++row) {
      const float* first = logits.as<float>() + row * logits.columns;
      ++counts[std::max_element(first, first + logits.columns) - first];
    }
    ForwardingBackend::run(op);
  }

 private:
  Observations& seen_;
};

// One step with dummy weights.
Observations observe(const Config& config, std::string_view requested = {}, int32_t tokens = 4) {
  Observations seen;
  std::vector<int32_t> prompt(tokens);
  std::iota(prompt.begin(), prompt.end(), 0);
  ModelDriver(std::make_unique<ObservedBackend>(make_reference_backend(), seen), config, nullptr, 1, tokens,
              read_quantization(config, {}, requested))
      .logits({{.tokens = prompt}});
  return seen;
}

SeededTensor& tensor_named(SeededCheckpoint& checkpoint, std::string_view ending) {
  return *std::find_if(checkpoint.tensors.begin(), checkpoint.tensors.end(),
                       [&](const SeededTensor& tensor) { return tensor.name.ends_with(ending); });
}

void widen(SeededCheckpoint& checkpoint, std::string_view part_of_name) {
  const auto named = [&](const SeededTensor& tensor) {
    return tensor.name.find(part_of_name) != std::string::npos;
  };
  std::erase_if(checkpoint.tensors, [&](const SeededTensor& tensor) {
    return named(tensor) && !tensor.name.ends_with("weight");
  });
  for (SeededTensor& tensor : checkpoint.tensors) {
    if (named(tensor)) tensor.type.reset();
  }
}

// The order is the embedding, the head, then in each layer qkv, o_proj and the feed-forward network.
TEST(Float8Models, DummyWeightsAreFloat8WhereTheCheckpointsWouldBe) {
  EXPECT_EQ(observe(config_of("fp8_block_qwen3_moe")).packed, "ww888888w88");
  EXPECT_EQ(observe(config_of("fp8_block_fused")).packed, "ww8ww888ww88");
  EXPECT_EQ(observe(config_of("fp8_compressed_groups")).packed, "w888w88888");
  EXPECT_EQ(observe(config_of("fp8_at_load_qwen2_moe"), "fp8").packed, "ww88w8888w88w8888w");
  EXPECT_EQ(observe(config_of("fp8_block_fused"), "fp8").packed, "ww8ww888ww88");
}

TEST(Float8Models, DummyWeightsShareScalesAsTheCheckpointsWould) {
  const auto config = [](const char* algorithm) {
    return config_of(
        "llama_defaults",
        formatted(
            R"({{"intermediate_size": 112, "quantization_config": {{"quant_algo": "{}", "ignore": ["lm_head"]}}}})",
            algorithm));
  };
  EXPECT_EQ(observe(config("FP8")).scaling, "--tttttttt");
  EXPECT_EQ(observe(config("FP8_PER_CHANNEL_PER_TOKEN")).scaling, "--cccccccc");
  EXPECT_EQ(observe(config("FP8_PB_WO")).scaling, "----------");

  // They are the 16-bit dummies, rounded.
  const std::vector<float> wide =
      logits_with(config_of("llama_defaults", R"({"intermediate_size": 112})"), nullptr);
  const std::vector<float> narrow = logits_with(config("FP8"), nullptr);
  double errors = 0;
  double squares = 0;
  for (size_t i = 0; i < wide.size(); ++i) {
    errors += (narrow[i] - wide[i]) * (narrow[i] - wide[i]);
    squares += wide[i] * wide[i];
  }
  EXPECT_GT(errors, 0);
  EXPECT_LT(errors, 0.2 * 0.2 * squares);
}

TEST(Float8Models, QuantizeRunsOnlyWhereNoProducerCan) {
  EXPECT_EQ(observe(config_of("fp8_block_qwen3_moe")).quantize_ops, 0);
  EXPECT_EQ(observe(config_of("fp8_compressed_channel")).quantize_ops, 2);   // each shared expert's input
  EXPECT_EQ(observe(config_of("fp8_compressed_groups")).quantize_ops, 2);    // one down_proj, and the head
  EXPECT_EQ(observe(config_of("fp8_at_load_gpt2"), "fp8").quantize_ops, 2);  // after each ungated Linear
}

TEST(Float8Models, TheArenaIsKnownBeforeLoadingAndSharedByTheLayers) {
  const Capacity capacity{.tokens = 200, .logit_rows = 1};
  std::unique_ptr<Backend> backends[] = {make_reference_backend(), make_cpu_backend({})};
  for (const auto& backend : backends) {
    for (const char* name :
         {"fp8_block_qwen3_moe", "fp8_compressed_channel", "fp8_tensor", "mixtral_fused"}) {
      Model model(config_of(name));
      const size_t before = model.activation_bytes(capacity, *backend);
      model.load(nullptr, *backend, 8);
      EXPECT_EQ(model.activation_bytes(capacity, *backend), before) << name;
      EXPECT_EQ(Model(config_of(name, R"({"num_hidden_layers": 9})")).activation_bytes(capacity, *backend),
                before);
    }
  }
}

TEST(Float8Models, WeightBytesAreThoseOfTheCheckpoint) {
  for (const char* name :
       {"fp8_block_qwen3_moe", "fp8_compressed_channel", "fp8_compressed_groups", "fp8_tensor"}) {
    size_t bytes = 0;
    for (const SeededTensor& tensor : seeded(name).tensors) {
      if (tensor.name.ends_with("input_scale") || tensor.name.ends_with("kv_scale")) continue;
      const bool matrix = tensor.name.ends_with("weight") && tensor.shape.size() == 2;
      bytes += std::accumulate(tensor.shape.begin(), tensor.shape.end(), int64_t{1}, std::multiplies()) *
               size_of(matrix ? tensor.type.value_or(DType::kBFloat16) : DType::kFloat32);
    }
    EXPECT_EQ(Model(config_of(name)).weight_bytes(0), bytes) << name;
  }
}

TEST(Float8Models, RefuseBadScalesByName) {
  const auto changed = [](const auto& change) {
    SeededCheckpoint checkpoint = seeded("fp8_block_qwen3_moe");
    change(tensor_named(checkpoint, "q_proj.weight_scale_inv"));
    return checkpoint;
  };
  EXPECT_FAILS_WITH(logits_of(changed([](SeededTensor& scales) { scales.shape = {4}; })),
                    "q_proj.weight_scale_inv has shape [4], but config.json implies [2, 2]");
  EXPECT_FAILS_WITH(logits_of(changed([](SeededTensor& scales) { scales.mean = INFINITY; })),
                    "q_proj.weight_scale_inv holds a scale of inf");
  EXPECT_FAILS_WITH(logits_of(changed([](SeededTensor& scales) { scales.mean = NAN; })), "nan");
  EXPECT_FAILS_WITH(logits_of(changed([](SeededTensor& scales) { scales.type = DType::kFloat8; })),
                    "q_proj.weight_scale_inv is F8_E4M3");
  EXPECT_FAILS_WITH(logits_of(changed([](SeededTensor& scales) { scales.name = "other"; })),
                    "there is no model.layers.0.self_attn.q_proj.weight_scale");
}

TEST(Float8Models, RefuseWeightsThatWouldBeMisread) {
  EXPECT_FAILS_WITH(logits_of(seeded("fp8_tensor"), R"({"quantization_config": null})"),
                    "is FP8, but neither a quantization_config");
  for (const char* part : {"0.self_attn.k_proj", "experts.2.", "down_proj"}) {
    SeededCheckpoint checkpoint = seeded("fp8_block_qwen3_moe");
    widen(checkpoint, part);
    EXPECT_FAILS_WITH(logits_of(checkpoint), "must all be FP8, or none") << part;
  }
  SeededCheckpoint checkpoint = seeded("fp8_tensor");
  tensor_named(checkpoint, "o_proj.weight").type.reset();
  EXPECT_FAILS_WITH(logits_of(checkpoint), "holds model.layers.0.self_attn.o_proj.weight_scale");
  tensor_named(checkpoint, "embed_tokens.weight").type = DType::kFloat8;
  EXPECT_FAILS_WITH(logits_of(checkpoint), "embed_tokens.weight is F8_E4M3");
  EXPECT_FAILS_WITH(observe(config_of("llama_defaults"), "fp8"),
                    "(intermediate_size 104) are not a multiple of 16");

  checkpoint = seeded("fp8_block_fused");
  for (SeededTensor& tensor : checkpoint.tensors) {
    if (tensor.name.ends_with("gate_up_proj")) tensor.shape[1] = 2 * 112;
  }
  EXPECT_FAILS_WITH(logits_of(checkpoint, R"({"intermediate_size": 112})"),
                    "gate_up_proj cannot be divided at 112");
}

TEST(Float8Models, ATensorsTypeOverrulesTheListOfSkippedModules) {
  const SeededCheckpoint checkpoint = seeded("fp8_block_fused");
  EXPECT_EQ(logits_of(checkpoint, R"({"quantization_config": {"ignored_layers": ["q_proj", "mlp"]}})"),
            logits_of(checkpoint));
}

TEST(ExpertModels, RefuseWhatCannotBeRoutedByName) {
  const std::pair<const char*, const char*> cases[] = {
      {R"({"num_experts": 1025})", "num_experts must be at most 1024"},
      {R"({"num_local_experts": -1})", "num_local_experts must be at least 1"},
      {R"({"num_experts": 64, "num_experts_per_tok": 33})", "num_experts_per_tok must be at most 32"},
      {R"({"num_experts_per_tok": 13})", "num_experts_per_tok is 13, which is more than num_experts 12"},
      {R"({"num_experts_per_tok": 0})", "num_experts_per_tok must be at least 1"},
      {R"({"decoder_sparse_step": 0})", "decoder_sparse_step must be at least 1"},
  };
  for (const auto& one : cases) {
    EXPECT_FAILS_WITH(const Model model(config_of("qwen3_moe_normalized", one.first)), one.second);
  }
  EXPECT_FAILS_WITH(logits_of(seeded("mixtral_fused"), R"({"intermediate_size": 8})"),
                    "calls for [3, 16, 64]");
  SeededCheckpoint checkpoint = seeded("mixtral_defaults");
  tensor_named(checkpoint, "experts.7.w3.weight").name = "other";
  EXPECT_FAILS_WITH(logits_of(checkpoint), "no tensor model.layers.0.block_sparse_moe.experts.7.w3.weight");
  EXPECT_EQ(observe(config_of("qwen3_moe_normalized", R"({"num_experts": 0})")).favourites.size(), 0);
}

TEST(ExpertModels, DummyRoutersSpreadTokensEvenlyAtAnyDepth) {
  const Observations seen = observe(config_of("mixtral_defaults", R"({"num_hidden_layers": 24})"), {}, 240);
  ASSERT_EQ(seen.favourites.size(), 24);
  for (const std::vector<int32_t>& counts : seen.favourites) {
    EXPECT_THAT(counts, ::testing::Each(::testing::AllOf(::testing::Gt(30 / 3), ::testing::Lt(30 * 2))));
  }
}

}  // namespace
}  // namespace katydid::testing
