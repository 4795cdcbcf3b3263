#include "checkpoint/quantization.h"

#include <gtest/gtest.h>

#include "base/format.h"
#include "tests/support/errors.h"
#include "tests/support/files.h"

namespace katydid::testing {
namespace {

Quantization read_section(std::string_view settings, std::string_view requested = {}) {
  return read_quantization(Config::from_text(formatted(R"({{"quantization_config": {{{}}}}})", settings)), {},
                           requested);
}

std::string compressed(std::string_view weights, std::string_view others = R"("format": "float-quantized")") {
  return formatted(
      R"("quant_method": "compressed-tensors", {}, "config_groups": {{"a": {{"targets": ["Linear"], "weights": {{{}}}}}}})",
      others, weights);
}

TEST(QuantizationConfig, RefusesOtherFormatsByName) {
  const std::string float8 = R"("type": "float", "num_bits": 8)";
  const std::pair<std::string, const char*> cases[] = {
      {R"("quant_method": "bitsandbytes")", "asks for bitsandbytes"},
      {R"("quant_method": "gptq", "bits": 3)", "bits is 3"},
      {R"("quant_method": "gptq", "bits": 4, "group_size": 16)", "group_size is 16"},
      {compressed(R"("type": "int", "strategy": "group", "group_size": 32, "actorder": "rows")"),
       "actorder is rows"},
      {R"("quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin")", "checkpoint_format is marlin"},
      {R"("quant_method": "gptq", "bits": 4, "dynamic": {"+:.*up": {"bits": 8}})", "dynamic.+:.*up"},
      {R"("quant_method": "awq", "version": "gemv")", "version is gemv"},
      {R"("quant_method": "awq", "zero_point": false)", "zero_point"},
      {R"("bits": 4)", "quant_method is missing"},
      {R"("quant_method": "fp8", "fmt": "e5m2")", "fmt is e5m2"},
      {R"("quant_method": "fp8", "weight_block_size": [1, 32])", "weight_block_size is 1 x 32"},
      {R"("quant_method": "fp8", "ignored_layers": ["a(b"])", "ignored_layers has a(b"},
      {R"("quant_method": "modelopt", "quant_algo": "NVFP4_AWQ")", "quant_algo is NVFP4_AWQ"},
      {R"("quant_algo": "FP8_PB_WO", "group_size": 64)", "group_size"},
      {compressed(R"("type": "int", "num_bits": 2)"), "weights are int2"},
      {compressed(R"("type": "float", "num_bits": 4)"), "weights are float4"},
      {compressed(float8 + R"(, "symmetric": false)"), "symmetric"},
      {compressed(float8 + R"(, "strategy": "group", "group_size": 32)"), "strategy is group"},
      {compressed(float8 + R"(, "group_size": 32)"), "group_size"},
      {compressed(float8 + R"(, "strategy": "block", "block_structure": [64, 64])"),
       "block_structure is 64 x 64"},
      {compressed(float8, R"("format": "dense")"), "format is dense"},
      {compressed(float8, R"("sparsity_config": {"format": "sparse-24-bitmask"})"), "sparse-24-bitmask"},
      {compressed(float8, R"("transform_config": {"config_groups": {}})"), "transform_config"},
  };
  for (const auto& one : cases) EXPECT_FAILS_WITH(read_section(one.first), one.second) << one.first;
}

TEST(QuantizationConfig, ReadsEachMakersListOfSkippedModules) {
  const auto skipped = [](const Quantization& quantization) {
    std::string marks;
    for (const char* module : {"lm_head", "model.layers.1.mlp.gate", "model.layers.1.mlp.gate_proj",
                               "model.layers.10.mlp.gate_proj", "model.layers.1.self_attn.q_proj"}) {
      marks += quantization.layout_of(module) ? '-' : 'x';
    }
    return marks;
  };
  const std::string float8 = R"("quant_method": "fp8", "modules_to_not_convert": )";
  EXPECT_EQ(skipped(read_section(float8 + "null")), "x----");
  EXPECT_EQ(skipped(read_section(float8 + R"(["gate"])")), "xx---");
  EXPECT_EQ(skipped(read_section(float8 + R"(["model.layers.1"])")), "xxx-x");
  EXPECT_EQ(skipped(read_section(float8 + R"(["model.layers.*.self_attn"])")), "x---x");
  const auto ignoring = [](std::string_view list) {
    return read_section(compressed(R"("type": "float")", formatted(R"("ignore": {})", list)));
  };
  EXPECT_EQ(skipped(ignoring(R"(["gate", "re:mlp"])")), "-----");
  EXPECT_EQ(skipped(ignoring(R"(["lm_head", "re:.*gate$"])")), "xx---");
  EXPECT_EQ(skipped(ignoring(R"(["re:model(?!.*mlp).*"])")), "----x");
  EXPECT_EQ(skipped(read_section(R"("quant_algo": "FP8", "ignore": ["lm_head", "model.layers.1.mlp*"])")),
            "xxx--");
}

TEST(QuantizationConfig, AwqListsPartsOfNames) {
  const auto skipped = [](std::string_view method, std::string_view entry) {
    const Quantization quantization = read_section(
        formatted(R"("quant_method": "{}", "bits": 4, "modules_to_not_convert": ["{}"])", method, entry));
    std::string marks;
    for (const char* module :
         {"model.layers.1.mlp.gate", "model.layers.1.mlp.gate_proj",
          "model.layers.10.mlp.shared_experts.gate_up_proj", "model.layers.1.self_attn.kv_a_proj_with_mqa"})
      marks += quantization.scheme_of(module) != nullptr ? '-' : 'x';
    return marks;
  };
  EXPECT_EQ(skipped("awq", "kv_a_proj"), "---x");
  EXPECT_EQ(skipped("awq", "shared_expert"), "--x-");
  for (const char* method : {"awq", "gptq", "fp8"}) {
    for (const char* router : {"gate", "mlp.gate", "mlp.gate.", ".gate"})
      EXPECT_EQ(skipped(method, router), "x---") << method << router;
    EXPECT_EQ(skipped(method, "model.layers.1."), "xx-x") << method;
    EXPECT_EQ(skipped(method, "model.layers.*.self_attn"), "---x") << method;
    EXPECT_EQ(skipped(method, ""), "----") << method;
  }
}

// As Qwen publishes its hybrid models.
TEST(QuantizationConfig, GptqLeavesOutWhatItsPatternsDo) {
  const Quantization quantization = read_section(R"("quant_method": "gptq", "bits": 4,
      "dynamic": {"lm_head": {}, "model.language_model.embed_tokens": {}, "-:.*attn.*": {}, "-:.*shared_expert.*": {}})");
  EXPECT_NE(quantization.scheme_of("model.language_model.layers.0.mlp.experts.0.up_proj"), nullptr);
  for (const char* module : {"lm_head", "model.language_model.layers.0.linear_attn.out_proj",
                             "model.language_model.layers.0.mlp.shared_expert.up_proj"})
    EXPECT_EQ(quantization.scheme_of(module), nullptr) << module;
}

TEST(QuantizationConfig, KnowsWhichActOrdersScatterGroups) {
  const auto reordered = [](const std::string& settings) {
    return read_section(settings).schemes.at(0).codes.value().reordered;
  };
  const std::string gptq = R"("quant_method": "gptq", "bits": 4, "desc_act": true)";
  EXPECT_TRUE(reordered(gptq));
  EXPECT_FALSE(reordered(gptq + R"(, "static_groups": true)"));
  EXPECT_FALSE(reordered(gptq + R"(, "group_size": -1)"));
  const std::string weights = R"("type": "int", "strategy": "group", "group_size": 32, "actorder": )";
  for (const char* order : {"true", R"("group")", R"("dynamic")"})
    EXPECT_TRUE(reordered(compressed(weights + order)));
  for (const char* order : {"false", "null", R"("weight")", R"("static")"})
    EXPECT_FALSE(reordered(compressed(weights + order)));
}

TEST(QuantizationConfig, MayBeWithinTheTextConfig) {
  const Config config =
      Config::from_text(R"({"text_config": {"quantization_config": {"quant_method": "awq"}}})");
  EXPECT_EQ(read_quantization(config).method, "awq");
}

TEST(QuantizationConfig, TakesModelOptsFileOnlyWhenTheConfigIsSilent) {
  const TemporaryFolder folder;
  folder.write(kModelOptFile, "\xEF\xBB\xBF{\"quantization\": {\"quant_algo\": \"W4A8_AWQ\"}}\r\n");
  EXPECT_FAILS_WITH(read_quantization(Config::from_text("{}"), folder.path()),
                    "hf_quant_config.json: quantization.quant_algo is W4A8_AWQ");
  const Config config = Config::from_text(R"({"quantization_config": {"quant_algo": "FP8_PB_WO"}})");
  EXPECT_EQ(read_quantization(config, folder.path()).layout_of("any"), ScaleLayout::kBlock);
}

TEST(QuantizationConfig, TheFlagQuantisesOnlyWhatIsNotYet) {
  const Config plain = Config::from_text("{}");
  EXPECT_FALSE(read_quantization(plain).at_load);
  EXPECT_TRUE(read_quantization(plain, {}, "fp8").at_load);
  for (const char* name : {"fp8", "modelopt", "modelopt_fp8"}) {
    EXPECT_FALSE(read_section(R"("quant_algo": "FP8")", name).at_load);
  }
  EXPECT_FAILS_WITH(read_quantization(plain, {}, "modelopt"), "the checkpoint is not quantised");
  EXPECT_FAILS_WITH(read_section(R"("quant_method": "fp8")", "compressed-tensors"), "the checkpoint is fp8");
  EXPECT_FAILS_WITH(check_requested_quantization("gguf"), "--quantization gguf is not supported");
  EXPECT_EQ(read_quantization(plain, {}, "int4").bits_at_load, 4);
  EXPECT_EQ(read_section(R"("quant_method": "awq")", "awq_marlin").bits_at_load, 0);
  EXPECT_FAILS_WITH(read_section(R"("quant_method": "awq")", "fp8"), "already awq");
  EXPECT_FAILS_WITH(read_section(R"("quant_method": "fp8")", "int8"), "already fp8");
}

}  // namespace
}  // namespace katydid::testing
