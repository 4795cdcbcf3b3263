#pragma once

#include <cstddef>
#include <span>

#include "backends/cpu/schedule.h"
#include "ops/latent_ops.h"

namespace katydid {

size_t latent_scratch_bytes(const LatentAttention& op, const Kernels& kernels);
// The room for index scores, which unlike the op's own scratch grows with the context.
size_t index_score_bytes(const Capacity& capacity);

// `scores` has index_score_bytes(capacity).
void run_latent_attention(const Multiplier& multiplier, const LatentAttention& op,
                          std::span<const TokenRow> rows, const Capacity& capacity, float* scores);

}  // namespace katydid
