#pragma once

#include <unistd.h>

#include <atomic>
#include <csignal>

namespace katydid::cli {

// While it lives, the first arrival of a signal is only noted. A second one ends the process at once, for
// when winding down has hung.
class SignalCatcher {
 public:
  explicit SignalCatcher(int signal) : signal_(signal) {
    caught_signal = 0;
    previous_ = std::signal(signal, [](int number) {
      if (caught_signal.exchange(number) != 0) _exit(128 + number);
    });
  }
  ~SignalCatcher() { std::signal(signal_, previous_); }
  SignalCatcher(const SignalCatcher&) = delete;
  SignalCatcher& operator=(const SignalCatcher&) = delete;

  bool caught() const { return caught_signal == signal_; }

 private:
  static inline std::atomic<int> caught_signal = 0;

  int signal_;
  void (*previous_)(int);
};

}  // namespace katydid::cli
