#pragma once

#include <cstddef>
#include <memory>
#include <mutex>

#include "backends/cuda/device.h"
#include "ops/communicator.h"

namespace katydid::cuda {

// One rank's NCCL communicator. The rank's GPU must be current, but for `abort`. Its
// collectives go on the device's stream, and may be recorded in a graph if every rank records them.
class NcclLink {
 public:
  // All ranks call this together, each with a GPU of its own. All get null if any lacks the library.
  static std::unique_ptr<NcclLink> connect(const Device& device, Communicator& ranks);

  // NCCL waits here for every graph that holds one of its collectives to be destroyed.
  ~NcclLink();
  NcclLink(const NcclLink&) = delete;
  NcclLink& operator=(const NcclLink&) = delete;

  // In place, of a BF16 tensor.
  void all_reduce(const Tensor& rows) const;
  // In place: rank r's floats start at r * count.
  void all_gather(float* all, size_t count) const;
  // Throws if a collective that was queued has failed, as when a network link is lost.
  void check_progress() const;
  // Ends the kernels that still wait for other ranks, without waiting itself. Later calls throw.
  void abort();

 private:
  NcclLink(const Device& device, int32_t rank) : device_(device), rank_(rank) {}

  void* usable() const;  // under the mutex

  const Device& device_;
  mutable std::mutex mutex_;  // NCCL takes one call at a time
  int32_t rank_;
  void* communicator_ = nullptr;
};

}  // namespace katydid::cuda
