#include "backends/cuda/index_plan.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <span>

#include "base/random.h"

namespace katydid::cuda {
namespace {

constexpr int32_t kBlocks = 13;

Capacity capacity_of(int32_t tokens, int32_t slots, int32_t context, int32_t top_k, int32_t heads) {
  return {.tokens = tokens,
          .slots = slots,
          .context = context,
          .latent_shape = LatentShape{.top_k = top_k, .index_heads = heads, .index_size = 128}};
}

Batch random_batch(const Capacity& capacity, uint64_t seed, bool decoding) {
  Batch batch;
  uint64_t draws = 0;
  const auto below = [&](int32_t end) { return static_cast<int32_t>(random_bits(seed, draws++) % end); };
  const bool longest = below(3) == 0;
  for (int32_t left = 1 + below(capacity.slots); left > 0 && std::ssize(batch.tokens) < capacity.tokens;
       --left) {
    const int32_t room =
        std::min(capacity.context, capacity.tokens - static_cast<int32_t>(batch.tokens.size()));
    const int32_t tokens = decoding || below(3) == 0 ? 1 : 1 + below(room);
    const int32_t most_past = capacity.context - tokens;
    batch.sequences.push_back({longest ? most_past : below(most_past + 1), tokens, 1000 * left});
    batch.tokens.resize(batch.tokens.size() + tokens);
  }
  return batch;
}

// Follows the spans as the kernels do: every tile of every row must be written once, by its own token.
void check_wave(const IndexPlanner& planner, const IndexPlanner::Wave& wave) {
  struct Writer {
    int32_t token_row;
    int32_t first_page;
    int32_t tile;
    bool operator==(const Writer&) const = default;
  };
  std::map<int32_t, Writer> written;
  std::vector<int32_t> shares(kBlocks);
  for (int32_t block = 0; block < kBlocks; ++block) {
    for (int32_t next = block; planner.spans().at(wave.first_span + next).tokens > 0;) {
      const ScoreSpan& span = planner.spans()[wave.first_span + next];
      ASSERT_TRUE(span.first_tile < span.end_tile && span.end_tile <= span.row_tiles());
      ASSERT_LE(span.tokens * planner.shape().index_heads, kIndexGroupHeads);
      ASSERT_LE(span.tokens, planner.decoding() ? 1 : kMostIndexGroupTokens);
      shares[block] += span.end_tile - span.first_tile;
      for (int32_t token = 0; token < span.tokens; ++token) {
        for (int32_t tile = span.first_tile; tile < span.end_tile; ++tile) {
          const int32_t place = span.score_tile + token * span.row_tiles() + tile;
          ASSERT_LT(place, planner.score_tiles());
          ASSERT_TRUE(written.emplace(place, Writer{span.token_row + token, span.first_page, tile}).second);
        }
      }
      if (span.next == 0) break;
      next = span.next;
      ASSERT_GT(planner.spans().at(wave.first_span + next).tokens, 0);
    }
  }
  EXPECT_LE(std::ranges::max(shares) - std::ranges::min(shares), 1);
  for (const IndexRow& row : std::span(planner.rows()).subspan(wave.first_row, wave.rows)) {
    ASSERT_LE(row.keys, wave.most_keys);
    for (int32_t tile = 0; tile * kIndexTileKeys < row.keys; ++tile)
      ASSERT_TRUE(written.at(row.score_tile + tile) == (Writer{row.token_row, row.first_page, tile}));
  }
}

void check_plan(const IndexPlanner& planner, const Batch& batch) {
  ASSERT_LE(planner.rows().size(), planner.most_rows());
  ASSERT_LE(planner.spans().size(), planner.most_spans());
  size_t listed = 0;
  int32_t token_row = 0;
  for (const BatchSequence& sequence : batch.sequences) {
    for (int32_t token = 0; token < sequence.new_tokens; ++token, ++token_row) {
      if (sequence.past_tokens + token < planner.shape().top_k) continue;
      const IndexRow& row = planner.rows().at(listed++);
      ASSERT_EQ(row.token_row, token_row);
      ASSERT_EQ(row.keys, sequence.past_tokens + token + 1);
      ASSERT_EQ(row.first_page, sequence.first_page);
    }
  }
  EXPECT_EQ(planner.any_scored(), listed > 0);
  for (const IndexRow& padding : std::span(planner.rows()).subspan(listed)) ASSERT_EQ(padding.keys, 0);
  int32_t rows = 0;
  for (const IndexPlanner::Wave& wave : planner.waves()) {
    ASSERT_EQ(wave.first_row, rows);
    ASSERT_GT(wave.rows, 0);
    rows += wave.rows;
    ASSERT_NO_FATAL_FAILURE(check_wave(planner, wave));
  }
  EXPECT_EQ(rows, std::ssize(planner.rows()));
}

TEST(IndexPlanner, ScoresEveryKeyOnceWithinItsMemory) {
  size_t most_waves = 0;
  for (const Capacity& capacity : {capacity_of(200, 8, 900, 100, 64), capacity_of(150, 30, 500, 1, 32),
                                   capacity_of(5, 2, 300, 64, 3), capacity_of(13, 13, 129, 128, 48)}) {
    IndexPlanner planner(capacity, kBlocks, 1);
    for (uint64_t seed = 0; seed < 60; ++seed) {
      SCOPED_TRACE(::testing::Message() << "context " << capacity.context << ", seed " << seed);
      const Batch batch = random_batch(capacity, seed, seed % 4 == 0);
      planner.plan(batch, {static_cast<int32_t>(batch.tokens.size())});
      ASSERT_NO_FATAL_FAILURE(check_plan(planner, batch));
      most_waves = std::max(most_waves, planner.waves().size());
    }
  }
  EXPECT_GT(most_waves, 5);
}

TEST(IndexPlanner, LaysOutEveryDecodeStepAsItDoesAnEmptyOne) {
  const Capacity capacity = capacity_of(64, 40, 3000, 500, 64);
  IndexPlanner planner(capacity, kBlocks, 1);
  const auto layout = [&](const Batch& batch) {
    planner.plan(batch, {capacity.slots, capacity.slots});
    check_plan(planner, batch);
    const IndexPlanner::Wave& wave = planner.waves().at(0);
    return std::tuple(planner.decoding(), planner.waves().size(), planner.rows().size(),
                      planner.spans().size(), wave.rows, wave.first_span, wave.most_keys);
  };
  const auto empty = layout({});
  for (uint64_t seed = 0; seed < 30; ++seed) EXPECT_EQ(layout(random_batch(capacity, seed, true)), empty);
}

TEST(IndexPlanner, LaunchesNothingWhereNoTokenCanNeedScores) {
  IndexPlanner brief(capacity_of(64, 4, 100, 100, 64), kBlocks, 1 << 20);
  brief.plan({}, {4, 4});
  EXPECT_TRUE(brief.waves().empty());
  EXPECT_EQ(brief.score_tiles(), 0);

  IndexPlanner planner(capacity_of(64, 4, 1000, 100, 64), kBlocks, 1 << 20);
  planner.plan({.sequences = {{.past_tokens = 90, .new_tokens = 10}}, .tokens = std::vector<int32_t>(10)},
               {10});
  EXPECT_TRUE(planner.waves().empty());
}

TEST(IndexPlanner, BoundsTheScoresOfALongPrefill) {
  constexpr size_t kWaveBytes = size_t{256} << 20;
  IndexPlanner planner(capacity_of(8192, 64, 202752, 2048, 32), 132, kWaveBytes);
  EXPECT_LE(planner.score_tiles() * sizeof(float) * kIndexTileKeys, kWaveBytes);
  planner.plan({.sequences = {{202752 - 8192, 8192}}, .tokens = std::vector<int32_t>(8192)}, {8192});
  EXPECT_EQ(planner.rows().size(), 8192);
  EXPECT_LE(planner.spans().size(), planner.most_spans());
}

}  // namespace
}  // namespace katydid::cuda
