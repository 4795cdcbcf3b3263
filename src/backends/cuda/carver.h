#pragma once

#include <cstddef>
#include <cstdint>

#include "base/arithmetic.h"
#include "base/tensor.h"

namespace katydid::cuda {

// Cuts aligned arrays from one allocation. Over no memory it only measures, so a layout is written down once.
class Carver {
 public:
  explicit Carver(void* memory = nullptr) : start_(reinterpret_cast<uintptr_t>(memory)) {}

  template <typename Element>
  Element* take(size_t count) {
    const uintptr_t address = start_ + used_;
    used_ += round_up(count * sizeof(Element), 256);
    return reinterpret_cast<Element*>(
        address);  // NOLINT(performance-no-int-to-ptr): null plus an offset is undefined
  }

  Tensor take_tensor(DType type, int32_t rows, int32_t columns) {
    Tensor tensor{nullptr, type, rows, columns};
    tensor.data = take<std::byte>(tensor.bytes());
    return tensor;
  }

  size_t used() const { return used_; }

 private:
  uintptr_t start_;
  size_t used_ = 0;
};

}  // namespace katydid::cuda
