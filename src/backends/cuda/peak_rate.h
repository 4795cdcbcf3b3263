#pragma once

#include <cstdint>

namespace katydid {

// The multiply-adds that a GPU's tensor cores can do in a second, at its highest clock.
struct PeakRate {
  double bfloat16 = 0;
  double float8 = 0;  // with FP8 weights, as our kernels multiply them
};

// For a GPU that cuda_obstacle has passed.
PeakRate cuda_peak_rate(int32_t device_index);

}  // namespace katydid
