#pragma once

#include <array>
#include <cstdint>
#include <map>

#include "backends/cuda/hopper/tiling.h"
#include "backends/cuda/hopper/tiling_costs.h"

namespace katydid::cuda::hopper {

double estimated_microseconds(const TilingCosts& costs, const Machine& machine, const Gemm& gemm,
                              const Tiling& tiling);

// Picks for each GEMM the tiling that a model of their costs expects to be fastest.
class TilingChooser {
 public:
  // With `repeatable`, K is never split.
  TilingChooser(const Machine& machine, bool repeatable) : machine_(machine), repeatable_(repeatable) {}

  Tiling choose(const Gemm& gemm);

 private:
  Machine machine_;
  bool repeatable_;
  // Weighing takes longer than a small GEMM runs, and every layer asks the same questions.
  std::map<std::array<int32_t, 11>, Tiling> chosen_;
};

}  // namespace katydid::cuda::hopper
