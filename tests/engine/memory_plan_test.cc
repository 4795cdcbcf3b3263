#include "engine/memory_plan.h"

#include "checkpoint/config.h"
#include "checkpoint/quantization.h"
#include "tests/support/errors.h"

namespace katydid {
namespace {

constexpr size_t kMebibyte = size_t{1} << 20;
constexpr size_t kGibibyte = size_t{1} << 30;

// By default, Llama-3.1-8B's sizes.
class MemoryPlanTest : public ::testing::Test {
 protected:
  MemoryPlan plan_for(bool on_gpu, size_t device_bytes, size_t taken_bytes = 0) const {
    const MemoryPlan plan = plan_memory(
        options_, facts_,
        {.on_gpu = on_gpu,
         .total_bytes = device_bytes,
         .usable_bytes = device_bytes - taken_bytes,
         .weight_bytes = weight_bytes_,
         .activation_bytes = [](const Capacity& size) { return size.tokens * size_t{100'000}; },
         .scratch_bytes = [](const Capacity& size) { return size.logit_rows * size_t{1'000'000}; }});
    EXPECT_LT(plan.weight_bytes + plan.cache_bytes + plan.activation_bytes + plan.scratch_bytes,
              device_bytes - taken_bytes);
    return plan;
  }

  EngineOptions options_;
  ModelFacts facts_{.vocabulary = 128256, .context_limit = 131072, .states = {{.bytes_per_token = 131072}}};
  size_t weight_bytes_ = 15 * kGibibyte;
};

TEST_F(MemoryPlanTest, OnALargeGpuTheCacheTakesWhatTheFractionLeaves) {
  const MemoryPlan plan = plan_for(true, 140 * kGibibyte);
  EXPECT_EQ(plan.capacity.page_size, 64);
  EXPECT_EQ(plan.capacity.tokens, 8192);
  EXPECT_EQ(plan.capacity.slots, 512);
  EXPECT_EQ(plan.cache_bytes, (126 - 15) * kGibibyte);
  options_.mem_fraction = 0.5;
  EXPECT_EQ(plan_for(true, 140 * kGibibyte).cache_bytes, (70 - 15) * kGibibyte);
  options_.mem_fraction = 1;
  EXPECT_GT(plan_for(true, 140 * kGibibyte).cache_bytes, 120 * kGibibyte);
}

TEST_F(MemoryPlanTest, EightLayersOfASparseModelLeaveALargeGpuRoomForManyLongPrompts) {
  for (const std::string type : {"deepseek_v32", "glm_moe_dsa"}) {
    const Model model(Config::from_text(R"({"num_hidden_layers": 8, "model_type": ")" + type + "\"}"),
                      {.at_load = true});
    facts_ = model.facts();
    weight_bytes_ = model.weight_bytes(facts_.context_limit);
    const MemoryPlan plan = plan_for(true, 139 * kGibibyte);
    EXPECT_EQ(plan.capacity.latent_shape.value_or(LatentShape()).top_k, 2048);
    EXPECT_EQ(plan.capacity.page_size, 64);
    EXPECT_EQ(plan.cache_bytes, plan.cache_tokens() * 8 * (1152 + 132));
    EXPECT_GT(plan.cache_tokens(), 64 * 100'000);
  }
}

TEST_F(MemoryPlanTest, OnASmallGpuOnlyTheOpenLimitsShrink) {
  const MemoryPlan plan = plan_for(true, 18 * kGibibyte);
  EXPECT_LT(plan.capacity.slots, 512);
  EXPECT_LT(plan.prefill_tokens, 8192);
  options_.max_running_requests = 700;
  EXPECT_EQ(plan_for(true, 18 * kGibibyte).capacity.slots, 700);
}

TEST_F(MemoryPlanTest, FitsCommonGpusAndOnesPartlyInUse) {
  EXPECT_GT(plan_for(true, 22 * kGibibyte).cache_tokens(), 32768);
  EXPECT_GT(plan_for(true, 40 * kGibibyte).cache_tokens(), 131072);
  EXPECT_GT(plan_for(true, 80 * kGibibyte, 60 * kGibibyte).cache_tokens(), 16384);
}

TEST_F(MemoryPlanTest, TheDefaultFractionNeverStopsAStartThatFits) {
  weight_bytes_ = 132 * kGibibyte;  // 70 billion parameters
  EXPECT_GT(plan_for(true, 140 * kGibibyte).cache_bytes, 2 * kGibibyte);
  options_.max_total_tokens = 40960;
  EXPECT_EQ(plan_for(true, 140 * kGibibyte).cache_bytes, 5 * kGibibyte);
}

TEST_F(MemoryPlanTest, OnACpuTheCacheLeavesHalfOfTheFreeMemory) {
  EXPECT_LE(plan_for(false, 32 * kGibibyte, 14 * kGibibyte).cache_bytes, 3 * kGibibyte / 2);
  options_.context_length = 16384;
  EXPECT_EQ(plan_for(false, 32 * kGibibyte, 14 * kGibibyte).cache_bytes, 2 * kGibibyte);
}

TEST_F(MemoryPlanTest, OnACpuTheCacheIsModestUnlessAskedFor) {
  EXPECT_EQ(plan_for(false, 512 * kGibibyte).cache_bytes, 4 * kGibibyte);
  options_.context_length = 65536;
  EXPECT_EQ(plan_for(false, 512 * kGibibyte).cache_tokens(), 65536);

  options_ = {};
  facts_ = {.vocabulary = 49152, .context_limit = 8192, .states = {{.bytes_per_token = 23040}}};
  weight_bytes_ = 257 * kMebibyte;
  EXPECT_EQ(plan_for(false, 512 * kGibibyte).cache_tokens(), 8192);
}

TEST_F(MemoryPlanTest, TooLittleMemoryNamesTheSettingToChange) {
  EXPECT_FAILS_WITH(plan_for(true, 12 * kGibibyte), "the weights need 15.00 GiB");
  options_ = {.mem_fraction = 0.1};
  EXPECT_FAILS_WITH(plan_for(true, 80 * kGibibyte), "--mem-fraction-static 0.1");
  options_ = {.max_total_tokens = 1'000'000};
  EXPECT_FAILS_WITH(plan_for(true, 80 * kGibibyte), "--max-total-tokens 1000000");
  options_ = {.chunked_prefill_size = 1'000'000};
  EXPECT_FAILS_WITH(plan_for(true, 80 * kGibibyte), "--chunked-prefill-size (1000000)");
}

}  // namespace
}  // namespace katydid
