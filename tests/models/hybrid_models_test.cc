// Qwen3.5, Qwen3-Next, gpt-oss, Gemma 3 and Phi-3, beyond their agreement with transformers.

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "backends/cpu/cpu_backend.h"
#include "base/format.h"
#include "checkpoint/safetensors.h"
#include "models/model.h"
#include "tests/models/model_driver.h"
#include "tests/models/seeded_models.h"
#include "tests/support/errors.h"
#include "tests/support/files.h"

namespace katydid::testing {
namespace {

using ::testing::ElementsAre;

SeededTensor& tensor_named(SeededCheckpoint& checkpoint, std::string_view ending) {
  return *std::ranges::find_if(checkpoint.tensors,
                               [&](const SeededTensor& tensor) { return tensor.name.ends_with(ending); });
}

SeededCheckpoint renamed(SeededCheckpoint checkpoint, std::string_view old_prefix,
                         std::string_view new_prefix) {
  for (SeededTensor& tensor : checkpoint.tensors) {
    if (tensor.name.starts_with(old_prefix)) tensor.name.replace(0, old_prefix.size(), new_prefix);
  }
  return checkpoint;
}

TEST(HybridConfig, RefusesWhatItCannotHonourByName) {
  const std::tuple<const char*, const char*, const char*> cases[] = {
      {"qwen3_5_multimodal", R"("linear_key_head_dim": 256)", "text_config.linear_key_head_dim must be"},
      {"qwen3_5_multimodal", R"("text_config": {"linear_value_head_dim": 24})",
       "linear_value_head_dim must be"},
      {"qwen3_5_multimodal", R"("text_config": {"is_causal": false})", "text_config.is_causal"},
      {"qwen3_next", R"("linear_num_value_heads": 3)", "must be a multiple of linear_num_key_heads 2"},
      {"qwen3_next", R"("linear_conv_kernel_dim": 5)", "linear_conv_kernel_dim"},
      {"qwen3_next", R"("hidden_act": "gelu")", "hidden_act must be silu"},
      {"qwen3_next", R"("attn_output_gate": false)", "attn_output_gate"},
      {"qwen3_next", R"("output_gate_type": "sigmoid")", "output_gate_type"},
      {"qwen3_next", R"("layer_types": ["linear_attention", "sliding_attention"])", "has sliding_attention"},
      {"qwen3_next", R"("partial_rotary_factor": 0.1)", "partial_rotary_factor is 0.1"},
      {"qwen3_next", R"("partial_rotary_factor": 2)", "partial_rotary_factor is 2"},
      {"qwen3_next", R"("quantization_config": {"quant_method": "mxfp4"})", "only the experts of gpt-oss"},
      {"qwen3_5_moe_fused", R"("norm_topk_prob": false)", "norm_topk_prob"},
      {"gpt_oss_mxfp4", R"("swiglu_limit": 10)", "swiglu_limit must be 7"},
      {"gpt_oss_mxfp4", R"("intermediate_size": 48)", "intermediate_size 48 must be a multiple of 32"},
      {"gemma3_text", R"("final_logit_softcapping": 30)", "final_logit_softcapping"},
      {"gemma3_text", R"("attn_logit_softcapping": 50)", "attn_logit_softcapping"},
      {"gemma3_text", R"("use_bidirectional_attention": true)", "use_bidirectional_attention"},
      {"gemma3_text", R"("rope_parameters": {"rope_theta": 5})", "rope_parameters.rope_theta must be within"},
      {"phi3_longrope_short", R"("partial_rotary_factor": 1)", "long_factor has 12 factors for 16 pairs"},
  };
  for (const auto& [name, setting, message] : cases) {
    const Config config = config_of(name, formatted("{{{}}}", setting));
    EXPECT_FAILS_WITH(const Model model(config), message) << setting;
  }
  EXPECT_FAILS_WITH(read_quantization(config_of("gpt_oss_mxfp4"), {}, "fp8"), "already mxfp4");
  EXPECT_TRUE(read_quantization(config_of("gpt_oss_mxfp4"), {}, "mxfp4").float4());
  EXPECT_FAILS_WITH(read_quantization(config_of("gpt_oss_bfloat16"), {}, "mxfp4"), "not quantised");
}

// The sizes are those of transformers' own default models, at two bytes an element in a matrix and four in a
// vector.
TEST(HybridConfig, DefaultsAreThoseOfTransformers) {
  const std::tuple<const char*, int64_t, int32_t> cases[] = {
      {"qwen3_5_text", 17909729280, 32768}, {"qwen3_5_moe_text", 69323540992, 32768},
      {"qwen3_next", 159351565312, 32768},  {"gpt_oss", 233738949888, 131072},
      {"gemma3_text", 5257827328, 131072},  {"phi3", 7642558464, 4096},
  };
  for (const auto& [type, bytes, positions] : cases) {
    const Model model(Config::from_text(formatted(R"({{"model_type": "{}"}})", type)));
    EXPECT_EQ(static_cast<int64_t>(model.weight_bytes(0)), bytes) << type;
    EXPECT_EQ(model.facts().context_limit, positions) << type;
  }
}

TEST(HybridFacts, LayersDeclareTheirState) {
  const ModelFacts qwen = Model(config_of("qwen3_next")).facts();
  constexpr DeltaShape kShape = {2, 4, 32, 16, 4};
  EXPECT_EQ(qwen.delta_shape, kShape);
  EXPECT_THAT(qwen.states,
              ElementsAre(LayerState{StateKind::kRecurrent}, LayerState{StateKind::kPagedKeyValue, 256}));
  EXPECT_EQ(qwen.recurrent_state_bytes(3), kShape.state_bytes(3));
  const ModelFacts gemma = Model(config_of("gemma3_text")).facts();
  EXPECT_EQ(gemma.state_bytes_per_token(), 3 * 256);
  EXPECT_EQ(gemma.window_bytes_per_token(), 2 * 256);
  EXPECT_EQ(gemma.recurrent_state_bytes(3), 0);
}

TEST(HybridFacts, LongropeKeepsToItsShortFactorsByDefault) {
  const ModelFacts facts = Model(config_of("phi3_longrope_short")).facts();
  EXPECT_EQ(facts.default_context, 90);
  EXPECT_EQ(facts.context_limit, 1024);
  EXPECT_FALSE(Model(config_of("phi3_window")).facts().default_context);
}

TEST(MultimodalCheckpoints, TheLanguageModelMayHaveAnyOfItsNames) {
  const SeededCheckpoint qwen = seeded("qwen3_5_multimodal");
  EXPECT_EQ(logits_of(renamed(qwen, "model.language_model.", "model.")), logits_of(qwen));
  const SeededCheckpoint text = seeded("qwen3_5_kernel_sizes");
  EXPECT_EQ(logits_of(renamed(text, "model.", "model.language_model.")), logits_of(text));
  const SeededCheckpoint gemma = seeded("gemma3_multimodal");
  EXPECT_EQ(logits_of(renamed(renamed(gemma, "language_model.model.", "model.language_model."),
                              "vision_tower.", "model.vision_tower.")),
            logits_of(gemma));

  SeededCheckpoint extended = qwen;
  extended.tensors.push_back({"model.language_model.layers.0.linear_attn.conv1d.bias", {192}});
  EXPECT_FAILS_WITH(logits_of(extended), "conv1d.bias, which");
}

TEST(MultimodalCheckpoints, OverridesApplyAtEitherLevel) {
  const SeededCheckpoint checkpoint = seeded("qwen3_5_multimodal");
  for (const char* setting : {R"({"num_hidden_layers": 1})", R"({"rope_theta": 50})"}) {
    const std::vector<float> outer = logits_of(checkpoint, setting);
    EXPECT_NE(outer, logits_of(checkpoint));
    EXPECT_EQ(outer, logits_of(checkpoint, formatted(R"({{"text_config": {}}})", setting)));
  }
  EXPECT_FAILS_WITH(logits_of(checkpoint, R"({"text_config": {"tie_word_embeddings": false}})"),
                    "no tensor lm_head.weight");
}

TEST(Float4Checkpoints, FaultsAreNamed) {
  const SeededCheckpoint whole = seeded("gpt_oss_mxfp4");
  EXPECT_FAILS_WITH(logits_of(whole, R"({"quantization_config": null})"),
                    "gate_up_proj_blocks is MXFP4, but no quantization_config");
  EXPECT_FAILS_WITH(logits_of(whole, R"({"intermediate_size": 64})"), "calls for [6, 128, 5, 16]");
  SeededCheckpoint checkpoint = whole;
  tensor_named(checkpoint, "down_proj_scales").name = "other";
  EXPECT_FAILS_WITH(logits_of(checkpoint), "but no model.layers.0.mlp.experts.down_proj_scales");
  checkpoint = whole;
  tensor_named(checkpoint, "down_proj_scales").mean = 254.5F;
  EXPECT_FAILS_WITH(logits_of(checkpoint), "down_proj_scales holds a scale of nan");
  checkpoint = whole;
  tensor_named(checkpoint, "down_proj_blocks").bytes = false;
  EXPECT_FAILS_WITH(logits_of(checkpoint), "but MXFP4 is stored as U8");
}

TEST(Float4Checkpoints, ExpertsStayInFourBitsAsPlanned) {
  const TemporaryFolder folder;
  seeded("gpt_oss_mxfp4").write(folder.path());
  Safetensors tensors(folder.path());
  const Config config = config_of("gpt_oss_mxfp4");
  const auto wide = static_cast<double>(Model(config, {}).weight_bytes(8));
  const auto planned = static_cast<double>(Model(config).weight_bytes(8));
  EXPECT_EQ(wide - planned, 2 * 6 * 3 * 96 * 160 * (2 - 17.0 / 32));
  for (Safetensors* source : {&tensors, static_cast<Safetensors*>(nullptr)}) {
    // Wider vectors would pad matrices this small by a tenth.
    const ModelDriver driver(make_cpu_backend({.instructions = InstructionSet::kPortable}), config, source, 1,
                             8, read_quantization(config));
    EXPECT_NEAR(static_cast<double>(driver.model().weight_bytes(8)), planned, 0.05 * planned);
  }
}

TEST(HybridModels, DummyWeightsGiveLogitsOfAnOrdinarySize) {
  for (const char* name : {"qwen3_5_multimodal", "fp8_block_qwen3_5_moe", "qwen3_next", "gpt_oss_mxfp4",
                           "gpt_oss_bfloat16", "gemma3_text", "phi3_window"}) {
    const std::vector<float> logits = logits_with(config_of(name), nullptr);
    const double size = std::sqrt(std::inner_product(logits.begin(), logits.end(), logits.begin(), 0.0) /
                                  static_cast<double>(logits.size()));
    EXPECT_NEAR(size, 1, 0.3) << name;
  }
}

// The last MLP then sees that row alone, which must not lose the norm of what is pending.
TEST(HybridModels, TheLastRowAloneHasTheSameLogits) {
  const std::vector<int32_t> tokens{3, 1, 4, 1, 5};
  for (const char* name : {"gemma3_text", "qwen3_5_multimodal"}) {
    ModelDriver driver(make_cpu_backend(), config_of(name), nullptr, 1, 8);
    const std::vector<float> all = driver.logits({{.tokens = tokens}});
    const std::span<const float> last = std::span(all).last(all.size() / tokens.size());
    const ScoredToken chosen = driver.choose({{.tokens = tokens}}).at(0);
    double total = 0;
    for (const float logit : last) total += std::exp(logit);
    EXPECT_NEAR(chosen.logprob, std::ranges::max(last) - std::log(total), 1e-5) << name;
  }
}

}  // namespace
}  // namespace katydid::testing
