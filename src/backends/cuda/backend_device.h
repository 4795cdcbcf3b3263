#pragma once

#include "backends/cuda/device.h"
#include "ops/backend.h"

namespace katydid::cuda {

// The device of a backend from make_cuda_backend, for a benchmark to record and time its ops on.
const Device& device_of(const Backend& backend);

}  // namespace katydid::cuda
