#include "ops/batch_check.h"

#include <bit>
#include <limits>

#include "base/error.h"
#include "ops/op_check.h"

namespace katydid {
namespace {

constexpr int64_t kUnbounded = std::numeric_limits<int32_t>::max();

void check_range(const char* what, int64_t value, int64_t lowest, int64_t highest) {
  if (value < lowest || value > highest) {
    fail("internal error: {} is {}, outside {} to {}", what, value, lowest, highest);
  }
}

void check_sequences(const Batch& batch, const Capacity& capacity) {
  check_range("the number of sequences", std::ssize(batch.sequences), 1, capacity.slots);
  check_range("the number of tokens", std::ssize(batch.tokens), 1, capacity.tokens);
  int64_t tokens = 0;
  for (const BatchSequence& sequence : batch.sequences) {
    check_range("past_tokens", sequence.past_tokens, 0, capacity.context - 1);
    check_range("new_tokens", sequence.new_tokens, 1, capacity.context - sequence.past_tokens);
    const int32_t pages = divide_up(sequence.past_tokens + sequence.new_tokens, capacity.page_size);
    check_range("first_page", sequence.first_page, 0, std::ssize(batch.pages) - pages);
    tokens += sequence.new_tokens;
  }
  check_range("the sum of new_tokens", tokens, std::ssize(batch.tokens), std::ssize(batch.tokens));
  for (const int32_t token : batch.tokens) {
    check_range("a token", token, last_token_of(capacity.slots - 1), capacity.vocabulary - 1);
  }
  for (const int32_t page : batch.pages) check_range("a page", page, 0, kUnbounded);
}

void check_sampling(const Batch& batch, const Capacity& capacity) {
  check_range("the number of sampling rows", std::ssize(batch.sampling), 0, capacity.logit_rows);
  std::vector<int32_t> draws(capacity.slots);
  int32_t previous_row = 0;
  int32_t masks = 0;
  for (const SamplingRow& row : batch.sampling) {
    check_range("token_row", row.token_row, previous_row, std::ssize(batch.tokens) - 1);
    previous_row = row.token_row;
    check_range("a sampling row's slot", row.slot, 0, capacity.slots - 1);
    check_range("scored_token", row.scored_token, -1, capacity.vocabulary - 1);
    check_range("edit_count", row.edit_count, 0, kMaxLogitEdits);
    check_range("top_logprobs", row.top_logprobs, -1, kMaxTopLogprobs);
    check_range("listed_count", row.listed_count, 0, row.top_logprobs < 0 ? 0 : kMaxListedTokens);
    if (row.scored_token < 0) check_range("the number of draws for a slot", ++draws[row.slot], 1, 1);
    if (row.mask < 0) continue;
    check_range("a masked row's scored_token", row.scored_token, -1, -1);
    check_range("a row's mask", row.mask, masks, masks);
    ++masks;
  }
  check_range("the number of masks", batch.masks, masks, masks);
}

void check_setup(const SamplerSetup& setup, const Capacity& capacity) {
  const auto check_token = [&](int32_t token) {
    check_range("a sampler setup's token", token, 0, capacity.vocabulary - 1);
  };
  check_range("a sampler setup's slot", setup.slot, 0, capacity.slots - 1);
  check_range("the number of edits", std::ssize(setup.edits), 0, kMaxLogitEdits);
  for (const LogitEdit& edit : setup.edits) check_token(edit.token);
  check_range("the number of listed tokens", std::ssize(setup.listed_tokens), 0, kMaxListedTokens);
  for (const int32_t token : setup.listed_tokens) check_token(token);
  if (!setup.penalised) return;
  for (const int32_t token : setup.prompt_tokens) check_token(token);
  for (const int32_t token : setup.output_tokens) check_token(token);
}

}  // namespace

void check_capacity(const Capacity& capacity) {
  check_range("the capacity in slots", capacity.slots, 1, capacity.tokens);
  check_range("the capacity in logit rows", capacity.logit_rows, capacity.slots, kUnbounded);
  check_range("the context", capacity.context, 1, kUnbounded);
  check_range("the vocabulary", capacity.vocabulary, 1, kUnbounded);
  if (capacity.page_size <= 0 || !std::has_single_bit(static_cast<uint32_t>(capacity.page_size))) {
    fail("the page size must be a power of two, not {}", capacity.page_size);
  }
  for (const AttentionShape& shape : capacity.attention_shapes) {
    if (shape.head_size < 8 || shape.head_size > 256 || shape.head_size % 8 != 0) {
      fail("the attention head size must be a multiple of 8 and at most 256, not {}", shape.head_size);
    }
    if (shape.float8_cache && shape.head_size % 16 != 0) {
      fail("an FP8 cache needs a head size that is a multiple of 16, not {}", shape.head_size);
    }
    if (shape.query_heads < 1 || shape.key_value_heads < 1 ||
        shape.query_heads % shape.key_value_heads != 0) {
      fail("{} query heads cannot share {} key-value heads evenly", shape.query_heads, shape.key_value_heads);
    }
  }
  if (capacity.latent_shape) check_latent_shape(*capacity.latent_shape);
}

void check_batch(const Batch& batch, const Capacity& capacity) {
  check_sequences(batch, capacity);
  check_sampling(batch, capacity);
  for (const SamplerSetup& setup : batch.sampler_setups) check_setup(setup, capacity);
}

}  // namespace katydid
