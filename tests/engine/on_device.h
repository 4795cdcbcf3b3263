#pragma once

#include <vector>

#include "katydid/options.h"
#include "tests/backends/backends.h"

namespace katydid::testing {

inline std::vector<BackendChoice> engine_devices() {
  return {{.name = "cpu", .cpu = CpuOptions{}}, {.name = "cuda", .cuda = CudaOptions{}}};
}

// For suites that start an engine on each of those.
class EngineOnDevice : public BackendTest {
 protected:
  static Device device() { return GetParam().cuda ? Device::kCuda : Device::kCpu; }
};

}  // namespace katydid::testing
