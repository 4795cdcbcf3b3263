#pragma once

// What GEMM kernels of every generation share: the order of their tiles, and turning sums into outputs.

#include "backends/cuda/gemm.h"
#include "backends/cuda/primitives.cuh"

namespace katydid::cuda {

struct GemmTile {
  int first_token;
  int tokens;  // that exist; may be 0 or less for the odd member of a pair
  int first_output;
  int matrix;  // of the tile's first half of weight rows; a gated tile's second half is in the next
};

// Where one of a tile's weight rows comes from.
struct WeightRow {
  int matrix;
  int row;
};

template <int kRows>
__device__ __forceinline__ WeightRow weight_row(const Gemm& gemm, const GemmTile& tile, int tile_row) {
  const int up = gemm.weights.gated && tile_row >= kRows / 2;
  return {tile.matrix + up, tile.first_output + tile_row - up * (kRows / 2)};
}

// How many tiles, along each axis, the blocks of a cluster take together.
struct TileCluster {
  int tokens = 1;
  int columns = 1;
};

// Numbers the work of all groups and finds the tile for a number. The whole warp calls `find`, with rising
// items.
template <int kTokens, int kRows>
class TileWalker {
 public:
  __device__ TileWalker(const Gemm& gemm, TileCluster cluster = {}, int rank = 0)
      : gemm_(gemm),
        cluster_(cluster),
        rank_(rank),
        column_units_(((gemm.weights.gated ? divide_up(gemm.weights.rows, kRows / 2)
                                           : divide_up(gemm.weights.rows, kRows)) +
                       cluster.columns - 1) >>
                      (cluster.columns - 1)) {}

  __device__ bool find(int item, GemmTile& tile) {
    RowGroup group{0, 0, gemm_.input.rows};
    if (gemm_.grouped() && !find_group(item, group)) return false;
    const int units = token_units(group.rows);
    if (gemm_.per_head()) {
      group.expert = min(quotient(item, units * column_units_), gemm_.weights.matrices - 1);
      item -= group.expert * units * column_units_;
    }
    if (item >= units * column_units_) return false;

    int column_unit = item;
    int token_unit = 0;
    if (units > 1) {
      // Blocks that run together cover a band of tokens by a run of columns, so that both operands stay in
      // L2.
      const int band_height = kBandTiles >> (cluster_.tokens - 1);
      const int band = quotient(item, band_height * column_units_);
      const int in_band = item - band * band_height * column_units_;
      const int height = min(band_height, units - band * band_height);
      column_unit = quotient(in_band, height);
      token_unit = band * band_height + in_band - column_unit * height;
    }

    const int token = (token_unit * cluster_.tokens + (cluster_.tokens > 1 ? rank_ : 0)) * kTokens;
    const int column_tile = column_unit * cluster_.columns + (cluster_.columns > 1 ? rank_ : 0);
    tile = {group.first_row + token, min(kTokens, group.rows - token),
            column_tile * gemm_.tile_outputs(kRows), gemm_.weights.gated ? 2 * group.expert : group.expert};
    return true;
  }

 private:
  static constexpr int kBandTiles = 16;

  // Integer division is long enough to delay a short GEMM's first load, and this is as exact below
  // kMostTiles.
  __device__ static int quotient(int dividend, int divisor) {
    return __float2int_rz(__fdividef(static_cast<float>(dividend) + 0.5F, static_cast<float>(divisor)));
  }

  __device__ int token_units(int rows) const {
    return (divide_up(rows, kTokens) + cluster_.tokens - 1) >> (cluster_.tokens - 1);
  }

  // Looks at 32 groups at a time, one to a lane. Leaves `item` counted from the start of its group.
  __device__ bool find_group(int& item, RowGroup& group) {
    while (item >= window_end_) {
      if (next_group_ >= gemm_.grouping.count) return false;
      const int index = next_group_ + lane_index();
      // Past L1, which may still hold an earlier layer's groups when this kernel has not waited.
      const int4 loaded = index < gemm_.grouping.count
                              ? __ldcg(reinterpret_cast<const int4*>(gemm_.grouping.groups) + index)
                              : int4{};
      own_group_ = {loaded.x, loaded.y, loaded.z};
      own_end_ = window_end_ + warp_running_sum(token_units(own_group_.rows) * column_units_);
      window_end_ = __reduce_max_sync(kWholeWarp, own_end_);
      next_group_ += 32;
    }
    const int own_start = own_end_ - token_units(own_group_.rows) * column_units_;
    // Reductions, unlike shuffles, give results that the compiler keeps in uniform registers.
    const bool owner = item >= own_start && item < own_end_;
    const auto from_owner = [&](int value) { return __reduce_add_sync(kWholeWarp, owner ? value : 0); };
    group = {from_owner(own_group_.expert), from_owner(own_group_.first_row), from_owner(own_group_.rows)};
    item -= from_owner(own_start);
    return true;
  }

  const Gemm& gemm_;
  TileCluster cluster_;
  int rank_;
  int column_units_;
  int next_group_ = 0;
  int window_end_ = 0;  // the first item beyond the groups that the lanes hold
  RowGroup own_group_;
  int own_end_ = 0;
};

// Adds `load(split)` over the splits of K, always in order, with all the loads in flight at once.
template <int kMost = kMostSplits, typename Load>
__device__ __forceinline__ Floats<4> sum_of_splits(int splits, Load load) {
  Floats<4> parts[kMost];
#pragma unroll
  for (int split = 0; split < kMost; ++split)
    parts[split] = split < 2 || split < splits ? load(split) : Floats<4>{};
#pragma unroll
  for (int index = 4; index < 4 * kMost; ++index) parts[0][index % 4] += parts[index / 4][index % 4];
  return parts[0];
}

// Applies channel scales and the bias to the sums of kCount neighbouring weight rows.
template <int kCount>
__device__ __forceinline__ void scale_and_bias(const Gemm& gemm, WeightRow source, Floats<kCount>& sums) {
  const int offset = source.matrix * gemm.weights.rows + source.row;
  const int valid = gemm.weights.rows - source.row;
  if (gemm.weights.channel_scales != nullptr) {
    const Floats<kCount> scales = load_floats<kCount>(gemm.weights.channel_scales + offset, valid);
#pragma unroll
    for (int index = 0; index < kCount; ++index) sums[index] = __fmul_rn(sums[index], scales[index]);
  }
  if (gemm.bias != nullptr) {
    const Floats<kCount> bias = load_floats<kCount>(gemm.bias + offset, valid);
#pragma unroll
    for (int index = 0; index < kCount; ++index) sums[index] = __fadd_rn(sums[index], bias[index]);
  }
}

// A run of a tile's tokens, and their whole sums as [token][weight row].
struct TileSums {
  const float* sums;
  int pitch;
  int first_token;
  int end_token;

  template <int kCount>
  __device__ __forceinline__ Floats<kCount> at(int token, int tile_row) const {
    return *reinterpret_cast<const Floats<kCount>*>(sums + token * pitch + tile_row);
  }
};

template <int kRows, int kThreads, bool kGated>
__device__ __forceinline__ void finish_quads(const Gemm& gemm, const GemmTile& tile, const TileSums& sums) {
  constexpr uint32_t kQuads = kRows / (kGated ? 8 : 4);
  const uint32_t end = sums.end_token * kQuads;
  // Lanes stay together, since quantising shuffles between them; spare ones repeat the last quad.
#pragma unroll 1
  for (uint32_t first = sums.first_token * kQuads + warp_index() * 32; first < end; first += kThreads) {
    const uint32_t quad = min(first + lane_index(), end - 1);
    const int token = quad / kQuads;
    const int column = quad % kQuads * 4;
    Floats<4> values = sums.at<4>(token, column);
    Floats<4> up;
    if constexpr (kGated) up = sums.at<4>(token, column + kRows / 2);
    if (gemm.bias != nullptr || gemm.weights.channel_scales != nullptr) {
      scale_and_bias(gemm, {tile.matrix, tile.first_output + column}, values);
      if constexpr (kGated) scale_and_bias(gemm, {tile.matrix + 1, tile.first_output + column}, up);
    }
    if constexpr (kGated) {
      apply_gates(gemm.activation, values, up);
    } else {
      activate(gemm.activation, values);
    }
    // A head's tile may reach past its own outputs into the next head's.
    const int output = tile.first_output + column;
    store_columns(
        gemm.out, tile.first_token + token,
        output < gemm.weights.rows ? gemm.first_output_column(tile.matrix) + output : gemm.out.columns,
        values);
    __syncwarp();
  }
}

// The commonest case, with nothing to decide for each output.
__device__ __forceinline__ bool has_plain_output(const Gemm& gemm) {
  return gemm.out.type == DType::kBFloat16 && gemm.out.columns % 4 == 0 && !gemm.weights.gated &&
         gemm.bias == nullptr && gemm.weights.channel_scales == nullptr &&
         gemm.activation == Activation::kNone;
}

__device__ __forceinline__ void store_plain(const Gemm& gemm, const GemmTile& tile, int token, int column,
                                            const Floats<4>& values) {
  const Tensor& out = gemm.out;
  BFloat16* corner = out.as<BFloat16>() + int64_t{tile.first_token} * out.columns +
                     gemm.first_output_column(tile.matrix) + tile.first_output;
  if (tile.first_output + column >= gemm.weights.rows) return;
  *reinterpret_cast<uint2*>(corner + token * out.columns + column) = {pack_bfloat16(values[0], values[1]),
                                                                      pack_bfloat16(values[2], values[3])};
}

// Writes outputs from sums, with a block's first kThreads threads. An FP8 output needs a tile of 128
// outputs, so that a warp holds one scale block.
template <int kRows, int kThreads>
__device__ __forceinline__ void finish_tile(const Gemm& gemm, const GemmTile& tile, const TileSums& sums) {
  if (gemm.weights.gated) {
    finish_quads<kRows, kThreads, true>(gemm, tile, sums);
  } else if (has_plain_output(gemm)) {
    constexpr uint32_t kQuads = kRows / 4;
#pragma unroll 4
    for (uint32_t quad = sums.first_token * kQuads + threadIdx.x; quad < sums.end_token * kQuads;
         quad += kThreads) {
      store_plain(gemm, tile, quad / kQuads, quad % kQuads * 4, sums.at<4>(quad / kQuads, quad % kQuads * 4));
    }
  } else {
    finish_quads<kRows, kThreads, false>(gemm, tile, sums);
  }
}

}  // namespace katydid::cuda
