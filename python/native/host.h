#pragma once

#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include "python/native/call.h"
#include "server/protocol.h"

namespace katydid::server {
class Dispatcher;
}

namespace katydid::python {

// An engine behind the server's dispatcher, which a thread of its own loads and later destroys. No method
// waits for the engine and no thread here touches Python. So Python does all its waiting itself, where it has
// released the GIL, sees signals, and can exit under a daemon thread.
class Host {
 public:
  enum class Phase : uint8_t { kLoading, kServing, kStopped };

  // The number that rings for a change of phase.
  static constexpr uint64_t kPhaseNumber = 0;

  // The thread keeps the host until it has stopped.
  static std::shared_ptr<Host> start(EngineOptions engine, server::ServingOptions serving);

  Doorbell& doorbell() { return *doorbell_; }
  Phase phase();
  // Why loading failed, or empty.
  std::string failure();

  // Starts a request for each of `bodies`. Null unless the host is serving.
  std::shared_ptr<Call> open(const server::Protocol& protocol, std::vector<std::string> bodies,
                             uint64_t number);
  void hang_up(Call& call);
  // Calls off the loading, or fails the open requests and frees the engine.
  void stop();

 private:
  void run(const EngineOptions& engine, const server::ServingOptions& serving);
  void serve(server::Dispatcher& dispatcher);

  const std::shared_ptr<Doorbell> doorbell_ = std::make_shared<Doorbell>();
  std::mutex mutex_;
  std::stop_source stopping_;
  std::condition_variable stop_asked_;
  Phase phase_ = Phase::kLoading;
  std::string failure_;
  server::Dispatcher* dispatcher_ = nullptr;  // only while it may be called
};

}  // namespace katydid::python
