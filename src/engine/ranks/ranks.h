#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "engine/loaded_model.h"
#include "engine/ranks/replica.h"
#include "engine/stage_timer.h"
#include "parallel/health.h"

namespace katydid {

class Processes;

// A rank is given up after half of the watchdog's time, which leaves the rest for ending every process.
std::shared_ptr<RankHealth> make_rank_health(const EngineOptions& options);

// The ranks that this process drives, which may be just one. Where there are several processes, the first
// makes the calls below and each of the others makes the same within `follow`.
//
// Every stage ends on all ranks before the next begins, so none takes or frees a device's memory while
// another's step is in flight.
class Ranks {
 public:
  // Opens the devices and finds the files. `wrap` may be empty, and `processes` null.
  Ranks(const EngineOptions& options, const EngineSeam::WrapBackend& wrap, Processes* processes);
  ~Ranks();

  // These two follow, in this order. The first settles the memory plan.
  void load_weights();
  void prepare_steps();

  const LoadedModel& first() const { return *ranks_.front(); }
  const ModelFiles& files() const { return files_; }
  // Those that have a rank here, or in the first process all.
  const std::vector<std::unique_ptr<Replica>>& replicas() const { return replicas_; }
  const std::shared_ptr<RankHealth>& health() const { return health_; }
  StageTimer& timer() { return timer_; }
  int32_t processes() const;
  int32_t machines() const;

  // Checks the checkpoint `name` against the model. Safe while steps run, and throwing harms nothing.
  void prepare_update(const std::string& name);
  // Puts its weights in place. No replica may have a step in flight.
  void apply_update();
  // Lets the other processes unload. No step may be in flight, or come after.
  void dismiss();

  // All that a process other than the first does. Returns once the first has called `release_followers`.
  static void follow(const EngineOptions& options, Processes& processes);
  static void release_followers(Processes& processes);

 private:
  void open_devices(const EngineSeam::WrapBackend& wrap);
  void settle_plan();
  void obey_orders();
  // Runs `work` on a thread for each rank, and waits for the other processes to have done so.
  void stage(const std::function<void(size_t)>& work);

  EngineOptions options_;
  Processes* processes_;
  std::shared_ptr<RankHealth> health_;
  StageTimer timer_;
  int32_t first_rank_ = 0;  // counted through all replicas
  ModelFiles files_;
  std::vector<std::unique_ptr<Communicator>> communicators_;  // by rank, if a replica has several
  std::vector<std::unique_ptr<LoadedModel>> ranks_;
  std::vector<std::unique_ptr<Replica>> replicas_;
  std::vector<std::function<void()>> reloads_;  // by rank, once an update is prepared
};

}  // namespace katydid
