#include "backends/cuda/attention_plan.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <vector>

#include "backends/cuda/step_graphs.h"
#include "base/random.h"

namespace katydid::cuda {
namespace {

constexpr int32_t kMultiprocessors = 132;

Capacity capacity_with(const AttentionShape& shape) {
  return {.tokens = 8192, .slots = 1024, .logit_rows = 1024, .attention_shapes = {shape}};
}

Batch batch_of(const std::vector<BatchSequence>& sequences) {
  Batch batch{.sequences = sequences};
  for (const BatchSequence& sequence : sequences)
    batch.tokens.resize(batch.tokens.size() + sequence.new_tokens);
  return batch;
}

Batch random_batch(uint64_t seed) {
  uint64_t drawn = 0;
  const auto up_to = [&](int32_t most) {
    return 1 + static_cast<int32_t>(random_bits(seed, drawn++) % most);
  };
  std::vector<BatchSequence> sequences(up_to(1 << up_to(8)));
  const int32_t most_new = seed % 3 == 0 ? 1 : 1 << up_to(7);
  const int32_t most_past = 1 << up_to(16);
  for (BatchSequence& sequence : sequences) sequence = {up_to(most_past) - 1, up_to(up_to(most_new))};
  return batch_of(sequences);
}

// Counts each token once for every whole set of splits that covers it.
void tally(const AttentionPlanner::List& list, int32_t most_tokens, int32_t most_partials,
           std::vector<int32_t>& covered) {
  int32_t partials = 0;
  for (int32_t index = 0; index < list.summary.count; index += list.works[index].splits) {
    const AttentionWork& work = list.works[index];
    ASSERT_GT(work.splits, 0);
    ASSERT_LE(work.tokens, most_tokens);
    for (int32_t split = 0; split < work.splits; ++split) {
      ASSERT_EQ(list.works.at(index + split).split, split);
      ASSERT_EQ(list.works[index + split].token_row, work.token_row);
    }
    if (work.splits > 1) {
      ASSERT_EQ(work.first_partial, partials);
      partials += work.splits;
    }
    for (int32_t token = 0; token < work.tokens; ++token) ++covered.at(work.token_row + token);
  }
  ASSERT_LE(partials, most_partials);
  for (size_t index = list.summary.count; index < list.works.size(); ++index)
    ASSERT_EQ(list.works[index].tokens, 0);
}

TEST(AttentionPlan, CoversEveryTokenOnceWithinTheRoomOfItsGraph) {
  for (const AttentionShape& shape :
       std::vector<AttentionShape>{{32, 8, 128}, {28, 4, 128}, {71, 1, 64}, {160, 160, 64}}) {
    const Capacity capacity = capacity_with(shape);
    const std::vector<GraphShape> graphs = graph_shapes(capacity, 512);
    AttentionPlanner planner(kMultiprocessors, capacity);
    AttentionPlanner recorded(kMultiprocessors, capacity);
    for (uint64_t seed = 0; seed < 600; ++seed) {
      SCOPED_TRACE(seed);
      const Batch batch = random_batch(seed);
      const auto tokens = static_cast<int32_t>(batch.tokens.size());
      const auto graph =
          std::ranges::find_if(graphs, [&](const GraphShape& each) { return each.serves(batch); });
      const GraphShape chosen = graph != graphs.end() ? *graph : GraphShape{{tokens, 0}};
      planner.plan(batch, chosen.shape, chosen.form);
      std::vector<int32_t> covered(tokens);
      tally(planner.decodes(), 1, planner.most_decode_partials(), covered);
      tally(planner.prefills(), planner.tile_tokens(), planner.most_prefill_partials(), covered);
      ASSERT_EQ(covered, std::vector<int32_t>(tokens, 1));
      if (graph == graphs.end()) continue;
      recorded.plan({}, chosen.shape, chosen.form);
      ASSERT_EQ(planner.decodes().works.size(), recorded.decodes().works.size());
      ASSERT_EQ(planner.prefills().works.size(), recorded.prefills().works.size());
    }
  }
}

TEST(AttentionPlan, SplitsKeysOnlyToFillTheGpuAndNeverWhenDeterministic) {
  const Capacity capacity = capacity_with({32, 8, 128});
  const auto pieces = [&](const std::vector<BatchSequence>& sequences, bool deterministic = false) {
    AttentionPlanner planner(kMultiprocessors, capacity, deterministic);
    const Batch batch = batch_of(sequences);
    planner.plan(batch, {static_cast<int32_t>(batch.tokens.size()), 0}, StepForm::kExact);
    return planner.decodes().summary.count + planner.prefills().summary.count;
  };
  EXPECT_GT(pieces({{30'000, 1}}), 40);
  EXPECT_GT(pieces({{30'000, 40}}), 12);
  EXPECT_EQ(pieces({{0, 4096}}), 4096 / 32);
  EXPECT_LT(pieces(std::vector<BatchSequence>(1000, {2000, 1})), 1050);
  EXPECT_EQ(pieces({{30'000, 1}, {30'000, 40}}, true), 3);
}

}  // namespace
}  // namespace katydid::cuda
