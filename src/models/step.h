#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

#include "base/arithmetic.h"
#include "ops/backend.h"

namespace katydid {

// What a forward pass works with. Tensors come off a stack, so their addresses depend on the shape alone and
// a smaller step never needs more room than a larger one.
class Step {
 public:
  // A dry run, which issues nothing and only measures the arena.
  Step(const StepShape& shape, DType activation_type) : shape_(shape), activation_type_(activation_type) {}

  Step(const StepShape& shape, Backend& backend, void* arena, std::span<const Buffer> states)
      : shape_(shape),
        activation_type_(backend.activation_type()),
        backend_(&backend),
        arena_(static_cast<std::byte*>(arena)),
        states_(states) {}

  // Tensors taken during its life are given back at its end.
  class Scratch {
   public:
    explicit Scratch(Step& step) : step_(step), mark_(step.used_bytes_) {}
    ~Scratch() { step_.used_bytes_ = mark_; }
    Scratch(const Scratch&) = delete;
    Scratch& operator=(const Scratch&) = delete;

   private:
    Step& step_;
    size_t mark_;
  };

  const StepShape& shape() const { return shape_; }
  size_t peak_bytes() const { return peak_bytes_; }
  void* state(int32_t index) const { return backend_ != nullptr ? states_[index].get() : nullptr; }

  Tensor take(int32_t rows, int32_t columns) { return take(rows, columns, activation_type_); }

  Tensor take(int32_t rows, int32_t columns, DType type) {
    const Tensor tensor{backend_ != nullptr ? arena_ + used_bytes_ : nullptr, type, rows, columns};
    used_bytes_ += round_up(tensor.bytes(), kAlignment);
    peak_bytes_ = std::max(peak_bytes_, used_bytes_);
    return tensor;
  }

  template <typename Op>
  void run(const Op& op) {
    if (backend_ != nullptr) backend_->run(op);
  }

 private:
  static constexpr size_t kAlignment = 256;

  StepShape shape_;
  DType activation_type_;
  Backend* backend_ = nullptr;
  std::byte* arena_ = nullptr;
  std::span<const Buffer> states_;
  size_t used_bytes_ = 0;
  size_t peak_bytes_ = 0;
};

}  // namespace katydid
