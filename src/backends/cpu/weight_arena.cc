#include "backends/cpu/weight_arena.h"

#include <sys/mman.h>

#include <algorithm>

#include "base/arithmetic.h"
#include "ops/host/host_memory.h"

namespace katydid {
namespace {

constexpr size_t kHugePageBytes = size_t{2} << 20;
constexpr size_t kRegionBytes = size_t{128} << 20;

}  // namespace

std::shared_ptr<void> WeightArena::take(size_t bytes) {
  bytes = round_up(bytes, 64);
  std::shared_ptr<void> region = region_.lock();
  if (!region || bytes > room_) {
    const size_t usable = round_up(std::max(bytes, kRegionBytes), kHugePageBytes);
    region = allocate_host_memory(usable + kHugePageBytes);
    region_ = region;
    next_ = region.get();
    room_ = usable + kHugePageBytes;
    std::align(kHugePageBytes, usable, next_, room_);
    madvise(next_, usable, MADV_HUGEPAGE);  // where this fails, small pages do
  }
  void* piece = next_;
  next_ = static_cast<std::byte*>(next_) + bytes;
  room_ -= bytes;
  return {region, piece};
}

}  // namespace katydid
