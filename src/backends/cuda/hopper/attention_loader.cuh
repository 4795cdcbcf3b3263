#pragma once

// The warps that feed paged attention. One picks the block's tiles and has them copied in, and three widen
// FP8.

#include "backends/cuda/hopper/attention_stage.cuh"

namespace katydid::cuda::hopper {

template <typename Memory>
class AttentionLoader {
 public:
  __device__ __forceinline__ AttentionLoader(const AttentionArguments& arguments, Memory memory)
      : arguments_(arguments), memory_(memory), queries_(memory.queries()), keys_(destination(memory)) {
    // The plan was copied before the step's first kernel started, so it may be read early.
    const WorkSummary summary = *arguments.list.summary;
    const int heads = arguments.op.shape.key_value_heads;
    heads_together_ = min(summary.heads_together, heads);
    pass_items_ = summary.count * heads_together_;
    items_ = pass_items_ * divide_up(heads, heads_together_);
  }

  // Each value that comes from far memory is asked for one wait before it is needed.
  __device__ __forceinline__ void run() {
    const CachePlanes& planes = arguments_.planes;
    const int page_shift = arguments_.plan.page_shift;
    int item = blockIdx.x;
    AttentionWork work = work_of(item);
    Box values{.keys = -1};
    wait_for_predecessor();
    release_successor();
    while (item < items_) {
      const AttentionTile tile = tile_of(work, item);
      if (tile.blocks == 0) {
        item = gridDim.x + uniform(take_ticket());
        work = work_of(item);
        continue;
      }
      const int32_t* pages = arguments_.plan.pages + tile.work.first_page;
      const auto page_of = [&](int key) { return key < tile.end ? pages[key >> page_shift] : kFreedPage; };
      int key = tile.first_key + (lane_index() << arguments_.box_shift) % Memory::kKeys;
      int page = page_of(key);
      load_queries(tile);
#pragma unroll 1
      for (int left = tile.blocks; left > 0; --left) {
        const int ticket = left == 1 ? take_ticket() : 0;
        const Box keys{max(page, 0) * planes.page + tile.key_head * planes.head +
                           (key & ((1 << page_shift) - 1)) * planes.token,
                       page == kFreedPage ? 0 : min(tile.end - key, 1 << arguments_.box_shift)};
        key += Memory::kKeys;
        page = page_of(key);
        load_block(arguments_.keys, keys);
        if (left == 1) {
          item = gridDim.x + uniform(ticket);
          work = work_of(item);
        }
        if (values.keys >= 0) load_block(arguments_.values, values);
        values = {keys.plane + planes.first_value, keys.keys};
      }
    }
    if (values.keys >= 0) load_block(arguments_.values, values);
    load_queries({});
    if constexpr (Memory::kFloat8) {
      const auto slot = keys_.next_empty();
      if (lane_index() == 0) *static_cast<volatile int*>(&memory_.controls().arrival_count) = loaded_blocks_;
      slot.full.arrive_if(lane_index() == 0);
    }
  }

 private:
  // A lane's part of a block, within one page.
  struct Box {
    int plane;
    int keys;  // the rest become zeros: their weights are zero, but zero times a stray NaN would not be
  };

  __device__ __forceinline__ static auto destination(Memory memory) {
    if constexpr (Memory::kFloat8) {
      return memory.arrivals();
    } else {
      return memory.stages();
    }
  }

  // Every item that is handed out leads to one more ticket, so the last one leaves the counter at zero.
  __device__ __forceinline__ int take_ticket() const {
    return lane_index() == 0 ? static_cast<int>(atomicInc(arguments_.tickets, items_ - 1)) : 0;
  }

  __device__ __forceinline__ AttentionWork work_of(int item) const {
    return item < items_ ? arguments_.list.works[item % pass_items_ / heads_together_] : AttentionWork{};
  }

  // Blocks lie at fixed positions, so a token meets the same ones in whatever tile it is.
  __device__ __forceinline__ AttentionTile tile_of(const AttentionWork& work, int item) const {
    const Attention& op = arguments_.op;
    AttentionTile tile{work, item / pass_items_ * heads_together_ + item % heads_together_};
    tile.end = op.bidirectional ? work.length : work.position + work.tokens;
    const int first = op.window > 0 ? max(0, work.position - op.window + 1) / Memory::kKeys : 0;
    const int blocks = divide_up(tile.end, Memory::kKeys) - first;
    // The plan knows of no windows, and may have asked for more splits than there are blocks.
    const int splits = tile.work.splits = min(work.splits, blocks);
    const int before = splits > 1 ? blocks * work.split / splits : 0;
    tile.first_key = (first + before) * Memory::kKeys;
    tile.blocks = splits > 1 ? blocks * (work.split + 1) / splits - before : blocks;
    if (work.split >= splits || tile.key_head >= op.shape.key_value_heads) tile.blocks = 0;
    return tile;
  }

  __device__ __forceinline__ void load_queries(const AttentionTile& tile) {
    const auto slot = queries_.next_empty();
    if (elect_one()) {
      memory_.controls().tiles[slot.index] = tile;
      const int rows = tile.blocks > 0 ? arguments_.list.tile_tokens * arguments_.group : 0;
      slot.full.arrive_expecting(Memory::kSlabs * rows * 128);
#pragma unroll
      for (int slab = 0; slab < Memory::kSlabs; ++slab) {
        if (rows == 0) break;
        load_box(slot.data + slab * Memory::kQuerySlabBytes, arguments_.queries,
                 {slab * 128, tile.key_head * arguments_.group, tile.work.token_row}, slot.full,
                 cache_policy(Reuse::kOnce));
      }
    }
    __syncwarp();
  }

  __device__ __forceinline__ void load_block(const CUtensorMap& map, Box box) {
    const auto slot = keys_.next_empty();
    ++loaded_blocks_;
    if (lane_index() == 0) slot.full.arrive_expecting(Memory::kCachedSlabs * Memory::kKeySlabBytes);
    __syncwarp();
    const int first_key = lane_index() << arguments_.box_shift;
    if (first_key < Memory::kKeys) {
      const uint64_t policy = cache_policy(Memory::kWarpGroups == 1 ? Reuse::kOnce : Reuse::kAgain);
      int zeros = (1 << arguments_.box_shift) - box.keys;
      // A map's very first box comes whole or not at all. That does no harm if it holds keys.
      if (box.keys > 0 && zeros * arguments_.planes.token > box.plane) zeros = 0;
      const int plane = max(0, box.plane - zeros * arguments_.planes.token);
#pragma unroll
      for (int slab = 0; slab < Memory::kCachedSlabs; ++slab) {
        load_box(slot.data + slab * Memory::kKeySlabBytes + first_key * 128, map, {slab * 128, zeros, plane},
                 slot.full, policy);
      }
    }
    __syncwarp();
  }

  const AttentionArguments& arguments_;
  Memory memory_;
  typename Memory::Queries queries_;
  std::conditional_t<Memory::kFloat8, typename Memory::Arrivals, typename Memory::Stages> keys_;
  int heads_together_;
  int pass_items_;
  int items_;
  int loaded_blocks_ = 0;
};

// A piece is 16 channels of 32 keys. With a key to each lane, neither its load nor its stores clash in a
// bank.
template <typename Memory, int kWarp>
__device__ __forceinline__ void widen_blocks(Memory memory) {
  constexpr int kKeyRuns = Memory::kKeys / 32;
  constexpr int kPieces = kKeyRuns * Memory::kChannels / 16;
  constexpr int kAtOnce = 6;
  auto arrivals = memory.arrivals();
  auto stages = memory.stages();
  const auto place = [](uint32_t buffer, int piece, int chunk) {
    const uint32_t first_chunk = buffer + swizzled<128>(lane_index(), 0);
    return at_shared<uint4>((first_chunk ^ (chunk % 8 * 16)) + chunk / 8 * Memory::kKeySlabBytes +
                            piece % kKeyRuns * 32 * 128);
  };
#pragma unroll 1
  for (int done = 0;; ++done) {
    const auto source = arrivals.next_full();
    if (done == *static_cast<volatile int*>(&memory.controls().arrival_count)) return;
    const auto stage = stages.next_empty();
#pragma unroll
    for (int first = kWarp; first < kPieces; first += kAtOnce * Memory::kWideningWarps) {
      uint4 narrow[kAtOnce];
#pragma unroll
      for (int index = 0; index < kAtOnce; ++index) {
        const int piece = first + index * Memory::kWideningWarps;
        if (piece < kPieces) narrow[index] = *place(source.data, piece, piece / kKeyRuns);
      }
#pragma unroll
      for (int index = 0; index < 2 * kAtOnce; ++index) {
        const int piece = first + index / 2 * Memory::kWideningWarps;
        if (piece >= kPieces) break;
        const uint32_t low = index % 2 == 0 ? narrow[index / 2].x : narrow[index / 2].z;
        const uint32_t high = index % 2 == 0 ? narrow[index / 2].y : narrow[index / 2].w;
        *place(stage.data, piece, piece / kKeyRuns * 2 + index % 2) = {
            widen_neighbours(low, 0), widen_neighbours(low, 1), widen_neighbours(high, 0),
            widen_neighbours(high, 1)};
      }
    }
    fence_for_async_access();
    __syncwarp();
    stage.full.arrive_if(lane_index() == 0);
    source.empty.arrive_if(lane_index() == 0);
  }
}

}  // namespace katydid::cuda::hopper
