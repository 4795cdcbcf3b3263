#include "parallel/processes.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <thread>
#include <utility>

namespace katydid {
namespace {

constexpr int32_t kSignTag = 0;
enum class Sign : uint8_t { kAlive, kFailed, kFarewell };
// Some twenty signs, and a little less than mpirun waits after a death before it tells the others to end.
constexpr double kSuspiciousSilence = 0.9;
constexpr double kMostSecondsForNews = 0.3;

// MPI has nothing to sleep on. A wait stays awake for as long as most within a step last, and then naps for a
// share of its age, which is all that it can add to a delay.
constexpr double kWakefulSeconds = 0.002;
constexpr double kNapShare = 1.0 / 64;
constexpr double kShortestNap = 50e-6;
constexpr double kLongestNap = 0.01;

void rest(double waited_seconds) {
  if (waited_seconds < kWakefulSeconds && wait_awake()) return;
  std::this_thread::sleep_for(
      std::chrono::duration<double>(std::clamp(waited_seconds * kNapShare, kShortestNap, kLongestNap)));
}

std::string host_name() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

}  // namespace

Processes::Processes(std::unique_ptr<Mpi> mpi, std::shared_ptr<RankHealth> health)
    : health_(std::move(health)), index_(mpi->rank()), count_(mpi->size()), mpi_(std::move(mpi)) {
  // They have only just met in MPI's start, so none has a reason to be late.
  const Channel greetings{Channel::of_gathering().tag, /*within_step=*/true};
  for (int32_t process = 0; process < count_; ++process) {
    if (process != index_) send(process, greetings, make_message(host_name()));
  }
  std::vector<std::string> hosts;
  for (int32_t process = 0; process < count_; ++process) {
    hosts.push_back(process == index_ ? host_name()
                                      : MessageReader(receive(process, greetings)).next<std::string>());
    if ((process == 0) != (index_ == 0)) peers_.emplace_back().process = process;
  }
  flush(greetings);
  hosts_ = std::move(hosts);
  courier_.emplace([this](double /*seconds*/) { exchange_signs(); });
  judge_.emplace([this](double seconds) { judge_silence(seconds); });
}

Processes::~Processes() {
  WaitClock clock;
  while (courier_ && health_->failed() && !news_left_ && clock.seconds() < kMostSecondsForNews) rest(1);
}

std::string Processes::name(int32_t process) const {
  return formatted("process {}{}", process, hosts_.empty() ? "" : " on " + hosts_[process]);
}

void Processes::start_sending(int32_t to, int32_t tag, Message message) {
  const Mpi::Request request = mpi_->start_sending(message, to, tag);
  leaving_[tag].push_back({to, std::move(message), request});
}

bool Processes::all_sent(int32_t tag) {
  std::deque<Transfer>& transfers = leaving_[tag];
  while (!transfers.empty() && mpi_->completed(transfers.front().request)) transfers.pop_front();
  return transfers.empty();
}

std::optional<Message> Processes::try_receiving(int32_t from, int32_t tag) {
  auto entry = arriving_.find({from, tag});
  if (entry == arriving_.end()) {
    const std::optional<size_t> size = mpi_->probe(from, tag);
    if (!size) return std::nullopt;
    Transfer transfer{from, Message(*size)};
    transfer.request = mpi_->start_receiving(transfer.message, from, tag);
    entry = arriving_.emplace(std::pair(from, tag), std::move(transfer)).first;
  }
  if (!mpi_->completed(entry->second.request)) return std::nullopt;
  return std::move(arriving_.extract(entry).mapped().message);
}

template <typename Done>
void Processes::wait(Channel channel, const int32_t& awaited, const Done& done) {
  for (WaitClock clock;;) {
    health_->check();
    try {
      const std::lock_guard lock(mutex_);
      if (done()) return;
    } catch (const Error& error) {
      health_->give_up(formatted("{} lost {}: {}", name(index_), name(awaited), error.what()));
    }
    const double waited = clock.seconds();
    if (channel.within_step && health_->out_of_patience(waited)) {
      health_->give_up(formatted("{} waited {} s for {} (half of --watchdog-timeout)", name(index_),
                                 health_->patience_seconds(), name(awaited)));
    }
    rest(waited);
  }
}

void Processes::send(int32_t to, Channel channel, Message message) {
  wait(channel, to, [&] {
    start_sending(to, channel.tag, std::move(message));
    return true;
  });
}

void Processes::flush(Channel channel) {
  int32_t awaited = 0;
  wait(channel, awaited, [&] {
    if (const auto& transfers = leaving_[channel.tag]; !transfers.empty())
      awaited = transfers.front().process;
    return all_sent(channel.tag);
  });
}

Message Processes::receive(int32_t from, Channel channel) {
  std::optional<Message> message;
  wait(channel, from, [&] { return (message = try_receiving(from, channel.tag)).has_value(); });
  return *std::move(message);
}

std::vector<Message> Processes::gather(const Message& own) {
  constexpr Channel kChannel = Channel::of_gathering();
  for (int32_t process = 0; process < count_; ++process) {
    if (process != index_) send(process, kChannel, own);
  }
  std::vector<Message> all(count_);
  for (int32_t process = 0; process < count_; ++process)
    all[process] = process == index_ ? own : receive(process, kChannel);
  flush(kChannel);
  return all;
}

void Processes::exchange_signs() {
  const std::lock_guard lock(mutex_);
  // One peer's trouble must not keep the news from the others.
  const auto for_each_peer = [&](const auto& action) {
    for (Peer& peer : peers_) {
      try {
        action(peer);
      } catch (const std::exception& error) {
        health_->fail(formatted("{} lost {}: {}", name(index_), name(peer.process), error.what()));
      }
    }
  };
  for_each_peer([&](Peer& peer) {
    while (std::optional<Message> message = try_receiving(peer.process, kSignTag)) {
      peer.silent_seconds = 0;
      MessageReader reader(*std::move(message));
      const auto sign = reader.next<Sign>();
      if (sign == Sign::kFailed) health_->fail(reader.next<std::string>());
      if (sign == Sign::kFarewell) peer.said_farewell = true;
    }
  });

  const std::optional<std::string> failure = health_->failure();
  if (!signs_ended_) {
    signs_ended_ = failure.has_value();
    const Message sign = failure ? make_message(Sign::kFailed, *failure) : make_message(Sign::kAlive);
    for_each_peer([&](const Peer& peer) { start_sending(peer.process, kSignTag, sign); });
  }
  try {
    news_left_ = all_sent(kSignTag) && failure;
  } catch (const Error& error) {
    std::deque<Transfer>& transfers = leaving_[kSignTag];
    health_->fail(formatted("{} lost {}: {}", name(index_), name(transfers.front().process), error.what()));
    transfers.pop_front();
  }
}

void Processes::judge_silence(double seconds) {
  const bool suspicious = suspicious_seconds_.fetch_sub(seconds) > 0;
  for (Peer& peer : peers_) {
    const double silence = peer.silent_seconds += seconds;
    if (suspicious && silence > kSuspiciousSilence && !peer.said_farewell)
      health_->fail(formatted("{} is lost, and the job has been told to end", name(peer.process)));
    if (silence <= health_->patience_seconds()) continue;
    health_->fail(
        formatted("{} is lost or stalled: nothing has come from it for {} s (half of --watchdog-timeout)",
                  name(peer.process), health_->patience_seconds()));
  }
}

void Processes::close() {
  gather({});
  // MPI wants every message received before its end, and a farewell is the last.
  constexpr Channel kSigns{kSignTag};
  {
    const std::lock_guard lock(mutex_);
    signs_ended_ = true;
  }
  for (const Peer& peer : peers_) send(peer.process, kSigns, make_message(Sign::kFarewell));
  for (const Peer& peer : peers_) wait(kSigns, peer.process, [&] { return peer.said_farewell.load(); });
  flush(kSigns);
  courier_.reset();
  // The judge stays, since this may wait for ever for a process that has just died.
  mpi_->finalize();
  judge_.reset();
}

}  // namespace katydid
