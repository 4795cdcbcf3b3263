#include "models/stored_matrix.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "base/error.h"
#include "base/tensor.h"

namespace katydid {
namespace {

// Makers differ in which dimensions of 1 they keep.
std::vector<int64_t> squeezed(std::vector<int64_t> shape) {
  std::erase(shape, 1);
  return shape;
}

}  // namespace

ScaleGrid::ScaleGrid(ScaleLayout layout, int32_t rows, int32_t columns)
    : block_rows(layout == ScaleLayout::kBlock     ? kScaleBlock
                 : layout == ScaleLayout::kChannel ? 1
                                                   : rows),
      block_columns(layout == ScaleLayout::kBlock ? kScaleBlock : columns),
      down(divide_up(rows, block_rows)),
      across(divide_up(columns, block_columns)) {}

bool is_float8(const StoredTensor& tensor) { return tensor.dtype == "F8_E4M3"; }

StoredMatrices::StoredMatrices(const StoredTensor& tensor, int32_t count, int32_t rows, int32_t columns)
    : tensor_(&tensor),
      count_(count),
      first_{.data = tensor.data,
             .type = is_float8(tensor) ? DType::kFloat8 : tensor.float_type(),
             .rows = rows,
             .columns = columns,
             .row_stride = columns,
             .mapping = tensor.mapping} {}

void StoredMatrices::read_scales(Safetensors& tensors, ScaleLayout layout) {
  // Under either name they multiply the elements.
  std::string name = tensor_->name + "_scale_inv";
  if (!tensors.contains(name)) name = tensor_->name + "_scale";
  if (!tensors.contains(name)) {
    fail("{}: {} is FP8, but there is no {} or {}_inv", tensor_->file, tensor_->name, name, name);
  }
  const StoredTensor& stored = tensors.read(name);
  const DType type = stored.float_type();
  const ScaleGrid grid(layout, first_.rows, first_.columns);
  std::vector<int64_t> shape{grid.down, grid.across};
  if (count_ > 1) shape.insert(shape.begin(), count_);
  if (squeezed(stored.shape) != squeezed(shape)) stored.expect_shape(shape);

  scales_.resize(count_ * grid.count());
  for (int64_t index = 0; index < std::ssize(scales_); ++index) {
    scales_[index] = load_element(stored.data, type, index);
    if (!std::isfinite(scales_[index])) fail("{}: {} holds a scale of {}", stored.file, name, scales_[index]);
  }
  Safetensors::release(stored);
  first_.scales = {.block_rows = grid.block_rows, .block_columns = grid.block_columns, .stride = grid.across};
}

HostMatrix StoredMatrices::matrix(int32_t index) const {
  HostMatrix matrix = first_;
  matrix.data = tensor_->data + index * (tensor_->bytes / count_);
  if (!scales_.empty()) matrix.scales.values = scales_.data() + index * (scales_.size() / count_);
  return matrix;
}

HostMatrix Widener::widen(const HostMatrix& whole, Range rows, Range columns) {
  std::array<float, 256> values{};
  for (size_t bits = 0; bits < values.size(); ++bits) values[bits] = widen_float8(static_cast<uint8_t>(bits));
  uint16_t* const copy = copies_.emplace_back(int64_t{rows.size} * columns.size).data();
  uint16_t* out = copy;
  const int32_t end = columns.first + columns.size;
  for (int64_t row = rows.first; row < rows.first + rows.size; ++row) {
    const uint8_t* stored = static_cast<const uint8_t*>(whole.data) + row * whole.row_stride;
    for (int32_t column = columns.first; column < end;) {
      const float scale = whole.scales.at(row, column);
      const int32_t block_end = std::min(end, round_up(column + 1, whole.scales.block_columns));
      for (; column < block_end; ++column) *out++ = narrow_to_bfloat16(values[stored[column]] * scale);
    }
  }
  return {.data = copy, .rows = rows.size, .columns = columns.size, .row_stride = columns.size};
}

}  // namespace katydid
