#pragma once

#include "backends/cuda/portable/index_kernels.h"

namespace katydid::cuda::hopper {

inline bool can_score_index(const IndexScores& op) {
  return op.shape.index_size == 128 && (op.shape.index_heads == 32 || op.shape.index_heads == 64) &&
         1 << op.step.page_shift >= kIndexTileKeys;
}

void score_index(const Device& device, const IndexScores& op);

}  // namespace katydid::cuda::hopper
