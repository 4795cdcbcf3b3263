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
         .token_seconds = token_seconds_,
         .activation_bytes = [](const Capacity& size) { return size.tokens * size_t{100'000}; },
         .scratch_bytes =
             [](const Capacity& size) { return size.logit_rows * size_t{12} * size.vocabulary; }});
    EXPECT_LT(
        plan.weight_bytes + plan.cache_bytes + plan.state_bytes + plan.activation_bytes + plan.scratch_bytes,
        device_bytes - taken_bytes);
    return plan;
  }

  EngineOptions options_;
  ModelFacts facts_{.vocabulary = 128256, .context_limit = 131072, .states = {{.bytes_per_token = 131072}}};
  size_t weight_bytes_ = 15 * kGibibyte;
  double token_seconds_ = 13e-6;  // on an H200
};

TEST_F(MemoryPlanTest, AnH200HoldsAThousandRequestsOfTwoThousandTokensInFp8) {
  facts_.states = {{.bytes_per_token = 65536}};
  weight_bytes_ = 17 * kGibibyte / 2;
  token_seconds_ /= 2;
  const MemoryPlan plan = plan_for(true, 139 * kGibibyte);
  EXPECT_EQ(plan.capacity.slots, 2048);
  EXPECT_EQ(plan.capacity.tokens, 8192);
  EXPECT_EQ(plan.row_multiple, 256);
  EXPECT_GT(plan.cache_tokens(), 2'000'000);
}

TEST_F(MemoryPlanTest, ACostlyModelWithASmallCacheGetsSmallStepsAndFewSlots) {
  facts_.states = {{.bytes_per_token = 327680}};
  weight_bytes_ = 132 * kGibibyte;
  token_seconds_ *= 10;
  const MemoryPlan plan = plan_for(true, 140 * kGibibyte);
  EXPECT_EQ(plan.capacity.tokens, 2048);
  EXPECT_EQ(plan.capacity.slots, 64);
  EXPECT_LT(plan.activation_bytes + plan.scratch_bytes, plan.cache_bytes / 8);
}

TEST_F(MemoryPlanTest, SlotsFollowTheCacheAndTheirOwnCost) {
  options_.max_total_tokens = 65536;
  EXPECT_EQ(plan_for(true, 140 * kGibibyte).capacity.slots, 256);

  options_ = {};
  facts_ = {.vocabulary = 262144, .context_limit = 32768, .states = {{.bytes_per_token = 26624}}};
  weight_bytes_ = 2 * kGibibyte;
  token_seconds_ = 1e-6;
  const MemoryPlan plan = plan_for(true, 16 * kGibibyte);
  EXPECT_EQ(plan.capacity.tokens, 8192);
  EXPECT_EQ(plan.capacity.slots, 512);
}

TEST_F(MemoryPlanTest, ATokenCostsItsOwnExpertsAndNotTheVocabulary) {
  const Config config = Config::from_text(R"({"model_type": "mixtral"})");
  const ModelFacts facts = Model(config, {.at_load = true}).facts();
  const int64_t attention = int64_t{4096} * (2 * 4096 + 2 * 1024);
  const int64_t expert = int64_t{3} * 4096 * 14336;
  EXPECT_EQ(facts.active_float8_weights, 32 * (attention + 2 * expert));
  EXPECT_EQ(facts.active_weights - facts.active_float8_weights, 32 * 8 * 4096) << "the routers";
}

TEST_F(MemoryPlanTest, OnALargeGpuTheCacheTakesWhatIsFreeOrWhatTheFractionLeaves) {
  const MemoryPlan plan = plan_for(true, 140 * kGibibyte);
  EXPECT_EQ(plan.capacity.page_size, 64);
  EXPECT_EQ(plan.capacity.tokens, 8192);
  EXPECT_GT(plan.cache_bytes, 119 * kGibibyte);
  EXPECT_LT(plan.cache_bytes, 120 * kGibibyte);
  options_.mem_fraction = 0.5;
  EXPECT_EQ(plan_for(true, 140 * kGibibyte).cache_bytes, (70 - 15) * kGibibyte);
  options_.mem_fraction = 1;
  EXPECT_GT(plan_for(true, 140 * kGibibyte).cache_bytes, 120 * kGibibyte);
}

TEST_F(MemoryPlanTest, OnlyAGpuRaisesATinyPage) {
  options_.page_size = 1;
  EXPECT_EQ(plan_for(true, 140 * kGibibyte).capacity.page_size, 8);
  EXPECT_EQ(plan_for(false, 140 * kGibibyte).capacity.page_size, 1);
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

TEST_F(MemoryPlanTest, WindowsMakeWayForOneWholeContext) {
  facts_.context_limit = 131072;
  facts_.states = {{.bytes_per_token = size_t{10} * 8192},
                   {.kind = StateKind::kSlidingWindow, .bytes_per_token = size_t{52} * 8192, .window = 1024}};
  EXPECT_GE(plan_for(true, 44 * kGibibyte).cache_tokens(), 131072);
  options_.window_cache_ratio = 0.5;
  EXPECT_LT(plan_for(true, 44 * kGibibyte).cache_tokens(), 131072);
}

TEST_F(MemoryPlanTest, LayersWithAShortWindowGetASmallPoolOfTheirOwn) {
  facts_.states = {{.bytes_per_token = 24576},
                   {.kind = StateKind::kSlidingWindow, .bytes_per_token = 24576, .window = 128}};
  const MemoryPlan plan = plan_for(true, 139 * kGibibyte);
  EXPECT_TRUE(plan.capacity.window_pages);
  EXPECT_GT(plan.cache.window_pages, 3 * plan.capacity.slots);
  options_.window_cache_ratio = 1;
  const MemoryPlan uniform = plan_for(true, 139 * kGibibyte);
  EXPECT_FALSE(uniform.capacity.window_pages);
  EXPECT_GT(plan.cache_tokens(), uniform.cache_tokens() * 7 / 4);
}

TEST_F(MemoryPlanTest, RecurrentStatesShareTheCacheAndLimitTheSlots) {
  facts_.delta_shape = {.key_heads = 16, .value_heads = 48, .key_size = 128, .value_size = 128, .taps = 4};
  facts_.states.assign(48, {.kind = StateKind::kRecurrent});
  facts_.states.push_back({.bytes_per_token = 65536});
  weight_bytes_ = 51 * kGibibyte;
  const MemoryPlan plan = plan_for(true, 139 * kGibibyte);
  EXPECT_GT(plan.capacity.slots, 128);
  EXPECT_GT(plan.cache.states, plan.capacity.slots * 4 / 3);
  EXPECT_GT(plan.cache_tokens(), 500'000);
  options_.max_running_requests = 320;
  EXPECT_GT(plan_for(true, 139 * kGibibyte).cache.states, 320);
  options_.recurrent_states = 1000;
  EXPECT_FAILS_WITH(plan_for(true, 139 * kGibibyte), "1000 recurrent states (--max-mamba-cache-size)");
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

TEST_F(MemoryPlanTest, TheDefaultMarginNeverStopsAStartThatFits) {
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
