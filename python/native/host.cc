#include "python/native/host.h"

#include <pthread.h>

#include <csignal>
#include <thread>
#include <utility>

#include "base/interruption.h"
#include "server/dispatcher.h"

namespace katydid::python {
namespace {

// For this thread and all that it starts, so that signals go to Python's threads and wake them.
void block_signals() {
  sigset_t signals;
  sigfillset(&signals);
  for (const int fault : {SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGTRAP}) sigdelset(&signals, fault);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
}

}  // namespace

std::shared_ptr<Host> Host::start(EngineOptions engine, server::ServingOptions serving) {
  auto host = std::make_shared<Host>();
  std::thread(&Host::run, host, std::move(engine), std::move(serving)).detach();
  return host;
}

void Host::run(const EngineOptions& engine, const server::ServingOptions& serving) {
  block_signals();
  interruption = stopping_.get_token();
  std::string failure;
  try {
    server::Dispatcher dispatcher(Engine(engine), serving, std::nullopt);
    serve(dispatcher);
  } catch (const std::bad_alloc&) {
    failure = "out of memory";
  } catch (const std::exception& error) {
    failure = error.what();
  }
  const std::lock_guard lock(mutex_);
  failure_ = std::move(failure);
  phase_ = Phase::kStopped;
  doorbell_->ring(kPhaseNumber);
}

void Host::serve(server::Dispatcher& dispatcher) {
  std::unique_lock lock(mutex_);
  dispatcher_ = &dispatcher;
  phase_ = Phase::kServing;
  doorbell_->ring(kPhaseNumber);
  stop_asked_.wait(lock, [this] { return stopping_.stop_requested(); });
  dispatcher_ = nullptr;
  lock.unlock();
  dispatcher.fail_all({503, "the engine has been shut down"});
}

Host::Phase Host::phase() {
  const std::lock_guard lock(mutex_);
  return phase_;
}

std::string Host::failure() {
  const std::lock_guard lock(mutex_);
  return failure_;
}

std::shared_ptr<Call> Host::open(const server::Protocol& protocol, std::vector<std::string> bodies,
                                 uint64_t number) {
  const std::lock_guard lock(mutex_);
  if (dispatcher_ == nullptr || stopping_.stop_requested()) return nullptr;
  auto call = std::make_shared<Call>(doorbell_, number);
  for (size_t index = 0; index < bodies.size(); ++index) {
    dispatcher_->dispatch(protocol, std::move(bodies[index]), call->reply(index));
  }
  return call;
}

void Host::hang_up(Call& call) {
  const std::lock_guard lock(mutex_);
  if (dispatcher_ != nullptr) call.hang_up();
}

void Host::stop() {
  const std::lock_guard lock(mutex_);
  stopping_.request_stop();
  stop_asked_.notify_one();
}

}  // namespace katydid::python
