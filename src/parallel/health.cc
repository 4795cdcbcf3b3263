#include "parallel/health.h"

#include "katydid/error.h"

namespace katydid {

void RankHealth::fail(const std::string& reason) {
  const std::lock_guard lock(mutex_);
  if (failed_) return;
  reason_ = reason;
  failed_ = true;
  changed_.notify_all();
}

std::optional<std::string> RankHealth::failure() const {
  return failed_ ? std::optional(reason_) : std::nullopt;
}

void RankHealth::check() const {
  if (failed_) throw Error(reason_);
}

void RankHealth::give_up(const std::string& reason) {
  fail(reason);
  throw Error(reason_);
}

std::string RankHealth::await_failure() const {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return failed(); });
  return reason_;
}

}  // namespace katydid
