#include "backends/cuda/index_plan.h"

#include <algorithm>
#include <limits>

#include "base/error.h"

namespace katydid::cuda {
namespace {

const LatentShape& sparse_shape(const Capacity& capacity) {
  if (!capacity.latent_shape || capacity.latent_shape->top_k <= 0 || capacity.latent_shape->index_heads <= 0)
    fail("internal error: an indexer needs a top_k and index heads");
  return *capacity.latent_shape;
}

}  // namespace

IndexPlanner::IndexPlanner(const Capacity& capacity, int32_t blocks, size_t wave_bytes)
    : tokens_(capacity.tokens),
      decoded_rows_(capacity.draft_tokens > 0 ? capacity.logit_rows : capacity.slots),
      context_(capacity.context),
      shape_(sparse_shape(capacity)),
      group_tokens_(std::min(kMostIndexGroupTokens, kIndexGroupHeads / shape_.index_heads)),
      blocks_(blocks) {
  const int64_t row_tiles = divide_up(int64_t{context_}, kIndexTileKeys);
  const auto affordable = static_cast<int64_t>(wave_bytes / (row_tiles * kIndexTileKeys * sizeof(float)));
  const int64_t wanted = std::max<int64_t>({affordable, decoded_rows_, int64_t{2} * group_tokens_});
  full_rows_ = context_ > shape_.top_k ? static_cast<int32_t>(std::min<int64_t>(wanted, tokens_)) : 0;
  if (full_rows_ * row_tiles > std::numeric_limits<int32_t>::max() / 2)
    fail("{} sequences of {} tokens have too many index scores", decoded_rows_, context_);
}

size_t IndexPlanner::most_spans() const {
  // A wave ends only when a group does not fit, and a span only where a group or a block's share does.
  const size_t waves = tokens_ / std::max(full_rows_ - group_tokens_, group_tokens_) + 1;
  return waves * blocks_ + tokens_;
}

void IndexPlanner::plan(const Batch& batch, StepShape shape, bool drafts) {
  decoding_ = (drafts || batch.sequences.size() == batch.tokens.size()) && shape.token_rows <= decoded_rows_;
  const int32_t stride = decoding_ ? 1 : group_tokens_;
  waves_.clear();
  rows_.clear();
  spans_.clear();
  int32_t row = 0;
  for (const BatchSequence& sequence : batch.sequences) {
    const int32_t first_scored = std::max(0, shape_.top_k - sequence.past_tokens);
    for (int32_t token = first_scored; token < sequence.new_tokens; token += stride) {
      const int32_t tokens = std::min(stride, sequence.new_tokens - token);
      add_group({row + token, tokens, sequence.past_tokens + token + tokens, sequence.first_page});
    }
    row += sequence.new_tokens;
  }
  any_scored_ = !rows_.empty();
  if (decoding_ && context_ > shape_.top_k) {
    rows_.resize(shape.token_rows);
    end_wave();
    waves_.back().most_keys = context_;
    spans_.resize(blocks_ + shape.token_rows);
  } else if (any_scored_) {
    end_wave();
  }
}

void IndexPlanner::add_group(ScoreSpan group) {
  if (used_tiles_ + group.tokens * group.row_tiles() > score_tiles()) end_wave();
  group.end_tile = group.row_tiles();
  group.score_tile = used_tiles_;
  groups_.push_back(group);
  for (int32_t token = 0; token < group.tokens; ++token, used_tiles_ += group.row_tiles()) {
    rows_.push_back(
        {group.token_row + token, group.keys - group.tokens + token + 1, group.first_page, used_tiles_});
  }
}

void IndexPlanner::end_wave() {
  Wave wave{.first_row = waves_.empty() ? 0 : waves_.back().first_row + waves_.back().rows,
            .first_span = static_cast<int32_t>(spans_.size())};
  wave.rows = static_cast<int32_t>(rows_.size()) - wave.first_row;
  int64_t tiles = 0;
  for (const ScoreSpan& group : groups_) {
    tiles += group.end_tile;
    wave.most_keys = std::max(wave.most_keys, group.keys);
  }
  waves_.push_back(wave);

  spans_.resize(wave.first_span + blocks_);
  auto group = groups_.begin();
  for (int32_t block = 0; block < blocks_; ++block) {
    auto share = static_cast<int32_t>(tiles / blocks_ + (block < tiles % blocks_ ? 1 : 0));
    for (size_t place = wave.first_span + block; share > 0;) {
      ScoreSpan span = *group;
      span.end_tile = std::min(span.end_tile, span.first_tile + share);
      share -= span.end_tile - span.first_tile;
      group->first_tile = span.end_tile;
      if (group->first_tile == group->end_tile) ++group;
      if (share > 0) span.next = static_cast<int32_t>(spans_.size()) - wave.first_span;
      spans_[place] = span;
      place = spans_.size();
      if (share > 0) spans_.emplace_back();
    }
  }
  groups_.clear();
  used_tiles_ = 0;
}

}  // namespace katydid::cuda
