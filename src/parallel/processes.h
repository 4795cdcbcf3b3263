#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "parallel/health.h"
#include "parallel/message.h"
#include "parallel/mpi.h"
#include "parallel/ticker.h"

namespace katydid {

// The messages of a channel arrive in order, and one thread of a process uses it at a time.
struct Channel {
  int32_t tag = 0;
  bool within_step = false;  // so that a wait can outlast the ranks' patience

  // Tag 0 is for signs of life.
  static constexpr Channel of_gathering() { return {1}; }
  static constexpr Channel of_orders() { return {2}; }
  static constexpr Channel of_steps(int32_t replica) { return {3 + 2 * replica}; }
  static constexpr Channel of_collectives(int32_t replica) { return {4 + 2 * replica, true}; }
};

// This process's links to the others that a launcher started. The first process and each of the rest show
// each other signs of life, whatever else they do, and pass a failure on. Every wait ends in an Error once
// the ranks have failed, and sleeps the longer the longer it lasts.
class Processes {
 public:
  Processes(std::unique_ptr<Mpi> mpi, std::shared_ptr<RankHealth> health);
  // After a failure, gives the news a moment to leave.
  ~Processes();

  int32_t index() const { return index_; }
  int32_t count() const { return count_; }
  const std::shared_ptr<RankHealth>& health() const { return health_; }
  // "process 1 on node-b"
  std::string name(int32_t process) const;
  const std::vector<std::string>& hosts() const { return hosts_; }  // by process

  // Does not wait. A long message moves only while its sender is in `receive` or `flush`.
  void send(int32_t to, Channel channel, Message message);
  // Waits until all that was sent has left.
  void flush(Channel channel);
  Message receive(int32_t from, Channel channel);
  // Every process's message, in order. They all call it.
  std::vector<Message> gather(const Message& own);

  // For a process that has been told to end. That may be because another has died, and mpirun then kills it
  // too within a second. So for that long, far less silence makes the ranks fail.
  void suspect_loss() { suspicious_seconds_ = 1; }

  // They all call it, as their last call.
  void close();

 private:
  struct Transfer {
    int32_t process = 0;
    Message message;
    Mpi::Request request = 0;
  };

  struct Peer {
    int32_t process = 0;
    std::atomic<double> silent_seconds = 0;
    std::atomic<bool> said_farewell = false;
  };

  // These three are called under the mutex.
  void start_sending(int32_t to, int32_t tag, Message message);
  bool all_sent(int32_t tag);
  std::optional<Message> try_receiving(int32_t from, int32_t tag);

  // Calls `done` under the mutex until it is true. It leaves in `awaited` the process that it lacks.
  template <typename Done>
  void wait(Channel channel, const int32_t& awaited, const Done& done);
  void exchange_signs();
  void judge_silence(double seconds);

  std::shared_ptr<RankHealth> health_;
  int32_t index_;
  int32_t count_;
  std::vector<std::string> hosts_;
  std::deque<Peer> peers_;

  std::mutex mutex_;  // for MPI and what follows
  std::unique_ptr<Mpi> mpi_;
  std::map<int32_t, std::deque<Transfer>> leaving_;           // by tag
  std::map<std::pair<int32_t, int32_t>, Transfer> arriving_;  // by process and tag
  bool signs_ended_ = false;                                  // with a failure or a farewell
  std::atomic<bool> news_left_ = false;
  std::atomic<double> suspicious_seconds_ = 0;

  // Two threads, since MPI may hang the first.
  std::optional<Ticker> courier_;
  std::optional<Ticker> judge_;
};

}  // namespace katydid
