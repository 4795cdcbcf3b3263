// Attention for runs of new tokens. The query heads that share a key head are rows of one tile, token by
// token, so that a block reads each key once for all of them.

#include "backends/cuda/portable/attention.h"
#include "backends/cuda/portable/warp_attention.cuh"

namespace katydid::cuda::portable {
namespace {

constexpr int kRows = kPrefillTileRows;
constexpr int kThreads = kRows / 16 * 32;

struct Arguments {
  Attention op;
  PagedCache cache;
  StepPlan plan;
  WorkList list;
  int row_tiles;  // of each work and key head
};

// Writes one head's output, which four lanes hold. The whole warp calls it, whether or not its rows exist.
template <typename Rows>
__device__ __forceinline__ void store_row(const Rows& attention, int side, const Attention& op, bool exists,
                                          int token_row, int head) {
  const float scale = output_scale(op, head, attention.largest[side], attention.weight_sum(side));
  const auto output = [&](int pair) {
    const float2 sums = attention.output(side, pair);
    return float2{sums.x * scale, sums.y * scale};
  };
  const int column = head * op.shape.head_size;
  const auto place = [&](int pair) {
    return (int64_t{token_row} * op.out.columns + column + Rows::channel_of(pair)) / 2;
  };
  if (op.out.type != DType::kFloat8) {
#pragma unroll
    for (int pair = 0; pair < Rows::kPairs; ++pair) {
      if (!exists || pair * 8 >= op.shape.head_size) break;
      op.out.as<uint32_t>()[place(pair)] = pack_bfloat16(output(pair).x, output(pair).y);
    }
    return;
  }
  constexpr int kBlockPairs = kScaleBlock / 8;
#pragma unroll
  for (int block = 0; block < Rows::kPairs / kBlockPairs; ++block) {
    float largest = 0;
#pragma unroll
    for (int pair = block * kBlockPairs; pair < (block + 1) * kBlockPairs; ++pair)
      largest = LargestMagnitude{}(largest, LargestMagnitude{}(output(pair).x, output(pair).y));
    const BlockScale quantum(warp_reduce(largest, LargestMagnitude{}, 4));
    if (!exists) continue;
    op.out.scales()[(column / kScaleBlock + block) * op.out.scale_stride() + token_row] = quantum.scale;
#pragma unroll
    for (int pair = block * kBlockPairs; pair < (block + 1) * kBlockPairs; ++pair) {
      op.out.as<uint16_t>()[place(pair)] =
          pack_float8(output(pair).x * quantum.multiplier, output(pair).y * quantum.multiplier);
    }
  }
}

template <int kChannels, int kKeys, bool kFloat8>
__global__ __launch_bounds__(kThreads) void prefill_kernel(const __grid_constant__ Arguments arguments) {
  using Tile = KeyTile<kChannels, kKeys, kFloat8>;
  extern __shared__ __align__(128) std::byte shared[];
  wait_for_predecessor();
  release_successor();
  const Attention& op = arguments.op;
  const int head_size = op.shape.head_size;
  const int group = op.shape.query_heads / op.shape.key_value_heads;
  const int blocks_per_work = op.shape.key_value_heads * arguments.row_tiles;
  const AttentionWork work = arguments.list.works[blockIdx.x / blocks_per_work];
  const int key_head = blockIdx.x % blocks_per_work / arguments.row_tiles;
  const int first_row = blockIdx.x % arguments.row_tiles * kRows;
  const int rows = work.tokens * group;
  if (first_row >= rows || work.split > 0) return;

  const int window = op.window > 0 ? op.window : INT32_MAX;
  // The last position that a row sees.
  const auto position_of = [&](int row) {
    return op.bidirectional ? work.length - 1 : work.position + min(row, rows - 1) / group;
  };
  const auto head_of = [&](int row) { return key_head * group + row % group; };
  const int begin = max(0, position_of(first_row) - window + 1) / kKeys * kKeys;
  const int end = position_of(first_row + kRows - 1) + 1;
  const PagedCache& cache = arguments.cache;
  const auto tile_of = [&](int key) { return shared_address(shared) + key / kKeys % 2 * Tile::kBytes; };
  const auto load = [&](int key) {
    Tile::template load<kThreads>(tile_of(key), cache, arguments.plan.pages + work.first_page, key_head, key,
                                  end, threadIdx.x, Reuse::kAgain);
    commit_copies();
  };
  load(begin);

  const int warp_row = first_row + warp_index() * 16;
  const int earliest = position_of(warp_row);
  const int latest = position_of(warp_row + 15);
  WarpAttention<kChannels, kKeys, kFloat8> attention;
  int positions[2];
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const int row = warp_row + lane_index() / 4 + side * 8;
    positions[side] = position_of(row);
    const BFloat16* token = op.qkv.as<BFloat16>() + int64_t{work.token_row + row / group} * op.qkv.columns;
    attention.load_query(side, row < rows ? token + head_of(row) * head_size : nullptr, head_size);
  }

  for (int key = begin; key < end; key += kKeys) {
    wait_for_copies<0>();
    __syncthreads();
    if (key + kKeys < end) load(key + kKeys);
    if (warp_row >= rows || key > latest) continue;
    const bool masked = key + kKeys - 1 > earliest || latest - key >= window;
    attention.add_tile(tile_of(key), score_scale(op), masked, [&](int side, int index) {
      return static_cast<uint32_t>(positions[side] - key - index) < static_cast<uint32_t>(window);
    });
  }

#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const int row = warp_row + lane_index() / 4 + side * 8;
    store_row(attention, side, op, row < rows, work.token_row + row / group, head_of(row));
  }
}

template <int kChannels, int kKeys, bool kFloat8>
void launch_prefill(const Device& device, const Arguments& arguments) {
  const dim3 grid(arguments.list.room * arguments.op.shape.key_value_heads * arguments.row_tiles);
  launch(device, prefill_kernel<kChannels, kKeys, kFloat8>,
         {grid, kThreads, 2 * KeyTile<kChannels, kKeys, kFloat8>::kBytes}, arguments);
}

template <bool kFloat8>
void launch_for_head_size(const Device& device, const Arguments& arguments) {
  if (arguments.op.shape.head_size <= 64) return launch_prefill<64, 64, kFloat8>(device, arguments);
  if (arguments.op.shape.head_size <= 128) return launch_prefill<128, 64, kFloat8>(device, arguments);
  return launch_prefill<256, 32, kFloat8>(device, arguments);
}

}  // namespace

void attend_tiles(const Device& device, const Attention& op, const PagedCache& cache, const StepPlan& plan,
                  const WorkList& list) {
  const int32_t group = op.shape.query_heads / op.shape.key_value_heads;
  const Arguments arguments{op, cache, plan, list, divide_up(list.tile_tokens * group, kRows)};
  (op.shape.float8_cache ? launch_for_head_size<true> : launch_for_head_size<false>)(device, arguments);
}

}  // namespace katydid::cuda::portable
