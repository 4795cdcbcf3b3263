#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "server/http.h"

namespace katydid::python {

// Tells Python which calls have news, through a descriptor that it can wait on. Safe on any thread.
class Doorbell {
 public:
  Doorbell();
  ~Doorbell();
  Doorbell(const Doorbell&) = delete;
  Doorbell& operator=(const Doorbell&) = delete;

  // A read of eight bytes waits for a ring.
  int descriptor() const { return descriptor_; }
  void ring(uint64_t number);
  // The numbers that were rung since the last time.
  std::vector<uint64_t> take();

 private:
  int descriptor_;
  std::mutex mutex_;
  std::vector<uint64_t> numbers_;
};

// All or part of the answer to one of a call's requests.
struct Message {
  size_t index = 0;
  std::string text;  // JSON, or server-sent events; a failure has the member "error"
  bool streamed = false;
  bool last = false;
};

// The requests of one call from Python, and what has come of them. Safe on any thread.
class Call : public std::enable_shared_from_this<Call> {
 public:
  Call(std::shared_ptr<Doorbell> doorbell, uint64_t number);

  // Stands where the connection of request `index` would.
  std::shared_ptr<server::HttpReply> reply(size_t index);
  // What has arrived since the last time. Whatever comes after that rings the doorbell.
  std::vector<Message> take();
  // Aborts the requests that are still open.
  void hang_up();

 private:
  class Reply;

  void add(Message message);

  const std::shared_ptr<Doorbell> doorbell_;
  const uint64_t number_;
  std::mutex mutex_;
  std::vector<Message> unread_;
  size_t unread_bytes_ = 0;
  std::vector<std::function<void()>> on_hang_up_;
};

}  // namespace katydid::python
