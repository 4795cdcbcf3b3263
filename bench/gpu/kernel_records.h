#pragma once

#include <vector>

#include "bench/profile/tracer.h"

namespace katydid::bench {

// Has CUPTI note when each kernel of this process starts and ends, even inside a graph. One at a time.
class KernelRecords {
 public:
  // Throws an Error that says why, where CUPTI cannot be had.
  KernelRecords();
  ~KernelRecords();
  KernelRecords(const KernelRecords&) = delete;
  KernelRecords& operator=(const KernelRecords&) = delete;

  // The kernels since the last call, under their mangled names. All must have ended.
  static std::vector<Slice> take();
};

}  // namespace katydid::bench
