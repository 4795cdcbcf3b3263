#include "backends/cpu/weight_arena.h"

#include <sys/mman.h>

#include <algorithm>
#include <utility>

#include "base/arithmetic.h"
#include "ops/host/host_memory.h"

namespace katydid {
namespace {

constexpr size_t kHugePageBytes = size_t{2} << 20;
constexpr size_t kRegionBytes = size_t{128} << 20;

}  // namespace

std::shared_ptr<void> allocate_huge_pages(size_t bytes) {
  size_t room = bytes + kHugePageBytes;
  std::shared_ptr<void> memory = allocate_host_memory(room);
  void* start = memory.get();
  std::align(kHugePageBytes, bytes, start, room);
  madvise(start, bytes, MADV_HUGEPAGE);  // where this fails, small pages do
  return {std::move(memory), start};
}

std::shared_ptr<void> WeightArena::take(size_t bytes) {
  bytes = round_up(bytes, 64);
  std::shared_ptr<void> region = region_.lock();
  if (!region || bytes > room_) {
    const size_t usable = round_up(std::max(bytes, kRegionBytes), kHugePageBytes);
    region = allocate_huge_pages(usable);
    region_ = region;
    next_ = region.get();
    room_ = usable;
  }
  void* piece = next_;
  next_ = static_cast<std::byte*>(next_) + bytes;
  room_ -= bytes;
  return {region, piece};
}

}  // namespace katydid
