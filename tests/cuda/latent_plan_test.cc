#include "backends/cuda/hopper/latent_plan.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <set>
#include <span>

#include "base/random.h"

namespace katydid::cuda::hopper {
namespace {

constexpr int32_t kLongestContext = 202752;

struct Step {
  Batch batch;
  int32_t top_k = 0;
  int32_t lanes = 0;
};

Step random_step(uint64_t seed) {
  uint64_t draws = 0;
  const auto below = [&](int32_t end) { return static_cast<int32_t>(random_bits(seed, draws++) % end); };
  const auto one_of = [&](const std::vector<int32_t>& values) {
    return values[below(static_cast<int32_t>(values.size()))];
  };
  Step step{.top_k = one_of({0, 0, 100, 2048}), .lanes = one_of({1, 2, 7, 16, 33, 66, 132})};
  const int32_t most_past = one_of({1, 130, 5000, kLongestContext - 200});
  const bool decoding = below(2) == 0;
  const bool equal = below(3) == 0;
  for (int32_t left = 1 + below(one_of({2, 8, decoding ? 300 : 16})); left > 0; --left) {
    const int32_t tokens = decoding || below(2) == 0 ? 1 : 1 + below(200);
    step.batch.sequences.push_back({equal ? most_past : below(most_past), tokens, 4000 * left});
    step.batch.tokens.resize(step.batch.tokens.size() + tokens);
  }
  return step;
}

// Each token as one piece of work, by row.
std::vector<LatentWork> whole_tokens(const Step& step) {
  std::vector<LatentWork> tokens;
  for (const BatchSequence& sequence : step.batch.sequences) {
    for (int32_t seen = sequence.past_tokens + 1; seen <= sequence.past_tokens + sequence.new_tokens;
         ++seen) {
      tokens.push_back({.position = seen - 1,
                        .end_key = step.top_k > 0 && seen > step.top_k ? step.top_k : seen,
                        .first_page = sequence.first_page});
    }
  }
  return tokens;
}

std::span<const LatentWork> work_of_lane(const LatentPlanner& planner, int32_t lane) {
  return {planner.work().begin() + planner.lane_starts()[lane],
          planner.work().begin() + planner.lane_starts()[lane + 1]};
}

// One planner takes them all, as in serving, so that nothing may be left from an earlier plan.
template <typename Check>
void for_random_steps(Check check) {
  LatentPlanner planner;
  for (uint64_t seed = 0; seed < 200 && !testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    const Step step = random_step(seed);
    planner.plan(step.batch, step.top_k, step.lanes);
    const std::vector<int32_t>& starts = planner.lane_starts();
    ASSERT_EQ(std::ssize(starts), step.lanes + 1);
    ASSERT_EQ(starts.front(), 0);
    ASSERT_EQ(starts.back(), std::ssize(planner.work()));
    ASSERT_TRUE(std::ranges::is_sorted(starts));
    check(step, planner);
  }
}

TEST(LatentPlan, TakesEveryKeyOnceInSplitsNumberedInOrder) {
  for_random_steps([](const Step& step, const LatentPlanner& planner) {
    const std::vector<LatentWork> tokens = whole_tokens(step);
    std::vector<std::vector<LatentWork>> runs(tokens.size());
    for (const LatentWork& work : planner.work()) runs.at(work.token_row).push_back(work);
    for (size_t row = 0; row < tokens.size(); ++row) {
      int32_t next_key = 0;
      int32_t next_split = 0;
      for (const LatentWork& work : runs[row]) {
        ASSERT_EQ(work.position, tokens[row].position);
        ASSERT_EQ(work.first_page, tokens[row].first_page);
        ASSERT_EQ(work.first_key, next_key);
        ASSERT_EQ(work.first_key % kBlockKeys, 0);
        ASSERT_GT(work.end_key, work.first_key);
        ASSERT_EQ(work.split, next_split++);
        ASSERT_EQ(work.splits, std::ssize(runs[row]));
        ASSERT_EQ(work.first_partial, runs[row].front().first_partial);
        next_key = work.end_key;
      }
      ASSERT_EQ(next_key, tokens[row].end_key);
    }
  });
}

// A block merges only these two, and would wait for itself if both were of one token.
TEST(LatentPlan, SplitsOnlyTheEndsOfALane) {
  for_random_steps([](const Step& step, const LatentPlanner& planner) {
    for (int32_t lane = 0; lane < step.lanes; ++lane) {
      const std::span<const LatentWork> work = work_of_lane(planner, lane);
      if (work.size() < 2) continue;
      ASSERT_NE(work.front().token_row, work.back().token_row);
      for (const LatentWork& inner : work.subspan(1, work.size() - 2)) ASSERT_EQ(inner.splits, 1);
    }
  });
}

TEST(LatentPlan, StaysWithinTheRoomForWorkAndPartials) {
  size_t most_partials = 0;
  for_random_steps([&](const Step& step, const LatentPlanner& planner) {
    ASSERT_LE(planner.work().size(), step.batch.tokens.size() + step.lanes);
    std::set<int32_t> partials;
    for (const LatentWork& work : planner.work()) {
      if (work.splits == 1) continue;
      ASSERT_GE(work.first_partial, 0);
      ASSERT_LT(work.first_partial + work.split, 2 * step.lanes);
      ASSERT_TRUE(partials.insert(work.first_partial + work.split).second);
    }
    most_partials = std::max(most_partials, partials.size());
  });
  EXPECT_GT(most_partials, 132U) << "no step had lanes split at both ends";
}

TEST(LatentPlan, GivesNoLaneMuchMoreThanAnEvenShare) {
  // Starting and merging a run at either end of a lane.
  constexpr int64_t kSlack = 6;
  const auto cost = [](std::span<const LatentWork> works) {
    int64_t blocks = 0;
    for (const LatentWork& work : works) blocks += 1 + divide_up(work.end_key - work.first_key, kBlockKeys);
    return blocks;
  };
  for_random_steps([&](const Step& step, const LatentPlanner& planner) {
    const int64_t share = divide_up(cost(whole_tokens(step)), step.lanes);
    for (int32_t lane = 0; lane < step.lanes; ++lane)
      ASSERT_LE(cost(work_of_lane(planner, lane)), share + kSlack);
  });
}

// Graphs are recorded with one.
TEST(LatentPlan, LeavesEveryLaneIdleForAnEmptyBatch) {
  LatentPlanner planner;
  planner.plan(random_step(0).batch, 0, 132);
  planner.plan({}, 2048, 66);
  EXPECT_TRUE(planner.work().empty());
  EXPECT_EQ(planner.lane_starts(), std::vector<int32_t>(67, 0));
}

}  // namespace
}  // namespace katydid::cuda::hopper
