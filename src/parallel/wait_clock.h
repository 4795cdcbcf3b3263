#pragma once

#include <algorithm>
#include <chrono>
#include <thread>

namespace katydid {

// Times a wait that looks at it often. A long gap between two looks counts for little, so that a job which is
// suspended as a whole finds none of its ranks at fault when it goes on.
class WaitClock {
 public:
  // The seconds since the last look.
  double lap() {
    const Clock::time_point now = Clock::now();
    const double gap = std::min(std::chrono::duration<double>(now - last_).count(), kLongestLap);
    last_ = now;
    total_ += gap;
    return gap;
  }

  double seconds() {
    lap();
    return total_;
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr double kLongestLap = 0.25;

  Clock::time_point last_ = Clock::now();
  double total_ = 0;
};

// Lets a thread wait a moment without sleeping. Returns false at once if it had better sleep: where others
// want its core, each yield costs it a whole time slice.
inline bool wait_awake() {
  using Clock = std::chrono::steady_clock;
  thread_local Clock::time_point crowded_until;
  const Clock::time_point before = Clock::now();
  if (before < crowded_until) return false;
  std::this_thread::yield();
  if (const Clock::time_point now = Clock::now(); now - before > std::chrono::milliseconds(1))
    crowded_until = now + std::chrono::milliseconds(250);
  return true;
}

}  // namespace katydid
