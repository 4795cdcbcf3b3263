#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "engine/sequence.h"
#include "text/tokenizer/tokenizer.h"

namespace katydid {

// Turns the scheduler's updates into events on a thread of its own, so that neither text nor callbacks delay
// a step. It has the last word on when a choice ends: tokens that were drawn after a stop string or an abort
// are dropped here, so that results do not depend on how far ahead the steps have run.
//
// Calls return at once and take effect in order. They are safe on any thread, its own included.
class OutputWorker {
 public:
  // `cancel` is told of each sequence that ends here before the scheduler knows.
  OutputWorker(std::optional<Tokenizer> tokenizer, std::function<void(SequenceId)> cancel);
  ~OutputWorker();

  // Returns false, having done nothing, once `finish` has been called.
  bool open(std::shared_ptr<const Job> job, EventCallback callback);
  void deliver(std::vector<SequenceUpdate> updates);
  void abort(RequestId id);
  void abort_all();
  // For the events from here on.
  void set_weight_version(std::string version);
  // Ends every choice with this error, now and from now on.
  void fail(std::string error);
  // Aborts what is open, and waits until every event has been delivered.
  void finish();

  int64_t generated_tokens() const { return generated_tokens_; }
  bool on_own_thread() const { return std::this_thread::get_id() == thread_.get_id(); }

 private:
  struct Stream;

  bool post(std::function<void()> task);
  void run();

  // On the thread.
  void handle(SequenceUpdate update);
  void end_request(RequestId id, FinishReason reason, const std::string& error = "");
  void end_all(FinishReason reason, const std::string& error = "");
  // Returns whether the request is still open.
  bool emit(Stream& stream, Event event);

  std::optional<Tokenizer> tokenizer_;
  std::function<void(SequenceId)> cancel_;
  std::map<RequestId, std::unique_ptr<Stream>> streams_;
  std::optional<std::string> failure_;
  std::string weight_version_;
  std::atomic<int64_t> generated_tokens_ = 0;

  std::mutex mutex_;
  std::condition_variable wake_;
  std::vector<std::function<void()>> tasks_;
  bool finishing_ = false;
  std::thread thread_;
};

}  // namespace katydid
