#pragma once

#include <cstdint>

namespace katydid {

// The multiply-adds that a GPU's tensor cores can do in a second, at its highest clock.
struct PeakRate {
  double bfloat16 = 0;
  double float8 = 0;  // with FP8 weights, as our kernels multiply them
};

// `major` and `minor` are the compute capability. Only the Hopper kernels multiply in FP8.
constexpr PeakRate peak_rate_of(int32_t major, int32_t minor, int32_t multiprocessors, double hertz,
                                bool hopper_kernels) {
  // For one multiprocessor. The smaller chips of each generation have slower tensor cores.
  const double per_cycle = major == 9 || major == 10 ? 2048 : major == 8 && minor == 0 ? 1024 : 512;
  const double rate = per_cycle * multiprocessors * hertz;
  return {.bfloat16 = rate, .float8 = hopper_kernels && major == 9 ? 2 * rate : rate};
}

// For a GPU that cuda_obstacle has passed.
PeakRate cuda_peak_rate(int32_t device_index);

}  // namespace katydid
