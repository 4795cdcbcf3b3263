#include "python/native/call.h"

#include <sys/eventfd.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <string_view>
#include <utility>

#include "base/error.h"

namespace katydid::python {
namespace {

// A reader that is this far behind skips the events that a later one repeats.
constexpr size_t kBehindBytes = size_t{1} << 20;

}  // namespace

Doorbell::Doorbell() : descriptor_(eventfd(0, EFD_CLOEXEC)) {
  if (descriptor_ < 0) fail("cannot open a descriptor for the engine: {}", std::strerror(errno));
}

Doorbell::~Doorbell() { close(descriptor_); }

void Doorbell::ring(uint64_t number) {
  const std::lock_guard lock(mutex_);
  numbers_.push_back(number);
  if (numbers_.size() == 1) eventfd_write(descriptor_, 1);
}

std::vector<uint64_t> Doorbell::take() {
  const std::lock_guard lock(mutex_);
  return std::exchange(numbers_, {});
}

class Call::Reply final : public server::HttpReply {
 public:
  Reply(std::shared_ptr<Call> call, size_t index) : call_(std::move(call)), index_(index) {}

  void send(const server::HttpResponse& response) override {
    call_->add({.index = index_, .text = response.body, .last = true});
  }
  void stream(std::string_view events) override {
    call_->add({.index = index_, .text = std::string(events), .streamed = true});
  }
  void end_stream(std::string_view last_events) override {
    call_->add({.index = index_, .text = std::string(last_events), .streamed = true, .last = true});
  }
  bool is_behind() override {
    const std::lock_guard lock(call_->mutex_);
    return call_->unread_bytes_ > kBehindBytes;
  }
  void on_disconnect(std::function<void()> callback) override {
    const std::lock_guard lock(call_->mutex_);
    call_->on_hang_up_.push_back(std::move(callback));
  }

 private:
  const std::shared_ptr<Call> call_;
  const size_t index_;
};

Call::Call(std::shared_ptr<Doorbell> doorbell, uint64_t number)
    : doorbell_(std::move(doorbell)), number_(number) {}

std::shared_ptr<server::HttpReply> Call::reply(size_t index) {
  return std::make_shared<Reply>(shared_from_this(), index);
}

void Call::add(Message message) {
  const std::lock_guard lock(mutex_);
  unread_bytes_ += message.text.size();
  unread_.push_back(std::move(message));
  if (unread_.size() == 1) doorbell_->ring(number_);
}

std::vector<Message> Call::take() {
  const std::lock_guard lock(mutex_);
  unread_bytes_ = 0;
  return std::exchange(unread_, {});
}

void Call::hang_up() {
  std::unique_lock lock(mutex_);
  std::vector<std::function<void()>> callbacks = std::exchange(on_hang_up_, {});
  lock.unlock();
  // The last first, so that none leaves the queue for the place of one that was just aborted.
  for (; !callbacks.empty(); callbacks.pop_back()) callbacks.back()();
}

}  // namespace katydid::python
