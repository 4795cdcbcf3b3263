#pragma once

// Weights of four or eight bits, in the form in which tensor cores take a left operand from registers.
//
// A piece holds 16 rows of one slab: their codes, then their scales, then any zero points. A lane has the
// neighbouring rows 2 * (lane / 4) and the next, which it multiplies as the instruction's rows lane / 4 and 8
// further on.
//
// Codes are widened by being moved into the lowest fields of a BF16, where an E2M1 code stands for 2^-126 of
// its value and an integer for 2^-133. A scale is stored 2^126 times too large, relative to about the largest
// of its row, and a channel scale makes up the difference. So no product can overflow.

#include <cstdint>

#include "base/arithmetic.h"
#include "ops/weight.h"

namespace katydid::cuda {

inline constexpr int32_t kPieceRows = 16;
inline constexpr int32_t kPieceColumns = 64;
inline constexpr float kStoredScale = 0x1p126F;

struct PieceFormat {
  CodeType type = CodeType::kNone;
  uint8_t groups = 1;        // of a row: 1 or 2 for integers, 2 for MXFP4 and 4 for NVFP4
  bool zero_points = false;  // a byte each, as [group][row]
  // MXFP4's scales are the exponents of BF16s, as [row][group]. All others are BF16s, as [group][row].
  bool exponents = false;

  KATYDID_SHARED constexpr int32_t scales_offset() const { return kPieceRows * 8 * bits_of(type); }
  KATYDID_SHARED constexpr int32_t zero_points_offset() const {
    return scales_offset() + 2 * kPieceRows * groups;
  }
  KATYDID_SHARED constexpr int32_t row_bytes() const {
    return 8 * bits_of(type) + groups * ((exponents ? 1 : 2) + (zero_points ? 1 : 0));
  }
  bool operator==(const PieceFormat&) const = default;
};

inline constexpr PieceFormat kMicroscaledPieces{.type = CodeType::kFloat4, .groups = 2, .exponents = true};

// The codes of an odd row lie in the high half of a byte, and are left there: 16 times too large.
KATYDID_SHARED constexpr int32_t code_shift(CodeType type, int32_t row) {
  return type == CodeType::kInt4 ? row % 2 * 4 : 0;
}

// What a row's widened elements lack, beside the unit of its scales.
KATYDID_SHARED constexpr float channel_factor(CodeType type, int32_t row) {
  return type == CodeType::kFloat4 ? 1 : static_cast<float>(128 >> code_shift(type, row));
}

// An operand has four registers of two codes each, which lie 16 bits apart. For E2M1, these are the shifts
// that bring a register's signs to bit 15 and its magnitudes to bit 6.
KATYDID_SHARED constexpr int float4_sign_shift(int index) {
  return index == 1 ? 3 : index == 0 ? 0 : 4 - index;
}
KATYDID_SHARED constexpr int float4_magnitude_shift(int index) { return index == 3 ? -3 : 3 * index; }

// Where one code of a piece is. A lane reads 16 bytes at once: four operands of 4-bit codes, or two of bytes.
struct CodePlace {
  KATYDID_SHARED constexpr CodePlace(CodeType code_type, int32_t row, int32_t column)
      : type(code_type), index(column / 8 % 2 * 2 + row % 2), half(column % 2 * 16) {
    const int32_t step = column / 16;
    const int32_t lane = row / 2 * 4 + column % 8 / 2;
    word = lane * 4 + (type == CodeType::kInt8 ? step / 2 * 128 + step % 2 * 2 + index / 2 : step);
  }

  KATYDID_SHARED constexpr uint32_t bits_for(uint32_t code) const {
    if (type != CodeType::kFloat4) return code << integer_shift();
    return code >> 3 << sign_bit() | (code & 7) << magnitude_bit();
  }

  KATYDID_SHARED constexpr uint32_t code_in(uint32_t bits) const {
    if (type != CodeType::kFloat4) return bits >> integer_shift() & ((1U << bits_of(type)) - 1);
    return (bits >> sign_bit() & 1) << 3 | (bits >> magnitude_bit() & 7);
  }

  KATYDID_SHARED constexpr int32_t integer_shift() const { return half + index * bits_of(type) % 16; }
  KATYDID_SHARED constexpr int32_t sign_bit() const { return half + 15 - float4_sign_shift(index); }
  KATYDID_SHARED constexpr int32_t magnitude_bit() const { return half + 6 - float4_magnitude_shift(index); }

  CodeType type;
  int32_t index;  // of the operand's register
  int32_t half;
  int32_t word = 0;
};

}  // namespace katydid::cuda
