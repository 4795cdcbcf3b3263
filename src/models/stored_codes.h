#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/quantization.h"
#include "checkpoint/safetensors.h"
#include "models/shard.h"
#include "ops/weight.h"

namespace katydid {

// The form that `kept` of a weight's columns take in a backend: where a cut falls inside a group, each group
// becomes several with the same scale. MXFP8 has none, for it is widened to BF16.
CodeForm code_form_of(const CodeScheme& scheme, int32_t columns, int32_t kept);

// Whether a cut to `kept` columns, which have that form, falls between words and leaves groups that a backend
// can take.
bool can_cut_codes(const CodeForm& form, int32_t kept);

// Owns what unpacked matrices point to.
class UnpackedCodes {
 public:
  // Not cleared, so that the threads which fill it also share the cost of its pages.
  template <typename Value>
  Value* take(int64_t count) {
    blocks_.push_back(std::make_unique_for_overwrite<std::byte[]>(count * sizeof(Value)));
    return reinterpret_cast<Value*>(blocks_.back().get());
  }

 private:
  std::vector<std::unique_ptr<std::byte[]>> blocks_;
};

// A copy of these rows of a matrix that is coded, or else has 16 bits or more.
HostMatrix gather_rows(const HostMatrix& whole, std::span<const int32_t> rows, UnpackedCodes& owner);

// The tensors in which a quantiser has packed one linear module's weight.
class StoredCodes {
 public:
  // Gives the module's tensor of a name such as "scales", or null.
  using Finder = std::function<const StoredTensor*(std::string_view)>;

  // Nothing if the module is not stored so. Fails if it is, but a tensor is missing or has the wrong type or
  // shape.
  static std::optional<StoredCodes> find(const CodeScheme& scheme, const Finder& finder, int32_t rows,
                                         int32_t columns);

  const StoredTensor& tensor() const { return *codes_; }
  CodeForm form() const { return code_form_of(scheme_, columns_, columns_); }
  // Where groups are scattered over the columns (act-order), the columns sorted by group. Otherwise empty.
  std::span<const int32_t> column_order() const { return order_; }

  // A part, with the values that the maker's own code gives. Its columns are places in column_order, and only
  // with such an order is any other part read. Fails if a scale is not finite.
  HostMatrix unpack(Range rows, Range columns, UnpackedCodes& owner) const;
  // The same rounded to BF16, for any run of the columns in their own order.
  HostMatrix widen(Range rows, Range columns, UnpackedCodes& owner) const;
  void release() const;

 private:
  StoredCodes(const CodeScheme& scheme, const StoredTensor& codes, int32_t rows, int32_t columns);

  int32_t group() const { return scheme_.group > 0 ? scheme_.group : columns_; }
  int32_t groups() const { return divide_up(columns_, group()); }
  int32_t words_for(int32_t codes) const { return divide_up(codes, 32 / scheme_.bits); }
  // GPTQ and AWQ store everything as [inputs, outputs].
  bool transposed() const;

  void find_others(const Finder& finder);
  void read_order(const StoredTensor* group_indices);
  // Each writes [rows, groups].
  void read_scales(Range rows, std::span<const int32_t> groups, float* out) const;
  void read_zero_points(Range rows, std::span<const int32_t> groups, uint8_t* out) const;
  // Sets the part's `data` and `row_stride`.
  void read_codes(Range rows, Range columns, HostMatrix& part, UnpackedCodes& owner) const;
  HostMatrix widen_microscaled(Range rows, Range columns, UnpackedCodes& owner) const;

  CodeScheme scheme_;
  int32_t rows_;
  int32_t columns_;
  const StoredTensor* codes_;
  const StoredTensor* scales_ = nullptr;
  const StoredTensor* zero_points_ = nullptr;
  const StoredTensor* global_scale_ = nullptr;  // of NVFP4
  std::vector<int32_t> order_;
};

}  // namespace katydid
