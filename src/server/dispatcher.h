#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_set>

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

  // Returns at once. `protocol` must outlive the dispatcher.
  void dispatch(const Protocol& protocol, std::string body, const std::shared_ptr<HttpReply>& reply);

  bool idle() const;
  void fail_all(const Failure& failure);

  const Engine& engine() const { return engine_; }
  const Metrics& metrics() const { return metrics_; }

 private:
  class Generation;

  const ServingOptions options_;
  const std::optional<int64_t> max_queued_requests_;
  Metrics metrics_;
  mutable std::mutex mutex_;
  std::unordered_set<std::shared_ptr<Generation>> open_;
  Workers workers_;
  // Last, because its callbacks use the members above until it is gone.
  Engine engine_;
};

}  // namespace katydid::server
