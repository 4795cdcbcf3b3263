#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_set>

#include "engine/seam.h"
#include "katydid/engine.h"
#include "server/http.h"
#include "server/metrics.h"
#include "server/protocol.h"
#include "server/workers.h"

namespace katydid::server {

// Takes generating requests of any protocol from their body to their answer. Safe on any thread.
class Dispatcher {
 public:
  Dispatcher(Engine engine, ServingOptions options, std::optional<int64_t> max_queued_requests);
  // No reply may report a disconnect from here on.
  ~Dispatcher();

  // Returns at once. `protocol` must outlive the dispatcher. In an engine with a seed, the draws of a request
  // that brings none follow from `draw_key`, or else from how many calls came before.
  void dispatch(const Protocol& protocol, std::string body, const std::shared_ptr<HttpReply>& reply,
                std::optional<uint64_t> draw_key = std::nullopt);

  // For the routes that generate nothing: runs `task`, which must not throw, on a worker.
  void post(std::function<void()> task) { workers_.post(std::move(task)); }
  // Tries `attempt` every few milliseconds until it returns true, without keeping a worker.
  void poll(std::function<bool()> attempt);

  // Ends, with the finish reason "abort", the requests whose names start with `prefix`.
  void abort(const std::string& prefix);
  void set_pause(Pause pause);
  void clear_prefix_cache() { engine_.clear_prefix_cache(); }
  // Waits until it is done.
  void update_weights(const WeightUpdate& update) { engine_.update_weights(update); }
  void load_adapter(const AdapterSource& source) { engine_.load_adapter(source); }
  void unload_adapter(std::string_view name) { engine_.unload_adapter(name); }

  bool paused() const { return paused_; }
  bool idle() const;
  void fail_all(const Failure& failure);

  const ServingOptions& options() const { return options_; }
  const Engine& engine() const { return engine_; }
  const Metrics& metrics() const { return metrics_; }

 private:
  class Generation;

  const ServingOptions options_;
  const std::optional<int64_t> max_queued_requests_;
  Metrics metrics_;
  mutable std::mutex mutex_;
  std::unordered_set<std::shared_ptr<Generation>> open_;
  std::atomic<bool> paused_ = false;
  std::atomic<uint64_t> dispatched_ = 0;
  Workers workers_;
  Workers compilers_;  // for requests with a new constraint, which would keep a worker for seconds
  Workers poller_{1};
  // Last, because its callbacks use the members above until it is gone.
  Engine engine_;
};

}  // namespace katydid::server
