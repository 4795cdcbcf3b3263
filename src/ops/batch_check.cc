#include "ops/batch_check.h"

#include <algorithm>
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
    for (int32_t page = 0; page < pages; ++page)
      check_range("a page", batch.pages[sequence.first_page + page], 0, kUnbounded);
    check_range("window_pages", sequence.window_pages, capacity.window_pages ? 0 : -1,
                capacity.window_pages ? std::ssize(batch.pages) - pages : -1);
    for (int32_t page = 0; capacity.window_pages && page < pages; ++page)
      check_range("a window's page", batch.pages[sequence.window_pages + page], kFreedPage, kUnbounded);
    check_range("a sequence's group", sequence.group, 0, capacity.attention_groups - 1);
    check_range("a sequence's adapter", sequence.adapter, -1, capacity.adapter_slots - 1);
    check_range("tentative_tokens", sequence.tentative_tokens, 0,
                std::min(sequence.new_tokens - 1, capacity.draft_tokens));
    check_range("kept_tokens", sequence.kept_tokens, 0,
                std::clamp(sequence.past_tokens - 1, 0, capacity.draft_tokens));
    tokens += sequence.new_tokens;
  }
  check_range("the sum of new_tokens", tokens, std::ssize(batch.tokens), std::ssize(batch.tokens));
  for (const int32_t token : batch.tokens) {
    check_range("a token", token, last_token_of(capacity.slots - 1), capacity.vocabulary - 1);
  }
  for (const std::vector<int32_t>* rows : {&batch.gathered_rows, &batch.scattered_rows}) {
    if (!rows->empty()) check_range("the number of rows to copy", std::ssize(*rows), tokens, tokens);
  }
}

void check_states(const Batch& batch, int32_t group) {
  std::vector<int32_t> targets;
  for (const BatchSequence& sequence : batch.sequences) {
    if (sequence.group != group) continue;
    check_range("target_state", sequence.target_state, 0, kUnbounded);
    targets.push_back(sequence.target_state);
  }
  std::ranges::sort(targets);
  if (const auto twice = std::ranges::adjacent_find(targets); twice != targets.end())
    fail("internal error: two sequences write state {}", *twice);
  for (const BatchSequence& sequence : batch.sequences) {
    if (sequence.group != group || sequence.past_tokens == 0) continue;
    if (sequence.source_state == sequence.target_state) continue;
    check_range("source_state", sequence.source_state, 0, kUnbounded);
    if (std::ranges::binary_search(targets, sequence.source_state))
      fail("internal error: one sequence writes state {} while another reads it", sequence.source_state);
  }
}

void check_sampling(const Batch& batch, const Capacity& capacity) {
  check_range("the number of sampling rows", std::ssize(batch.sampling), 0, capacity.logit_rows);
  std::vector<int32_t> draws(capacity.slots);
  std::vector<int32_t> tentative_draws(capacity.slots);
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
    check_range("drafts", row.drafts, 0, row.tentative ? std::min(row.token_row + 1, kMaxDraftTokens) : 0);
    if (row.scored_token < 0) {
      // Tentative draws share one entry, since a real one beside them would change what they read.
      if (!row.tentative || tentative_draws[row.slot]++ == 0)
        check_range("the number of draws for a slot", ++draws[row.slot], 1, 1);
    }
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
  if (setup.penalised || setup.extends) std::ranges::for_each(setup.output_tokens, check_token);
  if (setup.extends) return;
  check_range("the number of edits", std::ssize(setup.edits), 0, kMaxLogitEdits);
  for (const LogitEdit& edit : setup.edits) check_token(edit.token);
  check_range("the number of listed tokens", std::ssize(setup.listed_tokens), 0, kMaxListedTokens);
  std::ranges::for_each(setup.listed_tokens, check_token);
  if (setup.penalised) std::ranges::for_each(setup.prompt_tokens, check_token);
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
  if (capacity.delta_shape) check_delta_shape(*capacity.delta_shape);
  check_range("the capacity in draft tokens", capacity.draft_tokens, 0, kMaxDraftTokens);
  check_range("the number of programs", capacity.programs, 1, kUnbounded);
  check_range("the attention group", capacity.attention_group, 0, capacity.attention_groups - 1);
}

void check_batch(const Batch& batch, const Capacity& capacity) {
  check_sequences(batch, capacity);
  check_range("the program", batch.program, 0, capacity.programs - 1);
  // A drafter's programs need have no recurrent layers.
  if (capacity.delta_shape && batch.program == 0) check_states(batch, capacity.attention_group);
  check_sampling(batch, capacity);
  for (const SamplerSetup& setup : batch.sampler_setups) check_setup(setup, capacity);
}

}  // namespace katydid
