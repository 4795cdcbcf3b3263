#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "cache/paged_cache.h"
#include "engine/adapters/adapter_table.h"
#include "engine/growth_forecast.h"
#include "engine/sequence.h"
#include "engine/speculation/draft_planner.h"
#include "engine/waiting_queue.h"
#include "ops/backend.h"

namespace katydid {

struct SchedulerOptions {
  Capacity capacity;
  CacheLayout cache;           // of each attention group
  int32_t prefill_tokens = 0;  // in one step, beside the tokens being decoded
  // Each prompt goes through in one step, and so is never preempted. It must fit, and nothing may be cached.
  bool whole_prompts = false;
  SchedulePolicy policy = SchedulePolicy::kLongestPrefix;
  // A step that decodes, and has more prompt tokens than fit, has a multiple of this many tokens in all.
  int32_t row_multiple = 1;
  Drafter* drafter = nullptr;  // optional; outlives the scheduler
  DraftCosts draft_costs;
};

// Decides what each step does. It has no device, clock or thread: jobs and results go in, batches come out.
//
// Its books describe the device as it will be once every batch handed out has run. Since batches run in
// order, a page or a slot can be given away while a step that uses it is still in flight, and a page can be
// shared as soon as the batch that writes it has been made.
//
// Attention groups share the slots and the steps, but each has a cache of its own. A sequence is placed in
// one each time that it starts.
class Scheduler {
 public:
  explicit Scheduler(const SchedulerOptions& options);

  // The job must fit in the cache, and its id must be new.
  void add(const std::shared_ptr<const Job>& job);
  // Drops a sequence without an update. Does nothing for one that has ended.
  void cancel(SequenceId id);
  // Returns every running sequence to the queue. No step may be in flight.
  void retract_all();
  // While this is set, no sequence starts for the first time.
  void hold_new_sequences(bool hold) { holding_ = hold; }
  void clear_prefix_cache();

  // Whether drafts would pay in the next step. It can have them only if no step is in flight.
  bool wants_drafts();
  // The next step, which the caller must run; it is good until the next call. Null when nothing can be done
  // before a step in flight completes or a job arrives. One step may be in flight at the call, unless that
  // has drafts.
  const Batch* schedule(double now_seconds);
  // To be carried out before that step is launched.
  std::vector<AdapterMove> take_adapter_moves() { return adapters_.take_moves(); }
  bool drafts_in_flight() const { return drafts_in_flight_; }
  // How many sequences of the last batch have masks.
  int32_t masked_sequences() const { return static_cast<int32_t>(masked_.size()); }
  // Writes one of those sequences' share of all the masks, once every earlier step has completed. Different
  // shares may be written on different threads at once.
  void write_masks(int32_t index, std::span<uint32_t> masks);
  // Takes the result of the oldest step in flight.
  std::vector<SequenceUpdate> complete(const StepResult& result);

  int32_t steps_in_flight() const { return static_cast<int32_t>(in_flight_.size()); }
  bool idle() const { return sequences_.empty() && in_flight_.empty(); }
  // Its generated_tokens include any drawn past a stop string, since those are found elsewhere.
  Statistics statistics() const;
  // Throws unless every page and slot is accounted for. Visits them all.
  void check() const;

 private:
  // What a step still has room for.
  struct Budget {
    int32_t tokens = 0;
    int32_t logit_rows = 0;

    bool spent() const { return tokens == 0 || logit_rows == 0; }
  };

  struct Masked {
    SequenceId id = 0;
    int32_t first = 0;
    int32_t count = 0;
  };

  enum class Admission : uint8_t {
    kStarted,
    kDeferred,  // it will gain from waiting a step, or its adapter has no slot, and others may pass
    kBlocked,   // there is no room, and nobody may pass lest it never get any
  };

  PagedCache& cache_of(const Sequence& sequence) { return caches_[sequence.group()]; }

  // Sorts the running sequences into those that decode and those that do more, and sees that each has room
  // for a token. Returns false if it had to preempt.
  bool make_room();
  std::vector<Proposal> plan_drafts(std::span<Sequence* const> decoding);
  void add_drafts();
  int32_t prefill_allowance(int32_t decoding) const;
  void schedule_prefill(Budget budget, bool may_admit);
  void schedule_shorter_than(const Sequence& longer, std::span<Sequence* const> waiting, Budget& budget);
  // How much of its backlog a sequence would put in one step, and how much of that fits.
  int32_t stride(const Sequence& sequence) const;
  int32_t allowance(const Sequence& sequence, const Budget& budget) const;
  void grant(Sequence& sequence, Budget& budget);
  void advance(Sequence& sequence, int32_t count);

  Admission admit(Sequence& sequence);
  Admission admit_to_best_group(Sequence& sequence);
  Admission admit_to_its_group(Sequence& sequence);
  bool gains_from_waiting(const Sequence& sequence) const;
  // Counts it in the forecast, if there is room for it now and for everybody's growth later.
  bool reserve_growth(const Sequence& sequence, const PrefixMatch& match);
  // Takes back a running sequence's pages and slot.
  void stop(Sequence& sequence);
  // Returns it to the queue.
  void preempt(Sequence& sequence);
  void take_draws(Sequence& sequence, const StepResult& result, size_t row,
                  std::vector<SequenceUpdate>& updates);

  SchedulerOptions options_;
  std::vector<PagedCache> caches_;   // by attention group
  std::vector<int32_t> running_in_;  // likewise
  std::vector<int32_t> free_slots_;
  std::unordered_map<SequenceId, Sequence> sequences_;
  std::vector<Sequence*> running_;  // in order of rank
  WaitingQueue waiting_;
  AdapterTable adapters_;
  std::optional<DraftPlanner> planner_;
  std::deque<std::vector<Expectation>> in_flight_;
  bool drafts_in_flight_ = false;
  Statistics counters_;
  bool holding_ = false;

  // Of the step being made.
  Batch batch_;
  std::vector<Expectation> expectations_;
  std::vector<Masked> masked_;
  std::vector<Sequence*> granted_;  // in the order of the batch
  std::vector<Sequence*> decoding_;
  std::vector<Sequence*> prefilling_;  // the running sequences that have more to do than decode
  std::vector<std::optional<GrowthForecast>> forecasts_;  // by group, made when first needed
  double now_seconds_ = 0;
};

}  // namespace katydid
