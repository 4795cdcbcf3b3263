#pragma once

#include <cstdint>

#include "base/tensor.h"
#include "ops/latent_ops.h"

namespace katydid::cuda {

// Step 5 of LatentAttention and the sum in its step 6, for every token of the step: what the attention
// kernels of every generation compute. All tensors are BF16, and so are the 16-bit parts of the cache.
struct LatentHeads {
  LatentShape shape;
  Tensor absorbed;  // [token_rows, heads * rank]: key_up_h * n_h
  // Head h's q_h, not yet rotated, ends at column (h + 1) * query_stride of this.
  Tensor queries;
  int32_t query_stride = 0;
  const float* rotary_table = nullptr;
  RotaryPairs pairs = RotaryPairs::kNeighbours;
  float scale = 0;
  const void* cache = nullptr;
  const int32_t* selection = nullptr;
  Tensor out;  // [token_rows, heads * rank]; padding rows are left alone
};

}  // namespace katydid::cuda
