#include "backends/cuda/library/visit.h"

#include <map>

#include "backends/cuda/cuda_backend.h"
#include "base/error.h"

namespace katydid::cuda::library {

// Holds no device memory, so each thread can have its own for each GPU.
struct Visit::Guest {
  explicit Guest(int32_t index) : device(index, Device::Guest{chain}), gemm(device, /*repeatable=*/false) {}

  Chain chain;
  Device device;
  GemmRunner gemm;
};

Visit::Visit(Caller& caller) : caller_(caller) {
  thread_local std::map<int32_t, Guest> guests;
  const int32_t index = caller.device();
  if (!guests.contains(index)) {
    if (const auto obstacle = cuda_obstacle(index)) fail("cannot use a GPU: {}", *obstacle);
  }
  check(cudaGetDevice(&previous_device_), "finding the current GPU");
  guest_ = &guests.try_emplace(index, index).first->second;
  if (previous_device_ != index) guest_->device.make_current();
  guest_->chain.clear();
  guest_->device.follow_foreign_work();
  cache_ = StreamCache::of(index, static_cast<cudaStream_t>(caller.stream()));
}

Visit::~Visit() {
  if (previous_device_ != guest_->device.index()) cudaSetDevice(previous_device_);
}

const Device& Visit::device() const { return guest_->device; }

const GemmRunner& Visit::gemm() const { return guest_->gemm; }

void Visit::submit() const {
  const auto stream = static_cast<cudaStream_t>(caller_.stream());
  if (cache_ != nullptr) return cache_->submit(guest_->chain, stream);
  guest_->chain.queue(stream);
}

void* Visit::workspace(size_t bytes) const {
  void* kept = cache_ != nullptr && caller_.allocates_workspace() ? cache_->workspace(bytes) : nullptr;
  return kept != nullptr ? kept : caller_.workspace(bytes);
}

}  // namespace katydid::cuda::library
