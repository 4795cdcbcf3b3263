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
        column_units_(divide_up(gemm.column_tiles(kRows), cluster.columns)) {}

  __device__ bool find(int item, GemmTile& tile) {
    RowGroup group{0, 0, gemm_.input.rows};
    if (gemm_.grouping.groups != nullptr && !find_group(item, group)) return false;
    const int units = token_units(group.rows);
    if (item >= units * column_units_) return false;

    // Blocks that run together cover a band of tokens by a run of columns, so that both operands stay in L2.
    const int band_height = kBandTiles >> (cluster_.tokens - 1);
    const int band = item / (band_height * column_units_);
    const int in_band = item - band * band_height * column_units_;
    const int height = min(band_height, units - band * band_height);
    const int column_unit = in_band / height;
    const int token_unit = band * band_height + in_band - column_unit * height;

    const int token = (token_unit * cluster_.tokens + (cluster_.tokens > 1 ? rank_ : 0)) * kTokens;
    const int column_tile = column_unit * cluster_.columns + (cluster_.columns > 1 ? rank_ : 0);
    tile = {group.first_row + token, min(kTokens, group.rows - token),
            column_tile * gemm_.tile_outputs(kRows), gemm_.weights.gated ? 2 * group.expert : group.expert};
    return true;
  }

 private:
  static constexpr int kBandTiles = 16;

  __device__ int token_units(int rows) const {
    return (divide_up(rows, kTokens) + cluster_.tokens - 1) >> (cluster_.tokens - 1);
  }

  // Looks at 32 groups at a time. Leaves `item` counted from the start of its group.
  __device__ bool find_group(int& item, RowGroup& group) {
    for (; first_group_ < gemm_.grouping.count; first_group_ += 32) {
      const int index = first_group_ + lane_index();
      const RowGroup mine = index < gemm_.grouping.count ? gemm_.grouping.groups[index] : RowGroup{};
      const int items = token_units(mine.rows) * column_units_;
      const int end = items_before_ + warp_running_sum(items);
      const uint32_t later = __ballot_sync(kWholeWarp, item < end);
      if (later != 0) {
        const int owner = __ffs(static_cast<int>(later)) - 1;
        group = {__shfl_sync(kWholeWarp, mine.expert, owner), __shfl_sync(kWholeWarp, mine.first_row, owner),
                 __shfl_sync(kWholeWarp, mine.rows, owner)};
        item -= __shfl_sync(kWholeWarp, end - items, owner);
        return true;
      }
      items_before_ = __shfl_sync(kWholeWarp, end, 31);
    }
    return false;
  }

  const Gemm& gemm_;
  TileCluster cluster_;
  int rank_;
  int column_units_;
  int first_group_ = 0;
  int items_before_ = 0;
};

__device__ __forceinline__ void accumulate(Floats<4>& total, const Floats<4>& part) {
#pragma unroll
  for (int index = 0; index < 4; ++index) total[index] += part[index];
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

template <int kRows, bool kGated, typename Sums>
__device__ __forceinline__ void finish_quads(const Gemm& gemm, const GemmTile& tile, int worker, int workers,
                                             Sums sums) {
  constexpr int kQuads = kRows / (kGated ? 8 : 4);
  for (int quad = worker; quad < tile.tokens * kQuads; quad += workers) {
    const int token = quad / kQuads;
    const int column = quad % kQuads * 4;
    Floats<4> values = sums(token, column);
    Floats<4> up;
    if constexpr (kGated) {
      up = sums(token, column + kRows / 2);
      scale_and_bias(gemm, {tile.matrix + 1, tile.first_output + column}, up);
    }
    scale_and_bias(gemm, {tile.matrix, tile.first_output + column}, values);
    if (gemm.activation != Activation::kNone) {
#pragma unroll
      for (int index = 0; index < 4; ++index) values[index] = activate(gemm.activation, values[index]);
    }
    if constexpr (kGated) {
#pragma unroll
      for (int index = 0; index < 4; ++index) values[index] *= up[index];
    }
    store_columns(gemm.out, tile.first_token + token, tile.first_output + column, values);
  }
}

// Writes a tile's outputs. `sums(token, tile_row)` gives the whole sums of four neighbouring weight rows.
// Workers are whole warps; an FP8 output needs a gated tile of 256 rows, so that a warp holds one scale
// block.
template <int kRows, typename Sums>
__device__ __forceinline__ void finish_tile(const Gemm& gemm, const GemmTile& tile, int worker, int workers,
                                            Sums sums) {
  if (gemm.weights.gated) {
    finish_quads<kRows, true>(gemm, tile, worker, workers, sums);
  } else {
    finish_quads<kRows, false>(gemm, tile, worker, workers, sums);
  }
}

}  // namespace katydid::cuda
