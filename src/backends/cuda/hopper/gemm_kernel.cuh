#pragma once

// The body of every Hopper GEMM. A Tile type supplies the shape and the arithmetic:
//   multiply(ring, slabs, tile)   sums so many stages
//   spill(sums)                   writes the sums to shared memory as [token][row]
//   store_directly(...)           wide tiles only

#include "backends/cuda/hopper/gemm_pipeline.cuh"

namespace katydid::cuda::hopper {

// Calls use(token, column, four sums of the whole cluster) for the tokens that this block finishes.
template <typename Tile, int kMost, typename Use>
__device__ __forceinline__ void add_up_cluster(const TileSums& own, int splits, Use use) {
  constexpr int kThreads = 128 * Tile::kWarpGroups;
  constexpr uint32_t kQuads = Tile::kRows / 4;
  constexpr int kBatch = kMostSplits / kMost * (Tile::kTokens == kWideTokens ? 3 : 1);
  const uint32_t end = own.end_token * kQuads;
#pragma unroll 1
  for (uint32_t first = own.first_token * kQuads + threadIdx.x; first < end; first += kBatch * kThreads) {
    Floats<4> totals[kBatch] = {};
#pragma unroll
    for (int index = 0; index < kBatch; ++index) {
      const uint32_t quad = first + index * kThreads;
      if (quad >= end) continue;
      const uint32_t address = shared_address(own.sums + quad / kQuads * own.pitch + quad % kQuads * 4);
      totals[index] =
          sum_of_splits<kMost>(splits, [&](int rank) { return load_from_cluster(in_block(address, rank)); });
    }
#pragma unroll
    for (int index = 0; index < kBatch; ++index) {
      const uint32_t quad = first + index * kThreads;
      if (quad < end) use(quad / kQuads, quad % kQuads * 4, totals[index]);
    }
  }
}

// Gathers a tile's sums in shared memory and writes its outputs. When K is split, each block of the cluster
// finishes a share of the tokens.
template <typename Tile>
__device__ __forceinline__ void finish_through_shared(const GemmArguments& arguments, std::byte* shared,
                                                      const GemmTile& tile, const Tile& product) {
  constexpr int kThreads = 128 * Tile::kWarpGroups;
  auto* sums = reinterpret_cast<float*>(shared + arguments.layout.outputs);
  TileSums own{sums, sums_pitch(Tile::kTokens, Tile::kRows), 0, max(tile.tokens, 0)};
  // Other warps may still be reading this memory: as stages, or as the last tile's sums.
  synchronize_first<kThreads>();
  product.spill(sums, tile.tokens);
  const int splits = arguments.tiling.splits;
  bool finished = false;
  if (splits > 1) {
    own.first_token = share_start(arguments, tile.tokens, __clusterRelativeBlockRank());
    own.end_token = share_start(arguments, tile.tokens, __clusterRelativeBlockRank() + 1);
    synchronize_cluster();
    const bool plain = has_plain_output(arguments.gemm);
    const auto use = [&](int token, int column, const Floats<4>& totals) {
      if (plain) {
        store_plain(arguments.gemm, tile, token, column, totals);
      } else {
        *reinterpret_cast<Floats<4>*>(sums + token * own.pitch + column) = totals;
      }
    };
    if (splits <= 2) {
      add_up_cluster<Tile, 2>(own, splits, use);
    } else if (splits <= 4) {
      add_up_cluster<Tile, 4>(own, splits, use);
    } else {
      add_up_cluster<Tile, kMostSplits>(own, splits, use);
    }
    __syncwarp();
    arrive_in_cluster();
    finished = plain;
  }
  if (!finished) {
    synchronize_first<kThreads>();
    finish_tile<Tile::kRows, kThreads>(arguments.gemm, tile, own);
    __syncwarp();
  }
  // A block's shared memory must outlast its partners' use of it.
  if (splits > 1) wait_for_cluster();
}

template <typename Tile>
__device__ __forceinline__ Tile start_tile(const GemmArguments& arguments, const GemmTile& tile) {
  if constexpr (is_coded(Tile::kForm)) {
    return Tile(arguments, tile);
  } else {
    return Tile();
  }
}

template <typename Tile>
__device__ __forceinline__ void multiply_tiles(const GemmArguments& arguments, std::byte* shared) {
  Ring<Tile::kForm, Tile::kTokens, Tile::kRows> ring(arguments, shared);
  BlockWork<Tile::kTokens, Tile::kRows> work(arguments);
  // These warps write only after tokens have arrived, and their loader waits for the predecessor.
  for (GemmTile tile; work.next(tile);) {
    Tile product = start_tile<Tile>(arguments, tile);
    product.multiply(ring, work.end_slab - work.first_slab, tile);
    if constexpr (Tile::kTokens == kWideTokens) {
      if (arguments.direct) {
        product.store_directly(arguments, shared, tile);
        // Unless the warp provably ends a tile together, ptxas keeps the whole loop out of uniform registers.
        __syncwarp();
        continue;
      }
    }
    finish_through_shared(arguments, shared, tile, product);
  }
  if constexpr (Tile::kTokens == kWideTokens) wait_for_store_sources<0>();
  if (is_paired<Tile::kTokens>(arguments)) {
    // The partner may still be releasing stages on this block's barriers.
    arrive_in_cluster();
    wait_for_cluster();
  }
}

template <typename Tile>
__global__ __launch_bounds__(Tile::kThreads, Tile::kBlocksPerMultiprocessor) void gemm_kernel(
    const __grid_constant__ GemmArguments arguments) {
  extern __shared__ __align__(1024) std::byte shared[];
  constexpr int kMultiplyingWarps = 4 * Tile::kWarpGroups;
  constexpr bool kWide = Tile::kTokens == kWideTokens;
  constexpr bool kMapped = !is_coded(Tile::kForm);
  const int warp = warp_index();
  if (arguments.releases_at_once) release_successor();
  if (arguments.gemm.optional && uniform(__ldcg(&arguments.gemm.grouping.groups->rows)) == 0)
    return stand_aside();
  if (warp == kMultiplyingWarps && elect_one()) {
    if (kMapped) prefetch_map(arguments.weights);
    prefetch_map(arguments.tokens);
    if (kMapped && kWide && arguments.direct) prefetch_map(arguments.out);
  }
  if (warp == 0)
    Ring<Tile::kForm, Tile::kTokens, Tile::kRows>(arguments, shared).initialize(kMultiplyingWarps);
  __syncthreads();
  if (is_paired<Tile::kTokens>(arguments)) {
    arrive_in_cluster();
    wait_for_cluster();
  }

  if (warp >= kMultiplyingWarps) {
    if constexpr (kWide) lower_registers<40>();
    if (warp == kMultiplyingWarps) {
      if constexpr (kMapped) {
        load_weights<Tile::kForm, Tile::kTokens, Tile::kRows>(arguments, shared);
      } else {
        load_coded_weights<Tile::kForm, Tile::kTokens, Tile::kRows>(arguments, shared);
      }
    }
    if (warp == kMultiplyingWarps + 1)
      load_tokens<Tile::kForm, Tile::kTokens, Tile::kRows>(arguments, shared);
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
