#pragma once

#include "backends/cuda/hopper/tiling.h"

namespace katydid::cuda::hopper {

// The copy engine needs rows that start on 16 bytes.
inline bool supports(const Tensor& input) { return row_bytes(input) % 16 == 0; }

void run_gemm(const Device& device, const Gemm& gemm, const Tiling& tiling);

}  // namespace katydid::cuda::hopper
