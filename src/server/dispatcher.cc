#include "server/dispatcher.h"

#include <algorithm>
#include <atomic>
#include <utility>
#include <vector>

#include "base/json.h"
#include "base/log.h"
#include "base/random.h"
#include "engine/adapters/settings.h"
#include "server/lora_fields.h"
#include "server/reply_syntax.h"
#include "server/request_fields.h"

namespace katydid::server {
namespace {

using Clock = std::chrono::steady_clock;
using Outcome = Metrics::Outcome;

double seconds_between(Clock::time_point start, Clock::time_point end) {
  return std::chrono::duration<double>(end - start).count();
}

// Several even on a small machine, so that one long prompt does not hold up the short ones behind it.
int worker_count() { return std::clamp(static_cast<int>(std::thread::hardware_concurrency()) / 2, 4, 16); }

// The engine would seed them by their order, which the workers do not keep.
void give_seeds(Job& job, uint64_t seed) {
  for (size_t index = 0; index < job.requests.size(); ++index) {
    std::optional<uint64_t>& own = job.requests[index].sampling.seed;
    if (!own) own = random_bits(seed, index);
  }
}

}  // namespace

// One HTTP request, from its body to the end of its answer.
class Dispatcher::Generation : public std::enable_shared_from_this<Generation> {
 public:
  Generation(Dispatcher& dispatcher, const Protocol& protocol, std::shared_ptr<HttpReply> reply)
      : dispatcher_(dispatcher), protocol_(protocol), reply_(std::move(reply)) {}

  // On a worker.
  void start(const std::string& body, uint64_t draw_key) {
    attempt([&] {
      Job job = protocol_.read(parse_body(body), dispatcher_.engine_, dispatcher_.options_);
      if (job.answer) {
        if (end(Outcome::kCompleted)) reply_->send(*job.answer);
        return;
      }
      const std::optional<int64_t>& limit = dispatcher_.max_queued_requests_;
      if (limit && dispatcher_.engine_.statistics().queued >= *limit) {
        return fail({503, formatted("the queue is full (--max-queued-requests {})", *limit)});
      }
      if (const std::optional<uint64_t> seed = EngineSeam::options(dispatcher_.engine_).seed)
        give_seeds(job, random_bits(*seed, draw_key));
      const auto is_new = [&](const Request& request) {
        return EngineSeam::needs_compiling(dispatcher_.engine_, request);
      };
      if (std::ranges::none_of(job.requests, is_new)) return compile_and_submit(std::move(job));
      dispatcher_.compilers_.post([self = shared_from_this(), held = std::make_shared<Job>(std::move(job))] {
        self->attempt([&] { self->compile_and_submit(std::move(*held)); });
      });
    });
  }

  void fail(const Failure& failure) {
    const std::lock_guard lock(writing_);
    write_failure(failure);
  }

  // On the I/O thread, so it does not wait for `writing_`.
  void abandon() { end(Outcome::kAborted); }

  void abort_matching(const std::string& prefix) {
    const std::lock_guard lock(mutex_);
    if (!submitted_) return early_aborts_.push_back(prefix);
    for (size_t index = 0; index < ids_.size(); ++index) {
      if (names_[index].starts_with(prefix)) dispatcher_.engine_.abort(ids_[index]);
    }
  }

 private:
  struct Choice {
    bool counts_prompt = false;  // true of the first choice of each prompt
    bool started = false;
    Clock::time_point last_tokens;
  };

  struct Arrival {
    Event event;
    Clock::time_point time;
  };

  template <typename Work>
  void attempt(const Work& work) {
    try {
      if (!ended_) work();
    } catch (const InvalidRequest& error) {
      fail({400, error.what(), error.field()});
    } catch (const std::exception& error) {
      fail({500, error.what()});
    }
  }

  // All of the constraints first, so that a bad one is refused before any part of the answer has left.
  void compile_and_submit(Job job) {
    for (const Request& request : job.requests) {
      if (ended_) return;
      if (request.sampling.constraint) dispatcher_.engine_.validate(request);
    }
    submit(std::move(job));
  }

  void submit(Job job) {
    {
      const std::lock_guard lock(writing_);
      stream_ = job.stream;
      responder_ = std::move(job.responder);
      for (const Request& request : job.requests) {
        for (int32_t index = 0; index < request.n; ++index) choices_.push_back({.counts_prompt = index == 0});
        costly_ = costly_ || request.logprobs || request.prompt_logprobs || request.pool;
      }
      for (size_t index = 0; index < job.requests.size(); ++index) {
        names_.push_back(responder_->request_name(index));
      }
      costly_ = costly_ || choices_.size() > 1;
      unfinished_ = choices_.size();
      if (!stream_) wholes_.resize(choices_.size());
    }
    accepted_ = true;
    int32_t first_choice = 0;
    for (Request& request : job.requests) {
      if (ended_) break;
      const int32_t count = request.n;
      const RequestId id = dispatcher_.engine_.submit(std::move(request),
                                                      [self = shared_from_this(), first_choice](Event event) {
                                                        event.choice += first_choice;
                                                        self->receive(std::move(event));
                                                      });
      first_choice += count;
      const std::lock_guard lock(mutex_);
      ids_.push_back(id);
    }
    if (ended_) abort_requests();
    std::unique_lock lock(mutex_);
    submitted_ = true;
    lock.unlock();
    for (const std::string& prefix : early_aborts_) abort_matching(prefix);
  }

  // On the engine's thread. One choice's plain text is written there and then; many choices and
  // log-probabilities can run to megabytes, and go to a worker.
  void receive(Event event) {
    if (ended_) return;
    {
      const std::lock_guard lock(mutex_);
      inbox_.push_back({std::move(event), Clock::now()});
      if (std::exchange(draining_, true)) return;
    }
    begin_draining();
  }

  void begin_draining() {
    if (costly_) {
      dispatcher_.workers_.post([self = shared_from_this()] { self->drain(); });
    } else {
      drain();
    }
  }

  // Writes only what has arrived so far, so that a stream which never catches up cannot keep a worker.
  void drain() {
    std::unique_lock lock(mutex_);
    std::vector<Arrival> arrivals = std::exchange(inbox_, {});
    lock.unlock();
    write_all(std::move(arrivals));
    lock.lock();
    draining_ = !inbox_.empty();
    if (!draining_) return;
    lock.unlock();
    begin_draining();
  }

  void write_all(std::vector<Arrival> arrivals) {
    const std::lock_guard lock(writing_);
    try {
      for (Arrival& arrival : arrivals) {
        if (!ended_) write(std::move(arrival.event), arrival.time);
      }
    } catch (const std::exception& error) {
      write_failure({500, error.what()});
    }
  }

  void write(Event event, Clock::time_point time) {
    if (event.finish_reason == FinishReason::kError) return write_failure({500, event.error});
    const bool first = !choices_[event.choice].started;
    account(event, time);
    if (const int64_t most = dispatcher_.options_.max_unstreamed_alternatives;
        !stream_ && alternatives_ > most) {
      return write_failure(
          {400, formatted("an answer that is not streamed may hold {} alternative tokens in its "
                          "log-probabilities; stream it, or ask for fewer",
                          most)});
    }
    if (stream_) {
      const bool may_wait = event.finish_reason == FinishReason::kNone && reply_->is_behind();
      if (may_wait && responder_->postpone(event)) return;
      const std::string events = responder_->stream(event, usage_);
      if (!events.empty()) reply_->stream(events);
      streaming_ = streaming_ || !events.empty();
    } else if (Event& whole = wholes_[event.choice]; first) {
      whole = std::move(event);
    } else {
      whole.append(std::move(event));
    }
    if (unfinished_ > 0) return;
    std::string ending = stream_ ? responder_->end_stream(usage_) : responder_->whole(wholes_, usage_);
    if (!end(Outcome::kCompleted)) return;
    if (stream_) {
      reply_->end_stream(ending);
    } else {
      reply_->send({.body = std::move(ending)});
    }
  }

  void account(const Event& event, Clock::time_point time) {
    Choice& choice = choices_[event.choice];
    const int64_t count = std::ssize(event.tokens);
    if (!choice.started) {
      dispatcher_.metrics_.record_first_tokens(count, seconds_between(arrived_, time), event.queue_seconds);
      if (choice.counts_prompt) {
        usage_.prompt_tokens += event.prompt_tokens;
        usage_.cached_tokens += event.cached_tokens;
      }
    } else if (count > 0) {
      dispatcher_.metrics_.record_later_tokens(count, seconds_between(choice.last_tokens, time));
    }
    choice.started = true;
    choice.last_tokens = time;
    usage_.completion_tokens += count;
    for (const PositionLogprobs& position : event.logprobs) alternatives_ += std::ssize(position.top);
    if (event.finish_reason != FinishReason::kNone) --unfinished_;
  }

  void write_failure(const Failure& failure) {
    if (!end(Outcome::kFailed)) return;
    log_message(failure.status == 500 ? LogLevel::kError : LogLevel::kDebug, "answered {}: {}",
                failure.status, failure.message);
    if (streaming_) {
      reply_->end_stream(responder_->fail_stream(failure));
    } else {
      reply_->send(protocol_.refuse(failure));
    }
  }

  // True for the one caller that ends the generation.
  bool end(Outcome outcome) {
    if (ended_.exchange(true)) return false;
    if (outcome != Outcome::kCompleted) abort_requests();
    if (accepted_) dispatcher_.metrics_.record_request(outcome, seconds_between(arrived_, Clock::now()));
    const std::lock_guard lock(dispatcher_.mutex_);
    dispatcher_.open_.erase(shared_from_this());
    return true;
  }

  void abort_requests() {
    std::unique_lock lock(mutex_);
    const std::vector<RequestId> ids = std::exchange(ids_, {});
    lock.unlock();
    for (const RequestId id : ids) dispatcher_.engine_.abort(id);
  }

  Dispatcher& dispatcher_;
  const Protocol& protocol_;
  const std::shared_ptr<HttpReply> reply_;
  const Clock::time_point arrived_ = Clock::now();
  std::atomic<bool> accepted_ = false;
  std::atomic<bool> ended_ = false;
  bool costly_ = false;  // settled before the first event

  std::mutex mutex_;  // only ever held for a moment
  std::vector<RequestId> ids_;
  bool submitted_ = false;  // from here on, the next two do not change
  std::vector<std::string> names_;
  std::vector<std::string> early_aborts_;
  std::vector<Arrival> inbox_;
  bool draining_ = false;

  std::mutex writing_;  // guards the rest
  std::unique_ptr<Responder> responder_;
  bool stream_ = false;
  bool streaming_ = false;  // the 200 has left, so a failure can only be told inside the stream
  std::vector<Choice> choices_;
  std::vector<Event> wholes_;
  size_t unfinished_ = 0;
  int64_t alternatives_ = 0;
  Usage usage_;
};

Dispatcher::Dispatcher(Engine engine, ServingOptions options, std::optional<int64_t> max_queued_requests)
    : options_(with_reply_formats(std::move(options), engine)),
      max_queued_requests_(max_queued_requests),
      workers_(worker_count()),
      compilers_(worker_count()),
      engine_(std::move(engine)) {
  const EngineOptions& started = EngineSeam::options(engine_);
  for (const AdapterSource& source : adapter_sources(started))
    check_adapter_name(source.name, started, options_);
}

Dispatcher::~Dispatcher() {
  workers_.stop();
  compilers_.stop();
  poller_.stop();
}

void Dispatcher::dispatch(const Protocol& protocol, std::string body, const std::shared_ptr<HttpReply>& reply,
                          std::optional<uint64_t> draw_key) {
  const auto generation = std::make_shared<Generation>(*this, protocol, reply);
  {
    const std::lock_guard lock(mutex_);
    open_.insert(generation);
  }
  reply->on_disconnect([weak = std::weak_ptr(generation)] {
    if (const auto abandoned = weak.lock()) abandoned->abandon();
  });
  const uint64_t key = draw_key.value_or(dispatched_++);
  workers_.post([generation, body = std::move(body), key] { generation->start(body, key); });
}

void Dispatcher::poll(std::function<bool()> attempt) {
  poller_.post([this, attempt = std::move(attempt)]() mutable {
    if (attempt()) return;
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
    poll(std::move(attempt));
  });
}

void Dispatcher::abort(const std::string& prefix) {
  std::unique_lock lock(mutex_);
  const auto open = open_;
  lock.unlock();
  for (const auto& generation : open) generation->abort_matching(prefix);
}

void Dispatcher::set_pause(Pause pause) {
  const std::lock_guard lock(mutex_);
  paused_ = pause != Pause::kNone;
  EngineSeam::set_pause(engine_, pause);
}

bool Dispatcher::idle() const {
  const std::lock_guard lock(mutex_);
  return open_.empty();
}

void Dispatcher::fail_all(const Failure& failure) {
  std::unique_lock lock(mutex_);
  const auto open = open_;
  lock.unlock();
  for (const auto& generation : open) generation->fail(failure);
}

}  // namespace katydid::server
