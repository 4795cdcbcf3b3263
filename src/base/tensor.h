#pragma once

#include <cstddef>
#include <cstdint>

#include "base/dtype.h"

namespace katydid {

// FP8 activations carry one FP32 scale for each run of this many columns in a row.
inline constexpr int32_t kScaleBlock = 128;

// A dense row-major matrix in a backend's memory, which it does not own. Its start is aligned to 256 bytes.
struct Tensor {
  void* data = nullptr;
  DType type = DType::kFloat32;
  int32_t rows = 0;
  int32_t columns = 0;

  KATYDID_SHARED bool present() const { return data != nullptr; }
  KATYDID_SHARED int64_t elements() const { return int64_t{rows} * columns; }
  size_t bytes() const {
    if (type != DType::kFloat8) return static_cast<size_t>(elements()) * size_of(type);
    return scale_offset() + sizeof(float) * scale_stride() * divide_up(columns, kScaleBlock);
  }

  // An FP8 tensor's scales follow its elements. Element [row, column] stands for itself times
  // scales()[column / kScaleBlock * scale_stride() + row].
  KATYDID_SHARED size_t scale_offset() const { return round_up(static_cast<size_t>(elements()), 256); }
  KATYDID_SHARED int32_t scale_stride() const { return round_up(rows, 4); }
  KATYDID_SHARED float* scales() const { return reinterpret_cast<float*>(as<std::byte>() + scale_offset()); }

  template <typename Element>
  KATYDID_SHARED Element* as() const {
    return static_cast<Element*>(data);
  }
};

}  // namespace katydid
