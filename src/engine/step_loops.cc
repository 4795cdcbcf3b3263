#include "engine/step_loops.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "engine/ranks/layout.h"
#include "engine/speculation/model_drafter.h"
#include "engine/speculation/ngram_drafter.h"
#include "engine/speculation/settings.h"

namespace katydid {
namespace {

std::unique_ptr<Drafter> make_drafter(const LoadedModel& loaded, StepRunner& runner) {
  const Capacity& capacity = loaded.plan.capacity;
  if (const std::optional<DraftFacts>& draft = loaded.model->facts().draft)
    return make_model_drafter(*draft, capacity, runner);
  return capacity.draft_tokens > 0 ? make_ngram_drafter(capacity.slots) : nullptr;
}

}  // namespace

StepLoops::StepLoops(Ranks& ranks, bool overlap, bool free_drafts, OutputWorker& output) : ranks_(ranks) {
  const LoadedModel& loaded = ranks.first();
  const MemoryPlan& plan = loaded.plan;
  const ModelFacts& facts = loaded.model->facts();
  for (const auto& replica : ranks.replicas()) {
    const SchedulerOptions options{
        .capacity = plan.capacity,
        .cache = plan.cache,
        .prefill_tokens = plan.prefill_tokens,
        .whole_prompts = facts.bidirectional,
        .policy = loaded.options.schedule_policy,
        .row_multiple = plan.row_multiple,
        .drafter = drafters_.emplace_back(make_drafter(loaded, *replica)).get(),
        .draft_costs = free_drafts ? DraftCosts() : draft_costs(facts, loaded.backend->is_gpu(), overlap)};
    loops_.push_back(std::make_unique<StepLoop>(options, overlap, *replica, output));
    if (ranks.replicas().size() > 1) prefixes_.emplace_back(plan.cache_tokens(), plan.cache.page_size);
  }
  if (all_ranks_of(loaded.options) > 1) watchdog_.emplace([this](double seconds) { watch(seconds); });
}

void StepLoops::add(std::shared_ptr<const Job> job) {
  if (loops_.size() == 1) return loops_.front()->add(std::move(job));
  const MemoryPlan& plan = ranks_.first().plan;
  const Request& request = job->request;
  const std::vector<uint64_t> keys = plan.cache.share_prefixes
                                         ? prefixes_.front().keys_of(request.cache_salt, request.prompt)
                                         : std::vector<uint64_t>();
  // Held until the job counts in its loop's statistics, so that a burst spreads.
  const std::lock_guard lock(routing_);
  std::vector<Destination> destinations;
  for (size_t index = 0; index < loops_.size(); ++index) {
    const Statistics now = loops_[index]->statistics();
    // A prompt that is scored is computed whole.
    const int64_t cached = request.prompt_logprobs ? 0 : prefixes_[index].cached_tokens(keys);
    const int64_t needed = now.used_tokens + now.queued_tokens + job->prompt_length() - cached;
    destinations.push_back(
        {.cached_tokens = cached,
         .sequences = now.running + now.queued,
         .prompt_tokens = now.queued_tokens,
         .kept_tokens = now.used_tokens + now.evictable_tokens,
         .full = now.running + now.queued >= plan.capacity.slots || needed > now.total_tokens});
  }
  const int32_t chosen = order_of_preference(destinations).front();
  prefixes_[chosen].note(keys);
  loops_[chosen]->add(std::move(job));
}

void StepLoops::cancel(SequenceId id) {
  for (const auto& loop : loops_) loop->cancel(id);
}

void StepLoops::clear_prefix_cache() {
  forget_prefixes();
  for (const auto& loop : loops_) loop->clear_prefix_cache();
}

void StepLoops::forget_prefixes() {
  const std::lock_guard lock(routing_);
  for (PrefixGuess& prefixes : prefixes_) prefixes.clear();
}

void StepLoops::set_pause(Pause pause) {
  for (const auto& loop : loops_) loop->set_pause(pause);
}

bool StepLoops::pause_settled() const { return std::ranges::all_of(loops_, &StepLoop::pause_settled); }

void StepLoops::change_weights(const std::function<void()>& change) {
  try {
    for (const auto& loop : loops_) loop->begin_change();
    for (const auto& loop : loops_) loop->await_standstill();
    change();
  } catch (const std::exception& error) {
    give_up(error.what());
    throw Error(failure().value_or(error.what()));
  }
  forget_prefixes();
  for (const auto& loop : loops_) loop->end_change();
}

void StepLoops::finish() {
  for (const auto& loop : loops_) loop->finish();
  try {
    if (!failure()) ranks_.dismiss();
  } catch (const std::exception& error) {
    give_up(error.what());
  }
  watchdog_.reset();
}

std::vector<Statistics> StepLoops::statistics() const {
  std::vector<Statistics> all;
  all.reserve(loops_.size());
  for (const auto& loop : loops_) all.push_back(loop->statistics());
  return all;
}

std::optional<std::string> StepLoops::failure() const {
  for (const auto& loop : loops_) {
    if (std::optional<std::string> failure = loop->failure()) return failure;
  }
  return std::nullopt;
}

double StepLoops::stalled_seconds() const {
  double longest = 0;
  for (const auto& loop : loops_) longest = std::max(longest, loop->stalled_seconds());
  return longest;
}

void StepLoops::give_up(const std::string& reason) {
  ranks_.health()->fail(reason);
  for (const auto& loop : loops_) loop->give_up(reason);
}

void StepLoops::watch(double seconds) {
  RankHealth& health = *ranks_.health();
  const double limit = ranks_.first().options.stall_seconds;
  stalled_seconds_ = std::min(stalled_seconds_ + seconds, stalled_seconds());
  if (stalled_seconds_ >= limit)
    health.fail(formatted("no step has completed for {} s (--watchdog-timeout)", limit));
  if (const std::optional<std::string> stopped = failure()) health.fail(*stopped);
  if (const std::optional<std::string> reason = health.failure()) give_up(*reason);
}

Statistics sum_of(const std::vector<Statistics>& replicas) {
  constexpr int64_t Statistics::* kCounts[] = {
      &Statistics::running,       &Statistics::queued,           &Statistics::preempted,
      &Statistics::queued_tokens, &Statistics::used_tokens,      &Statistics::evictable_tokens,
      &Statistics::total_tokens,  &Statistics::prompt_tokens,    &Statistics::cached_tokens,
      &Statistics::preemptions,   &Statistics::generated_tokens, &Statistics::steps,
      &Statistics::verifications, &Statistics::drafted_tokens,   &Statistics::accepted_tokens};
  static_assert(sizeof(Statistics) == std::size(kCounts) * sizeof(int64_t));
  Statistics sum;
  for (const Statistics& replica : replicas) {
    for (const auto count : kCounts) sum.*count += replica.*count;
  }
  return sum;
}

}  // namespace katydid
