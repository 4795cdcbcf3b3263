#include "engine/output_worker.h"

#include <utility>

#include "base/log.h"
#include "engine/choice_output.h"

namespace katydid {

struct OutputWorker::Stream {
  std::shared_ptr<const Job> job;
  EventCallback callback;
  std::vector<ChoiceOutput> choices;
  int32_t open_choices = 0;
};

OutputWorker::OutputWorker(std::optional<Tokenizer> tokenizer, std::function<void(SequenceId)> cancel)
    : tokenizer_(std::move(tokenizer)), cancel_(std::move(cancel)), thread_([this] { run(); }) {}

OutputWorker::~OutputWorker() { finish(); }

bool OutputWorker::open(std::shared_ptr<const Job> job, EventCallback callback) {
  return post([this, job = std::move(job), callback = std::move(callback)]() mutable {
    auto stream = std::make_unique<Stream>(Stream{job, std::move(callback), {}, job->request.n});
    for (int32_t choice = 0; choice < job->request.n; ++choice) {
      stream->choices.emplace_back(*job, choice, tokenizer_ ? &*tokenizer_ : nullptr);
    }
    streams_.emplace(job->id, std::move(stream));
    if (failure_) end_request(job->id, FinishReason::kError, *failure_);
  });
}

void OutputWorker::deliver(std::vector<SequenceUpdate> updates) {
  post([this, updates = std::move(updates)]() mutable {
    for (SequenceUpdate& update : updates) {
      const RequestId id = request_of(update.id);
      try {
        handle(std::move(update));
      } catch (const std::exception& exception) {
        end_request(id, FinishReason::kError, exception.what());
      }
    }
  });
}

void OutputWorker::abort(RequestId id) {
  post([this, id] { end_request(id, FinishReason::kAbort); });
}

void OutputWorker::abort_all() {
  post([this] { end_all(FinishReason::kAbort); });
}

void OutputWorker::set_weight_version(std::string version) {
  post([this, version = std::move(version)] { weight_version_ = version; });
}

void OutputWorker::fail(std::string error) {
  post([this, error = std::move(error)] {
    failure_ = error;
    end_all(FinishReason::kError, error);
  });
}

void OutputWorker::finish() {
  {
    const std::lock_guard lock(mutex_);
    finishing_ = true;
  }
  wake_.notify_one();
  if (thread_.joinable()) thread_.join();
}

bool OutputWorker::post(std::function<void()> task) {
  {
    const std::lock_guard lock(mutex_);
    if (finishing_) return false;
    tasks_.push_back(std::move(task));
  }
  wake_.notify_one();
  return true;
}

void OutputWorker::run() {
  std::vector<std::function<void()>> tasks;
  for (bool finishing = false; !finishing; tasks.clear()) {
    {
      std::unique_lock lock(mutex_);
      wake_.wait(lock, [this] { return finishing_ || !tasks_.empty(); });
      tasks.swap(tasks_);
      finishing = finishing_;
    }
    for (const std::function<void()>& task : tasks) task();
  }
  end_all(FinishReason::kAbort);
}

void OutputWorker::handle(SequenceUpdate update) {
  const SequenceId id = update.id;
  const auto entry = streams_.find(request_of(id));
  if (entry == streams_.end()) return;
  ChoiceOutput& choice = entry->second->choices[choice_of(id)];
  if (choice.finished()) return;

  const bool scheduler_knows = update.finish_reason != FinishReason::kNone;
  Event event = choice.next(std::move(update));
  generated_tokens_ += std::ssize(event.tokens);
  if (choice.finished() && !scheduler_knows) cancel_(id);
  if (!emit(*entry->second, std::move(event))) streams_.erase(entry);
}

void OutputWorker::end_request(RequestId id, FinishReason reason, const std::string& error) {
  const auto entry = streams_.find(id);
  if (entry == streams_.end()) return;
  Stream& stream = *entry->second;
  for (int32_t choice = 0; choice < stream.job->request.n; ++choice) {
    if (stream.choices[choice].finished()) continue;
    cancel_(sequence_id(id, choice));
    if (!emit(stream, stream.choices[choice].end(reason, error))) break;
  }
  streams_.erase(entry);
}

void OutputWorker::end_all(FinishReason reason, const std::string& error) {
  while (!streams_.empty()) end_request(streams_.begin()->first, reason, error);
}

bool OutputWorker::emit(Stream& stream, Event event) {
  if (event.finish_reason != FinishReason::kNone) --stream.open_choices;
  event.last = stream.open_choices == 0;
  event.weight_version = weight_version_;
  std::string cause;
  try {
    stream.callback(std::move(event));
    return stream.open_choices > 0;
  } catch (const std::exception& exception) {
    cause = exception.what();
  } catch (...) {
    cause = "an unknown exception";
  }
  log_message(LogLevel::kWarning, "request {} is aborted because its callback threw: {}", stream.job->id,
              cause);
  for (int32_t choice = 0; choice < stream.job->request.n; ++choice)
    cancel_(sequence_id(stream.job->id, choice));
  return false;
}

}  // namespace katydid
