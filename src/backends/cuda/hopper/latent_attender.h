#pragma once

#include "backends/cuda/hopper/latent_plan.h"
#include "backends/cuda/latent_heads.h"
#include "backends/cuda/plan_buffer.h"
#include "backends/cuda/step_plan.h"

namespace katydid::cuda::hopper {

// Plans and launches latent attention: dense or sparse, decode or prefill, on either cache.
class LatentAttender {
 public:
  static bool supports(const Device& device, const Capacity& capacity);
  static size_t device_bytes(const Device& device, const Capacity& capacity);

  LatentAttender(const Device& device, const Capacity& capacity);

  // What `run` launches depends on the shape alone, so a graph replays with any later plan of that shape.
  void plan(const Batch& batch, StepShape shape);
  void run(const LatentHeads& heads, const StepPlan& plan) const;

 private:
  const Device& device_;
  LatentShape shape_;
  LatentPlanner planner_;
  PlanBuffer buffer_;
  Buffer workspace_;
  int32_t tile_heads_ = 0;
  const int32_t* lane_starts_ = nullptr;
  const LatentWork* work_ = nullptr;
};

}  // namespace katydid::cuda::hopper
