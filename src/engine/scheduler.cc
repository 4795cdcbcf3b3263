#include "engine/scheduler.h"

#include <algorithm>
#include <iterator>
#include <numeric>
#include <utility>

#include "base/error.h"
#include "engine/coming_prefixes.h"
#include "engine/routing.h"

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
      running_in_(options.capacity.attention_groups),
      free_slots_(options.capacity.slots),
      waiting_(options.policy),
      adapters_(options.capacity.adapter_slots),
      forecasts_(options.capacity.attention_groups) {
  for (int32_t group = 0; group < options.capacity.attention_groups; ++group)
    caches_.emplace_back(options.cache);
  KATYDID_CHECK(!options.whole_prompts ||
                (!options.cache.share_prefixes && options.prefill_tokens >= options.capacity.context));
  std::iota(free_slots_.rbegin(), free_slots_.rend(), 0);
  if (options.drafter != nullptr)
    planner_.emplace(*options.drafter, options.capacity.draft_tokens, options.draft_costs);
}

void Scheduler::add(const std::shared_ptr<const Job>& job) {
  KATYDID_CHECK(caches_.front().pages_for(job->final_length) <= options_.cache.pages);
  for (int32_t choice = 0; choice < job->request.n; ++choice) {
    const auto [entry, added] = sequences_.try_emplace(sequence_id(job->id, choice), job, choice);
    KATYDID_CHECK(added);
    waiting_.add(entry->second);
    adapters_.note_arrival(entry->second);
  }
}

void Scheduler::cancel(SequenceId id) {
  const auto entry = sequences_.find(id);
  if (entry == sequences_.end()) return;
  if (entry->second.running()) stop(entry->second);
  waiting_.remove(entry->second);
  adapters_.withdraw(entry->second);
  sequences_.erase(entry);
}

void Scheduler::retract_all() {
  KATYDID_CHECK(in_flight_.empty());
  while (!running_.empty()) preempt(*running_.back());
}

void Scheduler::clear_prefix_cache() {
  for (PagedCache& cache : caches_) cache.evict_idle_pages();
}

bool Scheduler::wants_drafts() {
  if (!planner_) return false;
  decoding_.clear();
  std::ranges::copy_if(running_, std::back_inserter(decoding_),
                       [](const Sequence* sequence) { return sequence->backlog() == 1; });
  return !plan_drafts(decoding_).empty();
}

const Batch* Scheduler::schedule(double now_seconds) {
  KATYDID_CHECK(in_flight_.size() <= 1 && !drafts_in_flight_);
  now_seconds_ = now_seconds;
  batch_.sequences.clear();
  batch_.tokens.clear();
  batch_.pages.clear();
  batch_.sampling.clear();
  batch_.sampler_setups.clear();
  batch_.gathered_rows.clear();
  batch_.scattered_rows.clear();
  batch_.masks = 0;
  masked_.clear();
  granted_.clear();
  decoding_.clear();
  prefilling_.clear();
  for (std::optional<GrowthForecast>& forecast : forecasts_) forecast.reset();

  const bool may_admit = make_room();
  if (planner_ && in_flight_.empty()) add_drafts();
  for (Sequence* sequence : decoding_) advance(*sequence, 1);
  const auto rows = static_cast<int32_t>(batch_.tokens.size());
  schedule_prefill({.tokens = prefill_allowance(rows), .logit_rows = options_.capacity.logit_rows - rows},
                   may_admit);
  if (granted_.empty()) return nullptr;

  if (options_.drafter != nullptr) options_.drafter->accompany(batch_, granted_);
  // Not sooner, as no sequence may use memory in the step in which another writes it.
  for (Sequence* sequence : granted_) {
    cache_of(*sequence).advance(sequence->table(), sequence->space(), sequence->written_tokens(),
                                sequence->computed());
  }
  in_flight_.push_back(std::exchange(expectations_, {}));
  return &batch_;
}

void Scheduler::write_masks(int32_t index, std::span<uint32_t> masks) {
  KATYDID_CHECK(in_flight_.size() == 1);
  const auto [id, first, count] = masked_[index];
  const size_t words = mask_words(options_.capacity.vocabulary);
  masks = masks.subspan(first * words, count * words);
  if (const auto entry = sequences_.find(id); entry != sequences_.end()) {
    entry->second.write_masks(masks);
  } else {
    std::ranges::fill(masks, 0);  // it ended in the step before, and nobody will read this draw
  }
}

bool Scheduler::make_room() {
  bool preempted = false;
  for (size_t index = 0; index < running_.size();) {
    Sequence& sequence = *running_[index];
    PagedCache& cache = cache_of(sequence);
    const int32_t backlog = sequence.backlog();
    const int32_t next = sequence.computed() + 1;
    // The last in rank of its group give way, so the first always gets to finish.
    while (backlog > 0 && sequence.running() &&
           !(cache.grow(sequence.table(), next) && cache.grow_window(sequence.table(), next) == next)) {
      preempt(**std::ranges::find(running_.rbegin(), running_.rend(), sequence.group(), &Sequence::group));
      preempted = true;
    }
    if (!sequence.running()) continue;
    if (backlog > 0) (backlog == 1 ? decoding_ : prefilling_).push_back(&sequence);
    ++index;
  }
  return !preempted;
}

std::vector<Proposal> Scheduler::plan_drafts(std::span<Sequence* const> decoding) {
  const Capacity& capacity = options_.capacity;
  const auto spare =
      static_cast<int32_t>(std::min(capacity.tokens, capacity.logit_rows) - std::ssize(decoding));
  // Drafts must not keep prompts out of every step.
  return planner_->plan(decoding, decoding.size() == sequences_.size() ? spare : spare / 2);
}

// Drafts make do with the memory that is left, and preempt nobody.
void Scheduler::add_drafts() {
  std::vector<Proposal> proposals = plan_drafts(decoding_);
  for (auto& [sequence, wanted, tokens] : proposals) {
    PagedCache& cache = cache_of(*sequence);
    PageTable& table = sequence->table();
    int32_t end = sequence->length() + wanted;
    if (!cache.grow(table, end)) end = static_cast<int32_t>(table.pages.size()) * options_.cache.page_size;
    wanted = cache.grow_window(table, end) - sequence->length();
  }
  options_.drafter->propose(proposals);
  for (auto& [sequence, wanted, tokens] : proposals) {
    const int32_t before = sequence->draft_counts().drafted;
    sequence->set_drafts(std::move(tokens));
    if (!sequence->verifying()) continue;
    drafts_in_flight_ = true;
    ++counters_.verifications;
    counters_.drafted_tokens += sequence->draft_counts().drafted - before;
  }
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
  const std::vector<Sequence*> waiting = waiting_.front(openings > 0 ? openings + kLookAhead : 0, caches_,
                                                        static_cast<int32_t>(running_.size()));
  bool first = true;
  // Returns whether to go on. Never after sharing, which outdates both of the lists being walked.
  const auto serve = [&](Sequence& sequence) {
    const bool too_long = allowance(sequence, budget) < stride(sequence);
    if (std::exchange(first, false) && too_long) schedule_shorter_than(sequence, waiting, budget);
    grant(sequence, budget);
    return !too_long && !budget.spent();
  };

  for (Sequence* sequence : prefilling_) {
    if (!serve(*sequence)) return;
  }
  int32_t deferred = 0;
  for (Sequence* sequence : waiting) {
    if (options_.whole_prompts && allowance(*sequence, budget) < sequence->backlog()) return;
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

int32_t Scheduler::stride(const Sequence& sequence) const {
  const int32_t position = sequence.computed();
  return std::min(sequence.backlog(),
                  caches_[sequence.group()].next_stop(sequence.table(), position) - position);
}

int32_t Scheduler::allowance(const Sequence& sequence, const Budget& budget) const {
  return std::min({stride(sequence), budget.tokens, sequence.scoring() ? budget.logit_rows : budget.tokens});
}

void Scheduler::grant(Sequence& sequence, Budget& budget) {
  const int32_t position = sequence.computed();
  const int32_t count =
      cache_of(sequence).grow_window(sequence.table(), position + allowance(sequence, budget)) - position;
  const size_t rows_before = batch_.sampling.size();
  advance(sequence, count);
  budget.tokens -= count;
  budget.logit_rows -= static_cast<int32_t>(batch_.sampling.size() - rows_before);
}

void Scheduler::advance(Sequence& sequence, int32_t count) {
  const int32_t masks = batch_.masks;
  sequence.advance(count, options_.cache.page_size, batch_, expectations_);
  granted_.push_back(&sequence);
  if (batch_.masks > masks) masked_.push_back({sequence.id(), masks, batch_.masks - masks});
}

Scheduler::Admission Scheduler::admit(Sequence& sequence) {
  if (holding_ && !sequence.ever_started()) return Admission::kDeferred;
  if (free_slots_.empty() || sequence.awaits_draw()) return Admission::kBlocked;
  if (!adapters_.admits(sequence)) return Admission::kDeferred;
  sequence.follow_caches(caches_);
  return caches_.size() > 1 ? admit_to_best_group(sequence) : admit_to_its_group(sequence);
}

bool Scheduler::gains_from_waiting(const Sequence& sequence) const {
  return options_.cache.share_prefixes &&
         next_page_is_coming(sequence, prefilling_, options_.cache.page_size);
}

// Prompts of any group take the same steps, so they add nothing to one group's cost.
Scheduler::Admission Scheduler::admit_to_best_group(Sequence& sequence) {
  const int64_t page_size = options_.cache.page_size;
  const int32_t most_cached = sequence.cached_prefix().pages;
  for (int32_t group = 0; group < std::ssize(caches_); ++group) {
    sequence.place_in(group);
    if (sequence.cached_prefix().pages == most_cached && gains_from_waiting(sequence))
      return Admission::kDeferred;
  }
  // Cached pages are then of use only as far as a snapshot or a window's pages go with them.
  const bool has_side_pools = options_.cache.states > 0 || options_.cache.window_pages > 0;
  std::vector<Destination> groups;
  for (const PagedCache& cache : caches_) {
    const auto group = static_cast<int32_t>(groups.size());
    sequence.place_in(group);
    const int64_t usable = has_side_pools
                               ? std::ssize(cache.match(sequence.space(), sequence.reusable_tokens()).pages)
                               : sequence.cached_prefix().pages;
    const int64_t kept = options_.cache.pages - cache.available_pages() + cache.idle_pages();
    groups.push_back({.cached_tokens = usable * page_size,
                      .sequences = running_in_[group],
                      .kept_tokens = kept * page_size});
  }
  for (const int32_t group : order_of_preference(groups)) {
    sequence.place_in(group);
    if (const Admission admission = admit_to_its_group(sequence); admission != Admission::kBlocked)
      return admission;
  }
  return Admission::kBlocked;
}

Scheduler::Admission Scheduler::admit_to_its_group(Sequence& sequence) {
  if (gains_from_waiting(sequence)) return Admission::kDeferred;
  PagedCache& cache = cache_of(sequence);
  const int32_t page_size = options_.cache.page_size;
  PrefixMatch match = cache.match(sequence.space(), sequence.reusable_tokens());
  if (branch_is_coming(sequence, match, prefilling_, page_size)) return Admission::kDeferred;
  if (!reserve_growth(sequence, match)) return Admission::kBlocked;

  // Pages for the whole prompt are taken now, so that no prefill can run out of room half way. Window pages
  // come as it goes.
  const int32_t cached_tokens = static_cast<int32_t>(match.pages.size()) * page_size;
  PageTable table = cache.take(std::move(match), sequence.job().prompt_length());
  const bool grown =
      cache.grow(table, sequence.length()) && cache.grow_window(table, cached_tokens + 1) > cached_tokens;
  KATYDID_CHECK(grown);
  if (!sequence.ever_started()) {
    counters_.prompt_tokens += sequence.length();
    counters_.cached_tokens += cached_tokens;
  }
  waiting_.remove(sequence);
  sequence.set_adapter_slot(adapters_.take(sequence));
  sequence.start(free_slots_.back(), std::move(table), cached_tokens, now_seconds_, batch_);
  free_slots_.pop_back();
  running_.insert(std::upper_bound(running_.begin(), running_.end(), &sequence, ahead), &sequence);
  ++running_in_[sequence.group()];
  prefilling_.push_back(&sequence);
  return Admission::kStarted;
}

bool Scheduler::reserve_growth(const Sequence& sequence, const PrefixMatch& match) {
  const CacheLayout& layout = options_.cache;
  const PagedCache& cache = cache_of(sequence);
  const auto cached_pages = static_cast<int32_t>(match.pages.size());
  const int32_t pages_left =
      cache.available_pages() - (cache.pages_for(sequence.length()) - cached_pages + match.idle);
  const int32_t window_pages_left = cache.available_window_pages() - match.idle_window_pages;
  if (pages_left < 0 || (layout.window_pages > 0 && window_pages_left <= 0) ||
      (layout.states > 0 && cache.available_states() <= match.idle_states)) {
    return false;
  }
  std::optional<GrowthForecast>& forecast = forecasts_[sequence.group()];
  if (!forecast) {
    forecast.emplace(layout, options_.prefill_tokens);
    for (const Sequence* other : running_) {
      if (other->group() == sequence.group())
        forecast->add(*other, cache.pages_in_common(other->table()), other->backlog());
    }
  }
  forecast->add(sequence, cached_pages - match.idle, sequence.length() - cached_pages * layout.page_size,
                match.held_once);
  if (forecast->fits(pages_left) &&
      (running_in_[sequence.group()] == 0 || forecast->fits_window(window_pages_left)))
    return true;
  forecast->undo();
  return false;
}

void Scheduler::stop(Sequence& sequence) {
  cache_of(sequence).release(sequence.table(), sequence.space(), sequence.written_tokens());
  adapters_.release(sequence.adapter_slot());
  free_slots_.push_back(sequence.stop());
  --running_in_[sequence.group()];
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
  drafts_in_flight_ = false;
  ++counters_.steps;

  std::vector<SequenceUpdate> updates;
  updates.reserve(expectations.size());
  size_t rows = 0;
  for (const auto [id, kind, count] : expectations) {
    const size_t row = std::exchange(rows, rows + count);
    KATYDID_CHECK(rows <= result.chosen.size());
    const auto entry = sequences_.find(id);
    if (entry == sequences_.end()) continue;  // it ended while this step was in flight
    Sequence& sequence = entry->second;
    if (kind == Expectation::Kind::kEnd) {
      updates.push_back(sequence.update(FinishReason::kLength));
    } else if (kind == Expectation::Kind::kPool) {
      updates.push_back(sequence.update(FinishReason::kLength));
      updates.back().pooled = result.delivered.at(row);
    } else if (kind == Expectation::Kind::kDraw) {
      take_draws(sequence, result, row, updates);
    } else if (result.chosen[row].token < 0) {
      updates.push_back(sequence.update(FinishReason::kError));
    } else {
      sequence.take_score(read_row(result, row, sequence.job().request));
      continue;
    }
    if (updates.back().finish_reason != FinishReason::kNone) cancel(id);
  }
  return updates;
}

void Scheduler::take_draws(Sequence& sequence, const StepResult& result, size_t row,
                           std::vector<SequenceUpdate>& updates) {
  const int32_t computed = sequence.computed();
  do {
    const bool failed = result.chosen[row].token < 0 || sequence.failed();
    updates.push_back(failed ? sequence.update(FinishReason::kError)
                             : sequence.take_draw(read_row(result, row++, sequence.job().request)));
    if (!failed) ++counters_.generated_tokens;
  } while (sequence.verifying() && updates.back().finish_reason == FinishReason::kNone);

  if (const int32_t accepted = sequence.computed() - computed; accepted > 0) {
    counters_.accepted_tokens += accepted;
    cache_of(sequence).accept(sequence.table(), sequence.space(), sequence.written_tokens(), accepted);
  }
}

Statistics Scheduler::statistics() const {
  const int64_t page_size = options_.capacity.page_size;
  Statistics statistics = counters_;
  statistics.running = std::ssize(running_);
  statistics.queued = waiting_.size();
  statistics.preempted = waiting_.preempted();
  statistics.queued_tokens = waiting_.prompt_tokens();
  for (const PagedCache& cache : caches_) {
    statistics.used_tokens += (options_.cache.pages - cache.available_pages()) * page_size;
    statistics.evictable_tokens += cache.idle_pages() * page_size;
    statistics.total_tokens += options_.cache.pages * page_size;
  }
  return statistics;
}

void Scheduler::check() const {
  KATYDID_CHECK(std::ssize(running_) + waiting_.size() == std::ssize(sequences_));
  KATYDID_CHECK(std::ssize(running_) + std::ssize(free_slots_) == options_.capacity.slots);
  KATYDID_CHECK(adapters_.users() == std::ranges::count_if(running_, [](const Sequence* sequence) {
                  return sequence->adapter_slot() >= 0;
                }));
  std::vector<std::vector<const PageTable*>> tables(caches_.size());
  for (const Sequence* sequence : running_) tables[sequence->group()].push_back(&sequence->table());
  for (size_t group = 0; group < caches_.size(); ++group) {
    KATYDID_CHECK(std::ssize(tables[group]) == running_in_[group]);
    caches_[group].check(tables[group]);
  }
}

}  // namespace katydid
