#pragma once

#include <cstdint>
#include <vector>

#include "base/arithmetic.h"

namespace katydid {

inline constexpr int32_t kMaxTopLogprobs = 32;
inline constexpr int32_t kMaxLogitEdits = 1024;
inline constexpr int32_t kMaxListedTokens = 1024;
inline constexpr int32_t kMaxDraftTokens = 15;

// A running request holds a slot, under which the backend remembers the token that it last sampled. Naming
// that token by its slot lets a step be launched before the one before it has been read.
KATYDID_SHARED constexpr int32_t last_token_of(int32_t slot) { return -1 - slot; }
KATYDID_SHARED constexpr int32_t slot_named_by(int32_t negative_token) { return -1 - negative_token; }

// One sequence's share of a step. Its token at position p lives at offset p % page_size of page
// Batch::pages[first_page + p / page_size].
struct BatchSequence {
  int32_t past_tokens = 0;  // already in the cache
  int32_t new_tokens = 0;   // at least one
  int32_t first_page = 0;
  int32_t second_text = INT32_MAX;  // tokens have type 0 before this position, and type 1 from it on

  // Where layers with a window have pages of their own: a second table in Batch::pages, as long as the first.
  // It has kFreedPage for any page that no new token can see. Every sequence of a batch has one, or none has.
  int32_t window_pages = -1;

  // For recurrent layers. The sequence starts from state `source_state`, which is not read if past_tokens is
  // 0, and leaves its state in `target_state`. If they differ the source stays as it was, and so can serve as
  // a snapshot. No other sequence of the batch reads or writes the target.
  int32_t source_state = 0;
  int32_t target_state = 0;
  // This many of the last new tokens are drafts: fewer than new_tokens, and at most Capacity::draft_tokens. A
  // state holds them apart, and whoever starts from it says in `kept_tokens` how many of the first to keep.
  // What follows is as if the others had never been.
  int32_t tentative_tokens = 0;
  int32_t kept_tokens = 0;

  // The attention group that keeps this sequence. Each group numbers its own pages and states from 0.
  int32_t group = 0;
  int32_t adapter = -1;  // when not negative, the adapter slot that AddLowRank uses for its rows
};

inline constexpr int32_t kFreedPage = -1;

// What to do with one row of logits; see Sample.
struct SamplingRow {
  uint64_t seed = 0;
  int32_t token_row = 0;  // the row of Batch::tokens whose logits these are
  int32_t slot = 0;
  int32_t position = 0;       // of the token to be chosen
  int32_t scored_token = -1;  // when not negative, this token is scored and nothing is drawn or remembered
  float temperature = 0;      // 0 is greedy
  int32_t top_k = 0;          // 0 is off
  float top_p = 1;
  float min_p = 0;
  float repetition_penalty = 1;
  float frequency_penalty = 0;
  float presence_penalty = 0;
  int32_t edit_count = 0;     // how many of the slot's LogitEdits apply: none or all
  int32_t top_logprobs = -1;  // -1 asks for no log-probabilities, 0 for the chosen token's alone
  int32_t mask = -1;          // when not negative, which of the step's token masks limits the draw
  int32_t listed_count = 0;   // how many of the slot's listed tokens to score; needs top_logprobs >= 0
  // A tentative row draws as any other but changes nothing in its slot, so a step can verify drafts with
  // several. Its penalties count as output, beside the slot's, the last `drafts` tokens up to token_row.
  int16_t drafts = 0;
  bool tentative = false;

  KATYDID_SHARED bool penalised() const {
    return repetition_penalty != 1 || frequency_penalty != 0 || presence_penalty != 0;
  }
  KATYDID_SHARED bool changes_logits() const { return penalised() || edit_count > 0 || mask >= 0; }
};

// A token mask has a bit for each token, set if it may be drawn: bit token % 32 of word token / 32.
KATYDID_SHARED constexpr int32_t mask_words(int32_t vocabulary) { return (vocabulary + 31) / 32; }
KATYDID_SHARED constexpr bool mask_allows(const uint32_t* mask, int32_t token) {
  return (mask[token / 32] >> (token % 32) & 1U) != 0;
}

// A change to one token's logit, for logit_bias and min_tokens.
struct LogitEdit {
  int32_t token = 0;
  float bias = 0;
  int32_t banned_before = 0;  // the token cannot be chosen at a position below this
};

// Replaces what the sampler holds for a slot. A request with penalties, edits or listed tokens needs one each
// time that it takes a slot; other requests never read that state.
struct SamplerSetup {
  int32_t slot = 0;
  std::vector<LogitEdit> edits;  // at most kMaxLogitEdits, for distinct tokens
  bool penalised = false;        // when false, the two lists are unused
  std::vector<int32_t> prompt_tokens;
  std::vector<int32_t> output_tokens;
  std::vector<int32_t> listed_tokens;  // at most kMaxListedTokens
  // Replaces nothing, but counts output_tokens as further output. The other lists are then unused.
  bool extends = false;
};

// One step's work. Prefill chunks, decoding and draft verification differ only in new_tokens.
struct Batch {
  std::vector<BatchSequence> sequences;
  std::vector<int32_t> tokens;  // the sequences' new tokens, end to end: ids or last_token_of(slot)
  std::vector<int32_t> pages;   // the sequences' page tables, end to end
  // In rising order of token_row. A slot has at most one drawing row, or else only tentative ones.
  std::vector<SamplingRow> sampling;
  std::vector<SamplerSetup> sampler_setups;
  // How many drawing rows have a mask. They number theirs from 0, in order. See Backend::supply_masks.
  int32_t masks = 0;
  int32_t program = 0;  // see Capacity::programs
  // For CopyRows: each has an entry for every token, or is empty and stands for all negative.
  std::vector<int32_t> gathered_rows;
  std::vector<int32_t> scattered_rows;
};

// The rows that a step's tensors have. A backend may pad beyond the batch's own counts, to fit a captured
// graph.
struct StepShape {
  int32_t token_rows = 0;
  int32_t logit_rows = 0;
  int32_t program = 0;  // the batch's
  // Only with several attention groups: the rows for the tokens of the backend's own. It may be 0. The other
  // members are the same on every rank.
  int32_t group_rows = 0;
};

struct ScoredToken {
  int32_t token = 0;
  float logprob = 0;
};

// What Sample or Deliver made of each SamplingRow.
struct StepResult {
  // The log-probability is meaningful only where it was asked for. The token is -1 where the logits held a
  // NaN or positive infinity, or left nothing to choose; the slot then remembers token 0.
  std::vector<ScoredToken> chosen;
  std::vector<std::vector<ScoredToken>> top;  // a list for every row, most likely first, ties by lower id
  // For every row, the log-probabilities of its listed tokens. Empty if no row lists any.
  std::vector<std::vector<float>> listed;
  // The rows that Deliver was given. The other members then mean nothing.
  std::vector<std::vector<float>> delivered;
};

}  // namespace katydid
