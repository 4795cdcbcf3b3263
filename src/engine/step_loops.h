#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "engine/ranks/ranks.h"
#include "engine/routing.h"
#include "engine/step_loop.h"
#include "parallel/ticker.h"

namespace katydid {

// A StepLoop for each replica, behind the calls of one. With several ranks it also keeps watch, since they
// cannot recover from a stall and the thread that is stuck may be a loop's own.
class StepLoops {
 public:
  // With `free_drafts`, drafts are as long as they can be.
  StepLoops(Ranks& ranks, bool overlap, bool free_drafts, OutputWorker& output);

  void add(std::shared_ptr<const Job> job);
  void cancel(SequenceId id);
  void clear_prefix_cache();
  void set_pause(Pause pause);
  bool pause_settled() const;
  // Runs `change` once no replica has anything running or cached. Should it throw, all give up. One call at a
  // time.
  void change_weights(const std::function<void()>& change);
  // Waits for the steps in flight, and dismisses the other processes.
  void finish();

  std::vector<Statistics> statistics() const;  // by replica
  std::optional<std::string> failure() const;
  double stalled_seconds() const;

 private:
  void give_up(const std::string& reason);
  void forget_prefixes();
  void watch(double seconds);

  Ranks& ranks_;
  std::vector<std::unique_ptr<Drafter>> drafters_;
  std::vector<std::unique_ptr<StepLoop>> loops_;
  std::mutex routing_;
  std::vector<PrefixGuess> prefixes_;  // by replica, if there are several
  double stalled_seconds_ = 0;         // as the watchdog counts
  std::optional<Ticker> watchdog_;
};

// Of all the replicas together.
Statistics sum_of(const std::vector<Statistics>& replicas);

}  // namespace katydid
