#include "base/staged_copier.h"

#include <algorithm>

#include "base/arithmetic.h"

namespace katydid {
namespace {

// Enough that threads end together, unless that would make a read short beside its system call.
constexpr size_t kReadsPerThread = 2;
constexpr size_t kReadGrain = size_t{64} << 10;

}  // namespace

void StagedCopier::copy(void* destination, const void* source, size_t bytes, const Mapping& mapping) {
  for (size_t done = 0; done < bytes; done += buffer_bytes_, next_ = (next_ + 1) % count_) {
    const size_t size = std::min(buffer_bytes_, bytes - done);
    const size_t read_bytes = round_up(divide_up(size, kReadsPerThread * pool_.threads()), kReadGrain);
    const std::byte* from = static_cast<const std::byte*>(source) + done;
    auto* buffer = static_cast<std::byte*>(buffers_.acquire(next_));
    pool_.run(static_cast<int64_t>(divide_up(size, read_bytes)), [&](int64_t read, int32_t /*thread*/) {
      const size_t offset = read * read_bytes;
      mapping.copy(buffer + offset, from + offset, std::min(read_bytes, size - offset));
    });
    buffers_.send(next_, static_cast<std::byte*>(destination) + done, size);
  }
}

}  // namespace katydid
