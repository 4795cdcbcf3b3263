#include <gmock/gmock.h>

#include "backends/cuda/cuda_backend.h"
#include "backends/cuda/stand_in.h"
#include "bench/plan/estimate.h"
#include "bench/profile/op_call.h"
#include "tests/support/errors.h"
#include "tests/support/files.h"

namespace katydid::bench {
namespace {

using testing::TemporaryFolder;

TEST(KnownGpus, AreFoundByFlagOrByTheDriversName) {
  EXPECT_EQ(gpu_named("H200").multiprocessors, 132);
  EXPECT_FAILS_WITH(gpu_named("h300"), "--gpu h300 is not known; these are: ");
  const auto name_of = [](std::string_view description, size_t gibibytes) {
    const KnownGpu* gpu = gpu_described_as(description, gibibytes << 30);
    return gpu != nullptr ? gpu->name : "none";
  };
  EXPECT_EQ(name_of("NVIDIA H100 80GB HBM3", 79), "h100");
  EXPECT_EQ(name_of("NVIDIA H100 PCIe", 79), "h100-pcie");
  EXPECT_EQ(name_of("NVIDIA A100-SXM4-40GB", 39), "a100-40gb");
  EXPECT_EQ(name_of("NVIDIA L40", 44), "none");
  EXPECT_EQ(name_of("NVIDIA H200 MIG 1g.18gb", 16), "none");
}

TEST(Plan, TheBusiestRankReadsMoreExpertsThanTheMean) {
  // Two ranks that each toss two coins: the larger count is 1 with a chance of 8 / 16, and 2 with 7 / 16.
  const ExpertReads reads{.bytes_each = 16, .held = 2, .chance = 0.5};
  EXPECT_DOUBLE_EQ(reads.likely_bytes(1), 16);
  EXPECT_NEAR(reads.likely_bytes(2), 8 + 2 * 7, 1e-9);
  EXPECT_NEAR((ExpertReads{1, 1024, 1 - 1e-9}.likely_bytes(8)), 1024, 1e-3);
}

// Small, but with every width that a GPU's scratch depends on.
constexpr const char* kConfigs[] = {
    R"({"architectures": ["LlamaForCausalLM"], "num_hidden_layers": 2, "vocab_size": 128256,
        "max_position_embeddings": 8192, "num_key_value_heads": 8})",
    R"({"architectures": ["Qwen3MoeForCausalLM"], "num_hidden_layers": 1, "num_experts": 16,
        "quantization_config": {"quant_method": "gptq", "bits": 4}})",
    R"({"architectures": ["GptOssForCausalLM"], "num_hidden_layers": 2, "num_local_experts": 8,
        "quantization_config": {"quant_method": "mxfp4"}})",
    R"({"architectures": ["DeepseekV32ForCausalLM"], "num_hidden_layers": 4, "n_routed_experts": 32,
        "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}})",
    R"({"architectures": ["LlamaForCausalLM"], "num_hidden_layers": 1,
        "quantization_config": {"quant_method": "gptq", "bits": 8, "desc_act": true}})",
    R"({"architectures": ["LlamaForCausalLM"], "num_hidden_layers": 1,
        "quantization_config": {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN", "ignore": ["lm_head"]}})",
    R"({"architectures": ["Qwen3NextForCausalLM"], "num_hidden_layers": 4, "num_experts": 16})",
};

// Of two ranks, with and without attention groups.
std::vector<EngineOptions> starts_of(const TemporaryFolder& folder) {
  EngineOptions options{.model = folder.path().string(),
                        .load_format = LoadFormat::kDummy,
                        .max_total_tokens = 1 << 16,
                        .max_running_requests = 256,
                        .max_graph_batch = 4};
  options.tp_size = 2;
  EngineOptions grouped = options;
  grouped.dp_attention = true;
  return {options, grouped};
}

TEST(Plan, AttentionGroupsHoldMoreWeights) {
  for (const char* config : kConfigs) {
    const TemporaryFolder folder;
    folder.write("config.json", config);
    std::vector<size_t> bytes;
    for (const EngineOptions& options : starts_of(folder))
      bytes.push_back(
          RankEstimate(options, gpu_named("h200"), find_config_files(options), true).plan().weight_bytes);
    EXPECT_GT(bytes.at(1), bytes.at(0)) << config;
  }
}

// Dummy weights have no zero points and are never NVFP4, so a start on them cannot show these.
void expect_dummies_are_counted_as_stored(Backend& backend) {
  constexpr int32_t kRows = 50;
  constexpr int32_t kColumns = 384;
  const std::vector<uint8_t> bytes(size_t{kRows} * kColumns, 1);
  const std::vector<float> scales(bytes.size(), 1);
  for (const CodeForm form : {CodeForm{CodeType::kInt4, 32}, CodeForm{CodeType::kInt4, 128},
                              CodeForm{CodeType::kInt8, 128}, CodeForm{CodeType::kFloat4, 16}}) {
    const bool float4 = form.type == CodeType::kFloat4;
    const HostMatrix dummy{.rows = kRows, .columns = kColumns, .row_stride = kColumns};
    HostMatrix stored = dummy;
    stored.data = bytes.data();
    stored.scales = {scales.data(), 1, form.group, kColumns / form.group};
    stored.codes = form.type;
    stored.zero_points = float4 ? nullptr : bytes.data();
    const auto stand_in =
        make_cuda_stand_in({.gpu = gpu_named("h200"), .zero_points = !float4, .float4_codes = float4});
    EXPECT_EQ(
        stand_in->pack({.parts = {dummy}, .round_to = float4 ? CodeForm{CodeType::kInt4, 32} : form})->bytes,
        backend.pack({.parts = {stored}})->bytes);
  }
}

TEST(Plan, CountsDummyCodesAsItDoesStoredOnes) {
  expect_dummies_are_counted_as_stored(*make_cuda_stand_in({.gpu = gpu_named("h200")}));
}

TEST(Plan, CountsDummyCodesAsTheGpuDoesStoredOnes) {
  if (const std::optional<std::string> obstacle = cuda_obstacle()) GTEST_SKIP() << *obstacle;
  expect_dummies_are_counted_as_stored(*make_cuda_backend({}));
}

TEST(Plan, AgreesWithAStartOnTheGpu) {
  if (const std::optional<std::string> obstacle = cuda_obstacle()) GTEST_SKIP() << *obstacle;
  for (const char* config : kConfigs) {
    SCOPED_TRACE(config);
    const TemporaryFolder folder;
    folder.write("config.json", config);
    for (const EngineOptions& options : starts_of(folder)) {
      SCOPED_TRACE(options.dp_attention);
      const LoadedModel real(options, {});
      const KnownGpu* gpu = gpu_described_as(real.info.device, real.backend->memory().total_bytes);
      if (gpu == nullptr) GTEST_SKIP() << real.info.device << " is not among the known GPUs";
      const RankEstimate estimate(options, *gpu, find_config_files(options), /*linked=*/false);
      const MemoryPlan& planned = estimate.plan();
      const auto ratio = [&](size_t MemoryPlan::* part) {
        return static_cast<double>(planned.*part) / static_cast<double>(real.plan.*part);
      };
      EXPECT_EQ(planned.capacity.tokens, real.plan.capacity.tokens);
      EXPECT_EQ(planned.weight_bytes, real.plan.weight_bytes);
      EXPECT_NEAR(ratio(&MemoryPlan::activation_bytes), 1, 0.03);
      EXPECT_NEAR(ratio(&MemoryPlan::scratch_bytes), 1, 0.03);
    }
  }
}

}  // namespace
}  // namespace katydid::bench
