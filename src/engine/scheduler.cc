#include "engine/scheduler.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/error.h"

namespace katydid {
namespace {

constexpr int32_t kLookAhead = WaitingQueue::kLookAhead;

bool ahead(const Sequence* left, const Sequence* right) { return left->rank() < right->rank(); }

PositionLogprobs read_row(const StepResult& result, size_t row, const Request& request) {
  PositionLogprobs position{result.chosen[row].token, result.chosen[row].logprob};
  position.top.reserve(result.top[row].size());
  for (const ScoredToken& scored : result.top[row]) position.top.push_back({scored.token, scored.logprob});
  for (size_t index = 0; !result.listed.empty() && index < result.listed[row].size(); ++index) {
    position.listed.push_back({request.listed_tokens[index], result.listed[row][index]});
  }
  return position;
}

}  // namespace

Scheduler::Scheduler(const SchedulerOptions& options)
    : options_(options),
      cache_(options.pages, options.capacity.page_size, options.prefix_cache),
      free_slots_(options.capacity.slots),
      waiting_(options.policy) {
  KATYDID_CHECK(!options.whole_prompts ||
                (!options.prefix_cache && options.prefill_tokens >= options.capacity.context));
  std::iota(free_slots_.rbegin(), free_slots_.rend(), 0);
}

void Scheduler::add(const std::shared_ptr<const Job>& job) {
  KATYDID_CHECK(cache_.pages_for(job->final_length) <= cache_.total_pages());
  for (int32_t choice = 0; choice < job->request.n; ++choice) {
    const auto [entry, added] = sequences_.try_emplace(sequence_id(job->id, choice), job, choice);
    KATYDID_CHECK(added);
    waiting_.add(entry->second);
  }
}

void Scheduler::cancel(SequenceId id) {
  const auto entry = sequences_.find(id);
  if (entry == sequences_.end()) return;
  if (entry->second.running()) stop(entry->second);
  waiting_.remove(entry->second);
  sequences_.erase(entry);
}

void Scheduler::retract_all() {
  KATYDID_CHECK(in_flight_.empty());
  while (!running_.empty()) preempt(*running_.back());
}

const Batch* Scheduler::schedule(double now_seconds) {
  KATYDID_CHECK(in_flight_.size() <= 1);
  now_seconds_ = now_seconds;
  batch_.sequences.clear();
  batch_.tokens.clear();
  batch_.pages.clear();
  batch_.sampling.clear();
  batch_.sampler_setups.clear();
  batch_.masks = 0;
  masked_.clear();
  granted_.clear();
  prefilling_.clear();
  forecast_.reset();

  const bool may_admit = schedule_decoding();
  const auto decoding = static_cast<int32_t>(granted_.size());
  schedule_prefill(
      {.tokens = prefill_allowance(decoding), .logit_rows = options_.capacity.logit_rows - decoding},
      may_admit);
  if (granted_.empty()) return nullptr;

  // Not sooner, as no sequence may read a page in the step in which another writes it.
  for (Sequence* sequence : granted_) publish(*sequence);
  for (size_t index = 0; std::ssize(masked_) < batch_.masks; ++index) {
    const auto [id, kind] = expectations_[index];
    if (kind == Expectation::Kind::kDraw && sequences_.at(id).job().grammar) masked_.push_back(id);
  }
  in_flight_.push_back(std::exchange(expectations_, {}));
  return &batch_;
}

void Scheduler::write_mask(int32_t index, std::span<uint32_t> mask) {
  KATYDID_CHECK(in_flight_.size() == 1);
  if (const auto entry = sequences_.find(masked_[index]); entry != sequences_.end()) {
    entry->second.write_mask(mask);
  } else {
    std::ranges::fill(mask, 0);  // it ended in the step before, and nobody will read this draw
  }
}

bool Scheduler::schedule_decoding() {
  bool preempted = false;
  for (size_t index = 0; index < running_.size(); ++index) {
    Sequence& sequence = *running_[index];
    if (sequence.backlog() > 1) prefilling_.push_back(&sequence);
    if (sequence.backlog() != 1) continue;
    // The last in rank give way, so the first always gets to finish.
    while (sequence.running() && !cache_.grow(sequence.table(), sequence.length())) {
      preempt(*running_.back());
      preempted = true;
    }
    if (!sequence.running()) break;
    sequence.advance(1, batch_, expectations_);
    granted_.push_back(&sequence);
  }
  return !preempted;
}

int32_t Scheduler::prefill_allowance(int32_t decoding) const {
  const int32_t most = std::min(options_.prefill_tokens, options_.capacity.tokens - decoding);
  // A part-filled tile of rows takes as long as a full one.
  const int32_t excess = decoding > 0 ? (decoding + most) % options_.row_multiple : 0;
  return excess <= most / 2 ? most - excess : most;
}

// In turn, except that a prompt too long for one step shares it with shorter ones.
void Scheduler::schedule_prefill(Budget budget, bool may_admit) {
  if (budget.spent()) return;
  const int32_t openings = may_admit ? std::min(static_cast<int32_t>(free_slots_.size()), budget.tokens) : 0;
  const std::vector<Sequence*> waiting =
      waiting_.front(openings > 0 ? openings + kLookAhead : 0, cache_, static_cast<int32_t>(running_.size()));
  bool first = true;
  // Returns whether to go on. Never after sharing, which outdates both of the lists being walked.
  const auto serve = [&](Sequence& sequence) {
    const bool too_long = budget.allowance(sequence) < sequence.backlog();
    if (std::exchange(first, false) && too_long) schedule_shorter_than(sequence, waiting, budget);
    grant(sequence, budget);
    return !too_long && !budget.spent();
  };

  for (Sequence* sequence : prefilling_) {
    if (!serve(*sequence)) return;
  }
  int32_t deferred = 0;
  for (Sequence* sequence : waiting) {
    if (options_.whole_prompts && budget.allowance(*sequence) < sequence->backlog()) return;
    const Admission admission = admit(*sequence);
    if (admission == Admission::kDeferred) {
      if (++deferred == kLookAhead) return;
    } else if (admission == Admission::kBlocked || !serve(*sequence)) {
      return;
    }
  }
}

// Spends up to half of the budget, on the shortest first.
void Scheduler::schedule_shorter_than(const Sequence& longer, std::span<Sequence* const> waiting,
                                      Budget& budget) {
  std::vector<std::pair<int32_t, SequenceId>> candidates;
  const auto consider = [&](const Sequence& sequence, int32_t backlog) {
    if (sequence.job().request.priority < longer.job().request.priority) return;
    if (backlog < longer.backlog()) candidates.emplace_back(backlog, sequence.id());
  };
  for (const Sequence* sequence : prefilling_) consider(*sequence, sequence->backlog());
  for (const Sequence* sequence : waiting.first(std::min<size_t>(waiting.size(), kLookAhead))) {
    if (sequence->running()) continue;  // since the list was made
    consider(*sequence, sequence->length() - sequence->cached_prefix().pages * options_.capacity.page_size);
  }
  std::sort(candidates.begin(), candidates.end());

  const Budget half{budget.tokens / 2, budget.logit_rows / 2};
  Budget left = half;
  for (const auto& [backlog, id] : candidates) {
    if (left.spent()) break;
    Sequence& sequence = sequences_.at(id);
    if (sequence.running() || admit(sequence) == Admission::kStarted) grant(sequence, left);
  }
  budget.tokens -= half.tokens - left.tokens;
  budget.logit_rows -= half.logit_rows - left.logit_rows;
}

int32_t Scheduler::Budget::allowance(const Sequence& sequence) const {
  return std::min({sequence.backlog(), tokens, sequence.scoring() ? logit_rows : tokens});
}

void Scheduler::grant(Sequence& sequence, Budget& budget) {
  const int32_t count = budget.allowance(sequence);
  const size_t rows_before = batch_.sampling.size();
  sequence.advance(count, batch_, expectations_);
  granted_.push_back(&sequence);
  budget.tokens -= count;
  budget.logit_rows -= static_cast<int32_t>(batch_.sampling.size() - rows_before);
}

Scheduler::Admission Scheduler::admit(Sequence& sequence) {
  if (holding_ && !sequence.ever_started()) return Admission::kDeferred;
  if (free_slots_.empty() || sequence.awaits_draw()) return Admission::kBlocked;
  sequence.follow_cache(cache_);
  if (next_page_is_coming(sequence)) return Admission::kDeferred;

  PrefixMatch match = cache_.match(sequence.space(), sequence.reusable_tokens());
  const auto cached_pages = static_cast<int32_t>(match.pages.size());
  const int32_t cached_tokens = cached_pages * options_.capacity.page_size;
  const int32_t needed = cache_.pages_for(sequence.length()) - cached_pages + match.idle;
  if (!reserve_growth(sequence, cached_tokens, needed)) return Admission::kBlocked;

  // Pages for the whole prompt are taken now, so that no prefill can run out of room half way.
  PageTable table = cache_.take(std::move(match));
  const bool grown = cache_.grow(table, sequence.length());
  KATYDID_CHECK(grown);
  if (!sequence.ever_started()) {
    counters_.prompt_tokens += sequence.length();
    counters_.cached_tokens += cached_tokens;
  }
  waiting_.remove(sequence);
  sequence.start(free_slots_.back(), std::move(table), cached_tokens, now_seconds_, batch_);
  free_slots_.pop_back();
  running_.insert(std::upper_bound(running_.begin(), running_.end(), &sequence, ahead), &sequence);
  prefilling_.push_back(&sequence);
  return Admission::kStarted;
}

// Whether a running prompt is about to compute the first page that the cache lacks for this sequence.
bool Scheduler::next_page_is_coming(const Sequence& sequence) const {
  const PrefixCursor& cached = sequence.cached_prefix();
  const size_t page_size = options_.capacity.page_size;
  const size_t begin = cached.pages * page_size;
  if (!options_.prefix_cache || sequence.reusable_tokens().size() < begin + page_size) return false;
  const std::span<const int32_t> wanted = sequence.tokens().subspan(begin, page_size);
  return std::any_of(prefilling_.begin(), prefilling_.end(), [&](const Sequence* other) {
    const PageTable& table = other->table();
    return table.shared == cached.pages && other->tokens().size() >= begin + page_size &&
           (begin == 0 ? other->space() == sequence.space()
                       : table.pages[table.shared - 1] == cached.last_page) &&
           std::equal(wanted.begin(), wanted.end(), other->tokens().subspan(begin).begin());
  });
}

bool Scheduler::reserve_growth(const Sequence& sequence, int32_t cached_tokens, int32_t pages) {
  if (pages > cache_.available_pages()) return false;
  if (!forecast_) {
    forecast_.emplace(options_.pages, options_.capacity.page_size, options_.prefill_tokens);
    for (const Sequence* other : running_) forecast_->add(*other, other->cached_tokens(), other->backlog());
  }
  forecast_->add(sequence, cached_tokens, sequence.length() - cached_tokens);
  if (forecast_->fits(cache_.available_pages() - pages)) return true;
  forecast_->undo();
  return false;
}

void Scheduler::publish(Sequence& sequence) {
  cache_.publish(sequence.table(), sequence.space(), sequence.written_tokens());
}

void Scheduler::stop(Sequence& sequence) {
  publish(sequence);
  cache_.release(sequence.table());
  free_slots_.push_back(sequence.stop());
  running_.erase(std::lower_bound(running_.begin(), running_.end(), &sequence, ahead));
}

void Scheduler::preempt(Sequence& sequence) {
  // One that only awaits its last token loses nothing.
  if (sequence.backlog() > 0) {
    ++counters_.preemptions;
    sequence.count_preemption();
  }
  stop(sequence);
  waiting_.add(sequence);
}

std::vector<SequenceUpdate> Scheduler::complete(const StepResult& result) {
  KATYDID_CHECK(!in_flight_.empty() && result.top.size() == result.chosen.size());
  const std::vector<Expectation> expectations = std::move(in_flight_.front());
  in_flight_.pop_front();
  ++counters_.steps;

  std::vector<SequenceUpdate> updates;
  updates.reserve(expectations.size());
  size_t rows = 0;
  for (const auto [id, kind] : expectations) {
    const size_t row = kind == Expectation::Kind::kEnd ? rows : rows++;
    KATYDID_CHECK(rows <= result.chosen.size());
    const auto entry = sequences_.find(id);
    if (entry == sequences_.end()) continue;  // it ended while this step was in flight
    Sequence& sequence = entry->second;
    if (kind == Expectation::Kind::kEnd) {
      updates.push_back(sequence.update(FinishReason::kLength));
    } else if (kind == Expectation::Kind::kPool) {
      updates.push_back(sequence.update(FinishReason::kLength));
      updates.back().pooled = result.delivered.at(row);
    } else if (result.chosen[row].token < 0 || sequence.failed()) {
      updates.push_back(sequence.update(FinishReason::kError));
    } else if (kind == Expectation::Kind::kDraw) {
      updates.push_back(sequence.take_draw(read_row(result, row, sequence.job().request)));
    } else {
      sequence.take_score(read_row(result, row, sequence.job().request));
      continue;
    }
    if (updates.back().finish_reason != FinishReason::kNone) cancel(id);
  }
  return updates;
}

Statistics Scheduler::statistics() const {
  const int64_t page_size = options_.capacity.page_size;
  Statistics statistics = counters_;
  statistics.running = std::ssize(running_);
  statistics.queued = waiting_.size();
  statistics.preempted = waiting_.preempted();
  statistics.queued_tokens = waiting_.prompt_tokens();
  statistics.used_tokens = (cache_.total_pages() - cache_.available_pages()) * page_size;
  statistics.evictable_tokens = cache_.idle_pages() * page_size;
  statistics.total_tokens = cache_.total_pages() * page_size;
  return statistics;
}

void Scheduler::check() const {
  KATYDID_CHECK(std::ssize(running_) + waiting_.size() == std::ssize(sequences_));
  KATYDID_CHECK(std::ssize(running_) + std::ssize(free_slots_) == options_.capacity.slots);
  std::vector<const PageTable*> tables;
  tables.reserve(running_.size());
  for (const Sequence* sequence : running_) tables.push_back(&sequence->table());
  cache_.check(tables);
}

}  // namespace katydid
