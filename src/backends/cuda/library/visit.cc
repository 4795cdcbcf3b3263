#include "backends/cuda/library/visit.h"

#include <map>

#include "backends/cuda/cuda_backend.h"
#include "base/error.h"

namespace katydid::cuda::library {

// Holds no device memory, so each thread can have its own for each GPU.
struct Visit::Guest {
  explicit Guest(int32_t index) : device(index, Device::Guest{}), gemm(device, /*repeatable=*/false) {}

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
  guest_->device.visit(static_cast<cudaStream_t>(caller.stream()));
}

Visit::~Visit() {
  if (previous_device_ != guest_->device.index()) cudaSetDevice(previous_device_);
}

const Device& Visit::device() const { return guest_->device; }

const GemmRunner& Visit::gemm() const { return guest_->gemm; }

}  // namespace katydid::cuda::library
