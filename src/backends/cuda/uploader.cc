#include "backends/cuda/uploader.h"

#include <algorithm>

#include "base/machine.h"

namespace katydid::cuda {
namespace {

// Pinning is slow, and copies of this size already fill the bus.
constexpr size_t kBufferBytes = size_t{16} << 20;
// This many read the page cache faster than the bus takes it.
constexpr int32_t kMostThreads = 16;

}  // namespace

Uploader::Uploader(const Device& device)
    : device_(device), copier_(*this, kBuffers, kBufferBytes, std::min(usable_cores(), kMostThreads)) {}

Uploader::~Uploader() { cudaStreamSynchronize(device_.stream()); }

void* Uploader::acquire(int32_t buffer) {
  Pinned& pinned = pinned_[buffer];
  if (pinned.memory) {
    pinned.fetched.wait();
  } else {
    pinned.memory = allocate_pinned(kBufferBytes);
  }
  return pinned.memory.get();
}

void Uploader::send(int32_t buffer, void* destination, size_t bytes) {
  device_.copy(destination, pinned_[buffer].memory.get(), bytes);
  pinned_[buffer].fetched.record(device_);
}

}  // namespace katydid::cuda
