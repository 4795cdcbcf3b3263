#include "engine/sequence.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/random.h"

namespace katydid {

Sequence::Sequence(std::shared_ptr<const Job> job, int32_t choice)
    : job_(std::move(job)),
      id_(sequence_id(job_->id, choice)),
      seed_(choice == 0 ? job_->sampling.seed : random_bits(job_->sampling.seed, choice)),
      scored_(job_->request.prompt_logprobs ? 0 : job_->prompt_length() - 1) {}

int32_t Sequence::backlog() const {
  // The last token of a reply is never put through the model.
  return wants_tokens() && length() == job_->final_length ? 0 : length() - computed_;
}

std::span<const int32_t> Sequence::written_tokens() const {
  return tokens().first(std::min<size_t>(computed_, tokens().size()));
}

std::span<const int32_t> Sequence::reusable_tokens() const {
  return tokens().first(scoring() ? scored_ : tokens().size() - 1);
}

void Sequence::start(int32_t slot, PageTable table, int32_t cached_tokens, double now_seconds, Batch& batch) {
  slot_ = slot;
  table_ = std::move(table);
  computed_ = cached_tokens;
  if (!ever_started()) {
    cached_tokens_ = cached_tokens;
    queue_seconds_ = now_seconds - job_->arrival_seconds;
  }

  const bool penalised = job_->sampling.penalised();
  if (!penalised && job_->edits.empty() && job_->request.listed_tokens.empty()) return;
  SamplerSetup setup{.slot = slot,
                     .edits = job_->edits,
                     .penalised = penalised,
                     .listed_tokens = job_->request.listed_tokens};
  if (penalised) {
    setup.prompt_tokens = job_->request.prompt;
    setup.output_tokens.assign(tokens().begin() + job_->prompt_length(), tokens().end());
  }
  batch.sampler_setups.push_back(std::move(setup));
}

int32_t Sequence::stop() {
  computed_ = 0;
  return std::exchange(slot_, -1);
}

void Sequence::advance(int32_t count, Batch& batch, std::vector<Expectation>& expectations) {
  const std::span<const int32_t> known = tokens();
  const int32_t end = computed_ + count;
  const int32_t row_of_position_zero = static_cast<int32_t>(batch.tokens.size()) - computed_;
  batch.sequences.push_back({computed_, count, static_cast<int32_t>(batch.pages.size()),
                             job_->request.second_text.value_or(INT32_MAX)});
  batch.pages.insert(batch.pages.end(), table_.pages.begin(), table_.pages.end());
  for (; computed_ < end; ++computed_) {
    batch.tokens.push_back(computed_ < std::ssize(known) ? known[computed_] : last_token_of(slot_));
  }

  for (; scoring() && scored_ < end; ++scored_) {
    batch.sampling.push_back({.token_row = row_of_position_zero + scored_,
                              .slot = slot_,
                              .position = scored_ + 1,
                              .scored_token = known[scored_ + 1],
                              .top_logprobs = job_->request.prompt_logprobs.value_or(0),
                              .listed_count = static_cast<int32_t>(job_->request.listed_tokens.size())});
    expectations.push_back({id_, Expectation::Kind::kScore});
  }
  if (end < length()) return;
  if (job_->request.pool) {
    batch.sampling.push_back({.token_row = row_of_position_zero + end - 1, .slot = slot_, .position = end});
    expectations.push_back({id_, Expectation::Kind::kPool});
    return;
  }
  if (!wants_tokens()) {
    expectations.push_back({id_, Expectation::Kind::kEnd});
    return;
  }
  SamplingRow& row = batch.sampling.emplace_back(job_->sampling);
  row.seed = seed_;
  row.token_row = row_of_position_zero + end - 1;
  row.slot = slot_;
  row.position = end;
  if (job_->grammar) row.mask = batch.masks++;
  expectations.push_back({id_, Expectation::Kind::kDraw});
  ++unread_draws_;
}

void Sequence::write_mask(std::span<uint32_t> mask) {
  const std::span<const int32_t> reply = tokens().subspan(job_->prompt_length());
  bool complete = false;
  try {
    KATYDID_CHECK(unread_draws_ == 1);
    if (!grammar_state_) grammar_state_ = job_->grammar->start();
    complete = grammar_state_->allow_next(reply, mask);
  } catch (const std::exception& error) {
    error_ = formatted("{}: {}", job_->request.sampling.constraint->name, error.what());
    std::ranges::fill(mask, 0);
    return;
  }

  const auto allow = [&](int32_t token) { mask[token / 32] |= 1U << (token % 32); };
  const auto leaves_nothing = [&] {
    return std::ranges::all_of(mask, [](uint32_t word) { return word == 0; });
  };
  // A stop token that the grammar takes as text ends the reply there, as a stop string would.
  std::vector<int32_t> stops;
  for (const int32_t token : job_->stop_tokens) {
    if (token < 0 || token / 32 >= std::ssize(mask)) continue;
    if (complete || mask_allows(mask.data(), token)) stops.push_back(token);
    mask[token / 32] &= ~(1U << (token % 32));
  }
  if (std::ssize(reply) >= job_->request.sampling.min_tokens || leaves_nothing())
    std::ranges::for_each(stops, allow);
  if (complete && leaves_nothing()) std::ranges::for_each(job_->end_tokens, allow);
}

bool Sequence::ends_with(int32_t token) const {
  const bool is_stop = std::binary_search(job_->stop_tokens.begin(), job_->stop_tokens.end(), token);
  // A mask offers these only where they are to take effect.
  if (job_->grammar) return is_stop || std::ranges::find(job_->end_tokens, token) != job_->end_tokens.end();
  return is_stop && std::ssize(tokens_) - job_->prompt_length() > job_->request.sampling.min_tokens;
}

SequenceUpdate Sequence::take_draw(PositionLogprobs drawn) {
  if (tokens_.empty()) tokens_ = job_->request.prompt;
  tokens_.push_back(drawn.token);
  --unread_draws_;

  FinishReason finish_reason = FinishReason::kNone;
  if (ends_with(drawn.token)) {
    finish_reason = FinishReason::kStop;
  } else if (std::ssize(tokens_) == job_->final_length) {
    finish_reason = FinishReason::kLength;
  }
  SequenceUpdate result = update(finish_reason);
  result.drawn = std::move(drawn);
  return result;
}

SequenceUpdate Sequence::update(FinishReason finish_reason) {
  return {.id = id_,
          .prompt_logprobs = std::exchange(prompt_logprobs_, {}),
          .finish_reason = finish_reason,
          .error = error_,
          .cached_tokens = cached_tokens_,
          .preemptions = preemptions_,
          .queue_seconds = queue_seconds_.value_or(0)};
}

}  // namespace katydid
