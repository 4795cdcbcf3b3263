#pragma once

// The shared memory of a latent attention block: a ring of stages, each of 64 rows by 576 BF16 channels in
// slabs as wgmma reads them. Each piece of work passes through it as one stage of queries, a head to a row,
// and then a stage for every block of keys.

#include "backends/cuda/hopper/instructions.cuh"
#include "backends/cuda/hopper/latent_launch.h"
#include "backends/cuda/hopper/wgmma.cuh"

namespace katydid::cuda::hopper::latent {

inline constexpr int kRank = kMaxLatentRank;
inline constexpr int kLatentSlabs = kRank / 64;  // the rotary channels follow in one more
inline constexpr int kSlabStride = kBlockKeys * 128;
inline constexpr int kStageBytes = (kLatentSlabs + 1) * kSlabStride;
inline constexpr int kStages = 3;
inline constexpr int kKeyStep = 16;  // the keys of one product of the sums

// One warpgroup scores. The others load, and each sums a share of the latent's channels. With few heads,
// registers allow four of them, which widen FP8 keys twice as fast.
inline constexpr int kScoringThreads = 128;
template <int kHeads>
inline constexpr int kSummingGroups = kHeads == kMostTileHeads ? 2 : 4;
template <int kHeads>
inline constexpr int kSummingThreads = 128 * kSummingGroups<kHeads>;

__device__ __forceinline__ void synchronize_scorers() { synchronize_first<kScoringThreads>(); }
template <int kHeads>
__device__ __forceinline__ void synchronize_summers() {
  synchronize_some<2, kSummingThreads<kHeads>>();
}
__device__ __forceinline__ int summer_index() { return static_cast<int>(threadIdx.x) - kScoringThreads; }

// What a stage is to its piece of work, as bits. A stage of queries has none.
enum StageRole : uint32_t { kKeys = 1, kFirstKeys = 2, kLastKeys = 4, kLastOfAll = 8 };
// The bits from here up count its steps of keys.
inline constexpr int kStepsShift = 4;

// What the scorers tell the summers about a stage.
struct alignas(16) Control {
  uint64_t full;    // opens when the rows are in place
  uint64_t scored;  // opens when the scorers are done with them, and have written the rest of this
  uint32_t role;
  uint16_t* destination;          // of the sums, with kLastKeys
  float rescale[kMostTileHeads];  // what the sums so far must be multiplied by
};

// The scorers' own slab follows the ring, and then a quarter of another.
inline constexpr int kScorerSlabOffset = kStages * kStageBytes;
inline constexpr int kControlOffset = kScorerSlabOffset + kSlabStride + kSlabStride / 4;
inline constexpr int kSharedBytes = kControlOffset + kStages * sizeof(Control);

// A place in the ring.
struct Stage {
  uint32_t shared;
  int index = 0;
  uint32_t parity = 0;

  __device__ __forceinline__ uint32_t slab(int number) const {
    return shared + index * kStageBytes + number * kSlabStride;
  }
  // The softmax weights, a head to a row, replace the rotary channels once those are scored.
  __device__ __forceinline__ uint32_t weights() const { return slab(kLatentSlabs); }
  __device__ __forceinline__ Control& control() const { return *at_shared<Control>(control_address()); }
  __device__ __forceinline__ Barrier full() const { return {control_address()}; }
  __device__ __forceinline__ Barrier scored() const { return {control_address() + 8}; }

  __device__ __forceinline__ Stage next() const {
    return index + 1 == kStages ? Stage{shared, 0, parity ^ 1} : Stage{shared, index + 1, parity};
  }

 private:
  __device__ __forceinline__ uint32_t control_address() const {
    return shared + kControlOffset + index * sizeof(Control);
  }
};

// A block's tile of heads and run of the work list.
template <int kHeads>
struct BlockShare {
  __device__ explicit BlockShare(const LatentArguments& arguments) {
    const uint32_t lane = blockIdx.x / arguments.head_tiles;
    tile = static_cast<int>(blockIdx.x - lane * arguments.head_tiles);
    first_head = tile * kHeads;
    heads = min(kHeads, arguments.heads.shape.heads - first_head);
    first_work = uniform(__ldg(arguments.lane_starts + lane));
    end_work = uniform(__ldg(arguments.lane_starts + lane + 1));
  }

  // Where this tile's first head is among the partial results of a split.
  __device__ __forceinline__ int partial_head(const LatentArguments& arguments, int partial) const {
    return (partial * arguments.head_tiles + tile) * kHeads;
  }

  int tile;
  int first_head;
  int heads;
  int first_work;
  int end_work;
};

}  // namespace katydid::cuda::hopper::latent
