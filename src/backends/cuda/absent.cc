// Stands in for the backend in a build without CUDA.

#include "backends/cuda/cuda_backend.h"
#include "backends/cuda/peak_rate.h"
#include "base/error.h"

namespace katydid {

constexpr const char* kNotCompiled = "this binary was built without CUDA";

void prepare_cuda_for_ranks() {}

std::optional<std::string> cuda_obstacle(int32_t /*device_index*/) { return kNotCompiled; }

std::unique_ptr<Backend> make_cuda_backend(const CudaOptions& /*options*/) { fail("{}", kNotCompiled); }

PeakRate cuda_peak_rate(int32_t /*device_index*/) { return {}; }

}  // namespace katydid
