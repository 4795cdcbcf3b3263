#pragma once

#include <cstdint>
#include <vector>

#include "base/tensor.h"
#include "ops/weight.h"

// FP8 conversions in host memory.

namespace katydid {

// Each brings `count` values to FP8 and returns their scale: a BlockScale, or after rounding them to BF16 an
// IndexScale.
float quantize_block(const float* values, int32_t count, uint8_t* out);
float quantize_index_vector(const float* values, int32_t count, uint8_t* out);

// One row of an FP8 tensor, from or to its `columns` values.
void quantize_row(const float* values, const Tensor& tensor, int32_t row);
void dequantize_row(const Tensor& tensor, int32_t row, float* values);

// Up to kScaleBlock rows of a part of an FP8 weight, from a multiple of kScaleBlock, as stored FP8 elements:
// the part's own if it has scales, and otherwise made as HostWeight::quantize says.
class Float8Band {
 public:
  Float8Band(const HostMatrix& part, int32_t first_row);

  int32_t rows() const { return rows_; }
  // Rows count from the start of the band.
  uint8_t bits(int64_t row, int64_t column) const {
    return bits_[row * row_stride_ + column * column_stride_];
  }
  void copy_bits(int64_t row, int64_t column, int32_t count, uint8_t* out) const;
  float scale(int64_t row, int64_t column) const {
    return made_scales_.empty() ? scales_.at(first_row_ + row, column) : made_scales_[column / kScaleBlock];
  }

 private:
  int32_t first_row_;
  int32_t rows_;
  const uint8_t* bits_ = nullptr;
  int64_t row_stride_;
  int64_t column_stride_;
  HostScales scales_;
  std::vector<uint8_t> made_bits_;
  std::vector<float> made_scales_;
};

}  // namespace katydid
