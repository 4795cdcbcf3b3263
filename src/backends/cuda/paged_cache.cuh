#pragma once

#include "backends/cuda/paged_cache.h"
#include "backends/cuda/primitives.cuh"

namespace katydid::cuda {

// What a product of a query and a cached key is multiplied by.
__device__ __forceinline__ float score_scale(const Attention& op) {
  return op.shape.float8_cache ? op.scale * op.key_scale : op.scale;
}

// What weights are relative to. A row that has seen no key yet would subtract infinity from itself.
__device__ __forceinline__ float reference_for(float largest) {
  return largest == -INFINITY ? 0.0F : largest;
}

// What a head's weighted sum of cached values is multiplied by. The weights are powers of two, of each score
// less `largest`.
__device__ __forceinline__ float output_scale(const Attention& op, int head, float largest,
                                              float weight_sum) {
  if (op.sinks != nullptr) weight_sum += power_of_two(fmaf(op.sinks[head], kLog2E, -largest));
  return (op.shape.float8_cache ? op.value_scale : 1.0F) / weight_sum;
}

}  // namespace katydid::cuda
