#pragma once

#include <cstddef>
#include <memory>
#include <optional>

#include "backends/cuda/device.h"
#include "backends/cuda/gemm.h"
#include "backends/cuda/indexer.h"
#include "backends/cuda/latent_heads.h"
#include "backends/cuda/portable/latent_attender.h"

#include "backends/cuda/side_stream.h"
#include "backends/cuda/step_plan.h"

namespace katydid::cuda {

namespace hopper {
class LatentAttender;
}

// Computes LatentHeads on the best kernel that the device has for the capacity's latent shape.
class LatentAttender {
 public:
  LatentAttender(const Device& device, const Capacity& capacity);

  static size_t device_bytes(const Device& device, const Capacity& capacity);

  // Comes with each StepPlanner::plan.
  void plan(const Batch& batch, StepShape shape);
  void run(const LatentHeads& heads, const StepPlan& plan) const;

 private:
  std::shared_ptr<hopper::LatentAttender> hopper_;  // one or the other
  std::optional<portable::LatentAttender> portable_;
};

// Runs LatentAttention: the norms and the store, the products before and after attention, and the indexer.
class LatentRunner {
 public:
  // The capacity has a latent shape.
  LatentRunner(const Device& device, const GemmRunner& gemm, const Capacity& capacity);

  // What the constructor allocates.
  static size_t device_bytes(const Device& device, const Capacity& capacity);
  static size_t scratch_bytes(const LatentAttention& op);

  // Comes with each StepPlanner::plan.
  // With `drafts`, the step is planned as one that decodes, though a sequence may have several tokens.
  void plan(const Batch& batch, StepShape shape, bool drafts = false);
  void run(const LatentAttention& op, const StepPlan& plan) const;

 private:
  struct Scratch;

  void select_tokens(const LatentAttention& op, const StepPlan& plan, const Scratch& scratch,
                     int32_t key_parts) const;
  void multiply_heads(const Tensor& input, int32_t stride, const Weight& weight, const Tensor& out) const;

  const Device& device_;
  const GemmRunner& gemm_;
  LatentAttender attender_;
  std::optional<IndexRunner> indexer_;
  SideStream side_;
};

}  // namespace katydid::cuda
