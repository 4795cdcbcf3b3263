#include "parallel/group_communicator.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <utility>

#include "parallel/health.h"
#include "parallel/processes.h"
#include "parallel/thread_communicator.h"

namespace katydid {
namespace {

// Ranks that have cores of their own arrive within this time of each other.
constexpr double kWakefulSeconds = 200e-6;
constexpr std::chrono::milliseconds kTimeBetweenChecks{20};
// Beyond this, less traffic is worth a second round of messages.
constexpr size_t kMostBytesSentWhole = size_t{64} << 10;

// Ranks copy what they share into here, so that one which gives up leaves no other reading its memory.
struct Board {
  std::vector<Message> posted;  // by rank within the process
  Message result;               // with several processes
};

// Of a group's ranks within one process.
struct Meeting {
  GroupExtent extent;
  std::shared_ptr<RankHealth> health;
  Processes* processes = nullptr;
  // Used in turn, since a quick rank begins the next call while a slow one still reads.
  std::array<Board, 2> boards;

  std::atomic<int64_t> arrivals = 0;  // ever
  std::atomic<int32_t> sleepers = 0;
  std::mutex mutex;
  std::condition_variable changed;
};

// Makes `sums` the sum of the equally long rows that lie end to end in `parts`, in their order.
void add_up(std::span<const Message> parts, std::span<float> sums) {
  bool first = true;
  for (const Message& part : parts) {
    std::span rows(reinterpret_cast<const float*>(part.data()), part.size() / sizeof(float));
    for (; !rows.empty(); rows = rows.subspan(sums.size())) {
      if (std::exchange(first, false)) {
        std::copy_n(rows.begin(), sums.size(), sums.begin());
      } else {
        for (size_t index = 0; index < sums.size(); ++index) sums[index] += rows[index];
      }
    }
  }
}

// The bytes from `begin` to `end` of each part, or to its own end.
Message joined(std::span<const Message> parts, size_t begin = 0, size_t end = SIZE_MAX) {
  Message whole;
  for (const Message& part : parts)
    whole.insert(whole.end(), part.data() + begin, part.data() + std::min(end, part.size()));
  return whole;
}

class GroupCommunicator final : public Communicator {
 public:
  GroupCommunicator(std::shared_ptr<Meeting> meeting, int32_t thread)
      : meeting_(std::move(meeting)),
        extent_(meeting_->extent),
        health_(*meeting_->health),
        process_(within_process() ? 0 : meeting_->processes->index() - extent_.first_process),
        thread_(thread) {}

  int32_t rank() const override { return process_ * extent_.ranks_in_each + thread_; }
  int32_t size() const override { return extent_.processes * extent_.ranks_in_each; }
  bool within_process() const override { return extent_.processes == 1; }
  double patience_seconds() const override { return health_.patience_seconds(); }

  void all_gather(std::span<const std::byte> own, std::span<std::byte> all) override {
    KATYDID_CHECK(all.size() == own.size() * size());
    Board& board = post(own);
    if (within_process()) {
      auto next = all.begin();
      for (const Message& posted : board.posted) next = std::ranges::copy(posted, next).out;
      return;
    }
    if (thread_ == 0) board.result = joined(exchange([&](int32_t) { return joined(board.posted); }));
    take_result(board, all);
  }

  void all_reduce(std::span<float> values) override {
    Board& board = post(std::as_bytes(values));
    if (within_process()) return add_up(board.posted, values);
    if (thread_ == 0) board.result = sum_over_processes(board.posted, values.size());
    take_result(board, std::as_writable_bytes(values));
  }

  void abort(const std::string& reason) override { health_.fail(reason); }
  std::optional<std::string> failure() const override { return health_.failure(); }

 private:
  Board& post(std::span<const std::byte> own) {
    Board& board = meeting_->boards[calls_++ % 2];
    board.posted[thread_].assign(own.begin(), own.end());
    meet();
    for (const Message& posted : board.posted) KATYDID_CHECK(posted.size() == own.size());
    return board;
  }

  void take_result(const Board& board, std::span<std::byte> out) {
    meet();
    KATYDID_CHECK(board.result.size() == out.size());
    std::ranges::copy(board.result, out.begin());
  }

  // Sends every process of the group message_for(its place), and returns what each had for this one.
  template <typename MessageFor>
  std::vector<Message> exchange(const MessageFor& message_for) {
    Processes& processes = *meeting_->processes;
    const Channel channel = Channel::of_collectives(extent_.replica);
    for (int32_t other = 0; other < extent_.processes; ++other) {
      if (other != process_) processes.send(extent_.first_process + other, channel, message_for(other));
    }
    std::vector<Message> all(extent_.processes);
    for (int32_t other = 0; other < extent_.processes; ++other) {
      all[other] =
          other == process_ ? message_for(other) : processes.receive(extent_.first_process + other, channel);
    }
    processes.flush(channel);
    return all;
  }

  // MPI's own reductions may add in any order. Here each process adds up every rank's values, or of many
  // values a slice, which it then hands round.
  Message sum_over_processes(std::span<const Message> posted, size_t count) {
    const bool sliced = size() > 2 && count * sizeof(float) > kMostBytesSentWhole;
    const auto slice_of = [&](int32_t process) {
      const auto border = [&](size_t index) { return count * index / extent_.processes * sizeof(float); };
      return sliced ? std::pair(border(process), border(process + 1))
                    : std::pair(size_t{0}, count * sizeof(float));
    };
    const std::vector<Message> parts = exchange([&](int32_t process) {
      const auto [begin, end] = slice_of(process);
      return joined(posted, begin, end);
    });
    const auto [begin, end] = slice_of(process_);
    Message sums(end - begin);
    for (const Message& part : parts) KATYDID_CHECK(part.size() == sums.size() * extent_.ranks_in_each);
    add_up(parts, {reinterpret_cast<float*>(sums.data()), sums.size() / sizeof(float)});
    return sliced ? joined(exchange([&](int32_t) { return sums; })) : sums;
  }

  void meet() {
    health_.check();
    Meeting& meeting = *meeting_;
    const int64_t due = ++meetings_ * extent_.ranks_in_each;
    if (++meeting.arrivals == due) {
      if (meeting.sleepers == 0) return;
      const std::lock_guard lock(meeting.mutex);
      meeting.changed.notify_all();
      return;
    }
    const auto all_here = [&] { return meeting.arrivals >= due; };
    for (WaitClock clock; !all_here();) {
      health_.check();
      const double waited = clock.seconds();
      if (health_.out_of_patience(waited)) {
        health_.give_up(formatted("rank {} waited {} s for the others (half of --watchdog-timeout)", rank(),
                                  patience_seconds()));
      }
      if (waited < kWakefulSeconds && wait_awake()) continue;
      std::unique_lock lock(meeting.mutex);
      ++meeting.sleepers;
      meeting.changed.wait_for(lock, kTimeBetweenChecks, all_here);
      --meeting.sleepers;
    }
  }

  std::shared_ptr<Meeting> meeting_;
  const GroupExtent& extent_;
  RankHealth& health_;
  int32_t process_;  // within the group
  int32_t thread_;
  int64_t calls_ = 0;
  int64_t meetings_ = 0;
};

}  // namespace

std::vector<std::unique_ptr<Communicator>> make_communicators(const GroupExtent& extent,
                                                              std::shared_ptr<RankHealth> health,
                                                              Processes* processes) {
  const auto meeting = std::make_shared<Meeting>();
  meeting->extent = extent;
  meeting->health = std::move(health);
  meeting->processes = processes;
  for (Board& board : meeting->boards) board.posted.resize(extent.ranks_in_each);
  std::vector<std::unique_ptr<Communicator>> communicators(extent.ranks_in_each);
  for (int32_t thread = 0; thread < extent.ranks_in_each; ++thread)
    communicators[thread] = std::make_unique<GroupCommunicator>(meeting, thread);
  return communicators;
}

std::vector<std::unique_ptr<Communicator>> make_thread_communicators(int32_t ranks, double patience_seconds) {
  return make_communicators({.ranks_in_each = ranks}, std::make_shared<RankHealth>(patience_seconds),
                            nullptr);
}

}  // namespace katydid
