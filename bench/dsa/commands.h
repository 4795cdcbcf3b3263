#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "bench/dsa/run.h"

namespace katydid::bench {

// The flags of `bench dsa-decode` and `bench dsa-prefill`. An empty path is none.
struct DsaOptions {
  std::string baseline;
  std::string filter;
  std::optional<int32_t> sample;
  DsaRunOptions run;
  bool portable_only = false;
  std::string out;
  std::string chart;
  std::string times;  // an earlier run's `out`, which stands in for this run
};

// Each prints its progress and a summary, and then throws if an output was wrong.
void benchmark_dsa_decode(const DsaOptions& options);
void benchmark_dsa_prefill(const DsaOptions& options);

}  // namespace katydid::bench
