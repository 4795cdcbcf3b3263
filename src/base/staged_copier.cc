#include "base/staged_copier.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "base/arithmetic.h"

namespace katydid {
namespace {

// Enough that threads end together, unless that would make a read short beside its system call.
constexpr size_t kReadsPerThread = 2;
constexpr size_t kReadGrain = size_t{64} << 10;
constexpr size_t kPageBytes = 4096;

void gather(std::byte* destination, const std::byte* source, const ByteRuns& runs, const Mapping& mapping) {
  // Where no gap can hold a whole page, skipping them would save the file nothing and cost many calls.
  const bool through_gaps = mapping.descriptor >= 0 && runs.stride - runs.bytes < kPageBytes;
  std::vector<std::byte> span(through_gaps ? (runs.count - 1) * runs.stride + runs.bytes : 0);
  if (through_gaps) mapping.copy(span.data(), source, span.size());
  for (size_t run = 0; run < runs.count; ++run, destination += runs.bytes) {
    if (through_gaps) {
      std::memcpy(destination, &span[run * runs.stride], runs.bytes);
    } else {
      mapping.copy(destination, source + run * runs.stride, runs.bytes);
    }
  }
}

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

void StagedCopier::copy(void* destination, const void* source, const ByteRuns& runs, const Mapping& mapping) {
  auto* to = static_cast<std::byte*>(destination);
  const auto* from = static_cast<const std::byte*>(source);
  if (runs.stride == runs.bytes) return copy(to, from, runs.count * runs.bytes, mapping);
  if (runs.bytes > buffer_bytes_) {
    for (size_t run = 0; run < runs.count; ++run)
      copy(to + run * runs.bytes, from + run * runs.stride, runs.bytes, mapping);
    return;
  }
  const size_t fitting = buffer_bytes_ / runs.bytes;
  const size_t each_read = divide_up(kReadGrain, runs.stride);
  for (size_t done = 0; done < runs.count; done += fitting, next_ = (next_ + 1) % count_) {
    const size_t count = std::min(fitting, runs.count - done);
    auto* buffer = static_cast<std::byte*>(buffers_.acquire(next_));
    pool_.run(static_cast<int64_t>(divide_up(count, each_read)), [&](int64_t read, int32_t /*thread*/) {
      const size_t first = read * each_read;
      gather(buffer + first * runs.bytes, from + (done + first) * runs.stride,
             {std::min(each_read, count - first), runs.bytes, runs.stride}, mapping);
    });
    buffers_.send(next_, to + done * runs.bytes, count * runs.bytes);
  }
}

}  // namespace katydid
