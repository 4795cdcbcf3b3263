#include "engine/sequence.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/random.h"

namespace katydid {

static_assert(kNoPage == kFreedPage);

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

int32_t Sequence::follow_caches(std::span<const PagedCache> caches, int32_t limit) {
  cached_prefixes_.resize(caches.size());
  int32_t passed = 0;
  for (size_t group = 0; group < caches.size(); ++group)
    passed += caches[group].follow(cached_prefixes_[group], space(), reusable_tokens(), limit - passed);
  group_ = static_cast<int32_t>(std::ranges::max_element(cached_prefixes_, {}, &PrefixCursor::pages) -
                                cached_prefixes_.begin());
  return passed;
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
  computed_ = uncounted_draws_ = 0;
  return std::exchange(slot_, -1);
}

void Sequence::add_tables(int32_t past, int32_t count, int32_t page_size, Batch& batch) const {
  const auto add = [&](const std::vector<int32_t>& pages) {
    const auto first = static_cast<int32_t>(batch.pages.size());
    batch.pages.insert(batch.pages.end(), pages.begin(), pages.begin() + divide_up(past + count, page_size));
    return first;
  };
  batch.sequences.push_back({.past_tokens = past,
                             .new_tokens = count,
                             .first_page = add(table_.pages),
                             .second_text = job_->request.second_text.value_or(INT32_MAX),
                             .window_pages = table_.window.empty() ? -1 : add(table_.window),
                             .source_state = std::max(table_.state.source, 0),
                             .target_state = std::max(table_.state.target, 0),
                             .kept_tokens = table_.state.kept,
                             .group = group_});
}

void Sequence::advance(int32_t count, int32_t page_size, Batch& batch,
                       std::vector<Expectation>& expectations) {
  const std::span<const int32_t> known = tokens();
  const int32_t end = computed_ + count;
  const int32_t row_of_position_zero = static_cast<int32_t>(batch.tokens.size()) - computed_;
  const auto drafts = static_cast<int32_t>(drafts_.size());
  add_tables(computed_, count + drafts, page_size, batch);
  batch.sequences.back().tentative_tokens = drafts;
  batch.sequences.back().adapter = adapter_slot_;
  for (; computed_ < end; ++computed_) {
    batch.tokens.push_back(computed_ < std::ssize(known) ? known[computed_] : last_token_of(slot_));
  }
  batch.tokens.insert(batch.tokens.end(), drafts_.begin(), drafts_.end());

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
  if (wants_tokens()) {
    add_draws(row_of_position_zero + end - 1, batch, expectations);
  } else {
    expectations.push_back({id_, Expectation::Kind::kEnd, 0});
  }
}

void Sequence::add_draws(int32_t first_row, Batch& batch, std::vector<Expectation>& expectations) {
  if (const int32_t uncounted = std::exchange(uncounted_draws_, 0);
      uncounted > 0 && job_->sampling.penalised()) {
    batch.sampler_setups.push_back(
        {.slot = slot_, .output_tokens = {tokens_.end() - uncounted, tokens_.end()}, .extends = true});
  }
  const auto drafts = static_cast<int32_t>(drafts_.size());
  for (int32_t index = 0; index <= drafts; ++index) {
    SamplingRow& row = batch.sampling.emplace_back(job_->sampling);
    row.seed = seed_;
    row.token_row = first_row + index;
    row.slot = slot_;
    row.position = computed_ + index;
    if (job_->grammar) row.mask = batch.masks++;
    row.drafts = static_cast<int16_t>(index);
    row.tentative = verifying();
  }
  expectations.push_back({id_, Expectation::Kind::kDraw, 1 + drafts});
  ++unread_draws_;
}

int32_t Sequence::room_for_drafts() const {
  return length() > job_->prompt_length() ? job_->final_length - length() - 1 : 0;
}

void Sequence::set_drafts(std::vector<int32_t> drafts) {
  drafts_ = std::move(drafts);
  drafts_.erase(std::ranges::find_if(drafts_, [this](int32_t token) { return can_end_with(token); }),
                drafts_.end());
  accepted_drafts_ = 0;
  if (verifying()) ++draft_counts_.verifications;
  draft_counts_.drafted += static_cast<int32_t>(drafts_.size());
}

void Sequence::write_masks(std::span<uint32_t> masks) {
  tokens_.insert(tokens_.end(), drafts_.begin(), drafts_.end());
  try {
    KATYDID_CHECK(unread_draws_ == 1);
    if (!masks_) masks_.emplace(*job_);
    masks_->write(tokens().subspan(job_->prompt_length()), static_cast<int32_t>(drafts_.size()), masks);
  } catch (const std::exception& error) {
    error_ = formatted("{}: {}", job_->request.sampling.constraint->name, error.what());
    std::ranges::fill(masks, 0);
  }
  tokens_.resize(tokens_.size() - drafts_.size());
}

bool Sequence::can_end_with(int32_t token) const {
  return std::ranges::binary_search(job_->stop_tokens, token) ||
         std::ranges::find(job_->end_tokens, token) != job_->end_tokens.end();
}

SequenceUpdate Sequence::take_draw(PositionLogprobs drawn) {
  if (tokens_.empty()) tokens_ = job_->request.prompt;
  tokens_.push_back(drawn.token);
  if (verifying()) ++uncounted_draws_;
  const bool has_draft = accepted_drafts_ < std::ssize(drafts_);
  if (has_draft && drawn.token == drafts_[accepted_drafts_]) {
    ++accepted_drafts_;
    ++draft_counts_.accepted;
    ++computed_;
  } else {
    if (has_draft) ++draft_counts_.rejections;
    drafts_.clear();
    --unread_draws_;
  }

  // A mask offers the tokens that end a reply only where they are to take effect.
  const bool may_end =
      job_->grammar || std::ssize(tokens_) - job_->prompt_length() > job_->request.sampling.min_tokens;
  FinishReason finish_reason = FinishReason::kNone;
  if (may_end && can_end_with(drawn.token)) {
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
          .drafts = draft_counts_,
          .queue_seconds = queue_seconds_.value_or(0)};
}

}  // namespace katydid
