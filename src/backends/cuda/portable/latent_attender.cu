// Latent attention. A block takes 16 heads of one token over one share of its keys. A latent is both key and
// value, and each of four warps keeps to a quarter of its channels: it reads those alone, adds its part of
// the scores to the others' through shared memory, and sums those channels of the output.

#include "backends/cuda/carver.h"
#include "backends/cuda/portable/latent_attender.h"
#include "backends/cuda/portable/latent_rotary.cuh"
#include "backends/cuda/portable/warp_attention.cuh"

namespace katydid::cuda::portable {
namespace {

constexpr int kWarps = 4;
constexpr int kKeys = 16;
constexpr int kRows = 16;
constexpr int kChannels = kMaxLatentRank / kWarps;
constexpr int kRotaryChannels = kMaxLatentRotarySize / kWarps;
constexpr int kFewestShareKeys = 64;
static_assert(kChannels == kScaleBlock, "a warp applies one scale to a key");
static_assert(kRotaryChannels == 16, "a warp multiplies its part of a rotated key in one step");

using QuarterAttention = WarpAttention<kChannels, kKeys>;
constexpr int kRowBytes = QuarterAttention::Tile::kRowBytes;

struct Arguments {
  LatentHeads heads;
  StepPlan plan;
  AttentionWorkspace workspace;
};

KATYDID_SHARED int32_t row_tiles(const LatentShape& shape) { return divide_up(shape.heads, kRows); }

// The plan cuts keys as if a share were one block. With many heads it is several, so this many shares become
// one, which also bounds the memory for their results.
KATYDID_SHARED int32_t shares_joined(const LatentShape& shape) { return divide_up(row_tiles(shape), 2); }

// The plan's decodes, and then every token of its prefills. No splits means no work.
__device__ AttentionWork find_work(const StepPlan& plan, const LatentShape& shape, int index) {
  if (index >= plan.decodes.room) {
    AttentionWork work = plan.prefills.works[(index - plan.decodes.room) / plan.prefills.tile_tokens];
    const int token = (index - plan.decodes.room) % plan.prefills.tile_tokens;
    work.token_row += token;
    work.position += token;
    work.splits = token < work.tokens ? 1 : 0;
    return work;
  }
  AttentionWork work = plan.decodes.works[index];
  if (work.splits == 0) return work;
  // Rounding both down keeps the tokens' partial results apart.
  work.splits /= shares_joined(shape);
  work.first_partial /= shares_joined(shape);
  if (shape.top_k > 0) work.splits = min(work.splits, shape.top_k / kFewestShareKeys);
  work.splits = max(work.splits, 1);
  return work;
}

// Two FP8 values, as BF16. A NaN may become a number, but its block's scale is a NaN too.
__device__ __forceinline__ uint32_t widen_pair(uint32_t bytes, int which, float scale) {
  const uint32_t bits = widen_neighbours(bytes, which);
  const float2 pair = __half22float2(*reinterpret_cast<const __half2*>(&bits));
  return pack_bfloat16(pair.x * scale, pair.y * scale);
}

// A warp's part of kKeys keys, on its way from the cache. What does not exist is zero, since a weight of zero
// would not hide a stray NaN.
template <bool kFloat8>
struct FetchedKeys {
  // Eight channels of key 2 * pass + lane / 16. In FP8 they take x and y, and z is their scale.
  uint4 latents[kKeys / 2];
  // Four rotated channels of key 8 * block + lane / 4.
  uint2 rotated[kKeys / 8];

  // Lane l gives the slot of key l % kKeys, negative if there is none.
  __device__ __forceinline__ void fetch(const LatentHeads& heads, int warp, int own_slot) {
    const LatentShape& shape = heads.shape;
    const auto slot_bytes = static_cast<int>(shape.cache_bytes_per_token());
    const auto* cache = static_cast<const std::byte*>(heads.cache);
    const int channel = warp * kChannels + lane_index() % 16 * 8;
#pragma unroll
    for (int pass = 0; pass < kKeys / 2; ++pass) {
      const int slot = __shfl_sync(kWholeWarp, own_slot, 2 * pass + lane_index() / 16);
      const std::byte* key = cache + int64_t{slot} * slot_bytes;
      latents[pass] = {};
      if (slot < 0 || channel >= shape.rank) continue;
      if constexpr (kFloat8) {
        const uint2 bytes = *reinterpret_cast<const uint2*>(key + channel);
        latents[pass] = {bytes.x, bytes.y, reinterpret_cast<const uint32_t*>(key + shape.rank)[warp], 0};
      } else {
        latents[pass] = *reinterpret_cast<const uint4*>(key + 2 * channel);
      }
    }
    const int rotary_channel = warp * kRotaryChannels + lane_index() % 4 * 4;
#pragma unroll
    for (int block = 0; block < kKeys / 8; ++block) {
      const int slot = __shfl_sync(kWholeWarp, own_slot, 8 * block + lane_index() / 4);
      const std::byte* end = cache + (int64_t{slot} + 1) * slot_bytes;
      rotated[block] = {};
      if (slot < 0 || rotary_channel >= shape.rotary_size) continue;
      rotated[block] = *reinterpret_cast<const uint2*>(end - 2 * (shape.rotary_size - rotary_channel));
    }
  }

  __device__ __forceinline__ void store_latents(std::byte* tile) const {
#pragma unroll
    for (int pass = 0; pass < kKeys / 2; ++pass) {
      uint4 chunk = latents[pass];
      if constexpr (kFloat8) {
        const float scale = __uint_as_float(chunk.z);
        chunk = {widen_pair(chunk.x, 0, scale), widen_pair(chunk.x, 1, scale), widen_pair(chunk.y, 0, scale),
                 widen_pair(chunk.y, 1, scale)};
      }
      *reinterpret_cast<uint4*>(tile + swizzled<kRowBytes>(2 * pass + lane_index() / 16, lane_index() % 16)) =
          chunk;
    }
  }
};

// A product sums over channels in any order, so a lane takes the four that it takes of a key.
__device__ __forceinline__ void load_rotated_queries(uint32_t (&fragment)[4], const LatentHeads& heads,
                                                     const AttentionWork& work, int first_head, int warp) {
  const LatentShape& shape = heads.shape;
  const BFloat16* row = heads.queries.as<BFloat16>() + int64_t{work.token_row} * heads.queries.columns;
#pragma unroll
  for (int index = 0; index < 4; ++index) {
    const int head = first_head + lane_index() / 4 + index % 2 * 8;
    const int channel = warp * kRotaryChannels + lane_index() % 4 * 4 + index / 2 * 2;
    fragment[index] = 0;
    if (head >= shape.heads || channel >= shape.rotary_size) continue;
    const auto turned = [&](int own) {
      return ChannelTurn(heads.rotary_table, work.position, shape.rotary_size, heads.pairs, own)
          .of(row + (head + 1) * heads.query_stride - shape.rotary_size);
    };
    fragment[index] = pack_bfloat16(turned(channel), turned(channel + 1));
  }
}

// Every warp ends with the same bits. `exchange` is free again after the block's next barrier.
__device__ __forceinline__ void sum_over_warps(float (&scores)[kKeys / 8][4],
                                               float4 (&exchange)[kWarps][kKeys / 8][32], int warp) {
#pragma unroll
  for (int block = 0; block < kKeys / 8; ++block) {
    const float (&own)[4] = scores[block];
    exchange[warp][block][lane_index()] = {own[0], own[1], own[2], own[3]};
  }
  __syncthreads();
#pragma unroll
  for (int block = 0; block < kKeys / 8; ++block) {
    float (&sums)[4] = scores[block];
    sums[0] = sums[1] = sums[2] = sums[3] = 0;
#pragma unroll
    for (int other = 0; other < kWarps; ++other) {
      const float4 part = exchange[other][block][lane_index()];
      sums[0] += part.x;
      sums[1] += part.y;
      sums[2] += part.z;
      sums[3] += part.w;
    }
  }
}

// The last block of a token's heads to finish merges the shares.
__device__ __forceinline__ void store_outputs(const QuarterAttention& attention, const Arguments& arguments,
                                              const AttentionWork& work, int first_head, int warp) {
  const LatentShape& shape = arguments.heads.shape;
  const Tensor& out = arguments.heads.out;
  const int rows = min(kRows, shape.heads - first_head);
  const int pitch = shape.rank + kPartialExtra;
  const int first_slot = work.first_partial * shape.heads + first_head;
  const int split_stride = shape.heads * pitch;
  float* partials = arguments.workspace.partials + int64_t{first_slot} * pitch;
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const float weight_sum = attention.weight_sum(side);
    const int row = lane_index() / 4 + side * 8;
    if (row >= rows) continue;
    BFloat16* whole =
        out.as<BFloat16>() + int64_t{work.token_row} * out.columns + (first_head + row) * shape.rank;
    float* partial = partials + work.split * split_stride + row * pitch;
    const float scale = 1.0F / weight_sum;
#pragma unroll
    for (int block = 0; block < kChannels / 8; ++block) {
      const int channel = warp * kChannels + block * 8 + lane_index() % 4 * 2;
      const float* pair = attention.outputs[block] + 2 * side;
      if (channel >= shape.rank) continue;
      if (work.splits == 1) {
        *reinterpret_cast<uint32_t*>(whole + channel) = pack_bfloat16(pair[0] * scale, pair[1] * scale);
      } else {
        *reinterpret_cast<float2*>(partial + channel) = {pair[0], pair[1]};
      }
    }
    if (work.splits > 1 && warp == 0 && lane_index() % 4 == 0) {
      *reinterpret_cast<float2*>(partial + shape.rank) = {attention.largest[side], weight_sum};
    }
  }
  if (work.splits == 1 || !arrives_last(arguments.workspace.arrivals + first_slot, work.splits)) return;
  for (int element = threadIdx.x * 4; element < rows * shape.rank; element += 4 * 32 * kWarps) {
    const Partial<> merged(partials + element / shape.rank * pitch, split_stride, work.splits,
                           element % shape.rank, shape.rank);
    merged.store_scaled(out, work.token_row, first_head * shape.rank + element, 1.0F / merged.weight_sum);
  }
}

template <bool kFloat8>
__global__ __launch_bounds__(32 * kWarps) void latent_kernel(const __grid_constant__ Arguments arguments) {
  __shared__ __align__(128) std::byte tiles[kWarps][kKeys * kRowBytes];
  __shared__ float4 exchanges[2][kWarps][kKeys / 8][32];
  const LatentHeads& heads = arguments.heads;
  const LatentShape& shape = heads.shape;
  const StepPlan& plan = arguments.plan;
  const int warp = warp_index();
  const int first_head = blockIdx.x % row_tiles(shape) * kRows;
  const AttentionWork work = find_work(plan, shape, blockIdx.x / row_tiles(shape));
  if (work.split >= work.splits) return stand_aside();
  const bool sparse = shape.top_k > 0 && work.position >= shape.top_k;
  const int keys = sparse ? shape.top_k : work.position + 1;
  const int share = round_up(divide_up(keys, work.splits), kKeys);
  const int begin = work.split * share;
  const int end = min(keys, begin + share);
  const auto slot_of = [&](int first) {
    const int key = first + lane_index() % kKeys;
    if (key >= end) return -1;
    if (sparse) return heads.selection[int64_t{work.token_row} * shape.top_k + key];
    const int page = plan.pages[work.first_page + (key >> plan.page_shift)];
    return (page << plan.page_shift) + (key & ((1 << plan.page_shift) - 1));
  };
  wait_for_predecessor();
  release_successor();

  FetchedKeys<kFloat8> fetched;
  int next_slot = slot_of(begin + kKeys);
  fetched.fetch(heads, warp, slot_of(begin));
  QuarterAttention attention;
  const BFloat16* absorbed = heads.absorbed.as<BFloat16>() + int64_t{work.token_row} * heads.absorbed.columns;
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const int head = first_head + lane_index() / 4 + side * 8;
    attention.load_query(side, head < shape.heads ? absorbed + head * shape.rank + warp * kChannels : nullptr,
                         shape.rank - warp * kChannels);
  }
  uint32_t rotated_queries[4];
  load_rotated_queries(rotated_queries, heads, work, first_head, warp);

  const uint32_t tile = shared_address(tiles[warp]);
  for (int key = begin; key < end; key += kKeys) {
    __syncwarp();
    fetched.store_latents(tiles[warp]);
    float scores[kKeys / 8][4] = {};
#pragma unroll
    for (int block = 0; block < kKeys / 8; ++block)
      multiply_bfloat16(scores[block], rotated_queries, fetched.rotated[block].x, fetched.rotated[block].y);
    fetched.fetch(heads, warp, next_slot);
    next_slot = slot_of(key + 2 * kKeys);
    __syncwarp();
    attention.add_scores(tile, scores);
    sum_over_warps(scores, exchanges[key / kKeys % 2], warp);
    attention.add_values(tile, scores, heads.scale, key + kKeys > end,
                         [&](int /*side*/, int index) { return key + index < end; });
  }
  store_outputs(attention, arguments, work, first_head, warp);
}

AttentionWorkspace lay_out(Carver& carver, const Device& device, const Capacity& capacity) {
  const LatentShape& shape = *capacity.latent_shape;
  const int32_t partials = AttentionPlanner(device.multiprocessors(), capacity).most_decode_partials();
  const size_t rows = size_t{1} * shape.heads * divide_up(partials, shares_joined(shape));
  return {carver.take<uint32_t>(rows), carver.take<float>(rows * (shape.rank + kPartialExtra))};
}

}  // namespace

LatentAttender::LatentAttender(const Device& device, const Capacity& capacity)
    : device_(device), memory_(device.allocate_zeroed(device_bytes(device, capacity))) {
  Carver carver(memory_.get());
  workspace_ = lay_out(carver, device, capacity);
}

size_t LatentAttender::device_bytes(const Device& device, const Capacity& capacity) {
  Carver carver;
  lay_out(carver, device, capacity);
  return carver.used();
}

void LatentAttender::run(const LatentHeads& heads, const StepPlan& plan) const {
  const dim3 grid((plan.decodes.room + plan.prefills.room * plan.prefills.tile_tokens) *
                  row_tiles(heads.shape));
  launch(device_, heads.shape.float8_cache ? latent_kernel<true> : latent_kernel<false>, {grid, 32 * kWarps},
         Arguments{heads, plan, workspace_});
}

}  // namespace katydid::cuda::portable
