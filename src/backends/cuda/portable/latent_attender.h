#pragma once

#include <cstddef>

#include "backends/cuda/device.h"
#include "backends/cuda/latent_heads.h"
#include "backends/cuda/portable/attention.h"
#include "backends/cuda/step_plan.h"

namespace katydid::cuda::portable {

// Computes LatentHeads of any shape, from the plan's lists of attention work.
class LatentAttender {
 public:
  LatentAttender(const Device& device, const Capacity& capacity);

  static size_t device_bytes(const Device& device, const Capacity& capacity);

  void run(const LatentHeads& heads, const StepPlan& plan) const;

 private:
  const Device& device_;
  Buffer memory_;
  AttentionWorkspace workspace_;
};

}  // namespace katydid::cuda::portable
