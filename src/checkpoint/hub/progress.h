#pragma once

#include <chrono>
#include <cstdint>
#include <mutex>
#include <string>

namespace katydid {

// Shows on standard error how far a long job is: a bar on a terminal, and otherwise a line now and then. Safe
// on any thread.
class Progress {
 public:
  // `done` were there before the start. Without a `unit` (a plural), bytes are counted.
  Progress(std::string label, uint64_t done, uint64_t total, bool shown, std::string unit = "");
  ~Progress();
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;

  // Negative when a file has to start again.
  void advance(int64_t count);

 private:
  using Clock = std::chrono::steady_clock;

  void show();

  std::string label_;
  std::string unit_;
  int64_t done_;
  int64_t total_;
  int64_t transferred_ = 0;
  bool shown_;
  bool terminal_;
  Clock::time_point start_ = Clock::now();
  Clock::time_point last_shown_ = start_;
  std::mutex mutex_;
};

}  // namespace katydid
