// Paged attention on wgmma. A persistent block takes one tile of query rows after another. Each step of a
// warpgroup scores one block of keys and sums the values of the block before, even if that was the last
// tile's, and takes the softmax while its sums and the other warpgroup's products run.
//
// Arithmetic is spelled out where the compiler could fuse it in several ways, since tiles of either height
// must give a row the same bits.

#include <algorithm>
#include <bit>

#include "backends/cuda/hopper/attention_loader.cuh"
#include "backends/cuda/hopper/attention_output.cuh"
#include "backends/cuda/hopper/tensor_map.h"
#include "backends/cuda/hopper/wgmma.cuh"

namespace katydid::cuda::hopper {
namespace {

// Makes two warpgroups start their products in turn.
template <int kWarpGroups>
class Turns {
 public:
  __device__ __forceinline__ explicit Turns(int warp_group) : own_(warp_group) {
    if (own_ == 1) pass();
  }
  __device__ __forceinline__ void wait() const {
    if constexpr (kWarpGroups > 1) asm volatile("bar.sync %0, 256;" ::"r"(1 + own_) : "memory");
  }
  __device__ __forceinline__ void pass() const {
    if constexpr (kWarpGroups > 1) asm volatile("bar.arrive %0, 256;" ::"r"(2 - own_) : "memory");
  }

 private:
  int own_;
};

template <typename Memory>
class Attender {
 public:
  __device__ __forceinline__ Attender(const AttentionArguments& arguments, Memory memory, int warp)
      : arguments_(arguments),
        memory_(memory),
        warp_(warp),
        scale_(score_scale(arguments.op) * kLog2E),
        queries_(memory.queries()),
        stages_(memory.stages()),
        turns_(warp / 4) {}

  __device__ __forceinline__ void run() {
    int blocks = start_tile();
    if (blocks == 0) return;
    step<true, false>();
    while (blocks > 0) {
#pragma unroll 1
      for (; blocks > 1; --blocks) {
        step<true, true>();
#pragma unroll
        for (int side = 0; side < 2; ++side) {
          if (!uses(side)) break;
#pragma unroll
          for (int index = 0; index < kSums / 2; ++index)
            sums_[index / 2 * 4 + side * 2 + index % 2] *= shrink_[side];
        }
      }
      const auto finished = tile_;
      const SoftmaxState state = state_;
      blocks = start_tile();
      if (blocks > 0) {
        step<true, true>();
      } else {
        step<false, true>();
      }
      TileOutput<Memory>(arguments_, memory_.controls().tiles[finished.index], finished.data, warp_)
          .write(sums_, state);
      fence_for_async_access();
      __syncwarp();
      release(finished);
#pragma unroll
      for (int index = 0; index < kSums; ++index) sums_[index] = 0;
    }
  }

 private:
  static constexpr int kKeys = Memory::kKeys;
  static constexpr int kScores = kKeys / 2;
  static constexpr int kSums = Memory::kChannels / 2;
  static constexpr DType kType = Memory::kFloat8 ? DType::kFloat16 : DType::kBFloat16;

  // Unlike a shuffle, a reduction gives a result that the compiler keeps in a uniform register.
  __device__ __forceinline__ static int same_in_warp(int value) {
    return __reduce_max_sync(kWholeWarp, value);
  }

  template <typename Slot>
  __device__ __forceinline__ static void release(const Slot& slot) {
    slot.empty.arrive_if(lane_index() == 0);
  }

  // A low tile is one token's heads, so most of its rows are padding, which may hold anything.
  __device__ __forceinline__ bool uses(int side) const {
    return Memory::kWarpGroups > 1 || warp_ * 16 + side * 8 < arguments_.list.tile_tokens * arguments_.group;
  }

  // Returns the tile's blocks.
  __device__ __forceinline__ int start_tile() {
    tile_ = queries_.next_full();
    const AttentionTile& tile = memory_.controls().tiles[tile_.index];
    const int last = tile.end - 1 - tile.first_key;
    const int first = arguments_.op.bidirectional ? last : tile.work.position - tile.first_key;
    least_reach_ = same_in_warp(first);
    most_reach_ = same_in_warp(last);
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const int token = arguments_.token_of(warp_ * 16 + lane_index() / 4 + side * 8);
      extra_reach_[side] = min(token, last - first) - lane_index() % 4 * 2;
    }
    state_ = {};
    return same_in_warp(tile.blocks);
  }

  template <bool kScoring, bool kSumming>
  __device__ __forceinline__ void step() {
    float scores[kScores];
    typename Memory::Stages::Slot keys;
    typename Memory::Stages::Slot values;
    if constexpr (kScoring) keys = stages_.next_full();
    pin(sums_);
    turns_.wait();
    if constexpr (kScoring) start_scores(scores, Operand::at(keys.data));
    if constexpr (kSumming) {
      values = stages_.next_full();
      start_sums(Operand::at(values.data).with_slab_stride(Memory::kKeySlabBytes));
    }
    turns_.pass();
    if constexpr (kScoring) {
      wait_for_products<kSumming ? 1 : 0>();
      pin(scores);
      release(keys);
      mask(scores);
      weigh(scores);
      pin(scores);
    }
    if constexpr (kSumming) {
      // This returns at once. Without its loop in the way, ptxas moves the next wait above the softmax.
      if constexpr (kScoring) values.full.wait(values.parity);
      wait_for_products<0>();
      pin(sums_);
      release(values);
    }
    if constexpr (kScoring) {
      pin(scores);
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        if (!uses(side)) break;
#pragma unroll
        for (int index = side; index < kScores / 2; index += 2)
          weights_[index / 4][index % 4] =
              pack_halves<Memory::kFloat8>(scores[2 * index], scores[2 * index + 1]);
      }
    }
  }

  __device__ __forceinline__ void start_scores(float (&scores)[kScores], Operand keys) const {
    const Operand queries = Operand::at(tile_.data) + warp_ / 4 * 64 * 128;
    begin_products();
#pragma unroll
    for (int step = 0; step < Memory::kChannels / 16; ++step) {
      wgmma<kType>(scores, (queries + (step / 4 * Memory::kQuerySlabBytes + step % 4 * 32)).descriptor(),
                   (keys + (step / 4 * Memory::kKeySlabBytes + step % 4 * 32)).descriptor(), step > 0);
    }
    commit_products();
  }

  __device__ __forceinline__ void start_sums(Operand values) {
    begin_products();
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step)
      wgmma<kType, Transposed::kRight>(sums_, weights_[step], (values + step * 16 * 128).descriptor());
    commit_products();
  }

  // Hides what a row cannot see of this block, and moves on to the next.
  __device__ __forceinline__ void mask(float (&scores)[kScores]) {
    const auto hide = [&](int shift, auto hidden) {
      const int limits[2] = {least_reach_ + extra_reach_[0] - shift, least_reach_ + extra_reach_[1] - shift};
#pragma unroll
      for (int index = 0; index < kScores; ++index) {
        if (hidden(index / 4 * 8 + index % 2, limits[index / 2 % 2])) scores[index] = -INFINITY;
      }
    };
    const int window = arguments_.op.window;
    if (least_reach_ < kKeys - 1) hide(0, [](int key, int limit) { return key > limit; });
    if (window > 0 && most_reach_ >= window) hide(window, [](int key, int limit) { return key <= limit; });
    least_reach_ -= kKeys;
    most_reach_ -= kKeys;
  }

  // Turns scores into weights relative to the largest so far. A block that a row cannot see changes no bit of
  // it.
  __device__ __forceinline__ void weigh(float (&scores)[kScores]) {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      if (!uses(side)) break;
      const auto score = [&](int index) -> float& { return scores[index / 2 * 4 + side * 2 + index % 2]; };
      float best[2] = {score(0), score(1)};
#pragma unroll
      for (int index = 2; index < kScores / 2; ++index)
        best[index % 2] = fmaxf(best[index % 2], score(index));
      const float block_best = warp_reduce(fmaxf(best[0], best[1]), Largest{}, 4);
      const float largest = fmaxf(state_.largest[side], __fmul_rn(block_best, scale_));
      const float reference = reference_for(largest);
      shrink_[side] = power_of_two(__fsub_rn(state_.largest[side], reference));
      state_.largest[side] = largest;
      state_.weight_sums[side] = __fmul_rn(state_.weight_sums[side], shrink_[side]);
#pragma unroll
      for (int index = 0; index < kScores / 2; ++index) {
        score(index) = power_of_two(fmaf(score(index), scale_, -reference));
        state_.weight_sums[side] = __fadd_rn(state_.weight_sums[side], score(index));
      }
    }
  }

  const AttentionArguments& arguments_;
  Memory memory_;
  int warp_;
  float scale_;
  typename Memory::Queries queries_;
  typename Memory::Stages stages_;
  Turns<Memory::kWarpGroups> turns_;
  typename Memory::Queries::Slot tile_;
  // The last key that the tile's first and last tokens see, counted from the start of the next block.
  int least_reach_;
  int most_reach_;
  int extra_reach_[2];  // of this lane's rows over the first token, less the lane's first column
  SoftmaxState state_;
  float shrink_[2];
  uint32_t weights_[kKeys / 16][4] = {};
  float sums_[kSums] = {};
};

template <typename Memory>
__global__ __launch_bounds__(128 * (Memory::kWarpGroups + 1),
                             1) void attention_kernel(const __grid_constant__ AttentionArguments arguments) {
  extern __shared__ __align__(1024) std::byte shared[];
  constexpr int kLoader = 4 * Memory::kWarpGroups;
  const Memory memory{shared};
  const int warp = warp_index();
  if (warp == kLoader && elect_one()) {
    prefetch_map(arguments.queries);
    prefetch_map(arguments.keys);
    prefetch_map(arguments.values);
  }
  if (warp == 0) memory.initialize();
  if constexpr (Memory::kWarpGroups == 1) {
    // Most of a low tile is padding, and tensor cores draw less power on zeros.
    for (int chunk = threadIdx.x; chunk < Memory::Queries::kAllBytes / 16; chunk += blockDim.x)
      reinterpret_cast<uint4*>(shared)[chunk] = {};
    fence_for_async_access();
  }
  __syncthreads();

  if (warp >= kLoader) {
    if constexpr (Memory::kWarpGroups > 1) lower_registers<56>();
    if (warp == kLoader) AttentionLoader<Memory>(arguments, memory).run();
    if constexpr (Memory::kFloat8) {
      if (warp == kLoader + 1) widen_blocks<Memory, 0>(memory);
      if (warp == kLoader + 2) widen_blocks<Memory, 1>(memory);
      if (warp == kLoader + 3) widen_blocks<Memory, 2>(memory);
    }
  } else {
    // These warps write only after queries have arrived, and their loader waits for the predecessor.
    if constexpr (Memory::kWarpGroups > 1) raise_registers<224>();
    Attender<Memory>(arguments, memory, warp).run();
  }
}

// A plane starts wherever a key may, and is one box of tokens high. So the box at row n of the plane n tokens
// before a key holds the tokens from that key on, but with zeros for the last n. Values that lie among the
// keys share their map, and so always have planes before them.
void map_cache(const PagedCache& cache, AttentionArguments& arguments) {
  const int32_t unit = cache.common_stride();
  const int32_t box_keys = 1 << arguments.box_shift;
  const auto map_from = [&](const std::byte* start) {
    return make_strided_map({start, cache.row_bytes, box_keys, INT32_MAX}, cache.token_stride, unit,
                            box_keys);
  };
  const bool among_keys =
      cache.value_offset >= 0 && cache.value_offset < cache.page_stride && cache.value_offset % unit == 0;
  arguments.keys = map_from(cache.data);
  arguments.values = among_keys ? arguments.keys : map_from(cache.data + cache.value_offset);
  arguments.planes = {cache.page_stride / unit, cache.head_stride / unit, cache.token_stride / unit,
                      among_keys ? static_cast<int32_t>(cache.value_offset / unit) : 0};
}

template <typename Memory>
void launch_attention(const Device& device, const PagedCache& cache, AttentionArguments& arguments) {
  const Attention& op = arguments.op;
  arguments.box_shift = std::min(arguments.plan.page_shift, std::countr_zero(uint32_t{Memory::kKeys}));
  map_cache(cache, arguments);
  arguments.queries =
      make_tensor_map({op.qkv.data, op.shape.head_size * 2, op.qkv.columns / op.shape.head_size, op.qkv.rows},
                      128, arguments.group, arguments.list.tile_tokens);
  const int32_t blocks = std::min(device.multiprocessors(), arguments.list.room * op.shape.key_value_heads);
  launch(device, attention_kernel<Memory>, {dim3(blocks), 128 * (Memory::kWarpGroups + 1), Memory::kBytes},
         arguments);
}

template <int kChannels>
void launch_for_channels(const Device& device, const PagedCache& cache, AttentionArguments& arguments) {
  const bool low = arguments.list.tile_tokens * arguments.group <= 64;
  if (arguments.op.shape.float8_cache) {
    return low ? launch_attention<AttentionMemory<kChannels, true, 1>>(device, cache, arguments)
               : launch_attention<AttentionMemory<kChannels, true, 2>>(device, cache, arguments);
  }
  return low ? launch_attention<AttentionMemory<kChannels, false, 1>>(device, cache, arguments)
             : launch_attention<AttentionMemory<kChannels, false, 2>>(device, cache, arguments);
}

}  // namespace

void attend_tiles(const Device& device, const Attention& op, const PagedCache& cache, const StepPlan& plan,
                  const WorkList& list, portable::AttentionWorkspace workspace, uint32_t* tickets) {
  if (list.room == 0) return;
  const int32_t group = op.shape.query_heads / op.shape.key_value_heads;
  AttentionArguments arguments{.op = op,
                               .plan = plan,
                               .list = list,
                               .workspace = workspace,
                               .tickets = tickets,
                               .group = group,
                               .group_reciprocal = divide_up(1 << 16, group)};
  const int32_t channels = padded_head_size(op.shape.head_size);
  if (channels == 64) return launch_for_channels<64>(device, cache, arguments);
  if (channels == 128) return launch_for_channels<128>(device, cache, arguments);
  return launch_for_channels<256>(device, cache, arguments);
}

}  // namespace katydid::cuda::hopper
