#pragma once

#include <cstdint>
#include <memory>

#include "backends/cpu/kernels.h"
#include "backends/cpu/weight_arena.h"
#include "base/thread_pool.h"
#include "ops/weight.h"

namespace katydid {

struct CpuWeight final : Weight {
  // out += the row, of a weight that is neither gated nor MXFP4.
  void add_row_to(int32_t row, float* out) const;

  Panels panels;
  int32_t lanes = 0;
  std::shared_ptr<void> memory;
};

// Fills a weight whose shape is already set, in the memory that it has, if any. Codes, MXFP4, FP8, BF16 and
// FP16 keep their type. FP32 becomes FP16 if its range allows, and otherwise BF16, as do dummy weights.
void pack_panels(const HostWeight& source, const Kernels& kernels, ThreadPool& pool, WeightArena& arena,
                 CpuWeight& weight);

}  // namespace katydid
