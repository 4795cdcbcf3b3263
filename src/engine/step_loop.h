#pragma once

#include <condition_variable>
#include <functional>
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

namespace katydid {

double steady_seconds();

// The one thread that owns the scheduler and drives the device. Calls are safe on any thread and but for
// `change_weights` never wait for a step.
class StepLoop {
 public:
  StepLoop(const SchedulerOptions& options, bool overlap, Backend& backend, Forward forward,
           OutputWorker& output);
  ~StepLoop();

  void add(std::shared_ptr<const Job> job);
  void cancel(SequenceId id);
  void clear_prefix_cache();
  void set_pause(Pause pause);
  bool pause_settled() const;
  // Runs `change` on the loop's thread with nothing cached, and waits for it. Sequences that have started
  // finish first, or if the loop is paused go back to the queue. Should it throw, the loop gives up. One call
  // at a time.
  void change_weights(std::function<void()> change);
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
  void run_weight_change();
  void supply_masks(int32_t count);
  void collect_step();
  void note_state();  // under the mutex

  Scheduler scheduler_;
  bool overlap_;
  Backend& backend_;
  Forward forward_;
  OutputWorker& output_;
  size_t mask_words_;
  bool draining_ = false;  // for a change of weights
  std::vector<uint32_t> masks_;
  std::optional<ThreadPool> mask_writers_;  // started by the first constraint

  mutable std::mutex mutex_;
  std::condition_variable wake_;
  Inbox inbox_;
  bool finishing_ = false;
  std::function<void()> weight_change_;  // set from when it is asked for until it is done
  std::condition_variable weights_changed_;
  bool changing_weights_ = false;
  Pause wanted_pause_ = Pause::kNone;
  Pause pause_ = Pause::kNone;  // in force; only the loop's thread writes it
  Statistics statistics_;
  std::optional<double> waiting_since_;  // the later of when work arrived and the last step completed
  std::optional<std::string> failure_;
  std::thread thread_;
};

}  // namespace katydid
