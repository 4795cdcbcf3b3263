// Attention for runs of new tokens. The query heads that share a key head are rows of one tile, token by
// token, so that a block reads each key once for all of them.

#include "backends/cuda/portable/attention.h"
#include "backends/cuda/portable/warp_attention.cuh"

namespace katydid::cuda::portable {
namespace {

constexpr int kRows = kPrefillTileTokens;
constexpr int kThreads = kRows / 16 * 32;

struct Arguments {
  Attention op;
  StepPlan plan;
};

// Writes one head's output, which four lanes hold. The whole warp calls it, whether or not its rows exist.
template <int kChannels, int kKeys>
__device__ __forceinline__ void store_row(const WarpAttention<kChannels, kKeys>& attention, int side,
                                          const Attention& op, bool exists, int token_row, int column) {
  const float scale = 1.0F / attention.weight_sum(side);
  const auto output = [&](int block, int index) {
    return attention.outputs[block][2 * side + index] * scale;
  };
  const int64_t first_pair = (int64_t{token_row} * op.out.columns + column) / 2 + lane_index() % 4;
  if (op.out.type != DType::kFloat8) {
#pragma unroll
    for (int block = 0; block < kChannels / 8; ++block) {
      if (!exists || block * 8 >= op.shape.head_size) break;
      op.out.as<uint32_t>()[first_pair + block * 4] = pack_bfloat16(output(block, 0), output(block, 1));
    }
    return;
  }
  constexpr int kBlocks = kScaleBlock / 8;
#pragma unroll
  for (int part = 0; part < kChannels / kScaleBlock; ++part) {
    float largest = 0;
#pragma unroll
    for (int index = 0; index < 2 * kBlocks; ++index) {
      largest = LargestMagnitude{}(largest, output(part * kBlocks + index / 2, index % 2));
    }
    const BlockScale quantum(warp_reduce(largest, LargestMagnitude{}, 4));
    if (!exists) continue;
    op.out.scales()[(column / kScaleBlock + part) * op.out.scale_stride() + token_row] = quantum.scale;
#pragma unroll
    for (int block = part * kBlocks; block < (part + 1) * kBlocks; ++block) {
      op.out.as<uint16_t>()[first_pair + block * 4] =
          pack_float8(output(block, 0) * quantum.multiplier, output(block, 1) * quantum.multiplier);
    }
  }
}

template <int kChannels, int kKeys>
__global__ __launch_bounds__(kThreads) void prefill_kernel(const __grid_constant__ Arguments arguments) {
  using Tile = KeyTile<kChannels, kKeys>;
  extern __shared__ __align__(128) std::byte shared[];
  wait_for_predecessor();
  release_successor();
  const Attention& op = arguments.op;
  const int head_size = op.shape.head_size;
  const int group = op.shape.query_heads / op.shape.key_value_heads;
  // A piece of work has `group` tiles of rows for each key head.
  const PrefillWork work = arguments.plan.prefills[blockIdx.x / op.shape.query_heads];
  const int key_head = blockIdx.x % op.shape.query_heads / group;
  const int first_row = blockIdx.x % group * kRows;
  const int rows = work.tokens * group;
  if (first_row >= rows) return;

  const int window = op.window > 0 ? op.window : INT32_MAX;
  // The last position that a row sees.
  const auto position_of = [&](int row) {
    return op.bidirectional ? work.length - 1 : work.position + min(row, rows - 1) / group;
  };
  const auto column_of = [&](int row) { return (key_head * group + row % group) * head_size; };
  const int begin = max(0, position_of(first_row) - window + 1) / kKeys * kKeys;
  const int end = position_of(first_row + kRows - 1) + 1;
  const PagedCache cache(op, arguments.plan.page_shift);
  const auto tile_of = [&](int key) { return shared_address(shared) + key / kKeys % 2 * Tile::kBytes; };
  const auto load = [&](int key) {
    Tile::template load<kThreads>(tile_of(key), cache, arguments.plan.pages + work.first_page, key_head, key,
                                  end, threadIdx.x);
    commit_copies();
  };
  load(begin);

  const int warp_row = first_row + warp_index() * 16;
  const int earliest = position_of(warp_row);
  const int latest = position_of(warp_row + 15);
  WarpAttention<kChannels, kKeys> attention;
  int positions[2];
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const int row = warp_row + lane_index() / 4 + side * 8;
    positions[side] = position_of(row);
    const BFloat16* token = op.qkv.as<BFloat16>() + int64_t{work.token_row + row / group} * op.qkv.columns;
    attention.load_query(side, row < rows ? token + column_of(row) : nullptr, head_size);
  }

  for (int key = begin; key < end; key += kKeys) {
    wait_for_copies<0>();
    __syncthreads();
    if (key + kKeys < end) load(key + kKeys);
    if (warp_row >= rows || key > latest) continue;
    const bool masked = key + kKeys - 1 > earliest || latest - key >= window;
    attention.add_tile(tile_of(key), op.scale, masked, [&](int side, int index) {
      return static_cast<uint32_t>(positions[side] - key - index) < static_cast<uint32_t>(window);
    });
  }

#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const int row = warp_row + lane_index() / 4 + side * 8;
    store_row(attention, side, op, row < rows, work.token_row + row / group, column_of(row));
  }
}

template <int kChannels, int kKeys>
void launch_prefill(const Device& device, const Arguments& arguments) {
  const dim3 grid(arguments.plan.prefill_count * arguments.op.shape.query_heads);
  launch(device, prefill_kernel<kChannels, kKeys>, {grid, kThreads, 2 * KeyTile<kChannels, kKeys>::kBytes},
         arguments);
}

}  // namespace

void attend_prefills(const Device& device, const Attention& op, const StepPlan& plan) {
  if (op.shape.head_size <= 64) return launch_prefill<64, 64>(device, {op, plan});
  if (op.shape.head_size <= 128) return launch_prefill<128, 64>(device, {op, plan});
  return launch_prefill<256, 32>(device, {op, plan});
}

}  // namespace katydid::cuda::portable
