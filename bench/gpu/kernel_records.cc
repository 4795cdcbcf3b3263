#include "bench/gpu/kernel_records.h"

#include "base/error.h"

#if __has_include(<cupti.h>)

#include <cuda_runtime_api.h>
#include <cupti.h>

#include <cstdlib>
#include <mutex>
#include <optional>
#include <utility>

#include "base/shared_library.h"

namespace katydid::bench {
namespace {

constexpr size_t kBufferBytes = size_t{4} << 20;

// Loaded on first use. Its callbacks take no context, and may come on a thread of its own.
struct Cupti {
  Cupti() {
    const std::string name = formatted("libcupti.so.{}", CUDART_VERSION / 1000);
    const std::string usual = "/usr/local/cuda/lib64/" + name;
    const std::string extra = "/usr/local/cuda/extras/CUPTI/lib64/" + name;
    const SharedLibrary library({name.c_str(), usual.c_str(), extra.c_str()});
    if (!library.loaded()) fail("{} is not in /usr/local/cuda or LD_LIBRARY_PATH", name);
    library.bind(explain, "cuptiGetResultString");
    library.bind(register_callbacks, "cuptiActivityRegisterCallbacks");
    library.bind(enable, "cuptiActivityEnable");
    library.bind(disable, "cuptiActivityDisable");
    library.bind(flush, "cuptiActivityFlushAll");
    library.bind(next_record, "cuptiActivityGetNextRecord");
  }

  void check(CUptiResult result) const {
    if (result == CUPTI_SUCCESS) return;
    const char* text = "an unknown error";
    explain(result, &text);
    fail("CUPTI failed with {}", text);
  }

  decltype(&cuptiGetResultString) explain = nullptr;
  decltype(&cuptiActivityRegisterCallbacks) register_callbacks = nullptr;
  decltype(&cuptiActivityEnable) enable = nullptr;
  decltype(&cuptiActivityDisable) disable = nullptr;
  decltype(&cuptiActivityFlushAll) flush = nullptr;
  decltype(&cuptiActivityGetNextRecord) next_record = nullptr;

  std::mutex mutex;
  std::vector<Slice> kernels;
  std::optional<uint64_t> origin;  // nanoseconds since 1970 are too many for a double
};

// Never destroyed, since CUPTI may hand back a buffer as the process exits.
Cupti& cupti() {
  static auto* const instance = new Cupti;
  return *instance;
}

void CUPTIAPI lend_buffer(uint8_t** buffer, size_t* bytes, size_t* most_records) {
  *buffer = static_cast<uint8_t*>(std::calloc(1, kBufferBytes));
  *bytes = *buffer != nullptr ? kBufferBytes : 0;
  *most_records = 0;
}

void CUPTIAPI read_buffer(CUcontext /*context*/, uint32_t /*stream*/, uint8_t* buffer, size_t /*bytes*/,
                          size_t used_bytes) {
  Cupti& self = cupti();
  const std::lock_guard lock(self.mutex);
  CUpti_Activity* record = nullptr;
  while (used_bytes > 0 && self.next_record(buffer, used_bytes, &record) == CUPTI_SUCCESS) {
    if (record->kind != CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) continue;
    // Later versions of the record only add to its end.
    const auto& kernel = *reinterpret_cast<const CUpti_ActivityKernel9*>(record);
    if (kernel.start == 0 || kernel.end < kernel.start) continue;  // it was not timed
    if (!self.origin) self.origin = kernel.start;
    const auto microseconds = [&](uint64_t time) {
      return static_cast<double>(static_cast<int64_t>(time - *self.origin)) / 1e3;
    };
    self.kernels.push_back({nullptr, kernel.name != nullptr ? kernel.name : "?", microseconds(kernel.start),
                            microseconds(kernel.end)});
  }
  std::free(buffer);
}

}  // namespace

KernelRecords::KernelRecords() {
  const Cupti& self = cupti();
  self.check(self.register_callbacks(lend_buffer, read_buffer));
  self.check(self.enable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL));
}

KernelRecords::~KernelRecords() { cupti().disable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL); }

std::vector<Slice> KernelRecords::take() {
  Cupti& self = cupti();
  self.check(self.flush(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED));
  const std::lock_guard lock(self.mutex);
  return std::exchange(self.kernels, {});
}

}  // namespace katydid::bench

#else

namespace katydid::bench {

KernelRecords::KernelRecords() { fail("this binary was built without CUPTI's headers"); }
KernelRecords::~KernelRecords() = default;
std::vector<Slice> KernelRecords::take() { return {}; }

}  // namespace katydid::bench

#endif
