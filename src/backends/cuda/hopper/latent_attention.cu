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

constexpr int kThreads = kScoringThreads + kSummingThreads;

template <int kHeads>
__device__ __forceinline__ void store_sums(Stage stage, int heads) {
  const RowMover mover;
  uint16_t* destination = stage.control().destination + mover.chunk * 8;
#pragma unroll
  for (int pass = 0; pass < divide_up(kHeads, RowMover::kRowStep); ++pass) {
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
  loader.fill_all(shared);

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
      synchronize_summers();
    }
    if ((role & kLastKeys) != 0) {
      sums.spill(stage);
      synchronize_summers();
      store_sums<kHeads>(stage, share.heads);
    }
    if ((role & kLastOfAll) != 0) break;
    loader.fill(stage);
  }
  merge_splits(arguments, share, shared);
}

// A short piece of work would spend most of its time on a chain of trips to L2 for these.
template <int kHeads>
__device__ __forceinline__ void prefetch_plan(const LatentArguments& arguments,
                                              const BlockShare<kHeads>& share) {
  if (share.first_work + lane_index() >= share.end_work) return;
  const LatentWork* work = arguments.work + share.first_work + lane_index();
  const auto prefetch = [](const void* address) { asm volatile("prefetch.global.L1 [%0];" ::"l"(address)); };
  const float* angles = arguments.heads.rotary_table + int64_t{__ldg(&work->position)} * kMaxLatentRotarySize;
  prefetch(arguments.pages + __ldg(&work->first_page) + (__ldg(&work->first_key) >> arguments.page_shift));
#pragma unroll
  for (int sector = 0; sector < kMaxLatentRotarySize / 8; ++sector) prefetch(angles + sector * 8);
}

template <int kHeads, bool kFloat8>
__global__ __launch_bounds__(kThreads,
                             1) void attention_kernel(const __grid_constant__ LatentArguments arguments) {
  extern __shared__ __align__(1024) std::byte memory[];
  const uint32_t shared = shared_address(memory);
  release_successor();
  const BlockShare<kHeads> share(arguments);
  if (share.first_work == share.end_work) return stand_aside();
  if (threadIdx.x < kStages) {
    const Stage stage{shared, static_cast<int>(threadIdx.x)};
    stage.full().initialize(kSummingThreads);
    stage.scored().initialize(kScoringThreads / 32);
  }
  __syncthreads();

  // The scorers write nothing to global memory before the summers have waited for the predecessor.
  constexpr int kSummerRegisters = kHeads == kMostTileHeads ? 160 : 136;
  if (warp_index() < kScoringThreads / 32) {
    raise_registers<504 - 2 * kSummerRegisters>();
    if (warp_index() == 0) prefetch_plan(arguments, share);
    __syncwarp();
    Scorer<kHeads, kFloat8>(arguments, share, shared).run();
  } else {
    lower_registers<kSummerRegisters>();
    load_and_sum<kHeads, kFloat8>(arguments, share, shared);
  }
}

template <bool kFloat8>
auto kernel_for(int tile_heads) {
  if (tile_heads == 8) return attention_kernel<8, kFloat8>;
  if (tile_heads == 16) return attention_kernel<16, kFloat8>;
  if (tile_heads == 32) return attention_kernel<32, kFloat8>;
  return attention_kernel<kMostTileHeads, kFloat8>;
}

}  // namespace
}  // namespace latent

void launch_latent_attention(const Device& device, const LatentArguments& arguments, int32_t tile_heads,
                             int32_t blocks) {
  launch(device,
         arguments.heads.shape.float8_cache ? latent::kernel_for<true>(tile_heads)
                                            : latent::kernel_for<false>(tile_heads),
         {dim3(blocks), latent::kThreads, latent::kSharedBytes}, arguments);
}

}  // namespace katydid::cuda::hopper
