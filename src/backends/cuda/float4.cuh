#pragma once

// MXFP4 weights in the form in which tensor cores take a left operand from registers.
//
// A piece holds 16 rows of one slab: 16 bytes of codes for each lane, then a scale byte for each row and half
// of the slab. A lane has neighbouring rows 2 * (lane / 4) and the next, which it multiplies as the
// instruction's rows lane / 4 and 8 further on.
//
// Moved into the sign and the lowest fields of a BF16, a code stands for 2^-126 of its value. A scale byte is
// the BF16 exponent that restores it, relative to the largest block of its row, whose own scale is a channel
// scale. So no product can overflow, and all are exact unless they are 2^120 times smaller than that block.

#include "backends/cuda/packed_weight.h"
#include "backends/cuda/primitives.cuh"

namespace katydid::cuda {

inline constexpr int kFloat4CodeBytes = 32 * 16;
inline constexpr int kFloat4TopExponent = 253;

// A word holds the eight codes of one operand, the two of a register 16 bits apart. These are the shifts that
// bring a register's signs to bit 15 and its magnitudes to bit 6.
KATYDID_SHARED constexpr int float4_sign_shift(int index) {
  return index == 1 ? 3 : index == 0 ? 0 : 4 - index;
}
KATYDID_SHARED constexpr int float4_magnitude_shift(int index) { return index == 3 ? -3 : 3 * index; }

struct Float4Piece {
  uint4 codes;
  uint32_t scales;

  __device__ __forceinline__ explicit Float4Piece(const std::byte* piece)
      : codes(reinterpret_cast<const uint4*>(piece)[lane_index()]),
        scales(reinterpret_cast<const uint32_t*>(piece + kFloat4CodeBytes)[lane_index() / 4]) {}

  // The operand for one of the slab's four runs of 16 columns.
  __device__ __forceinline__ void widen(int step, uint32_t (&operand)[4]) const {
    const uint32_t word = step == 0 ? codes.x : step == 1 ? codes.y : step == 2 ? codes.z : codes.w;
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      const int shift = float4_magnitude_shift(index);
      const uint32_t magnitudes = shift >= 0 ? word << shift : word >> -shift;
      const uint32_t small =
          shift == float4_sign_shift(index)
              ? magnitudes & 0x81C081C0
              : (magnitudes & 0x01C001C0) | (word << float4_sign_shift(index) & 0x80008000);
      const uint32_t scale = __byte_perm(scales, 0, 0x4040 + 0x0101 * (index % 2 * 2 + step / 2)) << 7;
      const __nv_bfloat162 pair = __hmul2(*reinterpret_cast<const __nv_bfloat162*>(&small),
                                          *reinterpret_cast<const __nv_bfloat162*>(&scale));
      operand[index] = *reinterpret_cast<const uint32_t*>(&pair);
    }
  }
};

}  // namespace katydid::cuda
