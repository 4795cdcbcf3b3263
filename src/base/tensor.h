#pragma once

#include <cstddef>
#include <cstdint>

#include "base/dtype.h"

namespace katydid {

// A dense row-major matrix in a backend's memory, which it does not own. Its start is aligned to 256 bytes.
struct Tensor {
  void* data = nullptr;
  DType type = DType::kFloat32;
  int32_t rows = 0;
  int32_t columns = 0;

  bool present() const { return data != nullptr; }
  int64_t elements() const { return int64_t{rows} * columns; }
  size_t bytes() const { return static_cast<size_t>(elements()) * size_of(type); }

  template <typename Element>
  Element* as() const {
    return static_cast<Element*>(data);
  }
};

}  // namespace katydid
