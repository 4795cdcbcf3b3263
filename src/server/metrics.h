#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <mutex>
#include <string>
#include <vector>

#include "katydid/engine.h"

namespace katydid::server {

inline constexpr const char* kPrometheusText = "text/plain; version=0.0.4; charset=utf-8";

inline double ratio(int64_t part, int64_t whole) {
  return whole > 0 ? static_cast<double>(part) / static_cast<double>(whole) : 0;
}

inline double accept_length(const Statistics& statistics) {
  return ratio(statistics.generated_tokens, statistics.generated_tokens - statistics.accepted_tokens);
}

// What the server measures, and the Prometheus text for it and the engine's statistics. Safe on any thread.
class Metrics {
 public:
  enum class Outcome { kCompleted, kAborted, kFailed };

  void record_first_tokens(int64_t count, double seconds, double queue_seconds);
  // `seconds` have passed since the same choice's previous tokens.
  void record_later_tokens(int64_t count, double seconds);
  void record_request(Outcome outcome, double seconds);

  std::string prometheus_text(const std::string& model_name, const EngineInfo& info,
                              const Statistics& statistics) const;

  // Over the last five seconds.
  double throughput() const;

 private:
  struct Histogram {
    std::vector<double> bounds;
    std::vector<int64_t> counts = std::vector<int64_t>(bounds.size() + 1);
    double sum = 0;

    void add(double value, int64_t times = 1);
  };

  struct Second {
    int64_t time = -1;
    int64_t tokens = 0;
  };

  int64_t current_second() const;
  void count_tokens(int64_t count);
  double tokens_per_second() const;

  static std::vector<double> request_bounds();
  static std::vector<double> token_bounds();

  const std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  mutable std::mutex mutex_;
  Histogram first_token_{request_bounds()};
  Histogram between_tokens_{token_bounds()};
  Histogram whole_request_{request_bounds()};
  Histogram queue_{request_bounds()};
  std::array<int64_t, 3> outcomes_{};
  std::array<Second, 6> recent_;  // a ring: five whole seconds, and the one under way
};

}  // namespace katydid::server
