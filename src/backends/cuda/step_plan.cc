#include "backends/cuda/step_plan.h"

#include <algorithm>
#include <bit>
namespace katydid::cuda {
namespace {

// Up to this many new tokens, a sequence's attention runs as so many decodes, which can be split along the
// keys.
constexpr int32_t kMostTokensToDecode = 8;
// A share of the keys smaller than this costs more to combine than it saves.
constexpr int32_t kFewestSplitKeys = 128;
constexpr size_t kSections = 6;

// How many pieces of decode work, each a block for every key-value head, fill the GPU.
int32_t wanted_decodes(const Device& device, const Capacity& capacity) {
  int32_t heads = 1;
  for (const AttentionShape& shape : capacity.attention_shapes)
    heads = std::max(heads, shape.key_value_heads);
  return std::max(1, 3 * device.multiprocessors() / heads);
}

}  // namespace

StepPlanner::StepPlanner(const Device& device, const Capacity& capacity)
    : page_size_(capacity.page_size),
      wanted_decodes_(wanted_decodes(device, capacity)),
      buffer_(device, plan_bytes(device, capacity)) {}

size_t StepPlanner::plan_bytes(const Device& device, const Capacity& capacity) {
  const auto tokens = static_cast<size_t>(capacity.tokens);
  // One spare page a sequence, for a scheduler that allocates ahead.
  const size_t pages = size_t{1} * capacity.slots * (divide_up(capacity.context, capacity.page_size) + 1);
  return tokens * (sizeof(TokenPlace) + sizeof(int32_t) + sizeof(PrefillWork)) +
         capacity.logit_rows * sizeof(SamplingRow) +
         (tokens + wanted_decodes(device, capacity)) * sizeof(DecodeWork) + pages * sizeof(int32_t) +
         kSections * PlanBuffer::kAlignment;
}

int32_t StepPlanner::most_partials(const Device& device, const Capacity& capacity) {
  // A split token's shares each hold over half of an even share of all keys.
  return 2 * wanted_decodes(device, capacity);
}

void StepPlanner::list_attention_work(const Batch& batch, StepShape shape) {
  tokens_to_decode_.clear();
  prefills_.clear();
  int64_t keys = 0;
  int32_t row = 0;
  for (const BatchSequence& sequence : batch.sequences) {
    const int32_t length = sequence.past_tokens + sequence.new_tokens;
    const bool decoding = sequence.new_tokens <= kMostTokensToDecode;
    for (int32_t token = 0; token < sequence.new_tokens; token += decoding ? 1 : kPrefillTileTokens) {
      const int32_t position = sequence.past_tokens + token;
      if (decoding) {
        tokens_to_decode_.push_back({.token_row = row + token,
                                     .position = position,
                                     .first_page = sequence.first_page,
                                     .length = length});
        keys += position + 1;
      } else {
        prefills_.push_back({row + token, position, sequence.first_page,
                             std::min(kPrefillTileTokens, sequence.new_tokens - token), length});
      }
    }
    row += sequence.new_tokens;
  }
  // Blocks start in order, so the longest go first and the short ones fill the end.
  const auto longer = [](const auto& left, const auto& right) { return left.position > right.position; };
  std::sort(tokens_to_decode_.begin(), tokens_to_decode_.end(), longer);
  std::sort(prefills_.begin(), prefills_.end(), longer);

  decodes_.clear();
  const int64_t share = std::max<int64_t>(kFewestSplitKeys, divide_up(keys, wanted_decodes_));
  int32_t partials = 0;
  for (DecodeWork work : tokens_to_decode_) {
    work.splits = static_cast<int32_t>(std::min<int64_t>(kMaxKeySplits, (work.position + share) / share));
    work.first_partial = partials;
    if (work.splits > 1) partials += work.splits;
    for (; work.split < work.splits; ++work.split) decodes_.push_back(work);
  }
  if (prefills_.empty()) decodes_.resize(shape.token_rows + wanted_decodes_);
}

StepPlan StepPlanner::plan(const Batch& batch, StepShape shape) {
  places_.assign(shape.token_rows, {});
  token_types_.assign(shape.token_rows, 0);
  size_t row = 0;
  for (const BatchSequence& sequence : batch.sequences) {
    const int32_t end = sequence.past_tokens + sequence.new_tokens;
    for (int32_t position = sequence.past_tokens; position < end; ++position, ++row) {
      places_[row] = {batch.tokens[row], position, batch.pages[sequence.first_page + position / page_size_],
                      sequence.first_page};
      token_types_[row] = position >= sequence.second_text ? 1 : 0;
    }
  }
  sampling_ = batch.sampling;
  sampling_.resize(shape.logit_rows, {.slot = -1});
  list_attention_work(batch, shape);

  // The page tables go last, being the only section whose length changes between replays of a graph.
  const StepPlan plan{.shape = shape,
                      .page_shift = std::countr_zero(static_cast<uint32_t>(page_size_)),
                      .places = buffer_.add(places_),
                      .token_types = buffer_.add(token_types_),
                      .sampling = buffer_.add(sampling_),
                      .decodes = buffer_.add(decodes_),
                      .decode_count = static_cast<int32_t>(decodes_.size()),
                      .prefills = buffer_.add(prefills_),
                      .prefill_count = static_cast<int32_t>(prefills_.size()),
                      .pages = buffer_.add(batch.pages)};
  buffer_.send();
  return plan;
}

}  // namespace katydid::cuda
