#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <optional>
#include <string>

namespace katydid {

// What a process knows of how all the ranks fare. They fail together and for good. Safe on any thread.
class RankHealth {
 public:
  // While one lives, ranks may wait for each other without limit, as they must when they load weights.
  class Leniency {
   public:
    explicit Leniency(RankHealth& health) : health_(health) { ++health_.leniencies_; }
    ~Leniency() { --health_.leniencies_; }
    Leniency(const Leniency&) = delete;
    Leniency& operator=(const Leniency&) = delete;

   private:
    RankHealth& health_;
  };

  explicit RankHealth(double patience_seconds) : patience_seconds_(patience_seconds) {}

  // How long a rank may keep the others waiting within a step, and a process may stay silent.
  double patience_seconds() const { return patience_seconds_; }
  bool out_of_patience(double waited_seconds) const {
    return waited_seconds > patience_seconds_ && leniencies_ == 0;
  }

  // The first reason given is the one that stays.
  void fail(const std::string& reason);
  bool failed() const { return failed_; }
  std::optional<std::string> failure() const;
  // Throws that reason, if there is one.
  void check() const;
  // Fails, and throws the reason that stays.
  [[noreturn]] void give_up(const std::string& reason);
  std::string await_failure() const;

 private:
  double patience_seconds_;
  std::atomic<int32_t> leniencies_ = 0;
  std::atomic<bool> failed_ = false;
  mutable std::mutex mutex_;
  mutable std::condition_variable changed_;
  std::string reason_;  // never changes once `failed_` is set
};

}  // namespace katydid
