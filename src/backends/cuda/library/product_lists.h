#pragma once

#include <cstdint>

#include "backends/cuda/device.h"
#include "backends/cuda/portable/rows.h"
#include "ops/expert_ops.h"

namespace katydid::cuda::library {

// What a GEMM needs, from what its caller has. Either half may be missing.
struct ProductLists {
  int32_t rows = 0;

  // A group for each expert: its first run in `m_indices`, or `masked_m` of its equal share of the rows.
  RowGroup* groups = nullptr;
  int32_t experts = 0;
  const int32_t* m_indices = nullptr;
  const int32_t* masked_m = nullptr;

  float* arranged_scales = nullptr;  // [slab][rows, rounded up to 4]
  portable::ScaleGrid scales;
  int32_t slabs = 0;
};

void make_lists(const Device& device, const ProductLists& lists);

}  // namespace katydid::cuda::library
