#pragma once

#include <cstdint>
#include <vector>

#include "ops/weight.h"

// Coded weights in host memory.

namespace katydid {

// All that decides how much room a coded weight takes.
struct CodeLayout {
  CodeForm form;
  DType scale_type = DType::kBFloat16;  // holds the scales of every part exactly
  bool zero_points = false;             // whether any part has its own

  bool operator==(const CodeLayout&) const = default;
};

CodeLayout code_layout(const HostWeight& weight);

// One row at a time of a coded weight: a part's own codes if it has them, and otherwise made from its
// elements, with BF16 scales and the middle code as zero point. A group that is not finite gets a scale of
// NaN.
class CodedRow {
 public:
  CodedRow(CodeForm form, int32_t columns);

  void read(const HostMatrix& part, int64_t row);

  // A byte for each column, and on to a whole block.
  const uint8_t* codes() const { return codes_.data(); }
  float scale(int32_t group) const { return scales_[group]; }
  int32_t zero_point(int32_t group) const { return zero_points_[group]; }
  float element(int32_t column) const;

 private:
  void copy_stored(const HostMatrix& part, int64_t row);
  void round(const HostMatrix& part, int64_t row);

  CodeType type_;
  int32_t group_;  // whole blocks
  std::vector<uint8_t> codes_;
  std::vector<float> values_;
  std::vector<float> scales_;
  std::vector<uint8_t> zero_points_;
};

}  // namespace katydid
