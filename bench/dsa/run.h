#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "bench/dsa/cases.h"
#include "ops/backend.h"

namespace katydid::bench {

// Issues one layer's ops.
using Call = std::function<void()>;

// Within a step, runs calls that each write `out`, ending with the last, and returns the milliseconds of one.
using CallTimer = std::function<double(const std::vector<Call>& calls, const Tensor& out)>;

struct DsaRunOptions {
  bool cold = false;        // several layers take turns, each with its own weights and caches
  bool full_block = false;  // otherwise random values stand in for the first projection
  // A server's default on a GPU. A case of more tokens takes several steps, whose times are added.
  int32_t step_tokens = 8192;
};

struct DsaVerdict {
  size_t checked = 0;               // cases
  std::vector<std::string> faults;  // a line for each that was wrong
};

// Times the cases, a layer at a time, and reports each by its index. Then checks at least 2% of them.
DsaVerdict run_dsa_cases(std::unique_ptr<Backend> backend, const CallTimer& timer,
                         const std::vector<DsaCase>& cases, const DsaRunOptions& options,
                         const std::function<void(size_t index, double milliseconds)>& report);

}  // namespace katydid::bench
