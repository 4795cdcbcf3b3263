#pragma once

// The ring of stages between a GEMM block's two loading warps and its multiplying warps.

#include "backends/cuda/gemm_tiles.cuh"
#include "backends/cuda/hopper/gemm_launch.h"
#include "backends/cuda/hopper/instructions.cuh"

namespace katydid::cuda::hopper {

// Where a rank's share starts when the splits of a cluster divide `count` things.
__device__ __forceinline__ int share_start(const GemmArguments& arguments, int count, int rank) {
  return static_cast<int>(__umulhi(count * rank, arguments.split_reciprocal));
}

// One warp's place in the ring. A stage holds a slab of weights, then one of tokens. Its `full` barrier opens
// when both loaders' bytes have landed, and its `empty` one when every multiplying warp that reads it is
// done.
template <int kTokens, int kRows>
class Ring {
 public:
  struct Stage {
    uint32_t weights;
    uint32_t tokens;
    const float* token_scales;
    const float* weight_scales;  // one for each scale_run of rows
    Barrier full;
    Barrier empty;
  };

  __device__ Ring(const GemmArguments& arguments, std::byte* shared)
      : arguments_(arguments), shared_(shared) {}

  __device__ __forceinline__ Stage stage(int index) const {
    const uint32_t weights = shared_address(shared_) + index * stage_bytes(kTokens, kRows);
    const auto* scales = reinterpret_cast<const float*>(shared_ + arguments_.layout.scales +
                                                        index * stage_scale_bytes(kTokens));
    const uint32_t barriers = shared_address(shared_) + arguments_.layout.barriers + index * 16;
    return {weights, weights + kRows * kSlabBytes, scales, scales + kTokens, {barriers}, {barriers + 8}};
  }

  // For a loader. A new barrier counts as having ended a phase of odd parity, so the first lap passes.
  __device__ __forceinline__ Stage next_empty() {
    const Stage next = stage(index_);
    next.empty.wait(parity_ ^ 1);
    advance();
    return next;
  }

  __device__ __forceinline__ Stage next_full() {
    const Stage next = stage(index_);
    next.full.wait(parity_);
    advance();
    return next;
  }

  // The whole warp calls it. A block that shares loads writes into its partner's stages, so both must hear.
  __device__ __forceinline__ void release(Barrier empty) const {
    const bool paired = kTokens == kWideTokens && arguments_.tiling.sharing != Sharing::kNothing;
    __syncwarp();
    empty.arrive_in_block(paired ? lane_index() % 2 : __clusterRelativeBlockRank(), lane_index() <= paired);
  }

 private:
  __device__ __forceinline__ void advance() {
    if (++index_ == arguments_.tiling.stages) {
      index_ = 0;
      parity_ ^= 1;
    }
  }

  const GemmArguments& arguments_;
  std::byte* shared_;
  int index_ = 0;
  uint32_t parity_ = 0;
};

// A block's share of the work. Each of its warps works this out for itself.
template <int kTokens, int kRows>
struct BlockWork {
  __device__ explicit BlockWork(const GemmArguments& arguments)
      : sharing(kTokens == kWideTokens ? arguments.tiling.sharing : Sharing::kNothing),
        walker(
            arguments.gemm,
            {.tokens = sharing == Sharing::kWeights ? 2 : 1, .columns = sharing == Sharing::kTokens ? 2 : 1},
            rank) {
    if (arguments.gemm.grouped() && !arguments.gemm.groups_settled) wait_for_predecessor();
    const int splits = arguments.tiling.splits;
    end_slab = arguments.gemm.weights.slabs;
    if (splits > 1) {
      first_slab = share_start(arguments, end_slab, rank);
      end_slab = share_start(arguments, end_slab, rank + 1);
    }
  }

  __device__ __forceinline__ bool next(GemmTile& tile) {
    const int found = item;
    item += static_cast<int>(__clusterGridDimInClusters().x);
    return walker.find(found, tile);
  }

  int rank = static_cast<int>(__clusterRelativeBlockRank());
  int item = static_cast<int>(__clusterIdx().x);
  int first_slab = 0;
  int end_slab = 0;
  Sharing sharing;
  TileWalker<kTokens, kRows> walker;
};

// Weights depend on no earlier kernel, so unless groups must be read first, this warp fills the ring while
// the predecessor is still running.
template <bool kFloat8, int kTokens, int kRows>
__device__ __forceinline__ void load_weights(const GemmArguments& arguments, std::byte* shared) {
  const Gemm& gemm = arguments.gemm;

  Ring<kTokens, kRows> ring(arguments, shared);
  BlockWork<kTokens, kRows> work(arguments);
  const uint64_t policy = cache_policy(arguments.streams_weights ? Reuse::kOnce : Reuse::kAgain);
  constexpr int kRun = scale_run(kTokens, kRows);
  constexpr uint32_t kHalfBytes = kRows / 2 * kSlabBytes;
  for (GemmTile tile; work.next(tile);) {
    const WeightRow second = weight_row<kRows>(gemm, tile, kRows / 2);

    const bool loads_scale = kFloat8 && lane_index() < kRows / kRun;
    const WeightRow scaled = weight_row<kRows>(gemm, tile, loads_scale ? lane_index() * kRun : 0);
    const float* scales = gemm.weights.scales_of_row(scaled.matrix, min(scaled.row, gemm.weights.rows - 1));
#pragma unroll 1
    for (int slab = work.first_slab; slab < work.end_slab; ++slab) {
      const auto stage = ring.next_empty();
      if (loads_scale) {
        copy_float_async(shared_address(stage.weight_scales + lane_index()), scales + slab);
        stage.full.await_copies();
      }
      __syncwarp();
      if (!elect_one()) continue;
      stage.full.arrive_expecting(2 * kHalfBytes);
      const int3 first_half = {0, tile.first_output, tile.matrix * gemm.weights.slabs + slab};
      const int3 second_half = {0, second.row, second.matrix * gemm.weights.slabs + slab};
      if (work.sharing == Sharing::kWeights) {
        load_box_for_pair(stage.weights + work.rank * kHalfBytes, arguments.weights,
                          work.rank == 0 ? first_half : second_half, stage.full, policy);
      } else {
        load_box(stage.weights, arguments.weights, first_half, stage.full, policy);
        if (gemm.weights.gated)
          load_box(stage.weights + kHalfBytes, arguments.weights, second_half, stage.full, policy);
      }
    }
  }
  if constexpr (kFloat8) asm volatile("cp.async.wait_all;" ::: "memory");
}

template <bool kFloat8, int kTokens, int kRows>
__device__ __forceinline__ void load_tokens(const GemmArguments& arguments, std::byte* shared) {
  const Tensor& input = arguments.gemm.input;
  Ring<kTokens, kRows> ring(arguments, shared);
  BlockWork<kTokens, kRows> work(arguments);
  const uint64_t policy = cache_policy(Reuse::kAgain);
  GemmTile tile;

  bool found = work.next(tile);
  wait_for_predecessor();

  for (; found; found = work.next(tile)) {
    // Rows past the tile's tokens keep whatever the stage held, which reaches only sums that are never
    // stored.
    const int box_rows = arguments.token_box_rows;
    int rows = 0;
    while (rows < tile.tokens) rows += box_rows;
    const uint32_t scale_bytes = kFloat8 ? round_up(max(tile.tokens, 0), 4) * sizeof(float) : 0;
    const bool sharing = work.sharing == Sharing::kTokens;
#pragma unroll 1
    for (int slab = work.first_slab; slab < work.end_slab; ++slab) {
      const auto stage = ring.next_empty();
      if (!elect_one()) continue;
      stage.full.arrive_expecting(rows * kSlabBytes + scale_bytes);
#pragma unroll 1
      for (int row = sharing ? work.rank * box_rows : 0; row < rows; row += (sharing ? 2 : 1) * box_rows) {
        const int3 corner = {arguments.gemm.first_input_byte(tile.matrix) + slab * kSlabBytes,
                             tile.first_token + row, 0};
        if (sharing) {
          load_box_for_pair(stage.tokens + row * kSlabBytes, arguments.tokens, corner, stage.full, policy);
        } else {
          load_box(stage.tokens + row * kSlabBytes, arguments.tokens, corner, stage.full, policy);
        }
      }
      if (scale_bytes > 0) {
        load_bytes(shared_address(stage.token_scales),
                   input.scales() + slab * input.scale_stride() + tile.first_token, scale_bytes, stage.full);
      }
    }
  }
  // Not sooner: the successor's first weights should arrive while this kernel finishes and memory would be
  // idle.
  release_successor();
}

}  // namespace katydid::cuda::hopper
