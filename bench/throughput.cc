#include "bench/throughput.h"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <condition_variable>
#include <cstdio>
#include <fstream>
#include <mutex>
#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "base/random.h"

namespace katydid::bench {
namespace {

using Clock = std::chrono::steady_clock;
using Prompt = std::vector<int32_t>;

constexpr int32_t kWarmUpPrompts = 2;
constexpr int32_t kWarmUpInputTokens = 64;
constexpr int32_t kWarmUpOutputTokens = 8;

double milliseconds(Clock::duration span) { return std::chrono::duration<double, std::milli>(span).count(); }

class EngineTarget final : public Target {
 public:
  explicit EngineTarget(Engine engine) : engine_(std::move(engine)), adapters_(engine_.adapters()) {
    // An adapter is copied to the device when it is first used.
    for (const auto& adapter : adapters_)
      engine_.generate({.prompt = {0}, .sampling = {.max_tokens = 1}, .adapter = adapter});
  }

  std::string device() const override { return engine_.info().device; }
  int32_t vocabulary() const override { return engine_.info().vocabulary_size; }

  void launch(Prompt prompt, int32_t output_tokens, Listener listener) override {
    Request request{.prompt = std::move(prompt),
                    .sampling = {.max_tokens = output_tokens, .temperature = 0, .ignore_eos = true}};
    if (!adapters_.empty()) request.adapter = adapters_[launches_++ % adapters_.size()];
    engine_.submit(std::move(request), [listener = std::move(listener),
                                        drafts = engine_.info().draft_tokens > 0,
                                        total = int64_t{0}](Event event) mutable {
      total += std::ssize(event.tokens);
      listener({.new_tokens = std::ssize(event.tokens),
                .finished = event.last,
                .output_tokens = total,
                .cached_tokens = event.cached_tokens,
                .error = std::move(event.error),
                .accepted_tokens = drafts ? std::optional<int64_t>(event.accepted_tokens) : std::nullopt});
    });
  }

 private:
  Engine engine_;
  std::vector<std::shared_ptr<const Adapter>> adapters_;  // which requests take in turn
  size_t launches_ = 0;
};

// Prompts differ from their first token on, as far as the vocabulary allows, so none has a prefix to reuse.
std::vector<Prompt> random_prompts(const Workload& workload, uint64_t first_number, uint64_t vocabulary) {
  std::vector<Prompt> prompts(workload.prompts, Prompt(workload.input_tokens));
  uint64_t number = first_number;
  for (Prompt& prompt : prompts) {
    const uint64_t key = random_bits(workload.seed, ++number);
    for (size_t index = 0; index < prompt.size(); ++index) {
      const uint64_t draw =
          index == 0 ? (random_bits(workload.seed, 0) >> 1) + number : random_bits(key, index);
      prompt[index] = static_cast<int32_t>(draw % vocabulary);
    }
  }
  return prompts;
}

// One pass over a workload. Listeners share it, since they can outlive a pass that fails.
class Pass : public std::enable_shared_from_this<Pass> {
 public:
  struct Timing {
    Clock::time_point launched;
    std::optional<Clock::time_point> first_token;
    Clock::time_point finished;
  };

  Pass(const Workload& workload, const char* name)
      : workload_(workload), name_(name), timings_(workload.prompts) {}

  void run(Target& target, std::vector<Prompt> prompts) {
    const bool terminal = isatty(STDERR_FILENO) != 0;
    const auto period = std::chrono::milliseconds(terminal ? 250 : 5000);
    auto next_report = Clock::now() + period;
    std::unique_lock lock(mutex_);
    for (int32_t launched = 0; finished_ < workload_.prompts && error_.empty();) {
      if (launched < workload_.prompts && launched - finished_ < workload_.concurrency) {
        const int32_t index = launched++;
        timings_[index].launched = Clock::now();
        lock.unlock();
        target.launch(
            std::move(prompts[index]), workload_.output_tokens,
            [self = shared_from_this(), index](const Progress& progress) { self->note(index, progress); });
        lock.lock();
      } else if (changed_.wait_until(lock, next_report) == std::cv_status::timeout) {
        report(terminal ? '\r' : '\n');
        next_report = Clock::now() + period;
      }
    }
    if (!error_.empty()) throw Error(error_);
    report('\n');
  }

  // These are for after `run`.
  const std::vector<Timing>& timings() const { return timings_; }
  int64_t cached_tokens() const { return cached_tokens_; }
  std::optional<double> accept_length() const {
    if (!accepted_tokens_) return std::nullopt;
    return static_cast<double>(tokens_) / static_cast<double>(tokens_ - *accepted_tokens_);
  }

 private:
  void note(int32_t index, const Progress& progress) {
    const Clock::time_point now = Clock::now();
    const std::lock_guard lock(mutex_);
    Timing& timing = timings_[index];
    if (!timing.first_token) timing.first_token = now;
    tokens_ += progress.new_tokens;
    if (!progress.finished) return;
    timing.finished = now;
    cached_tokens_ += progress.cached_tokens;
    if (progress.accepted_tokens) accepted_tokens_ = accepted_tokens_.value_or(0) + *progress.accepted_tokens;
    ++finished_;
    if (error_.empty() && !progress.error.empty()) error_ = "a request failed: " + progress.error;
    if (error_.empty() && progress.output_tokens != workload_.output_tokens) {
      error_ = formatted("a request returned {} tokens instead of {}", progress.output_tokens,
                         workload_.output_tokens);
    }
    changed_.notify_one();
  }

  void report(char ending) const {
    const std::string line =
        formatted("{}: {}/{} requests, {}/{} tokens{}", name_, finished_, workload_.prompts, tokens_,
                  int64_t{workload_.prompts} * workload_.output_tokens, ending);
    std::fputs(line.c_str(), stderr);
  }

  const Workload workload_;
  const char* const name_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Timing> timings_;
  int32_t finished_ = 0;
  int64_t tokens_ = 0;
  int64_t cached_tokens_ = 0;
  std::optional<int64_t> accepted_tokens_;
  std::string error_;
};

// Interpolates between neighbours, as numpy does.
Percentiles percentiles(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  const auto at = [&](double share) {
    const double rank = share * static_cast<double>(values.size() - 1);
    const auto below = static_cast<size_t>(rank);
    return std::lerp(values[below], values[std::min(below + 1, values.size() - 1)], rank - std::floor(rank));
  };
  return {.p50 = at(0.5), .p99 = at(0.99)};
}

Json figures(const Throughput& result) {
  const Workload& workload = result.workload;
  const auto rounded = [](std::optional<double> value) {
    return value ? Json(std::round(*value * 1e3) / 1e3) : Json();
  };
  const auto per_second = [&](double tokens) { return rounded(tokens * workload.prompts / result.seconds); };
  Json object;
  object["device"] = result.device;
  object["input_len"] = workload.input_tokens;
  object["output_len"] = workload.output_tokens;
  object["num_prompts"] = workload.prompts;
  object["concurrency"] = workload.concurrency;
  object["cached_tokens"] = result.cached_tokens;
  if (result.accept_length) object["accept_length"] = rounded(result.accept_length);
  object["duration_s"] = rounded(result.seconds);
  object["output_tokens_per_s"] = per_second(workload.output_tokens);
  object["input_tokens_per_s"] = per_second(workload.input_tokens);
  object["ttft_ms_p50"] = rounded(result.first_token_ms.p50);
  object["ttft_ms_p99"] = rounded(result.first_token_ms.p99);
  object["tpot_ms_p50"] = result.per_token_ms ? rounded(result.per_token_ms->p50) : Json();
  object["tpot_ms_p99"] = result.per_token_ms ? rounded(result.per_token_ms->p99) : Json();
  object["ready_s"] = rounded(result.ready_seconds);
  object["peak_rss_mb"] = rounded(result.peak_resident_mb);
  return object;
}

}  // namespace

std::unique_ptr<Target> engine_target(Engine engine) {
  return std::make_unique<EngineTarget>(std::move(engine));
}

std::string Throughput::json() const { return json_text(figures(*this)) + '\n'; }

std::string Throughput::table() const {
  const Json object = figures(*this);
  std::string text;
  for (const auto& [name, value] : object.get_ref<const Json::object_t&>()) {
    if (value.is_null()) continue;
    text += formatted("{:<21}{}\n", name, value.is_string() ? value.get<std::string>() : json_text(value));
  }
  return text;
}

Throughput measure_throughput(Target& target, const Workload& workload) {
  std::fprintf(stderr, "measuring %s\n", target.device().c_str());
  const Workload warm_up{.input_tokens = std::min(workload.input_tokens, kWarmUpInputTokens),
                         .output_tokens = std::min(workload.output_tokens, kWarmUpOutputTokens),
                         .prompts = kWarmUpPrompts,
                         .concurrency = workload.concurrency,
                         .seed = workload.seed};
  std::make_shared<Pass>(warm_up, "warm-up")->run(target, random_prompts(warm_up, 0, target.vocabulary()));

  const auto pass = std::make_shared<Pass>(workload, "timed");
  pass->run(target, random_prompts(workload, kWarmUpPrompts, target.vocabulary()));

  std::vector<double> first_token;
  std::vector<double> per_token;
  const Clock::time_point start = pass->timings().front().launched;
  Clock::time_point end = start;
  for (const Pass::Timing& timing : pass->timings()) {
    end = std::max(end, timing.finished);
    first_token.push_back(milliseconds(*timing.first_token - timing.launched));
    if (workload.output_tokens > 1) {
      per_token.push_back(milliseconds(timing.finished - *timing.first_token) / (workload.output_tokens - 1));
    }
  }
  return {.device = target.device(),
          .workload = workload,
          .seconds = milliseconds(end - start) / 1e3,
          .cached_tokens = pass->cached_tokens(),
          .first_token_ms = percentiles(first_token),
          .per_token_ms = per_token.empty() ? std::nullopt : std::optional(percentiles(per_token)),
          .accept_length = pass->accept_length()};
}

// getrusage would also count the process that this one was forked from.
std::optional<double> peak_resident_mb() {
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word;) {
    if (double kibibytes = 0; word == "VmHWM:" && status >> kibibytes) return kibibytes * 1024 / 1e6;
  }
  return std::nullopt;
}

}  // namespace katydid::bench
