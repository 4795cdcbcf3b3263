#include "ops/host/codes.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <span>

namespace katydid {
namespace {

using Quad = float __attribute__((vector_size(16)));

Quad quad_at(std::span<const float> values, size_t index) {
  Quad quad;
  std::memcpy(&quad, &values[index], sizeof quad);
  return quad;
}

float sum_of(Quad quad) { return (quad[0] + quad[2]) + (quad[1] + quad[3]); }

// To the nearest level from -middle to middle - 1.
template <typename Value>
Value nearest_level(Value scaled, float middle) {
  constexpr float kRounder = 0x1.8p23F;
  const Value lowest = Value{} - middle;
  const Value highest = Value{} + (middle - 1);
  scaled = scaled > lowest ? scaled : lowest;
  scaled = scaled < highest ? scaled : highest;
  return (scaled + kRounder) - kRounder;
}

// The value farthest from zero, or NaN unless all are finite.
float peak_of(std::span<const float> values) {
  Quad lowest{};
  Quad highest{};
  Quad poison{};
  for (size_t i = 0; i < values.size(); i += 4) {
    const Quad quad = quad_at(values, i);
    lowest = quad < lowest ? quad : lowest;
    highest = quad > highest ? quad : highest;
    poison += quad * 0;
  }
  const float low = std::min({lowest[0], lowest[1], lowest[2], lowest[3]});
  const float high = std::max({highest[0], highest[1], highest[2], highest[3]});
  return (high > -low ? high : low) + sum_of(poison);
}

// Of a few neighbouring BF16 scales, the one under which the values happen to lie nearest to levels.
float choose_int8_scale(std::span<const float> values, float peak) {
  constexpr int kTries = 4;
  const uint16_t first = narrow_to_bfloat16(peak / -128);
  float best_scale = 0;
  float least_error = INFINITY;
  for (int step = 0; step < kTries; ++step) {
    const float scale = widen_bfloat16(first + step);
    Quad errors{};
    for (size_t i = 0; i < values.size(); i += 4) {
      const Quad scaled = quad_at(values, i) * (1 / scale);
      const Quad error = scaled - nearest_level(scaled, 128);
      errors += error * error;
    }
    if (const float error = sum_of(errors) * (scale / peak) * (scale / peak); error < least_error) {
      least_error = error;
      best_scale = scale;
    }
  }
  return best_scale;
}

// Tries several places for the peak, and fits each one's scale by least squares.
float choose_int4_scale(std::span<const float> values, float peak) {
  float best_scale = 0;
  float best_fit = 0;
  for (const float place : {-8.0F, -7.0F, -7.5F, -8.5F}) {
    Quad products{};
    Quad squares{};
    for (size_t i = 0; i < values.size(); i += 4) {
      const Quad share = quad_at(values, i) * (1 / peak);
      const Quad levels = nearest_level(share * place, 8);
      products += levels * share;
      squares += levels * levels;
    }
    const float scale = sum_of(products) / sum_of(squares);
    if (const float fit = scale * sum_of(products); fit > best_fit) {
      best_fit = fit;
      best_scale = scale;
    }
  }
  return widen_bfloat16(narrow_to_bfloat16(best_scale * peak));
}

// There is one more level below zero than above, so the scale's sign sends the peak that way.
float choose_scale(std::span<const float> values, CodeType type) {
  constexpr float kNegligible = 1e-30F;
  const float peak = peak_of(values);
  if (std::isnan(peak)) return peak;
  if (std::fabs(peak) < kNegligible) return 0;
  return type == CodeType::kInt8 ? choose_int8_scale(values, peak) : choose_int4_scale(values, peak);
}

// widen_float16 for each element would take several times as long as the rounding does.
const float* every_float16() {
  static const std::vector<float> table = [] {
    std::vector<float> values(1 << 16);
    for (size_t bits = 0; bits < values.size(); ++bits)
      values[bits] = widen_float16(static_cast<uint16_t>(bits));
    return values;
  }();
  return table.data();
}

void read_elements(const HostMatrix& part, int64_t row, float* out) {
  const int32_t columns = part.columns;
  if (part.data == nullptr || size_of(part.type) != sizeof(uint16_t)) {
    for (int32_t column = 0; column < columns; ++column) out[column] = part.element(row, column);
    return;
  }
  const std::byte* stored = static_cast<const std::byte*>(part.data) + 2 * row * part.row_stride;
  const auto widen_row = [&](int64_t stride, const auto& widen) {
    for (int64_t column = 0; column < columns; ++column) {
      uint16_t bits = 0;
      std::memcpy(&bits, stored + 2 * column * stride, sizeof bits);
      out[column] = widen(bits);
    }
  };
  if (part.type == DType::kBFloat16) {
    widen_row(part.column_stride, [](uint16_t bits) { return widen_bfloat16(bits); });
  } else {
    widen_row(part.column_stride, [values = every_float16()](uint16_t bits) { return values[bits]; });
  }
}

}  // namespace

CodeLayout code_layout(const HostWeight& weight) {
  CodeLayout layout{.form = weight.code_form()};
  if (weight.parts.front().codes == CodeType::kNone) return layout;
  layout.scale_type = weight.parts.front().type;
  for (const HostMatrix& part : weight.parts) {
    if (part.type != layout.scale_type) layout.scale_type = DType::kFloat32;
    layout.zero_points = layout.zero_points || part.zero_points != nullptr;
  }
  return layout;
}

CodedRow::CodedRow(CodeForm form, int32_t columns)
    : type_(form.type),
      group_(round_up(std::min(form.group, columns), block_of(form.type))),
      codes_(round_up(columns, group_)),
      values_(codes_.size()),
      scales_(codes_.size() / group_),
      zero_points_(scales_.size(), 1 << (bits_of(form.type) - 1)) {}

void CodedRow::read(const HostMatrix& part, int64_t row) {
  if (part.codes != CodeType::kNone) {
    copy_stored(part, row);
  } else {
    round(part, row);
  }
}

float CodedRow::element(int32_t column) const {
  const int32_t group = column / group_;
  const uint8_t code = codes_[column];
  return scale(group) *
         (type_ == CodeType::kFloat4 ? widen_float4(code) : static_cast<float>(code - zero_point(group)));
}

void CodedRow::copy_stored(const HostMatrix& part, int64_t row) {
  const uint8_t* stored = static_cast<const uint8_t*>(part.data) + row * part.row_stride * bits_of(type_) / 8;
  uint8_t* out = codes_.data();
  if (type_ == CodeType::kInt8) {
    std::memcpy(out, stored, part.columns);
  } else {
    const int64_t bytes = divide_up(part.columns, 2);
    for (int64_t i = 0; i < bytes; ++i) {
      out[2 * i] = stored[i] & 15;
      out[2 * i + 1] = stored[i] >> 4;
    }
  }
  const int64_t first = part.scales.index(row, 0);
  std::copy_n(part.scales.values + first, scales_.size(), scales_.begin());
  if (part.zero_points != nullptr) {
    std::copy_n(part.zero_points + first, zero_points_.size(), zero_points_.begin());
  } else {
    std::ranges::fill(zero_points_, 1 << (bits_of(type_) - 1));
  }
}

void CodedRow::round(const HostMatrix& part, int64_t row) {
  read_elements(part, row, values_.data());
  const auto middle = static_cast<float>(1 << (bits_of(type_) - 1));
  for (size_t group = 0; group < scales_.size(); ++group) {
    const std::span<const float> values = std::span(values_).subspan(group * group_, group_);
    const float scale = scales_[group] = choose_scale(values, type_);
    const float multiplier = scale != 0 ? 1 / scale : 0;
    uint8_t* out = &codes_[group * group_];
    for (size_t i = 0; i < values.size(); ++i)
      out[i] = static_cast<uint8_t>(nearest_level(values[i] * multiplier, middle) + middle);
  }
}

}  // namespace katydid
