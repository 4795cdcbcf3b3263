#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "base/arithmetic.h"
#include "base/placement.h"
#include "models/op_settings.h"
#include "models/parameters.h"
#include "ops/backend.h"

namespace katydid {

// What a forward pass works with. Tensors come off a stack, so their addresses depend on the shape alone and
// a smaller step never needs more room than a larger one.
class Step {
 public:
  // A dry run, which issues nothing and only measures the arena. `float8_input` is what the backend will say
  // of FP8 matrices that are not yet packed. The ops' settings are added to `settings`, if given.
  Step(const StepShape& shape, Backend& backend, bool float8_input, std::vector<double>* settings = nullptr)
      : shape_(shape), backend_(backend), dry_run_(true), float8_input_(float8_input), settings_(settings) {}

  Step(const StepShape& shape, Backend& backend, void* arena, std::span<const Buffer> states)
      : shape_(shape), backend_(backend), arena_(static_cast<std::byte*>(arena)), states_(states) {}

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

  // Until this is called it issues what a lone rank would.
  void place(const Placement& placement) { placement_ = placement; }
  const Placement& placement() const { return placement_; }
  bool among_ranks() const { return placement_.layout.ranks > 1; }
  bool among_attention_groups() const { return placement_.layout.attention_groups > 1; }

  const StepShape& shape() const { return shape_; }
  // Those that the sublayers with a cache or a state see.
  int32_t attended_rows() const { return among_attention_groups() ? shape_.group_rows : shape_.token_rows; }
  // Those that the sublayer being issued is given.
  RowSet row_set() const { return row_set_; }
  void narrow_to(RowSet rows) { row_set_ = rows; }
  size_t peak_bytes() const { return peak_bytes_; }
  void* state(int32_t index) const { return dry_run_ ? nullptr : states_[index].get(); }
  DType activation_type() const { return backend_.activation_type(); }

  // The public fields of the matrix's Weight, which are known before it is packed.
  Weight outline(const Matrix& matrix) const {
    if (matrix.packed) return *matrix.packed;
    Weight weight;
    weight.rows = matrix.rows();
    weight.columns = matrix.columns();
    weight.gated = matrix.packed_gated();
    weight.experts = matrix.experts;
    weight.float8_input = matrix.float8 && float8_input_;
    return weight;
  }

  // What the op before the matrix had best write. Adapters take the activation type.
  DType input_type(const Matrix& matrix) const {
    return outline(matrix).float8_input && matrix.low_rank == nullptr ? DType::kFloat8 : activation_type();
  }

  Tensor take(int32_t rows, int32_t columns) { return take(rows, columns, activation_type()); }

  Tensor take(int32_t rows, int32_t columns, DType type) {
    Tensor tensor{nullptr, type, rows, columns};
    tensor.data = take_bytes(tensor.bytes());
    return tensor;
  }

  template <typename Op>
  void* take_scratch(const Op& op) {
    return take_bytes(backend_.scratch_bytes(op));
  }

  // Room for the tokens that an indexer selects, which later layers may attend to as well.
  void take_selection(int32_t top_k) {
    selection_ = top_k > 0 ? take_bytes(sizeof(int32_t) * attended_rows() * top_k) : nullptr;
  }
  int32_t* selection() const { return static_cast<int32_t*>(selection_); }

  template <typename Op>
  void run(const Op& op) {
    if (!dry_run_) backend_.run(op);
    if (settings_ != nullptr) note_settings(*settings_, op);
  }

 private:
  static constexpr size_t kAlignment = 256;

  void* take_bytes(size_t bytes) {
    void* start = dry_run_ ? nullptr : arena_ + used_bytes_;
    used_bytes_ += round_up(bytes, kAlignment);
    peak_bytes_ = std::max(peak_bytes_, used_bytes_);
    return start;
  }

  StepShape shape_;
  Placement placement_;
  RowSet row_set_ = RowSet::kTokens;
  Backend& backend_;
  bool dry_run_ = false;
  bool float8_input_ = false;
  std::vector<double>* settings_ = nullptr;
  std::byte* arena_ = nullptr;
  std::span<const Buffer> states_;
  void* selection_ = nullptr;
  size_t used_bytes_ = 0;
  size_t peak_bytes_ = 0;
};

}  // namespace katydid
