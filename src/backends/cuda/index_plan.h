#pragma once

// Divides a step's index scores among waves and blocks. Nothing here touches a GPU.

#include <cstddef>
#include <cstdint>
#include <vector>

#include "ops/backend.h"

namespace katydid::cuda {

// Keys are scored, and scores are laid out, in tiles of this many.
inline constexpr int32_t kIndexTileKeys = 64;
// Outside decode steps, a tile of keys is loaded once for as many tokens as have this many heads.
inline constexpr int32_t kIndexGroupHeads = 384;
inline constexpr int32_t kMostIndexGroupTokens = 12;

// A token that needs a selection.
struct alignas(16) IndexRow {
  int32_t token_row = 0;
  int32_t keys = 0;        // its position plus one; 0 in padding
  int32_t first_page = 0;  // where its sequence starts in StepPlan::pages
  int32_t score_tile = 0;  // where its scores start
};

// Some tiles of keys, scored for a group of consecutive tokens of one sequence. Each token's scores take as
// many tiles as the last one's, and those past its own position are arbitrary.
struct alignas(16) ScoreSpan {
  int32_t token_row = 0;
  int32_t tokens = 0;  // 0 for a block with nothing to do
  int32_t keys = 0;    // of the last token
  int32_t first_page = 0;
  int32_t first_tile = 0;
  int32_t end_tile = 0;
  int32_t score_tile = 0;  // where the first token's scores start
  int32_t next = 0;        // the block's next span, or 0

  KATYDID_SHARED int32_t row_tiles() const { return divide_up(keys, kIndexTileKeys); }
};

class IndexPlanner {
 public:
  // Rows whose scores fit in memory together. Block b starts at the wave's span b, and ScoreSpan::next counts
  // from the wave's first span.
  struct Wave {
    int32_t first_row = 0;
    int32_t rows = 0;
    int32_t first_span = 0;
    int32_t most_keys = 0;
  };

  // Scores take about `wave_bytes` at most, or what a decode step can need if that is more.
  IndexPlanner(const Capacity& capacity, int32_t blocks, size_t wave_bytes);

  const LatentShape& shape() const { return shape_; }
  int32_t score_tiles() const { return full_rows_ * divide_up(context_, kIndexTileKeys); }
  size_t most_rows() const { return tokens_; }
  size_t most_spans() const;

  void plan(const Batch& batch, StepShape shape, bool drafts = false);

  // A decode step's groups are single tokens, and its waves and the lengths of its lists depend only on its
  // shape.
  bool decoding() const { return decoding_; }
  bool any_scored() const { return any_scored_; }
  const std::vector<Wave>& waves() const { return waves_; }
  const std::vector<IndexRow>& rows() const { return rows_; }
  const std::vector<ScoreSpan>& spans() const { return spans_; }

 private:
  void add_group(ScoreSpan group);
  void end_wave();

  int32_t tokens_;
  int32_t decoded_rows_;  // the most in a decode step
  int32_t context_;
  LatentShape shape_;
  int32_t group_tokens_;
  int32_t blocks_;
  int32_t full_rows_;  // how many rows of the whole context the scores have room for

  bool decoding_ = false;
  bool any_scored_ = false;
  std::vector<Wave> waves_;
  std::vector<IndexRow> rows_;
  std::vector<ScoreSpan> spans_;
  std::vector<ScoreSpan> groups_;  // of the unfinished wave, each with all of its tiles
  int32_t used_tiles_ = 0;
};

}  // namespace katydid::cuda
