#pragma once

#include <array>
#include <cstddef>
#include <vector>

#include "backends/cuda/device.h"

namespace katydid::cuda {

// Carries lists that the host makes for each step to the same device memory, in one copy. A list's address
// depends only on the lengths of those before it.
class PlanBuffer {
 public:
  // What a list may take beyond its elements.
  static constexpr size_t kAlignment = 128;

  PlanBuffer(const Device& device, size_t bytes);

  // Returns where kernels will find the list.
  template <typename Element>
  const Element* add(const std::vector<Element>& elements) {
    return static_cast<const Element*>(add_bytes(elements.data(), elements.size() * sizeof(Element)));
  }

  // Queues the copy and starts the next plan. The host memory of a plan is reused two plans later.
  void send();

 private:
  const void* add_bytes(const void* source, size_t bytes);

  const Device& device_;
  size_t bytes_;
  Buffer device_memory_;
  std::array<Buffer, 2> host_memory_;
  size_t used_ = 0;
};

}  // namespace katydid::cuda
