#pragma once

#include <functional>

#include "backends/cuda/device.h"
#include "backends/cuda/graph.h"

namespace katydid::cuda {

// A second stream, for launches that can run beside the device's own. In a graph it becomes a branch.
class SideStream {
 public:
  explicit SideStream(const Device& device);
  ~SideStream();
  SideStream(const SideStream&) = delete;
  SideStream& operator=(const SideStream&) = delete;

  // What `work` queues on the device goes here instead, after all that either stream holds so far.
  void branch(const std::function<void()>& work) const;
  // What the device is given from now on waits for the last branch.
  void join() const;

 private:
  const Device& device_;
  cudaStream_t stream_ = nullptr;
  Event branched_;
  Event ended_;
};

}  // namespace katydid::cuda
