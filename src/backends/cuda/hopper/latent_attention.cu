// Latent attention. Every head of a token reads the same keys, whose first 512 channels are also the values,
// so one kernel serves decode and prefill, dense and sparse: a persistent block takes one token after another
// and gathers its keys by slot.
//
// At 64 heads a key costs the tensor cores 34 cycles, 18 to score and 16 to sum. Memory needs 61 for a BF16
// key and 35 for an FP8 one.

#include <type_traits>

#include "backends/cuda/hopper/latent_loader.cuh"
#include "backends/cuda/hopper/latent_merge.cuh"
#include "backends/cuda/hopper/latent_scorer.cuh"
#include "backends/cuda/hopper/latent_sums.cuh"

namespace katydid::cuda::hopper {
namespace latent {
namespace {

template <int kHeads>
constexpr int kThreads = kScoringThreads + kSummingThreads<kHeads>;

template <int kHeads>
__device__ __forceinline__ void store_sums(Stage stage, int heads) {
  const RowMover<kHeads> mover;
  uint16_t* destination = stage.control().destination + mover.chunk * 8;
#pragma unroll
  for (int pass = 0; pass < divide_up(kHeads, RowMover<kHeads>::kRowStep); ++pass) {
#pragma unroll
    for (int slab = 0; slab < kLatentSlabs; ++slab) {
      const uint4 chunk = *at_shared<uint4>(mover.place(stage, slab, pass));
      if (mover.row(pass) < heads)
        *reinterpret_cast<uint4*>(destination + mover.row(pass) * kRank + slab * 64) = chunk;
    }
  }
  // A warp refills only the rows that it has just read.
  __syncwarp();
}

template <int kHeads, bool kFloat8>
__device__ __forceinline__ void load_and_sum(const LatentArguments& arguments,
                                             const BlockShare<kHeads>& share, uint32_t shared) {
  Loader<kHeads, kFloat8> loader(arguments, share);
#pragma unroll 1
  for (int index = 0; index < kStages; ++index) loader.fill({shared, index});

  std::conditional_t<kHeads == kMostTileHeads, WideSums, NarrowSums<kHeads>> sums;
#pragma unroll 1
  for (Stage stage{shared};; stage = stage.next()) {
    if constexpr (kFloat8) loader.template widen<0>(stage.next());
    stage.scored().wait(stage.parity);
    const Control& control = stage.control();
    const uint32_t role = uniform(control.role);
    const auto finish_widening = [&] {
      if constexpr (kFloat8) loader.template widen<1>(stage.next());
    };
    if ((role & kKeys) == 0) {
      finish_widening();
    } else {
      if ((role & kFirstKeys) == 0) sums.multiply_by(control.rescale);
      sums.add(stage, role >> kStepsShift, (role & kFirstKeys) == 0, finish_widening);
      synchronize_summers<kHeads>();
    }
    if ((role & kLastKeys) != 0) {
      sums.spill(stage);
      synchronize_summers<kHeads>();
      store_sums<kHeads>(stage, share.heads);
    }
    if ((role & kLastOfAll) != 0) break;
    loader.fill(stage);
  }
  merge_splits(arguments, share, shared);
}

__device__ __forceinline__ void prefetch(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

// A short piece of work would spend most of its time on a chain of trips to L2 for these.
template <int kHeads>
__device__ __forceinline__ void prefetch_plan(const LatentArguments& arguments,
                                              const BlockShare<kHeads>& share) {
  if (share.first_work + lane_index() >= share.end_work) return;
  const LatentWork* work = arguments.work + share.first_work + lane_index();

  const float* angles = arguments.heads.rotary_table + int64_t{__ldg(&work->position)} * kMaxLatentRotarySize;
  prefetch(arguments.pages + __ldg(&work->first_page) + (__ldg(&work->first_key) >> arguments.page_shift));
#pragma unroll
  for (int sector = 0; sector < kMaxLatentRotarySize / 8; ++sector) prefetch(angles + sector * 8);
}

template <int kHeads, bool kFloat8>
__global__ __launch_bounds__(kThreads<kHeads>,
                             1) void attention_kernel(const __grid_constant__ LatentArguments arguments) {
  extern __shared__ __align__(1024) std::byte memory[];
  const uint32_t shared = shared_address(memory);
  release_successor();
  // The block's share, its first work and that work's pages each depend on the last. A small step has them
  // all near the start.
  if (threadIdx.x < gridDim.x) {
    prefetch(arguments.work + threadIdx.x);
    prefetch(arguments.pages + 8 * threadIdx.x);
  }
  const BlockShare<kHeads> share(arguments);
  if (share.first_work == share.end_work) return stand_aside();
  if (threadIdx.x < kStages) {
    const Stage stage{shared, static_cast<int>(threadIdx.x)};
    stage.full().initialize(kSummingThreads<kHeads>);
    stage.scored().initialize(kScoringThreads / 32);
  }
  __syncthreads();

  // The scorers write nothing to global memory before the summers have waited for the predecessor.
  constexpr int kSummerRegisters = kHeads == kMostTileHeads ? 160 : 64;
  constexpr int kScorerRegisters = kHeads == kMostTileHeads ? 184 : 224;
  if (warp_index() < kScoringThreads / 32) {
    raise_registers<kScorerRegisters>();
    if (warp_index() == 0) prefetch_plan(arguments, share);
    __syncwarp();
    Scorer<kHeads, kFloat8>(arguments, share, shared).run();
  } else {
    lower_registers<kSummerRegisters>();
    load_and_sum<kHeads, kFloat8>(arguments, share, shared);
  }
}

template <int kHeads>
void launch_tile(const Device& device, const LatentArguments& arguments, int32_t blocks) {
  launch(
      device,
      arguments.heads.shape.float8_cache ? attention_kernel<kHeads, true> : attention_kernel<kHeads, false>,
      {.grid = dim3(blocks),
       .threads = kThreads<kHeads>,
       .shared_bytes = kSharedBytes,
       .interdependent = true},
      arguments);
}

}  // namespace
}  // namespace latent

void launch_latent_attention(const Device& device, const LatentArguments& arguments, int32_t tile_heads,
                             int32_t blocks) {
  if (tile_heads == 8) return latent::launch_tile<8>(device, arguments, blocks);
  if (tile_heads == 16) return latent::launch_tile<16>(device, arguments, blocks);
  if (tile_heads == 32) return latent::launch_tile<32>(device, arguments, blocks);
  latent::launch_tile<kMostTileHeads>(device, arguments, blocks);
}

}  // namespace katydid::cuda::hopper
