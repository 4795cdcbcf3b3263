#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>
#include <utility>

#include "parallel/wait_clock.h"

namespace katydid {

// A thread that calls `tick` twenty times a second, with the seconds since the call before, until this is
// destroyed. `tick` must not throw.
class Ticker {
 public:
  explicit Ticker(std::function<void(double)> tick)
      : thread_([this, tick = std::move(tick)] {
          for (WaitClock clock; pause();) tick(clock.lap());
        }) {}

  ~Ticker() {
    {
      const std::lock_guard lock(mutex_);
      stopping_ = true;
    }
    wake_.notify_one();
    thread_.join();
  }

  Ticker(const Ticker&) = delete;
  Ticker& operator=(const Ticker&) = delete;

 private:
  bool pause() {
    std::unique_lock lock(mutex_);
    return !wake_.wait_for(lock, std::chrono::milliseconds(50), [this] { return stopping_; });
  }

  std::mutex mutex_;
  std::condition_variable wake_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace katydid
