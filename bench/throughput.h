#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "katydid/engine.h"

namespace katydid::bench {

// News of one request to a Target.
struct Progress {
  int64_t new_tokens = 0;  // an estimate will do
  bool finished = false;
  // With `finished`.
  int64_t output_tokens = 0;
  int64_t cached_tokens = 0;
  std::string error;
  std::optional<int64_t> accepted_tokens;  // with speculation
};

// What is being measured: an engine in this process, or a server.
class Target {
 public:
  using Listener = std::function<void(const Progress&)>;

  virtual ~Target() = default;
  virtual std::string device() const = 0;
  // Token ids below this are valid.
  virtual int32_t vocabulary() const = 0;
  // Starts a greedy request that ignores EOS. `listener` is called on another thread.
  virtual void launch(std::vector<int32_t> prompt, int32_t output_tokens, Listener listener) = 0;
};

std::unique_ptr<Target> engine_target(Engine engine);

struct ServerAddress {
  std::string url;  // with or without /v1
  std::string model;
  std::string api_key;
  int32_t vocabulary = 0;
};

// Streams from any server's /v1/completions.
std::unique_ptr<Target> server_target(ServerAddress address, int32_t connections);

struct Workload {
  int32_t input_tokens = 0;
  int32_t output_tokens = 0;
  int32_t prompts = 0;
  int32_t concurrency = 0;
  uint64_t seed = 0;
};

struct Percentiles {
  double p50 = 0;
  double p99 = 0;
};

struct Throughput {
  std::string device;
  Workload workload;
  double seconds = 0;
  int64_t cached_tokens = 0;
  Percentiles first_token_ms;
  std::optional<Percentiles> per_token_ms;  // of the tokens after the first
  // Known only of an engine in this process.
  std::optional<double> accept_length;  // tokens that a step gives a sequence, with speculation
  std::optional<double> ready_seconds;
  std::optional<double> peak_resident_mb;

  std::string json() const;
  std::string table() const;
};

// Warms up, then times the workload's distinct random prompts, with progress on standard error. Throws if a
// request fails or returns the wrong number of tokens.
Throughput measure_throughput(Target& target, const Workload& workload);

// The most memory that this process has had resident, in millions of bytes.
std::optional<double> peak_resident_mb();

}  // namespace katydid::bench
