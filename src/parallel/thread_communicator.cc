#include "parallel/thread_communicator.h"

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <utility>

#include "base/error.h"

namespace katydid {
namespace {

// Ranks copy what they share into here, so that one which gives up leaves no other reading its memory.
struct Meeting {
  double patience_seconds = 0;
  std::vector<std::vector<std::byte>> posted;  // by rank
  std::mutex mutex;
  std::condition_variable changed;
  size_t arrived = 0;
  uint64_t round = 0;
  std::optional<std::string> failure;
};

class ThreadCommunicator final : public Communicator {
 public:
  ThreadCommunicator(std::shared_ptr<Meeting> meeting, int32_t rank)
      : meeting_(std::move(meeting)), rank_(rank) {}

  int32_t rank() const override { return rank_; }
  int32_t size() const override { return static_cast<int32_t>(meeting_->posted.size()); }
  bool within_process() const override { return true; }
  double patience_seconds() const override { return meeting_->patience_seconds; }

  void all_gather(std::span<const std::byte> own, std::span<std::byte> all) override {
    post(own);
    auto next = all.begin();
    for (const std::vector<std::byte>& posted : meeting_->posted) next = std::ranges::copy(posted, next).out;
    meet();
  }

  void all_reduce(std::span<float> values) override {
    post(std::as_bytes(values));
    for (int32_t rank = 0; rank < size(); ++rank) {
      const auto* part = reinterpret_cast<const float*>(meeting_->posted[rank].data());
      for (size_t i = 0; i < values.size(); ++i) values[i] = rank == 0 ? part[i] : values[i] + part[i];
    }
    meet();
  }

  void abort(const std::string& reason) override {
    const std::lock_guard lock(meeting_->mutex);
    if (!meeting_->failure) meeting_->failure = reason;
    meeting_->changed.notify_all();
  }

  std::optional<std::string> failure() const override {
    const std::lock_guard lock(meeting_->mutex);
    return meeting_->failure;
  }

 private:
  void post(std::span<const std::byte> own) {
    if (const std::optional<std::string> reason = failure()) throw Error(*reason);
    meeting_->posted[rank_].assign(own.begin(), own.end());
    meet();
  }

  void meet() {
    Meeting& meeting = *meeting_;
    std::unique_lock lock(meeting.mutex);
    const uint64_t round = meeting.round;
    if (++meeting.arrived == meeting.posted.size()) {
      meeting.arrived = 0;
      ++meeting.round;
      meeting.changed.notify_all();
    }
    if (!meeting.changed.wait_for(lock, std::chrono::duration<double>(meeting.patience_seconds),
                                  [&] { return meeting.round != round || meeting.failure; })) {
      meeting.failure = formatted("rank {} waited {} s for the others", rank_, meeting.patience_seconds);
      meeting.changed.notify_all();
    }
    if (meeting.failure) throw Error(*meeting.failure);
  }

  std::shared_ptr<Meeting> meeting_;
  int32_t rank_;
};

}  // namespace

std::vector<std::unique_ptr<Communicator>> make_thread_communicators(int32_t ranks, double patience_seconds) {
  const auto meeting = std::make_shared<Meeting>();
  meeting->patience_seconds = patience_seconds;
  meeting->posted.resize(ranks);
  std::vector<std::unique_ptr<Communicator>> communicators(ranks);
  for (int32_t rank = 0; rank < ranks; ++rank)
    communicators[rank] = std::make_unique<ThreadCommunicator>(meeting, rank);
  return communicators;
}

}  // namespace katydid
