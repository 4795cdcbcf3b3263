// Stands in for the GPU benchmarks in a build without CUDA.

#include "base/error.h"
#include "bench/gpu/benchmarks.h"

namespace katydid::bench {

void benchmark_kernels(const KernelOptions& /*options*/) {
  fail("this benchmark needs a GPU, and this binary was built without CUDA");
}

void benchmark_mixture(const KernelOptions& options) { benchmark_kernels(options); }

}  // namespace katydid::bench
