#pragma once

#include "backends/cuda/device.h"
#include "backends/cuda/step_plan.h"
#include "ops/latent_ops.h"

namespace katydid::cuda::portable {

// Beyond this a GEMM makes the indexer's keys sooner, as it reads the tokens fewer times.
inline constexpr int32_t kMostProjectedTokens = 64;

// Into how many parts normalise_and_store can cut the sums of the indexer's key_and_weights, or 0 if they
// need a GEMM.
int32_t index_projection_parts(const Tensor& input);

// Stores the step's latents and keys in the cache. With op.query_up it also writes the normalised query part
// to `query_latent`, which is BF16 or FP8. If given `index_parts`, it leaves there the FP32 parts of the
// indexer's product.
void normalise_and_store(const Device& device, const LatentAttention& op, const StepPlan& plan,
                         const Tensor& query_latent, float* index_parts);

}  // namespace katydid::cuda::portable
