#pragma once

#include "backends/cuda/device.h"
#include "backends/cuda/step_plan.h"
#include "ops/latent_ops.h"

namespace katydid::cuda::portable {

// Stores the step's latents and keys in the cache. With op.query_up it also writes the normalised query part
// to `query_latent`, which is BF16 or FP8.
void normalise_and_store(const Device& device, const LatentAttention& op, const StepPlan& plan,
                         const Tensor& query_latent);

}  // namespace katydid::cuda::portable
