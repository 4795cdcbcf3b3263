// Stands in for the GPU benchmarks in a build without CUDA.

#include "base/error.h"
#include "bench/gpu/benchmarks.h"
#include "bench/gpu/call_timers.h"
#include "bench/profile/tracer.h"

namespace katydid::bench {
namespace {

[[noreturn]] void refuse() { fail("this benchmark needs a GPU, and this binary was built without CUDA"); }

}  // namespace

void benchmark_kernels(const KernelOptions& /*options*/) { refuse(); }
void benchmark_mixture(const KernelOptions& /*options*/) { refuse(); }
CallTimer replay_timer(const Backend& /*backend*/) { refuse(); }
CallTimer eager_timer(const Backend& /*backend*/) { refuse(); }
std::unique_ptr<Tracer> make_gpu_tracer(Backend& /*backend*/, bool /*events*/) { refuse(); }

}  // namespace katydid::bench
