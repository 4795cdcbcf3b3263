#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "base/thread_pool.h"
#include "engine/output_worker.h"
#include "engine/scheduler.h"
#include "engine/seam.h"
#include "engine/step_runner.h"

namespace katydid {

double steady_seconds();

// The one thread that owns the scheduler and drives the device. Calls are safe on any thread and but for
// `await_standstill` and `finish` never wait for a step.
class StepLoop {
 public:
  StepLoop(const SchedulerOptions& options, bool overlap, StepRunner& runner, OutputWorker& output);
  ~StepLoop();

  void add(std::shared_ptr<const Job> job);
  void cancel(SequenceId id);
  void clear_prefix_cache();
  void set_pause(Pause pause);
  bool pause_settled() const;
  // For a change of weights, brings the loop to a standstill with nothing cached, until `end_change`.
  // Sequences that have started finish first, or if the loop is paused go back to the queue.
  void begin_change();
  // Throws if the loop has given up.
  void await_standstill();
  void end_change();
  // Ends every request with an error, even while the loop's thread is stuck in a step.
  void give_up(const std::string& reason);
  // Waits for the steps in flight, and runs no more.
  void finish();

  Statistics statistics() const;
  // Why the loop has given up, if it has.
  std::optional<std::string> failure() const;
  // How long work has waited without a step completing.
  double stalled_seconds() const;

 private:
  struct Inbox {
    std::vector<std::shared_ptr<const Job>> jobs;
    std::vector<SequenceId> cancelled;
    bool clear_prefix_cache = false;
  };

  void run();
  // Waits while there is nothing to do. Returns false when it is time to finish.
  bool read_inbox();
  void stand_still();
  void supply_masks(int32_t count);
  void collect_step();
  void note_state();  // under the mutex

  Scheduler scheduler_;
  bool overlap_;
  StepRunner& runner_;
  OutputWorker& output_;
  size_t mask_words_;
  bool draining_ = false;  // for a change of weights
  std::vector<uint32_t> masks_;
  std::optional<ThreadPool> mask_writers_;  // started by the first constraint

  mutable std::mutex mutex_;
  std::condition_variable wake_;
  Inbox inbox_;
  bool finishing_ = false;
  bool change_wanted_ = false;
  bool standing_still_ = false;
  std::condition_variable stood_still_;
  Pause wanted_pause_ = Pause::kNone;
  Pause pause_ = Pause::kNone;  // in force; only the loop's thread writes it
  Statistics statistics_;
  std::optional<double> waiting_since_;  // the later of when work arrived and the last step completed
  std::optional<std::string> failure_;
  std::thread thread_;
};

}  // namespace katydid
