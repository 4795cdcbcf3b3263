#include "ops/host/float8.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "ops/quantization_math.h"

namespace katydid {
namespace {

// NaN is passed over, so that it stays in its own element.
BlockScale scale_of(const float* values, int64_t count) {
  float largest = 0;
  for (int64_t i = 0; i < count; ++i) largest = std::max(largest, std::fabs(values[i]));
  return BlockScale(largest);
}

void narrow(const float* values, int32_t count, const BlockScale& block, uint8_t* out) {
  for (int32_t i = 0; i < count; ++i) out[i] = narrow_to_float8(values[i] * block.multiplier);
}

float& scale_at(const Tensor& tensor, int32_t row, int64_t column) {
  return tensor.scales()[column / kScaleBlock * tensor.scale_stride() + row];
}

}  // namespace

float quantize_block(const float* values, int32_t count, uint8_t* out) {
  const BlockScale block = scale_of(values, count);
  narrow(values, count, block, out);
  return block.scale;
}

float quantize_index_vector(const float* values, int32_t count, uint8_t* out) {
  const auto rounded = [&](int32_t i) { return widen_bfloat16(narrow_to_bfloat16(values[i])); };
  float largest = 0;
  for (int32_t i = 0; i < count; ++i) {
    const float magnitude = std::fabs(rounded(i));
    if (magnitude > largest || std::isnan(magnitude)) largest = magnitude;
  }
  const IndexScale vector(largest);
  for (int32_t i = 0; i < count; ++i) out[i] = narrow_to_float8(rounded(i) * vector.multiplier);
  return vector.scale;
}

void quantize_row(const float* values, const Tensor& tensor, int32_t row) {
  for (int32_t column = 0; column < tensor.columns; column += kScaleBlock) {
    scale_at(tensor, row, column) =
        quantize_block(values + column, std::min(kScaleBlock, tensor.columns - column),
                       tensor.as<uint8_t>() + int64_t{row} * tensor.columns + column);
  }
}

void dequantize_row(const Tensor& tensor, int32_t row, float* values) {
  const uint8_t* bits = tensor.as<uint8_t>() + int64_t{row} * tensor.columns;
  for (int32_t column = 0; column < tensor.columns; ++column) {
    values[column] = widen_float8(bits[column]) * scale_at(tensor, row, column);
  }
}

Float8Band::Float8Band(const HostMatrix& part, int32_t first_row)
    : first_row_(first_row),
      rows_(std::min(kScaleBlock, part.rows - first_row)),
      row_stride_(part.row_stride),
      column_stride_(part.column_stride),
      scales_(part.scales) {
  if (part.data != nullptr && part.type == DType::kFloat8) {
    bits_ = static_cast<const uint8_t*>(part.data) + first_row * row_stride_;
    return;
  }
  made_bits_.resize(static_cast<size_t>(rows_) * part.columns);
  bits_ = made_bits_.data();
  row_stride_ = part.columns;
  column_stride_ = 1;
  if (scales_.values != nullptr) {
    for (int64_t row = 0; row < rows_; ++row) {
      for (int32_t column = 0; column < part.columns; ++column) {
        made_bits_[row * row_stride_ + column] =
            narrow_to_float8(part.dummy_element(first_row + row, column));
      }
    }
    return;
  }
  std::vector<float> values(size_t{kScaleBlock} * kScaleBlock);
  for (int32_t column = 0; column < part.columns; column += kScaleBlock) {
    const int32_t width = std::min(kScaleBlock, part.columns - column);
    for (int64_t row = 0; row < rows_; ++row) {
      for (int32_t i = 0; i < width; ++i) values[row * width + i] = part.element(first_row + row, column + i);
    }
    const BlockScale block = scale_of(values.data(), int64_t{rows_} * width);
    for (int64_t row = 0; row < rows_; ++row) {
      narrow(&values[row * width], width, block, &made_bits_[row * row_stride_ + column]);
    }
    made_scales_.push_back(block.scale);
  }
}

void Float8Band::copy_bits(int64_t row, int64_t column, int32_t count, uint8_t* out) const {
  if (column_stride_ == 1) {
    std::memcpy(out, bits_ + row * row_stride_ + column, count);
    return;
  }
  for (int32_t i = 0; i < count; ++i) out[i] = bits(row, column + i);
}

}  // namespace katydid
