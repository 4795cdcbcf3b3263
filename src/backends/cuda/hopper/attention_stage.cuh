#pragma once

// The shared memory of a block of paged attention, and how its warps hand that on.

#include "backends/cuda/hopper/attention.h"
#include "backends/cuda/hopper/instructions.cuh"
#include "backends/cuda/paged_cache.cuh"

namespace katydid::cuda::hopper {

// A cache's distances in the planes of its tensor maps; see map_cache.
struct CachePlanes {
  int page;
  int head;
  int token;
  int first_value;
};

struct AttentionArguments {
  CUtensorMap queries;  // [token][head][byte]
  CUtensorMap keys;
  CUtensorMap values;
  CachePlanes planes;
  Attention op;
  StepPlan plan;
  WorkList list;
  portable::AttentionWorkspace workspace;
  uint32_t* tickets;
  int group;             // query heads to a key head
  int group_reciprocal;  // 2^16 / group, rounded up
  int box_shift;         // log2 of the keys in a box of `keys`

  __device__ __forceinline__ int token_of(int tile_row) const { return tile_row * group_reciprocal >> 16; }
};

// One key head of a work. It has no blocks when none is left.
struct alignas(16) AttentionTile {
  AttentionWork work;
  int key_head;
  int first_key;
  int blocks;
  int end;  // of the keys that any of its tokens sees
};

// One warp's place in a ring of buffers, each with a barrier for being full and one for being empty.
template <int kCount, int kBytes>
class Slots {
 public:
  static constexpr int kAllBytes = kCount * kBytes;
  static constexpr int kControlBytes = kCount * 16;

  struct Slot {
    int index;
    uint32_t data;
    Barrier full;
    Barrier empty;
    uint32_t parity;
  };

  __device__ __forceinline__ Slots(uint32_t data, uint32_t controls) : data_(data), controls_(controls) {}

  __device__ __forceinline__ void initialize(int fillers, int emptiers) const {
    if (lane_index() >= kCount) return;
    at(lane_index()).full.initialize(fillers);
    at(lane_index()).empty.initialize(emptiers);
  }

  // A new barrier counts as having ended a phase of odd parity, so the first lap passes.
  __device__ __forceinline__ Slot next_empty() {
    at(index_).empty.wait(parity_ ^ 1);
    return advance();
  }

  __device__ __forceinline__ Slot next_full() {
    at(index_).full.wait(parity_);
    return advance();
  }

 private:
  __device__ __forceinline__ Slot at(int index) const {
    return {index, data_ + index * kBytes, {controls_ + index * 16}, {controls_ + index * 16 + 8}, parity_};
  }

  __device__ __forceinline__ Slot advance() {
    const Slot present = at(index_);
    const bool wraps = ++index_ == kCount;
    parity_ ^= wraps;
    index_ = wraps ? 0 : index_;
    return present;
  }

  uint32_t data_;
  uint32_t controls_;
  int index_ = 0;
  uint32_t parity_ = 0;
};

// Every buffer is a series of slabs, whose rows have 128 bytes. Blocks of keys and of values take turns in
// one ring of stages, each block's values following the next block's keys. An FP8 cache arrives in a ring of
// its own and is widened into the stages.
template <int kTileChannels, bool kIsFloat8, int kTileWarpGroups>
struct AttentionMemory {
  static constexpr int kChannels = kTileChannels;
  static constexpr bool kFloat8 = kIsFloat8;
  static constexpr int kWarpGroups = kTileWarpGroups;
  static constexpr int kRows = 64 * kWarpGroups;
  static constexpr int kKeys = kChannels <= 128 ? 128 : kFloat8 ? 32 : 64;
  static constexpr int kSlabs = kChannels / 64;
  static constexpr int kCachedSlabs = kFloat8 ? divide_up(kChannels, 128) : kSlabs;
  static constexpr int kQuerySlabBytes = kRows * 128;
  static constexpr int kKeySlabBytes = kKeys * 128;
  static constexpr int kWideningWarps = 3;

  static constexpr int kTiles = 4 / kWarpGroups;
  using Queries = Slots<kTiles, kSlabs * kQuerySlabBytes>;
  static constexpr int kBufferBytes = 224 * 1024;
  static constexpr int kRoom = kBufferBytes - Queries::kAllBytes;
  using Stages = Slots<(kFloat8 ? kRoom * 3 / 5 : kRoom) / (kSlabs * kKeySlabBytes), kSlabs * kKeySlabBytes>;
  using Arrivals =
      Slots<(kRoom - Stages::kAllBytes) / (kCachedSlabs * kKeySlabBytes), kCachedSlabs * kKeySlabBytes>;

  struct Controls {
    AttentionTile tiles[kTiles];  // one beside each buffer of queries
    uint64_t barriers[(Queries::kControlBytes + Stages::kControlBytes + Arrivals::kControlBytes) / 8];
    int arrival_count;  // once the loader knows it
  };
  static constexpr int kBytes = kBufferBytes + sizeof(Controls);

  std::byte* shared;

  __device__ __forceinline__ Controls& controls() const {
    return *reinterpret_cast<Controls*>(shared + kBufferBytes);
  }
  __device__ __forceinline__ Queries queries() const {
    return {shared_address(shared), shared_address(controls().barriers)};
  }
  __device__ __forceinline__ Stages stages() const {
    return {shared_address(shared) + Queries::kAllBytes,
            shared_address(controls().barriers) + Queries::kControlBytes};
  }
  __device__ __forceinline__ Arrivals arrivals() const {
    return {shared_address(shared) + Queries::kAllBytes + Stages::kAllBytes,
            shared_address(controls().barriers) + Queries::kControlBytes + Stages::kControlBytes};
  }

  // For one warp.
  __device__ __forceinline__ void initialize() const {
    queries().initialize(1, 4 * kWarpGroups);
    stages().initialize(kFloat8 ? kWideningWarps : 1, 4 * kWarpGroups);
    arrivals().initialize(1, kWideningWarps);
    if (lane_index() == 0) controls().arrival_count = -1;
    Barrier::publish_initialization();
  }
};

}  // namespace katydid::cuda::hopper
