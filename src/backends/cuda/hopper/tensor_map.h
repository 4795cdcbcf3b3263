#pragma once

#include <cuda.h>

#include <cstdint>

namespace katydid::cuda::hopper {

// Bytes as the copy engine sees them: planes of rows, with no gaps between the rows.
struct ByteGrid {
  const void* data = nullptr;
  int64_t row_bytes = 0;  // a multiple of 16
  int64_t rows = 0;
  int64_t planes = 1;
  int64_t plane_stride = rows;  // in rows; planes may overlap
};

// Describes boxes whose rows have `box_bytes` (64 or 128), swizzled at that width in shared memory.
// Loads fill what lies outside the grid with zeros, and stores drop it.
CUtensorMap make_tensor_map(const ByteGrid& grid, int32_t box_bytes, int32_t box_rows,
                            int32_t box_planes = 1);

// The same for boxes of 128 bytes a row, where rows and planes are any multiples of 16 bytes apart.
CUtensorMap make_strided_map(const ByteGrid& grid, int64_t row_distance, int64_t plane_distance,
                             int32_t box_rows);

// Sees one plane as [slab][row][128 bytes], so that a box spans several slabs. Its rows are whole slabs.
CUtensorMap make_slab_map(const ByteGrid& grid, int32_t box_rows, int32_t box_slabs);

}  // namespace katydid::cuda::hopper
