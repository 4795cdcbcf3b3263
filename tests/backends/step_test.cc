// Whole steps, and what a backend promises besides its ops.

#include <algorithm>

#include "tests/backends/conformance.h"
#include "tests/backends/small_model.h"
#include "tests/support/errors.h"

namespace katydid::testing {
namespace {

using StepConformance = Conformance;
KATYDID_ON_EVERY_BACKEND(StepConformance);

TEST_P(StepConformance, StepsAfterWarmUpEqualTheReference) {
  constexpr int32_t kSlots = SmallModel::kSlots;
  constexpr int32_t kPageSize = 16;
  SmallModel tested(*backend_, kPageSize);
  SmallModel reference(*reference_, kPageSize);
  backend_->warm_up(tested.forward());
  ASSERT_TRUE(tested.cache_untouched());

  // A padding row that wrote to the cache would most likely hit page 0, so the busiest sequence begins there.
  std::vector<std::vector<int32_t>> tables = SmallModel::shuffled_tables(kPageSize, 1);
  for (std::vector<int32_t>& table : tables)
    std::replace(table.begin(), table.end(), 0, int32_t{tables[0][0]});
  tables[0][0] = 0;

  struct Plan {
    int32_t sequences;
    int32_t most_new_tokens = 1;
    bool sampled = true;
  };
  // BF16 rounds ten times on the way to the logits. FP32 only rounds the cache, at times to the other side.
  const Tolerance tolerance{.of_row_peak = multiplies_in_bfloat16(*backend_) ? 4 * 0x1p-8 : 0x1p-10};
  std::vector<int32_t> past(kSlots);
  std::vector<bool> has_drawn(kSlots);
  int32_t step = 0;
  for (const Plan& plan : std::vector<Plan>{{2, 30, false},
                                            {kSlots, 4},
                                            {1},
                                            {3},
                                            {kSlots},
                                            {2},
                                            {17},
                                            {5, 1, false},
                                            {5},
                                            {9, 3},
                                            {8},
                                            {33},
                                            {1},
                                            {7}}) {
    SCOPED_TRACE(formatted("step {}, of {} sequences", ++step, plan.sequences));
    std::vector<int32_t> slots = shuffled_indices(kSlots, step);
    std::iter_swap(std::find(slots.begin(), slots.end(), 0), slots.begin() + plan.sequences - 1);
    slots.resize(plan.sequences);
    Batch batch;
    std::vector<int32_t> forced;
    for (const int32_t slot : slots) {
      const uint64_t seed = random_bits(step, slot);
      std::vector<int32_t> tokens = random_indices(1 + static_cast<int32_t>(seed % plan.most_new_tokens),
                                                   SmallModel::kVocabulary, seed);
      if (has_drawn[slot] && seed % 3 != 0) tokens[0] = last_token_of(slot);
      add_sequence(batch, past[slot], tokens, tables[slot], kPageSize);
      past[slot] += static_cast<int32_t>(tokens.size());
      if (!plan.sampled) continue;
      // Forcing the draw keeps the two backends on the same text whatever their rounding.
      forced.push_back(static_cast<int32_t>((seed >> 20) % SmallModel::kVocabulary));
      batch.sampler_setups.push_back({.slot = slot, .edits = {{.token = forced.back(), .bias = 1000}}});
      batch.sampling.push_back({.token_row = static_cast<int32_t>(batch.tokens.size()) - 1,
                                .slot = slot,
                                .position = past[slot],
                                .temperature = static_cast<float>(slot % 2),
                                .edit_count = 1,
                                .top_logprobs = step % 3 - 1});
      has_drawn[slot] = true;
    }
    const StepResult result = Rig(*backend_).step(batch, tested.forward());
    const StepResult expected = Rig(*reference_).step(batch, reference.forward());
    const auto rows = static_cast<int32_t>(forced.size());
    ASSERT_EQ(result.chosen.size(), forced.size());
    ASSERT_EQ(result.top.size(), forced.size());
    if (rows == 0) continue;
    ASSERT_TRUE(agrees(tested.logits(rows), reference.logits(rows), tolerance));
    for (int32_t row = 0; row < rows; ++row) {
      ASSERT_EQ(result.chosen[row].token, forced[row]) << "row " << row;
      ASSERT_EQ(result.top[row].size(), expected.top[row].size()) << "row " << row;
      if (batch.sampling[row].top_logprobs < 0) continue;
      // Logits stay below 20, and both the token's own and the normaliser may be off.
      ASSERT_NEAR(result.chosen[row].logprob, expected.chosen[row].logprob, 2 * 20 * tolerance.of_row_peak);
    }
  }
}

TEST_P(StepConformance, MemoryIsAlignedAndItsLackIsReported) {
  const MemoryInfo memory = backend_->memory();
  EXPECT_GT(memory.free_bytes, 0U);
  EXPECT_LE(memory.free_bytes, memory.total_bytes);
  for (const size_t bytes : {1, 1000, 3'000'001}) {
    EXPECT_EQ(reinterpret_cast<uintptr_t>(backend_->allocate(bytes).get()) % 256, 0U) << bytes;
  }
  // compute-sanitizer would count a GPU's refusal as an error.
  if (backend_->is_gpu()) return;
  EXPECT_FAILS_WITH(backend_->allocate(size_t{1} << 60), formatted_bytes(size_t{1} << 60));
}

}  // namespace
}  // namespace katydid::testing
