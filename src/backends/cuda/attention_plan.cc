#include "backends/cuda/attention_plan.h"

#include <algorithm>
#include <bit>
#include <tuple>

#include "base/error.h"

namespace katydid::cuda {
namespace {

int64_t keys_of(const AttentionWork& work) { return work.position + work.tokens; }

int64_t keys_of(std::span<const AttentionWork> works) {
  int64_t keys = 0;
  for (const AttentionWork& work : works) keys += keys_of(work);
  return keys;
}

// Appends the shares of `work`, and returns the first partial result that they leave free.
int32_t add_shares(std::vector<AttentionWork>& list, AttentionWork work, int64_t splits, int32_t partials) {
  work.splits = static_cast<int32_t>(splits);
  work.first_partial = partials;
  for (; work.split < work.splits; ++work.split) list.push_back(work);
  return splits > 1 ? partials + work.splits : partials;
}

void finish(AttentionPlanner::List& list, StepForm form, int32_t room) {
  list.summary.count = static_cast<int32_t>(list.works.size());
  KATYDID_CHECK(list.summary.count <= room);
  if (form != StepForm::kExact) list.works.resize(room);
}

}  // namespace

AttentionPlanner::AttentionPlanner(int32_t multiprocessors, const Capacity& capacity, bool deterministic)
    : deterministic_(deterministic) {
  int32_t heads = 1;
  for (const AttentionShape& shape : capacity.attention_shapes) {
    heads = std::max(heads, shape.key_value_heads);
    tile_tokens_ =
        std::clamp(kPrefillTileRows / (shape.query_heads / shape.key_value_heads), 1, tile_tokens_);
    key_bytes_ =
        std::max(key_bytes_, static_cast<int32_t>(shape.cache_bytes_per_token()) / shape.key_value_heads);
  }
  wanted_decodes_ = std::max(1, kDecodeBlocksPerMultiprocessor * multiprocessors / heads);
  wanted_prefills_ = capacity.attention_shapes.empty() ? 0 : multiprocessors / heads;
}

int32_t AttentionPlanner::most_decodes(int32_t tokens) const {
  return tokens + (tokens <= wanted_decodes_ ? 1 : 2) * wanted_decodes_;
}

void AttentionPlanner::plan(const Batch& batch, StepShape shape, StepForm form) {
  // Every place for a decode costs a graph some empty blocks. A tile serves any tokens that find none.
  const int32_t decode_room = form == StepForm::kMixed ? shape.logit_rows : shape.token_rows;
  whole_decodes_.clear();
  whole_prefills_.clear();
  int32_t row = 0;
  for (const BatchSequence& sequence : batch.sequences) {
    const bool decoding =
        form == StepForm::kDrafts || (sequence.new_tokens <= (deterministic_ ? 1 : kMostTokensToDecode) &&
                                      std::ssize(whole_decodes_) + sequence.new_tokens <= decode_room);
    const int32_t stride = decoding ? 1 : tile_tokens_;
    for (int32_t token = 0; token < sequence.new_tokens; token += stride) {
      (decoding ? whole_decodes_ : whole_prefills_)
          .push_back({.token_row = row + token,
                      .position = sequence.past_tokens + token,
                      .first_page = sequence.first_page,
                      .length = sequence.past_tokens + sequence.new_tokens,
                      .tokens = std::min(stride, sequence.new_tokens - token)});
    }
    row += sequence.new_tokens;
  }
  split_decodes();
  split_prefills();
  finish(decodes_, form, most_decodes(decode_room));
  const int32_t tiles = std::min(shape.token_rows, decode_room + shape.token_rows / tile_tokens_);
  finish(prefills_, form, form == StepForm::kDecode || form == StepForm::kDrafts ? 0 : most_prefills(tiles));
}

// Blocks start in order, so the longest go first. Those of the last wave are cut to fill it.
void AttentionPlanner::split_decodes() {
  std::sort(
      whole_decodes_.begin(), whole_decodes_.end(),
      [](const AttentionWork& left, const AttentionWork& right) { return left.position > right.position; });
  const std::span all(whole_decodes_);
  const std::span last_wave = all.last(all.size() % wanted_decodes_);
  const int64_t even_share = divide_up(keys_of(all), wanted_decodes_);
  const int64_t last_share = divide_up(keys_of(last_wave), wanted_decodes_);
  // A block fetches its first kFewestDecodeKeys before its queries are ready, so if there are blocks to
  // spare then none takes more.
  const bool spare = keys_of(all) / kFewestDecodeKeys + std::ssize(all) <= wanted_decodes_;

  decodes_.works.clear();
  int32_t partials = 0;
  for (size_t index = 0; index < all.size(); ++index) {
    const int64_t share = index + last_wave.size() >= all.size() ? last_share : even_share;
    const int64_t splits = spare ? divide_up(keys_of(all[index]), kFewestDecodeKeys)
                                 : keys_of(all[index]) / std::max(kFewestDecodeKeys, share);
    partials = add_shares(decodes_.works, all[index],
                          std::clamp<int64_t>(splits, 1, deterministic_ ? 1 : kMostDecodeSplits), partials);
  }
}

// A sequence's tiles stay together, to share its keys in L2, and each sequence ends with its shortest.
void AttentionPlanner::split_prefills() {
  std::sort(whole_prefills_.begin(), whole_prefills_.end(),
            [](const AttentionWork& left, const AttentionWork& right) {
              return std::tie(left.length, left.token_row) > std::tie(right.length, right.token_row);
            });
  const bool splitting = !deterministic_ && wanted_prefills_ > 0;
  const int64_t share =
      splitting ? std::max(kFewestPrefillKeys, divide_up(keys_of(whole_prefills_), wanted_prefills_))
                : INT64_MAX;
  prefills_.works.clear();
  int32_t partials = 0;
  for (const AttentionWork& work : whole_prefills_) {
    partials = add_shares(prefills_.works, work,
                          std::clamp<int64_t>(keys_of(work) / share, 1, kMostPrefillSplits), partials);
  }
  if (whole_prefills_.empty()) return;
  const int64_t heads = kCachedBytes / (int64_t{whole_prefills_.front().length} * key_bytes_);
  prefills_.summary.heads_together =
      static_cast<int32_t>(std::bit_floor(static_cast<uint64_t>(std::max<int64_t>(1, heads))));
}

}  // namespace katydid::cuda
