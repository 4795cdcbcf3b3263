#include "backends/cuda/plan_buffer.h"

#include <cstring>
#include <utility>

#include "base/error.h"

namespace katydid::cuda {

PlanBuffer::PlanBuffer(const Device& device, size_t bytes)
    : device_(device),
      bytes_(bytes),
      device_memory_(allocate_device(bytes)),
      host_memory_{allocate_pinned(bytes), allocate_pinned(bytes)} {}

const void* PlanBuffer::add_bytes(const void* source, size_t bytes) {
  const size_t start = round_up(used_, kAlignment);
  used_ = start + bytes;
  KATYDID_CHECK(used_ <= bytes_);
  if (bytes > 0) std::memcpy(static_cast<std::byte*>(host_memory_[0].get()) + start, source, bytes);
  return static_cast<std::byte*>(device_memory_.get()) + start;
}

void PlanBuffer::send() {
  device_.copy(device_memory_.get(), host_memory_[0].get(), std::exchange(used_, 0));
  std::swap(host_memory_[0], host_memory_[1]);
}

}  // namespace katydid::cuda
