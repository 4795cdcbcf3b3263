#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <utility>

#include "base/log.h"
#include "checkpoint/hub/progress.h"
#include "cli/batch_files.h"
#include "cli/commands.h"
#include "cli/engine_flags.h"
#include "cli/serving_flags.h"
#include "cli/signals.h"
#include "engine/adapters/settings.h"
#include "engine/seam.h"
#include "server/dispatcher.h"

namespace katydid::cli {
namespace {

struct BatchFlags {
  EngineFlags engine;
  server::ServingOptions serving;
  std::string input;
  std::string output;
};

// Carries answers from the dispatcher's threads to the one that writes them.
class Answers {
 public:
  using List = std::vector<std::pair<const BatchRequest*, server::HttpResponse>>;

  void add(const BatchRequest* request, const server::HttpResponse& response) {
    const std::lock_guard lock(mutex_);
    list_.emplace_back(request, response);
    added_.notify_one();
  }

  // Waits only a moment, so that the caller notices signals.
  List take() {
    std::unique_lock lock(mutex_);
    added_.wait_for(lock, std::chrono::milliseconds(50), [this] { return !list_.empty(); });
    return std::exchange(list_, {});
  }

 private:
  std::mutex mutex_;
  std::condition_variable added_;
  List list_;
};

// Stands where a connection would. Requests to stream are refused as the file is read.
class BatchReply final : public server::HttpReply {
 public:
  BatchReply(Answers& answers, const BatchRequest& request) : answers_(answers), request_(request) {}

  void send(const server::HttpResponse& response) override { answers_.add(&request_, response); }
  void stream(std::string_view /*events*/) override {}
  void end_stream(std::string_view /*last_events*/) override {
    send(request_.protocol->refuse({400, "streaming is not supported in a batch"}));
  }
  void on_disconnect(std::function<void()> /*callback*/) override {}

 private:
  Answers& answers_;
  const BatchRequest& request_;
};

struct Failures {
  size_t count = 0;
  size_t first_line = SIZE_MAX;
  std::string first_message;

  void note(const BatchRequest& request, const std::string& message) {
    if (message.empty()) return;
    ++count;
    if (request.line > first_line) return;
    first_line = request.line;
    first_message = message;
  }
};

void answer(const BatchFlags& flags, const std::vector<const BatchRequest*>& pending, size_t total,
            BatchResults& results, Failures& failures) {
  Answers answers;
  server::Dispatcher dispatcher(flags.engine.start(), flags.serving, std::nullopt);
  const SignalCatcher interrupt(SIGINT);
  const SignalCatcher terminate(SIGTERM);
  // Enough to refill every slot at once, without tokenizing the whole file ahead.
  const size_t window = size_t{2} * dispatcher.engine().info().max_running_requests;
  Progress progress(flags.input, total - pending.size(), total, true, "requests");
  size_t sent = 0;
  for (size_t answered = 0; answered < pending.size();) {
    if (interrupt.caught() || terminate.caught()) {
      fail("interrupted{}", flags.output.empty() ? "" : "; the same command carries on from here");
    }
    if (const std::optional<std::string> failure = EngineSeam::failure(dispatcher.engine())) {
      throw Error(*failure);
    }
    for (; sent < std::min(pending.size(), answered + window); ++sent) {
      const BatchRequest& request = *pending[sent];
      dispatcher.dispatch(*request.protocol, request.body, std::make_shared<BatchReply>(answers, request),
                          request.draw_key);
    }
    const Answers::List arrived = answers.take();
    for (const auto& [request, response] : arrived) failures.note(*request, results.add(*request, response));
    answered += arrived.size();
    progress.advance(std::ssize(arrived));
  }
}

void run_batch(BatchFlags& flags) {
  const std::string model = flags.engine.options().model;
  if (flags.serving.model_name.empty()) flags.serving.model_name = model;
  if (flags.input.empty()) fail("name the file of requests with --input-file");
  if (flags.input == "-") flags.input = "/dev/stdin";
  if (flags.output == "-") flags.output.clear();

  // Both files are checked before a model takes minutes to load.
  std::string identity = flags.serving.model_name;
  const EngineOptions options = flags.engine.options();
  for (const AdapterSource& source : adapter_sources(options))
    identity += formatted(" {}={}", source.name, source.path);
  const std::vector<BatchRequest> requests = read_batch_requests(flags.input, identity);
  BatchResults results(flags.output, requests);
  Failures failures;
  std::vector<const BatchRequest*> pending;
  for (const BatchRequest& request : requests) {
    if (!request.fault.empty()) {
      failures.note(request, results.add_fault(request));
    } else if (!results.has(request)) {
      pending.push_back(&request);
    }
  }
  if (const size_t kept = requests.size() - pending.size() - failures.count; kept > 0) {
    log_message(LogLevel::kInfo, "{} already answers {} of {} requests", flags.output, kept, requests.size());
  }
  if (!pending.empty()) answer(flags, pending, requests.size(), results, failures);
  if (failures.count > 0) {
    fail("{} of {} requests failed, the first on line {} of {}: {}", failures.count, requests.size(),
         failures.first_line, flags.input, failures.first_message);
  }
}

}  // namespace

void add_batch(Command parent) {
  Command command = parent.add_command("batch", "Answer a file of requests in OpenAI's batch format");
  const auto flags = std::make_shared<BatchFlags>();
  command.add_config_flag();
  command.add_text("--input-file,-i", "FILE", "One request a line; - is standard input", flags->input);
  command.add_text("--output-file,-o", "FILE", "Resumed if it exists (default: standard output)",
                   flags->output);
  add_serving_flags(command, flags->serving);
  flags->engine.add_to(command);
  command.set_action([flags] { flags->engine.run([&] { run_batch(*flags); }); });
}

}  // namespace katydid::cli
