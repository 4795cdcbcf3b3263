#include "backends/cuda/peak_rate.h"

#include "backends/cuda/device.h"

namespace katydid {

PeakRate cuda_peak_rate(int32_t device_index) {
  const auto attribute = [&](cudaDeviceAttr name) {
    int value = 0;
    cuda::check(cudaDeviceGetAttribute(&value, name, device_index), "describing the GPU");
    return value;
  };
  return peak_rate_of(attribute(cudaDevAttrComputeCapabilityMajor),
                      attribute(cudaDevAttrComputeCapabilityMinor), attribute(cudaDevAttrMultiProcessorCount),
                      attribute(cudaDevAttrClockRate) * 1e3, KATYDID_HOPPER != 0);
}

}  // namespace katydid
