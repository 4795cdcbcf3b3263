#include "server/metrics.h"

#include <algorithm>
#include <string_view>

#include "base/format.h"

namespace katydid::server {
namespace {

std::string escaped_label(std::string_view value) {
  std::string escaped;
  for (const char letter : value) {
    if (letter == '"' || letter == '\\' || letter == '\n') escaped += '\\';
    escaped += letter == '\n' ? 'n' : letter;
  }
  return escaped;
}

}  // namespace

std::vector<double> Metrics::request_bounds() {
  return {0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.2, 0.4, 0.6, 0.8, 1,   2,
          4,     6,     8,    10,   20,   40,   60,   80,  100, 200, 400, 600, 1200};
}

std::vector<double> Metrics::token_bounds() {
  return {0.001, 0.002, 0.004, 0.006, 0.008, 0.01, 0.015, 0.02, 0.025, 0.03, 0.04,
          0.06,  0.08,  0.1,   0.2,   0.4,   0.6,  0.8,   1,    2,     4,    8};
}

void Metrics::Histogram::add(double value, int64_t times) {
  counts[std::lower_bound(bounds.begin(), bounds.end(), value) - bounds.begin()] += times;
  sum += value * static_cast<double>(times);
}

void Metrics::record_first_tokens(int64_t count, double seconds, double queue_seconds) {
  const std::lock_guard lock(mutex_);
  first_token_.add(seconds);
  queue_.add(queue_seconds);
  count_tokens(count);
}

void Metrics::record_later_tokens(int64_t count, double seconds) {
  const std::lock_guard lock(mutex_);
  between_tokens_.add(seconds / static_cast<double>(count), count);
  count_tokens(count);
}

void Metrics::record_request(Outcome outcome, double seconds) {
  const std::lock_guard lock(mutex_);
  ++outcomes_[static_cast<size_t>(outcome)];
  if (outcome == Outcome::kCompleted) whole_request_.add(seconds);
}

int64_t Metrics::current_second() const {
  return std::chrono::duration_cast<std::chrono::seconds>(std::chrono::steady_clock::now() - start_).count();
}

void Metrics::count_tokens(int64_t count) {
  const int64_t now = current_second();
  Second& second = recent_[static_cast<size_t>(now) % recent_.size()];
  if (second.time != now) second = {.time = now};
  second.tokens += count;
}

double Metrics::tokens_per_second() const {
  const int64_t now = current_second();
  const int64_t window = std::ssize(recent_) - 1;
  int64_t tokens = 0;
  for (const Second& second : recent_) {
    if (second.time < now && second.time >= now - window) tokens += second.tokens;
  }
  return ratio(tokens, window);
}

double Metrics::throughput() const {
  const std::lock_guard lock(mutex_);
  return tokens_per_second();
}

std::string Metrics::prometheus_text(const std::string& model_name, const EngineInfo& info,
                                     const Statistics& statistics) const {
  // Dashboards filter on the others.
  const std::string label =
      formatted(R"(model_name="{}",engine_type="unified",tp_rank="0",pp_rank="0",moe_ep_rank="0")",
                escaped_label(model_name));
  std::string text;
  const auto declare = [&](std::string_view name, std::string_view type, std::string_view help) {
    text += formatted("# HELP sglang:{0} {1}\n# TYPE sglang:{0} {2}\n", name, help, type);
  };
  const auto sample = [&](std::string_view name, auto value) {
    text += formatted("sglang:{}{{{}}} {}\n", name, label, value);
  };
  const auto gauge = [&](std::string_view name, auto value, std::string_view help) {
    declare(name, "gauge", help);
    sample(name, value);
  };
  const auto counter = [&](std::string_view name, int64_t value, std::string_view help) {
    declare(name, "counter", help);
    sample(name, value);
  };
  const auto histogram = [&](const std::string& name, const Histogram& values, std::string_view help) {
    declare(name, "histogram", help);
    int64_t total = 0;
    for (size_t index = 0; index < values.counts.size(); ++index) {
      total += values.counts[index];
      const std::string bound = index < values.bounds.size() ? formatted("{}", values.bounds[index]) : "+Inf";
      text += formatted("sglang:{}_bucket{{{},le=\"{}\"}} {}\n", name, label, bound, total);
    }
    sample(name + "_sum", values.sum);
    sample(name + "_count", total);
  };
  const auto outcomes = [&](Outcome outcome) { return outcomes_[static_cast<size_t>(outcome)]; };

  const std::lock_guard lock(mutex_);
  gauge("num_running_reqs", statistics.running, "Sequences being computed.");
  gauge("num_queue_reqs", statistics.queued, "Sequences waiting.");
  gauge("num_retracted_reqs", statistics.preempted, "Sequences waiting that have been preempted.");
  gauge("num_used_tokens", statistics.used_tokens, "KV cache tokens that running sequences hold.");
  gauge("token_usage", ratio(statistics.used_tokens, statistics.total_tokens),
        "The share of the KV cache that running sequences hold.");
  gauge("max_total_num_tokens", statistics.total_tokens, "The size of the KV cache in tokens.");
  gauge("page_size", info.page_size, "Tokens in a page of the KV cache.");
  gauge("num_pages", statistics.total_tokens / info.page_size, "The size of the KV cache in pages.");
  gauge("context_len", info.context_length, "The most tokens in one sequence.");
  gauge("cache_hit_rate", ratio(statistics.cached_tokens, statistics.prompt_tokens),
        "The share of all prompt tokens that came from the prefix cache.");
  gauge("gen_throughput", tokens_per_second(), "Tokens generated per second, over the last five seconds.");
  if (info.draft_tokens > 0) {
    gauge("spec_accept_length", accept_length(statistics),
          "Tokens that a step gives a sequence, on average.");
    gauge("spec_accept_rate", ratio(statistics.accepted_tokens, statistics.drafted_tokens),
          "The share of all drafted tokens that were accepted.");
  }
  counter("prompt_tokens_total", statistics.prompt_tokens, "Prompt tokens, cached or not.");
  counter("cached_tokens_total", statistics.cached_tokens, "Prompt tokens taken from the prefix cache.");
  counter("generation_tokens_total", statistics.generated_tokens, "Tokens generated.");
  counter("num_retracted_requests_total", statistics.preemptions, "Times that a sequence was preempted.");
  counter("num_requests_total", outcomes(Outcome::kCompleted), "Requests answered in full.");
  counter("num_aborted_requests_total", outcomes(Outcome::kAborted), "Requests whose client left.");
  counter("num_failed_requests_total", outcomes(Outcome::kFailed), "Requests that failed once accepted.");
  histogram("time_to_first_token_seconds", first_token_,
            "From a request's arrival to a choice's first token.");
  histogram("inter_token_latency_seconds", between_tokens_, "Between the tokens of a choice.");
  histogram("e2e_request_latency_seconds", whole_request_, "From a request's arrival to its last token.");
  histogram("queue_time_seconds", queue_, "How long a choice waited for its first step.");
  return text;
}

}  // namespace katydid::server
