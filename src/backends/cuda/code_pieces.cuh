#pragma once

#include "backends/cuda/packed_weight.h"
#include "backends/cuda/primitives.cuh"

namespace katydid::cuda {

// One element of a piece that is not MXFP4, but for its channel scale.
__device__ inline float piece_element(const std::byte* piece, PieceFormat format, int32_t row,
                                      int32_t column) {
  const CodePlace place(format.type, row, column);
  const auto code = static_cast<int32_t>(place.code_in(reinterpret_cast<const uint32_t*>(piece)[place.word]));
  const int32_t entry = column * format.groups / kPieceColumns * kPieceRows + row;
  const float scale =
      static_cast<float>(reinterpret_cast<const BFloat16*>(piece + format.scales_offset())[entry]) /
      kStoredScale;
  if (format.type == CodeType::kFloat4) return widen_float4(code) * scale;
  const int32_t zero_point =
      format.zero_points
          ? static_cast<int32_t>(piece[format.zero_points_offset() + entry]) >> code_shift(format.type, row)
          : 1 << (bits_of(format.type) - 1);
  return static_cast<float>(code - zero_point) * scale / channel_factor(format.type, row);
}

// Where a lane finds its share of any piece.
struct PieceOffsets {
  __device__ __forceinline__ explicit PieceOffsets(PieceFormat format)
      : has_zero_points(format.zero_points), has_exponents(format.exponents) {
    // Without the shuffle, ptxas works each out again for every piece, in a quarter of the loop's
    // instructions.
    const auto kept = [](int offset) { return __shfl_sync(kWholeWarp, offset, lane_index()); };
    codes = kept(lane_index() * 16);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int entry = half * (format.groups - 1) * kPieceRows + lane_index() / 4 * 2;
      scales[half] = kept(format.scales_offset() + 2 * entry);
      zero_points[half] = kept(format.zero_points_offset() + entry);
    }
  }

  bool has_zero_points;
  bool has_exponents;
  int codes;
  int scales[2];  // for each half of a slab of integers
  int zero_points[2];
};

// A lane's share of a piece (see code_pieces.h) that is in shared memory.
template <WeightForm kForm>
class CodePiece {
 public:
  __device__ __forceinline__ CodePiece(const std::byte* piece, const PieceOffsets& offsets) {
#pragma unroll
    for (int part = 0; part < kCodeParts; ++part)
      codes_[part] = reinterpret_cast<const Words*>(piece + offsets.codes)[32 * part];
    if constexpr (kForm == WeightForm::kFloat4) {
      const auto* scales = reinterpret_cast<const uint32_t*>(piece + offsets.scales[0]);
      const uint32_t first = scales[0];
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        scales_[step] =
            offsets.has_exponents ? (first >> step / 2 * 8 & 0x00FF00FF) << 7 : scales[step * kPieceRows / 2];
      }
    } else {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        scales_[half] = *reinterpret_cast<const uint32_t*>(piece + offsets.scales[half]);
        zero_points_[half] = kForm == WeightForm::kInt4 ? 0x8008 : 0x8080;
        if (offsets.has_zero_points)
          zero_points_[half] = *reinterpret_cast<const uint16_t*>(piece + offsets.zero_points[half]);
      }
    }
  }

  // The operand for one of the slab's four runs of 16 columns.
  __device__ __forceinline__ void widen(int step, uint32_t (&operand)[4]) const {
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      const __nv_bfloat162 pair = __hmul2(
          levels(step, index), of_row(scales_[kForm == WeightForm::kFloat4 ? step : step / 2], index));
      operand[index] = *reinterpret_cast<const uint32_t*>(&pair);
    }
  }

  // One register of such an operand of integers, before its zero point and scale.
  __device__ __forceinline__ uint32_t integers(int step, int index) const {
    if constexpr (kForm == WeightForm::kInt4)
      return codes_[0][step] >> index / 2 * 8 & 0x000F000FU << index % 2 * 4;
    return __byte_perm(codes_[step / 2 % kCodeParts][step % 2 * 2 + index / 2], 0,
                       index % 2 == 0 ? 0x4240 : 0x4341);
  }

  // Of one of the lane's two rows of integers, in one half of the slab. The zero point is 2^-149 of its byte.
  __device__ __forceinline__ float scale(int half, int side) const {
    return side == 0 ? unpack_bfloat16(scales_[half]).x : unpack_bfloat16(scales_[half]).y;
  }
  __device__ __forceinline__ float tiny_zero_point(int half, int side) const {
    return __uint_as_float(__byte_perm(zero_points_[half], 0, 0x4440 + side));
  }

 private:
  using Words = Vector<4, uint32_t>;
  static constexpr int kCodeParts = kForm == WeightForm::kInt8 ? 2 : 1;

  __device__ __forceinline__ static __nv_bfloat162 as_pair(uint32_t bits) {
    return *reinterpret_cast<const __nv_bfloat162*>(&bits);
  }

  __device__ __forceinline__ static __nv_bfloat162 of_row(uint32_t both_rows, int index) {
    return index % 2 == 0 ? __low2bfloat162(as_pair(both_rows)) : __high2bfloat162(as_pair(both_rows));
  }

  __device__ __forceinline__ __nv_bfloat162 levels(int step, int index) const {
    if constexpr (kForm == WeightForm::kFloat4) {
      const uint32_t word = codes_[0][step];
      const int shift = float4_magnitude_shift(index);
      const uint32_t magnitudes = shift >= 0 ? word << shift : word >> -shift;
      return as_pair(shift == float4_sign_shift(index)
                         ? magnitudes & 0x81C081C0
                         : (magnitudes & 0x01C001C0) | (word << float4_sign_shift(index) & 0x80008000));
    } else {
      // The BF16s whose bits are 0 to 255 are evenly spaced, so the difference is exact.
      return __hsub2(as_pair(integers(step, index)),
                     of_row(__byte_perm(zero_points_[step / 2], 0, 0x4140), index));
    }
  }

  Words codes_[kCodeParts];
  uint32_t scales_[4];  // each has both of the lane's rows, as the zero points do
  uint32_t zero_points_[2];
};

}  // namespace katydid::cuda
