#pragma once

#include <cstdint>
#include <vector>

#include "base/dtype.h"
#include "base/random.h"

namespace katydid {

// A matrix in host memory, usually inside a mapped checkpoint and so not always aligned. Strides, in
// elements, express both transposed storage and one rank's slice.
struct HostMatrix {
  const void* data = nullptr;  // null for a dummy weight, whose elements come from dummy_element
  DType type = DType::kBFloat16;
  int32_t rows = 0;
  int32_t columns = 0;
  int64_t row_stride = 0;
  int64_t column_stride = 1;
  uint64_t seed = 0;
  float amplitude = 0;
  int64_t first_index = 0;  // of a dummy weight's slice within the whole

  KATYDID_SHARED float dummy_element(int64_t row, int64_t column) const {
    const int64_t index = first_index + row * row_stride + column * column_stride;
    return amplitude * random_signed(seed, static_cast<uint64_t>(index));
  }

  float element(int64_t row, int64_t column) const {
    return data != nullptr ? load_element(data, type, row * row_stride + column * column_stride)
                           : dummy_element(row, column);
  }
};

// What a backend packs: [outputs, inputs], as parts of equal width stacked by rows (q, k and v, say).
struct HostWeight {
  std::vector<HostMatrix> parts;
  // Two parts of equal size, gate then up, for a Linear whose output is activation(gate) * up.
  bool gated = false;

  int32_t columns() const { return parts.front().columns; }
  int32_t rows() const {
    int32_t total = 0;
    for (const HostMatrix& part : parts) total += part.rows;
    return total;
  }
};

// A packed matrix, which owns its memory. The layout is the secret of the backend that made it. Elements are
// 16 bits wide: BF16 stays exact, and other types are at least as precise as BF16.
struct Weight {
  virtual ~Weight();

  int32_t rows = 0;  // of all parts together
  int32_t columns = 0;
  bool gated = false;
  size_t bytes = 0;

  int32_t outputs() const { return gated ? rows / 2 : rows; }
};

}  // namespace katydid
