// Attention for single tokens, which is bound by reading the cache. A block takes one share of one key head's
// keys for up to 16 query heads. Its warps stream alternate tiles with no barrier between them and merge at
// the end; the last block of a token to finish merges the shares.

#include <algorithm>

#include "backends/cuda/portable/attention.h"
#include "backends/cuda/portable/head_part.cuh"
#include "backends/cuda/portable/warp_attention.cuh"

namespace katydid::cuda::portable {
namespace {

constexpr int kRows = 16;
constexpr int kStages = 2;

struct Arguments {
  Attention op;
  PagedCache cache;
  StepPlan plan;
  AttentionWorkspace workspace;
  int row_tiles;   // of each key head
  int head_lanes;  // for HeadPart, or 0 if the heads have been prepared
};

template <int kTileChannels, bool kIsFloat8, int kBlockWarps>
struct DecodeShape {
  static constexpr int kChannels = kTileChannels;
  static constexpr bool kFloat8 = kIsFloat8;
  static constexpr int kKeys = kFloat8 ? 32 : 16;
  static constexpr int kWarps = kBlockWarps;
  static constexpr int kResidents = (kChannels <= 128 ? 12 : 6) / kWarps;
  static constexpr int kThreads = 32 * kWarps;
  using Rows = WarpAttention<kChannels, kKeys, kFloat8>;
  using Tile = typename Rows::Tile;
  // Shared memory holds each warp's stages, and then the prepared heads: a key, a value and the queries.
  // Their padding spreads them over the banks.
  static constexpr int kWarpBytes = kStages * Tile::kBytes;
  static constexpr int kHeadBytes = kChannels * 2 + 16;
  static constexpr int shared_bytes(int rows) { return kWarps * kWarpBytes + (2 + rows) * kHeadBytes; }
  static_assert(kRows * (kChannels + kPartialExtra) * sizeof(float) <= kWarpBytes);
};

// A block's query heads and its share of the keys.
struct Share {
  __device__ __forceinline__ Share(const Arguments& arguments, int tile_keys) {
    const Attention& op = arguments.op;
    const int group = op.shape.query_heads / op.shape.key_value_heads;
    const int blocks_per_work = op.shape.key_value_heads * arguments.row_tiles;
    // The plan was copied before the step's first kernel started, so it may be read early.
    work = arguments.plan.decodes.works[blockIdx.x / blocks_per_work];
    key_head = blockIdx.x % blocks_per_work / arguments.row_tiles;
    first_in_group = blockIdx.x % arguments.row_tiles * kRows;
    first_head = key_head * group + first_in_group;
    rows = min(kRows, group - first_in_group);
    const int visible_end = op.bidirectional ? work.length : work.position + 1;
    first_visible = op.window > 0 ? max(0, visible_end - op.window) : 0;
    const int start = first_visible / tile_keys * tile_keys;
    const int keys = round_up(divide_up(visible_end - start, max(work.splits, 1)), tile_keys);
    begin = start + work.split * keys;
    end = min(visible_end, begin + keys);
  }

  __device__ __forceinline__ bool has_new_key() const {
    return begin <= work.position && work.position < end;
  }

  AttentionWork work;
  int key_head;
  int first_in_group;
  int first_head;
  int rows;
  int first_visible;
  int begin;
  int end;
};

// Leaves the block's queries in shared memory. If the new key is in its share then that and its value go
// there too, since reading them back from the cache would take longer than all the arithmetic.
template <typename Shape>
__device__ __forceinline__ void wait_and_prepare(const Arguments& arguments, const Share& share,
                                                 std::byte* heads) {
  const Attention& op = arguments.op;
  HeadPart part(op, arguments.head_lanes, share.work.position);
  const int page = arguments.plan.places[share.work.token_row].page;
  const int count = share.rows + (share.has_new_key() ? 2 : 0);
  const int lane_shift = __ffs(arguments.head_lanes) - 1;
  const int first_thread = warp_index() * 32;
  wait_for_predecessor();
#pragma unroll 1
  for (int thread = first_thread; thread >> lane_shift < count; thread += Shape::kThreads) {
    const int index = (thread + lane_index()) >> lane_shift;
    const bool query = index < share.rows;
    const int cached_head = share.key_head + (index - share.rows) * op.shape.key_value_heads;
    part.prepare(share.work.token_row, query ? share.first_head + index : op.shape.query_heads + cached_head,
                 index < count);
    if (index >= count) continue;
    part.store<Shape::kFloat8>(heads + (query ? 2 + index : index - share.rows) * Shape::kHeadBytes);
    if (!query && share.first_in_group == 0) {
      part.store<Shape::kFloat8>(arguments.cache.at(page, cached_head, share.work.position));
    }
  }
  __syncthreads();
}

template <typename Shape>
__device__ __forceinline__ void insert_new_key(std::byte* tile, int row, const std::byte* heads,
                                               int row_bytes) {
  using Tile = typename Shape::Tile;
  constexpr int kChunks = Tile::kRowBytes / 16;
  for (int index = lane_index(); index < 2 * kChunks; index += 32) {
    const int chunk = index % kChunks;
    if (chunk * 16 >= row_bytes) continue;
    *reinterpret_cast<uint4*>(tile + index / kChunks * Tile::kValueOffset +
                              swizzled<Tile::kRowBytes>(row, chunk)) =
        *reinterpret_cast<const uint4*>(heads + index / kChunks * Shape::kHeadBytes + chunk * 16);
  }
  __syncwarp();
}

// Merges the warps' results through their stages, and then the shares through the workspace.
template <typename Shape>
__device__ __forceinline__ void store_outputs(const Arguments& arguments, const Share& share,
                                              const typename Shape::Rows& attention, std::byte* shared) {
  const Attention& op = arguments.op;
  const AttentionWork& work = share.work;
  const int head_size = op.shape.head_size;
  const int pitch = head_size + kPartialExtra;
  auto* own = reinterpret_cast<float*>(shared + warp_index() * Shape::kWarpBytes);
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const float weight_sum = attention.weight_sum(side);
    if (lane_index() / 4 + side * 8 >= share.rows) continue;
    auto* row = reinterpret_cast<float2*>(own + (lane_index() / 4 + side * 8) * pitch);
#pragma unroll
    for (int pair = 0; pair < Shape::Rows::kPairs; ++pair) {
      if (pair * 8 < head_size) row[attention.channel_of(pair) / 2] = attention.output(side, pair);
    }
    if (lane_index() % 4 == 0) row[head_size / 2] = {attention.largest[side], weight_sum};
  }
  __syncthreads();

  const int first_slot = work.first_partial * op.shape.query_heads + share.first_head;
  float* partials = arguments.workspace.partials + int64_t{first_slot} * pitch;
  const int split_stride = op.shape.query_heads * pitch;
  const auto for_each_quad = [&](auto use) {
#pragma unroll 1
    for (int quad = threadIdx.x; quad < share.rows * Shape::kChannels / 4; quad += Shape::kThreads) {
      const int channel = quad * 4 % Shape::kChannels;
      if (channel < head_size) use(quad * 4 / Shape::kChannels, channel);
    }
  };
  const auto finish = [&](const auto& merged, int row, int channel) {
    const int head = share.first_head + row;
    merged.store_scaled(op.out, work.token_row, head * head_size + channel,
                        output_scale(op, head, merged.largest, merged.weight_sum));
  };
  for_each_quad([&](int row, int channel) {
    const Partial<Shape::kWarps> merged(reinterpret_cast<float*>(shared) + row * pitch,
                                        Shape::kWarpBytes / sizeof(float), Shape::kWarps, channel, head_size);
    if (work.splits == 1) {
      finish(merged, row, channel);
    } else {
      merged.store(partials + work.split * split_stride + row * pitch, channel, head_size);
    }
  });
  if (work.splits == 1 || !arrives_last(arguments.workspace.arrivals + first_slot, work.splits)) return;
  for_each_quad([&](int row, int channel) {
    finish(Partial<17>(partials + row * pitch, split_stride, work.splits, channel, head_size), row, channel);
  });
}

template <typename Shape>
__global__ __launch_bounds__(Shape::kThreads, Shape::kResidents) void decode_kernel(
    const __grid_constant__ Arguments arguments) {
  using Tile = typename Shape::Tile;
  constexpr int kKeys = Shape::kKeys;
  constexpr int kStride = Shape::kWarps * kKeys;
  extern __shared__ __align__(128) std::byte shared[];
  const Attention& op = arguments.op;
  const Share share(arguments, kKeys);
  if (share.work.tokens == 0) return stand_aside();

  // Keys of earlier steps can be fetched while the predecessor is still running.
  const bool preparing = arguments.head_lanes > 0;
  if (!preparing) wait_for_predecessor();
  const PagedCache& cache = arguments.cache;
  const int32_t* pages = arguments.plan.pages + share.work.first_page;
  const int begin = share.begin + warp_index() * kKeys;
  const int cached_end = preparing ? min(share.end, share.work.position) : share.end;
  std::byte* own = shared + warp_index() * Shape::kWarpBytes;
  const auto load = [&](int key, int stage) {
    if (key < share.end) {
      Tile::template load<32>(shared_address(own) + stage * Tile::kBytes, cache, pages, share.key_head, key,
                              cached_end, lane_index(),
                              arguments.plan.one_token_each ? Reuse::kOnce : Reuse::kAgain);
    }
    commit_copies();
  };
#pragma unroll 1
  for (int stage = 0; stage < kStages; ++stage) load(begin + stage * kStride, stage);

  std::byte* heads = shared + Shape::kWarps * Shape::kWarpBytes;
  if (preparing) wait_and_prepare<Shape>(arguments, share, heads);
  release_successor();
  typename Shape::Rows attention;
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const int row = lane_index() / 4 + side * 8;
    const void* query = heads + (2 + row) * Shape::kHeadBytes;
    if (!preparing) {
      query = op.qkv.as<BFloat16>() + int64_t{share.work.token_row} * op.qkv.columns +
              (share.first_head + row) * op.shape.head_size;
    }
    attention.load_query(side, row < share.rows ? query : nullptr, op.shape.head_size);
  }

  for (int key = begin, stage = 0; key < share.end; key += kStride, stage = (stage + 1) % kStages) {
    wait_for_copies<kStages - 1>();
    __syncwarp();
    std::byte* tile = own + stage * Tile::kBytes;
    if (cached_end < min(share.end, key + kKeys))
      insert_new_key<Shape>(tile, cached_end - key, heads, cache.row_bytes);
    attention.add_tile(shared_address(tile), score_scale(op),
                       key + kKeys > share.end || key < share.first_visible, [&](int /*side*/, int index) {
                         return key + index < share.end && key + index >= share.first_visible;
                       });
    __syncwarp();
    load(key + kStages * kStride, stage);
  }
  store_outputs<Shape>(arguments, share, attention, shared);
}

int blocks_of(const Arguments& arguments) {
  return arguments.plan.decodes.room * arguments.op.shape.key_value_heads * arguments.row_tiles;
}

template <typename Shape>
void launch_shape(const Device& device, const Arguments& arguments) {
  const AttentionShape& shape = arguments.op.shape;
  const size_t shared_bytes = Shape::shared_bytes(std::min(kRows, shape.query_heads / shape.key_value_heads));
  launch(device, decode_kernel<Shape>, {dim3(blocks_of(arguments)), Shape::kThreads, shared_bytes},
         arguments);
}

// A block reads nothing while it starts and ends. Where there are blocks enough, more and smaller ones hide
// that.
template <int kChannels, bool kFloat8>
void launch_decode(const Device& device, const Arguments& arguments) {
  constexpr int kManyBlocksPerMultiprocessor = 32;
  if constexpr (kChannels <= 128) {
    if (blocks_of(arguments) < kManyBlocksPerMultiprocessor * device.multiprocessors())
      return launch_shape<DecodeShape<kChannels, kFloat8, 4>>(device, arguments);
  }
  launch_shape<DecodeShape<kChannels, kFloat8, 2>>(device, arguments);
}

template <bool kFloat8>
void launch_for_head_size(const Device& device, const Arguments& arguments) {
  if (arguments.op.shape.head_size <= 64) return launch_decode<64, kFloat8>(device, arguments);
  if (arguments.op.shape.head_size <= 128) return launch_decode<128, kFloat8>(device, arguments);
  return launch_decode<256, kFloat8>(device, arguments);
}

}  // namespace

void attend_decodes(const Device& device, const Attention& op, const PagedCache& cache, const StepPlan& plan,
                    bool prepare, AttentionWorkspace workspace) {
  const Arguments arguments{op,
                            cache,
                            plan,
                            workspace,
                            divide_up(op.shape.query_heads / op.shape.key_value_heads, kRows),
                            prepare ? HeadPart::lanes(op) : 0};
  (op.shape.float8_cache ? launch_for_head_size<true> : launch_for_head_size<false>)(device, arguments);
}

}  // namespace katydid::cuda::portable
