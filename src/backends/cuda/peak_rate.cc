#include "backends/cuda/peak_rate.h"

#include "backends/cuda/device.h"

namespace katydid {

PeakRate cuda_peak_rate(int32_t device_index) {
  const auto attribute = [&](cudaDeviceAttr name) {
    int value = 0;
    cuda::check(cudaDeviceGetAttribute(&value, name, device_index), "describing the GPU");
    return value;
  };
  const int major = attribute(cudaDevAttrComputeCapabilityMajor);
  const int minor = attribute(cudaDevAttrComputeCapabilityMinor);
  // For one multiprocessor. The smaller chips of each generation have slower tensor cores.
  const double per_cycle = major == 9 || major == 10 ? 2048 : major == 8 && minor == 0 ? 1024 : 512;
  const double rate =
      per_cycle * attribute(cudaDevAttrMultiProcessorCount) * attribute(cudaDevAttrClockRate) * 1e3;
  return {.bfloat16 = rate, .float8 = KATYDID_HOPPER != 0 && major == 9 ? 2 * rate : rate};
}

}  // namespace katydid
