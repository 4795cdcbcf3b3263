#pragma once

#include <cstddef>

#include "backends/cuda/gemm.h"

namespace katydid::cuda::portable {

inline constexpr size_t kGemmWorkspaceBytes = size_t{32} << 20;

// `workspace` starts zeroed and holds the partial sums of a split along K. Without one, nothing is split.
void run_gemm(const Device& device, const Gemm& gemm, void* workspace);

}  // namespace katydid::cuda::portable
