#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "backends/cpu/cpu_backend.h"
#include "backends/cuda/cuda_backend.h"
#include "base/format.h"
#include "base/json.h"
#include "models/loader.h"
#include "models/stored_codes.h"
#include "ops/reference/reference_backend.h"
#include "tests/models/model_driver.h"
#include "tests/models/random_checkpoint.h"
#include "tests/models/relative_error.h"
#include "tests/models/seeded_models.h"
#include "tests/support/errors.h"
#include "tests/support/files.h"
#include "tests/support/safetensors_writer.h"

// tests/oracle/packed.py has each maker's code pack one matrix. Here that is the down_proj of a tiny Llama.

namespace katydid::testing {
namespace {

constexpr int32_t kRows = 16;
constexpr int32_t kColumns = 128;
constexpr std::string_view kModule = "model.layers.0.mlp.down_proj";
constexpr std::string_view kConfig =
    R"({"architectures": ["LlamaForCausalLM"], "model_type": "llama", "hidden_size": 16, "vocab_size": 32,
        "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 1, "tie_word_embeddings": true})";

Json read_case(std::string_view name) {
  return read_json_file(repository_path(formatted("tests/oracle/expected/packed/{}.json", name)));
}

SafetensorsWriter other_tensors() {
  SafetensorsWriter writer;
  uint64_t seed = 0;
  const auto add = [&](std::string_view name, const std::vector<int64_t>& shape) {
    std::vector<float> values(shape.size() == 1 ? shape[0] : shape[0] * shape[1]);
    for (float& value : values) value = shape.size() == 1 ? 1 : 0.4F * random_signed(1, ++seed);
    writer.add(formatted("model.{}.weight", name), DType::kBFloat16, shape, values);
  };
  add("embed_tokens", {32, kRows});
  for (const char* name : {"norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"})
    add(name, {kRows});
  for (const char* name : {"q", "k", "v", "o"})
    add(formatted("layers.0.self_attn.{}_proj", name), {kRows, kRows});
  for (const char* name : {"gate", "up"}) add(formatted("layers.0.mlp.{}_proj", name), {kColumns, kRows});
  return writer;
}

struct Checkpoint {
  TemporaryFolder folder;
  Config config = Config::from_text(kConfig);

  explicit Checkpoint(const SafetensorsWriter& writer) { writer.write(folder.path() / "model.safetensors"); }

  explicit Checkpoint(const Json& packed) : Checkpoint(with_module(packed["tensors"])) {
    config = config.overridden(Json{{"quantization_config", packed["quantization_config"]}}.dump());
  }

  static SafetensorsWriter with_module(const Json& tensors) {
    SafetensorsWriter writer = other_tensors();
    for (const auto& [name, tensor] : tensors.items()) {
      const auto hex = tensor["hex"].get<std::string>();
      std::string bytes;
      for (size_t i = 0; i < hex.size(); i += 2)
        bytes += static_cast<char>(std::stoi(hex.substr(i, 2), nullptr, 16));
      writer.add_raw(formatted("{}.{}", kModule, name), tensor["dtype"].get<std::string>(),
                     tensor["shape"].get<std::vector<int64_t>>(), bytes);
    }
    return writer;
  }

  std::vector<float> logits(std::unique_ptr<Backend> backend = make_reference_backend()) const {
    Safetensors tensors(folder.path());
    const std::vector<int32_t> tokens{3, 1, 4, 1, 5};
    return ModelDriver(std::move(backend), config, &tensors, 1, 8, read_quantization(config))
        .logits({{.tokens = tokens}});
  }

  StoredCodes module_in(Safetensors& tensors) const {
    const auto finder = [&](std::string_view tensor) {
      const std::string name = formatted("{}.{}", kModule, tensor);
      return tensors.contains(name) ? &tensors.read(name) : nullptr;
    };
    const CodeScheme scheme = read_quantization(config).schemes.at(0).codes.value();
    return StoredCodes::find(scheme, finder, kRows, kColumns).value();
  }

  std::vector<float> module_values() const {
    Safetensors tensors(folder.path());
    UnpackedCodes owner;
    const StoredCodes codes = module_in(tensors);
    const HostMatrix matrix = codes.unpack({0, kRows}, {0, kColumns}, owner);
    const std::span<const int32_t> order = codes.column_order();
    std::vector<float> values(size_t{kRows} * kColumns);
    for (int32_t i = 0; i < kRows * kColumns; ++i) {
      const int32_t row = i / kColumns;
      values[order.empty() ? i : row * kColumns + order[i % kColumns]] = matrix.element(row, i % kColumns);
    }
    return values;
  }
};

using PackedCheckpoint = ::testing::TestWithParam<const char*>;

INSTANTIATE_TEST_SUITE_P(, PackedCheckpoint,
                         ::testing::Values("gptq_4", "gptq_4_symmetric", "gptq_8_symmetric", "gptq_v2",
                                           "gptq_8_by_row", "gptq_4_act_order", "gptq_8_act_order", "awq",
                                           "compressed_w4a16_act_order", "compressed_w4a16",
                                           "compressed_w4a16_asymmetric", "compressed_w8a16",
                                           "compressed_w8a8", "compressed_nvfp4", "compressed_mxfp8",
                                           "modelopt_nvfp4", "modelopt_mxfp8"),
                         [](const auto& one) { return std::string(one.param); });

TEST_P(PackedCheckpoint, HasItsMakersValues) {
  const Json packed = read_case(GetParam());
  const std::vector<float> values = Checkpoint(packed).module_values();
  for (int32_t row = 0; row < kRows; ++row) {
    double product = 0;
    for (int32_t column = 0; column < kColumns; ++column)
      product += values[row * kColumns + column] * std::sin(column + 1.0);
    EXPECT_NEAR(product, packed["products_with_sines"][row].get<double>(), 1e-7) << row;
  }
}

TEST_P(PackedCheckpoint, KeepsZeroPointsOnlyIfItIsNotSymmetric) {
  const Checkpoint packed(read_case(GetParam()));
  Safetensors tensors(packed.folder.path());
  UnpackedCodes owner;
  EXPECT_EQ(packed.module_in(tensors).unpack({0, kRows}, {0, kColumns}, owner).zero_points == nullptr,
            read_quantization(packed.config).schemes.at(0).codes.value().symmetric);
}

TEST_P(PackedCheckpoint, RunsAsThoseValuesWould) {
  const Checkpoint packed(read_case(GetParam()));
  const Checkpoint plain(other_tensors().add(formatted("{}.weight", kModule), DType::kFloat32,
                                             {kRows, kColumns}, packed.module_values()));
  const std::vector<float> expected = plain.logits();
  if (std::string_view(GetParam()).ends_with("act_order")) {
    EXPECT_LT(relative_error(packed.logits(), expected), 1e-6);  // the sums take another order
  } else {
    EXPECT_EQ(packed.logits(), expected);
  }
  // Inputs may be rounded to one part in 127 of their peak.
  EXPECT_LT(relative_error(packed.logits(make_cpu_backend()), expected), 2.0 / 127);
}

// A GPU may lose twice what it loses with the same values in BF16.
TEST_P(PackedCheckpoint, RunsOn_cuda) {
  if (const auto obstacle = cuda_obstacle()) GTEST_SKIP() << *obstacle;
  const Checkpoint packed(read_case(GetParam()));
  const Checkpoint plain(other_tensors().add(formatted("{}.weight", kModule), DType::kFloat32,
                                             {kRows, kColumns}, packed.module_values()));
  const std::vector<float> expected = plain.logits();
  EXPECT_LT(relative_error(packed.logits(make_cuda_backend({})), expected),
            2 * relative_error(plain.logits(make_cuda_backend({})), expected));
}

TEST_P(PackedCheckpoint, DummiesStandInForIt) {
  const std::vector<float> logits = logits_with(Checkpoint(read_case(GetParam())).config, nullptr);
  EXPECT_LT(relative_error(logits, logits_with(Config::from_text(kConfig), nullptr)), 0.3);
}

// Large enough for threads, with parts that start and end inside bands, tiles and AWQ's words.
TEST(PackedCheckpoints, EveryPartOfALargeWeightHasTheSameValuesAsItsRowsAlone) {
  constexpr Range kPartRows{3, 1000};
  constexpr Range kPartColumns{1120, 1120};
  const Config wide = Config::from_text(kConfig).overridden(
      R"({"hidden_size": 1008, "intermediate_size": 2240, "head_dim": 16})");
  for (const std::string_view name :
       {"gptq_4", "gptq_4_act_order", "gptq_8_act_order", "awq", "compressed_w8a8", "modelopt_mxfp8"}) {
    const Config config =
        wide.overridden(Json{{"quantization_config", read_case(name)["quantization_config"]}}.dump());
    const TemporaryFolder folder;
    write_random_checkpoint(config, folder.path());
    Safetensors tensors(folder.path());
    const auto finder = [&](std::string_view tensor) {
      const std::string full_name = formatted("{}.{}", kModule, tensor);
      return tensors.contains(full_name) ? &tensors.read(full_name) : nullptr;
    };
    const StoredCodes codes =
        StoredCodes::find(read_quantization(config).schemes.at(0).codes.value(), finder, 1008, 2240).value();
    UnpackedCodes owner;
    const HostMatrix part = codes.unpack(kPartRows, kPartColumns, owner);
    for (int32_t row = 0; row < part.rows; row += 9) {
      const HostMatrix alone = codes.unpack({kPartRows.first + row, 1}, {0, 2240}, owner);
      for (int32_t column = 0; column < part.columns; ++column)
        ASSERT_EQ(part.element(row, column), alone.element(0, kPartColumns.first + column)) << name;
    }
  }
}

// The indexer's query is FP8 only together with the attention's, and MXFP8 does not stay FP8.
TEST(PackedCheckpoints, Mxfp8MayLeaveOutAnIndexer) {
  const Config config =
      config_of("fp8_deepseek_v32_kernel_sizes", R"({"quantization_config": null})")
          .overridden(
              R"({"quantization_config": {"quant_algo": "MXFP8", "ignore": ["lm_head", "*indexer*"]}})");
  const TemporaryFolder folder;
  write_random_checkpoint(config, folder.path());
  Safetensors tensors(folder.path());
  ASSERT_EQ(tensors.read("model.layers.0.self_attn.q_b_proj.weight").dtype, "F8_E4M3");
  EXPECT_TRUE(std::isfinite(logits_with(config, &tensors).at(0)));
}

TEST(PackedCheckpoints, FaultsAreNamed) {
  const auto load = [](std::string_view name, std::string_view patch) {
    Json packed = read_case(name);
    packed.merge_patch(Json::parse(patch));
    return Checkpoint(packed).logits();
  };
  const auto filled = [](std::string_view tensor, size_t bytes, char digit) {
    return Json{{"tensors", {{tensor, {{"hex", std::string(2 * bytes, digit)}}}}}}.dump();
  };
  EXPECT_FAILS_WITH(load("gptq_4", filled("g_idx", 512, '0')), "g_idx does not give each group 32 columns");
  EXPECT_FAILS_WITH(load("gptq_4", filled("scales", 128, 'f')), "scales holds a scale of");
  EXPECT_FAILS_WITH(load("compressed_nvfp4", filled("weight_global_scale", 4, '0')), "holds a scale of inf");
  EXPECT_FAILS_WITH(load("modelopt_mxfp8", filled("weight_scale", 64, 'f')), "holds a scale of inf");
  EXPECT_FAILS_WITH(load("gptq_4", R"({"tensors": {"qzeros": null}})"), "has no qzeros");
  EXPECT_FAILS_WITH(load("gptq_4", R"({"quantization_config": {"bits": 8}})"), "qweight has shape [16, 16]");
  EXPECT_FAILS_WITH(load("awq", R"({"quantization_config": {"group_size": 64}})"),
                    "scales has shape [4, 16]");
  EXPECT_FAILS_WITH(load("awq", R"({"tensors": {"qweight": {"dtype": "F32"}}})"), "qweight is F32");
  EXPECT_FAILS_WITH(load("compressed_w4a16_asymmetric", R"({"tensors": {"weight_zero_point": null}})"),
                    "has no weight_zero_point");
}

TEST(PackedCheckpoints, ActOrderIsRefusedWhereItCannotBeServed) {
  Json packed = read_case("gptq_4_act_order");
  packed["quantization_config"]["desc_act"] = false;
  EXPECT_FAILS_WITH(Checkpoint(packed).logits(), "down_proj.qweight are scattered (act-order), but");
  constexpr std::string_view kActOrder =
      R"({"quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": true}})";
  EXPECT_FAILS_WITH(Model(config_of("qwen3_moe_normalized", kActOrder)), "is not supported for experts");
  EXPECT_FAILS_WITH(Model(config_of("deepseek_v3_yarn", kActOrder)), "is not supported for latent attention");

  const Config config = config_of("llama_defaults", kActOrder).overridden(R"({"intermediate_size": 128})");
  const TemporaryFolder folder;
  write_random_checkpoint(config, folder.path());
  Safetensors tensors(folder.path());
  SafetensorsWriter writer;
  for (const std::string& name : tensors.names()) {
    const StoredTensor& tensor = tensors.read(name);
    std::string bytes(reinterpret_cast<const char*>(tensor.data), tensor.bytes);
    if (name.ends_with("0.self_attn.k_proj.g_idx"))
      std::rotate(bytes.begin(), bytes.begin() + 4, bytes.end());
    writer.add_raw(name, tensor.dtype, tensor.shape, bytes);
  }
  const Checkpoint altered(writer);
  Safetensors other(altered.folder.path());
  EXPECT_FALSE(logits_with(config, &tensors).empty());
  EXPECT_FAILS_WITH(logits_with(config, &other), "k_proj.qweight has another act-order than");
}

// Hybrid models have modules that are held in 16 bits, whatever they are stored as.
TEST(PackedCheckpoints, WideningUndoesActOrder) {
  const Checkpoint packed(read_case("gptq_4_act_order"));
  Safetensors tensors(packed.folder.path());
  Parameters parameters{.quantization = read_quantization(packed.config), .ignored_endings = {".weight"}};
  ModelFacts facts;
  const Projection wide =
      Loader(parameters, facts).linear({{kModule, {kRows}}}, {kColumns}, {.role = Role::kWide});
  const auto backend = make_reference_backend();
  parameters.load(&tensors, *backend, 1);
  std::vector<float> row(kColumns);
  backend->reserve({.tokens = 1, .slots = 1, .logit_rows = 1, .context = 1, .page_size = 1, .vocabulary = 1});
  backend->launch({.sequences = {{.new_tokens = 1}}, .tokens = {0}, .pages = {0}}, [&](const StepShape&) {
    backend->run(
        Embed{.table = wide.weight->packed.get(), .out = {row.data(), DType::kFloat32, 1, kColumns}});
  });
  const std::vector<float> values = packed.module_values();
  for (int32_t column = 0; column < kColumns; ++column)
    EXPECT_EQ(row[column], widen_bfloat16(narrow_to_bfloat16(values[column]))) << column;
}

TEST(PackedCheckpoints, GptqMayHaveABiasOnlyOfZeros) {
  Json packed = read_case("gptq_4");
  const std::vector<float> expected = Checkpoint(packed).logits();
  packed["tensors"]["bias"] = {
      {"dtype", "F16"}, {"shape", {kRows}}, {"hex", std::string(size_t{4} * kRows, '0')}};
  EXPECT_EQ(Checkpoint(packed).logits(), expected);
  packed["tensors"]["bias"]["hex"] = std::string(size_t{4} * kRows, '1');
  EXPECT_FAILS_WITH(Checkpoint(packed).logits(), "down_proj.bias, which");
}

// Each kind of layer. The reference rounds the same weights, so what differs is the rounding of inputs.
TEST(RoundingAtLoad, EveryFamilyRunsInThePlannedMemory) {
  const std::vector<int32_t> tokens{3, 1, 4, 1, 5};
  for (const char* name : {"qwen3_next", "gpt_oss_bfloat16", "gemma3_text", "phi3_window"}) {
    const TemporaryFolder folder;
    seeded(name).write(folder.path());
    const Config config = config_of(name);
    const Quantization quantization = read_quantization(config, {}, "int8");
    Safetensors tensors(folder.path());
    ModelDriver reference(make_reference_backend({.cache_type = DType::kFloat16}), config, &tensors, 1, 8,
                          quantization);
    ModelDriver cpu(make_cpu_backend(), config, &tensors, 1, 8, quantization);
    const std::vector<float> expected = reference.logits({{.tokens = tokens}});
    EXPECT_LT(relative_error(cpu.logits({{.tokens = tokens}}), expected), 2e-3) << name;
    EXPECT_GT(relative_error(logits_of(seeded(name)), expected), 2e-3) << name;
    const auto planned = static_cast<double>(Model(config, quantization).weight_bytes(8));
    EXPECT_NEAR(static_cast<double>(cpu.model().weight_bytes(8)), planned, 0.25 * planned) << name;
  }
}

TEST(RoundingAtLoad, EveryFamilyRunsOn_cuda) {
  if (const auto obstacle = cuda_obstacle()) GTEST_SKIP() << *obstacle;
  const std::vector<int32_t> tokens{3, 1, 4, 1, 5};
  for (const char* name :
       {"qwen3_next", "gpt_oss_bfloat16", "gemma3_text", "phi3_window", "glm_kernel_sizes"}) {
    const TemporaryFolder folder;
    seeded(name).write(folder.path());
    // Every token takes every expert, so that no near tie between two can fall differently.
    Config config = config_of(name);
    for (const char* key : {"num_experts", "num_local_experts"}) {
      if (config.has(key))
        config = config.overridden(Json{{"num_experts_per_tok", config.get<int32_t>(key)}}.dump());
    }
    const auto error_with = [&](std::string_view rounding) {
      const Quantization quantization = read_quantization(config, {}, rounding);
      Safetensors tensors(folder.path());
      const auto logits = [&](std::unique_ptr<Backend> backend) {
        return ModelDriver(std::move(backend), config, &tensors, 1, 8, quantization)
            .logits({{.tokens = tokens}});
      };
      return relative_error(logits(make_cuda_backend({})), logits(make_reference_backend()));
    };
    const double unrounded = error_with("");
    for (const char* rounding : {"int8", "int4"})
      EXPECT_LT(error_with(rounding), 2 * unrounded) << name << rounding;
  }
}

}  // namespace
}  // namespace katydid::testing
