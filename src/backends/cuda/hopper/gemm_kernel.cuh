#pragma once

// The body of every Hopper GEMM. A Tile type supplies the shape and the arithmetic:
//   multiply(ring, slabs, tile)   sums so many stages
//   spill(sums)                   writes the sums to shared memory as [token][row]
//   store_directly(...)           wide tiles only

#include "backends/cuda/hopper/gemm_pipeline.cuh"

namespace katydid::cuda::hopper {

// Gathers a tile's sums in shared memory and writes its outputs. When K is split, each block of the cluster
// takes a share of the outputs and adds up all blocks' sums for it, always in rank order.
template <typename Tile>
__device__ __forceinline__ void finish_through_shared(const GemmArguments& arguments, std::byte* shared,
                                                      const GemmTile& tile, const Tile& product) {
  constexpr int kThreads = 128 * Tile::kWarpGroups;
  constexpr int kPitch = sums_pitch(Tile::kTokens, Tile::kRows);
  auto* sums = reinterpret_cast<float*>(shared + arguments.layout.outputs);
  // Other warps may still be reading this memory: as stages, or as the last tile's sums.
  synchronize_first<kThreads>();
  product.spill(sums, tile.tokens);
  const int splits = arguments.tiling.splits;
  if (splits == 1) {
    synchronize_first<kThreads>();
    finish_tile<Tile::kRows>(arguments.gemm, tile, threadIdx.x, kThreads, [&](int token, int row) {
      return *reinterpret_cast<const Floats<4>*>(sums + token * kPitch + row);
    });
    return;
  }
  synchronize_cluster();
  const int worker = (threadIdx.x / 32 * splits + __clusterRelativeBlockRank()) * 32 + lane_index();
  finish_tile<Tile::kRows>(arguments.gemm, tile, worker, kThreads * splits, [&](int token, int row) {
    const uint32_t address = shared_address(sums + token * kPitch + row);
    Floats<4> parts[kMostSplits];
#pragma unroll
    for (int split = 0; split < kMostSplits; ++split) {
      parts[split] = split < splits ? load_from_cluster(in_block(address, split)) : Floats<4>{};
    }
#pragma unroll
    for (int split = 1; split < kMostSplits; ++split) accumulate(parts[0], parts[split]);
    return parts[0];
  });
}

template <typename Tile>
__device__ __forceinline__ void multiply_tiles(const GemmArguments& arguments, std::byte* shared) {
  Ring<Tile::kTokens, Tile::kRows> ring(arguments, shared);
  BlockWork<Tile::kTokens, Tile::kRows> work(arguments);
  wait_for_predecessor();
  for (GemmTile tile; work.next(tile);) {
    Tile product;
    product.multiply(ring, work.end_slab - work.first_slab, tile);
    if constexpr (Tile::kTokens == kWideTokens) {
      if (arguments.direct) {
        product.store_directly(arguments, shared, tile);
        continue;
      }
    }
    finish_through_shared(arguments, shared, tile, product);
  }
  if constexpr (Tile::kTokens == kWideTokens) wait_for_store_sources<0>();
  // A block's shared memory must outlast its partners' use of it.
  if (__clusterSizeInBlocks() > 1) meet_cluster();
}

template <typename Tile>
__global__ __launch_bounds__(Tile::kThreads, Tile::kBlocksPerMultiprocessor) void gemm_kernel(
    const __grid_constant__ GemmArguments arguments) {
  extern __shared__ __align__(1024) std::byte shared[];
  constexpr int kMultiplyingWarps = 4 * Tile::kWarpGroups;
  constexpr bool kWide = Tile::kTokens == kWideTokens;
  const int warp = warp_index();
  const bool paired = kWide && arguments.tiling.sharing != Sharing::kNothing;
  if (warp == kMultiplyingWarps && elect_one()) {
    prefetch_map(arguments.weights);
    prefetch_map(arguments.tokens);
    if (kWide && arguments.direct) prefetch_map(arguments.out);
  }
  if (threadIdx.x < arguments.tiling.stages) {
    const auto stage = Ring<Tile::kTokens, Tile::kRows>(arguments, shared).stage(threadIdx.x);
    stage.full.initialize(2);
    stage.empty.initialize(kMultiplyingWarps * (paired ? 2 : 1));
    Barrier::publish_initialization();
  }
  __syncthreads();
  if (paired) meet_cluster();

  if (warp >= kMultiplyingWarps) {
    if constexpr (kWide) lower_registers<40>();
    if (warp == kMultiplyingWarps) load_weights<Tile::kFloat8, Tile::kTokens, Tile::kRows>(arguments, shared);
    if (warp == kMultiplyingWarps + 1)
      load_tokens<Tile::kFloat8, Tile::kTokens, Tile::kRows>(arguments, shared);
  } else {
    if constexpr (kWide) raise_registers<232>();
    multiply_tiles<Tile>(arguments, shared);
  }
}

template <typename Tile>
GemmKernel kernel_of() {
  return {gemm_kernel<Tile>, Tile::kThreads};
}

}  // namespace katydid::cuda::hopper
