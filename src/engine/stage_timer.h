#pragma once

#include <chrono>
#include <string>

#include "base/log.h"

namespace katydid {

// Says where the seconds of a start went.
class StageTimer {
 public:
  void end(const char* stage) {
    const Clock::time_point now = Clock::now();
    stages_ += formatted("{}{} {:.2f}", stages_.empty() ? "" : ", ", stage, Seconds(now - last_).count());
    last_ = now;
  }

  void log() const {
    log_message(LogLevel::kInfo, "loaded in {:.2f} s: {}", Seconds(last_ - start_).count(), stages_);
  }

 private:
  using Clock = std::chrono::steady_clock;
  using Seconds = std::chrono::duration<double>;

  Clock::time_point start_ = Clock::now();
  Clock::time_point last_ = start_;
  std::string stages_;
};

}  // namespace katydid
