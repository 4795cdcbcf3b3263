// Attention for single tokens, which is bound by reading the cache. A block takes one share of one key head's
// keys for up to 16 query heads. Its warps stream alternate tiles with no barrier between them and merge at
// the end; the last block of a token to finish merges the shares.

#include "backends/cuda/portable/attention.h"
#include "backends/cuda/portable/warp_attention.cuh"

namespace katydid::cuda::portable {
namespace {

constexpr int kKeys = 16;
constexpr int kRows = 16;
constexpr int kStages = 2;

struct Arguments {
  Attention op;
  StepPlan plan;
  AttentionWorkspace workspace;
  int row_tiles;  // of each key head
};

template <int kChannels, int kWarps>
__global__ __launch_bounds__(32 * kWarps) void decode_kernel(const __grid_constant__ Arguments arguments) {
  using Tile = KeyTile<kChannels, kKeys>;
  constexpr int kWarpBytes = kStages * Tile::kBytes;
  static_assert(kRows * (kChannels + kPartialExtra) * sizeof(float) <= kWarpBytes);
  extern __shared__ __align__(128) std::byte shared[];
  const Attention& op = arguments.op;
  const int head_size = op.shape.head_size;
  const int group = op.shape.query_heads / op.shape.key_value_heads;
  const int blocks_per_work = op.shape.key_value_heads * arguments.row_tiles;
  const int key_head = blockIdx.x % blocks_per_work / arguments.row_tiles;
  const int first_in_group = blockIdx.x % arguments.row_tiles * kRows;
  const int first_head = key_head * group + first_in_group;
  const int rows = min(kRows, group - first_in_group);

  // The plan was copied before the step's first kernel started, so it may be read early.
  const DecodeWork work = arguments.plan.decodes[blockIdx.x / blocks_per_work];
  if (work.splits == 0) {
    if (blockIdx.x == 0) wait_for_predecessor();
    return;
  }
  const int visible_end = op.bidirectional ? work.length : work.position + 1;
  const int first_visible = op.window > 0 ? max(0, visible_end - op.window) : 0;
  const int share = round_up(divide_up(visible_end - first_visible, work.splits), kKeys);
  const int begin = first_visible + work.split * share + warp_index() * kKeys;
  const int end = min(visible_end, first_visible + (work.split + 1) * share);
  const int32_t* pages = arguments.plan.pages + work.first_page;
  wait_for_predecessor();
  release_successor();

  const PagedCache cache(op, arguments.plan.page_shift);
  std::byte* own = shared + warp_index() * kWarpBytes;
  const auto load = [&](int key, int stage) {
    if (key < end) {
      Tile::template load<32>(shared_address(own) + stage * Tile::kBytes, cache, pages, key_head, key, end,
                              lane_index());
    }
    commit_copies();
  };
  constexpr int kStride = kWarps * kKeys;
  WarpAttention<kChannels, kKeys> attention;
  const BFloat16* queries = op.qkv.as<BFloat16>() + int64_t{work.token_row} * op.qkv.columns;
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const int row = lane_index() / 4 + side * 8;
    attention.load_query(side, row < rows ? queries + (first_head + row) * head_size : nullptr, head_size);
  }
#pragma unroll
  for (int stage = 0; stage < kStages; ++stage) load(begin + stage * kStride, stage);

  for (int key = begin, stage = 0; key < end; key += kStride, stage = (stage + 1) % kStages) {
    wait_for_copies<kStages - 1>();
    __syncwarp();
    attention.add_tile(shared_address(own) + stage * Tile::kBytes, op.scale, key + kKeys > end,
                       [&](int /*side*/, int index) { return key + index < end; });
    __syncwarp();
    load(key + kStages * kStride, stage);
  }

  const int pitch = head_size + kPartialExtra;
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const float weight_sum = attention.weight_sum(side);
    if (lane_index() / 4 + side * 8 >= rows) continue;
    auto* row = reinterpret_cast<float2*>(own) + (lane_index() / 4 + side * 8) * pitch / 2;
#pragma unroll
    for (int block = 0; block < kChannels / 8; ++block) {
      const float* pair = attention.outputs[block] + 2 * side;
      if (block * 8 < head_size) row[block * 4 + lane_index() % 4] = {pair[0], pair[1]};
    }
    if (lane_index() % 4 == 0) row[head_size / 2] = {attention.largest[side], weight_sum};
  }
  __syncthreads();

  const int first_slot = work.first_partial * op.shape.query_heads + first_head;
  float* partials = arguments.workspace.partials + int64_t{first_slot} * pitch;
  const int split_stride = op.shape.query_heads * pitch;
  for (int element = threadIdx.x * 4; element < rows * head_size; element += 4 * 32 * kWarps) {
    const int row = element / head_size;
    const int channel = element % head_size;
    const Partial merged(reinterpret_cast<float*>(shared) + row * pitch, kWarpBytes / sizeof(float), kWarps,
                         channel, head_size);
    if (work.splits == 1) {
      merged.store_normalised(op.out, work.token_row, first_head * head_size + element);
    } else {
      merged.store(partials + work.split * split_stride + row * pitch, channel, head_size);
    }
  }
  if (work.splits == 1 || !arrives_last(arguments.workspace.arrivals + first_slot, work.splits)) return;
  for (int element = threadIdx.x * 4; element < rows * head_size; element += 4 * 32 * kWarps) {
    Partial(partials + element / head_size * pitch, split_stride, work.splits, element % head_size, head_size)
        .store_normalised(op.out, work.token_row, first_head * head_size + element);
  }
}

template <int kChannels, int kWarps>
void launch_decode(const Device& device, const Arguments& arguments) {
  const dim3 grid(arguments.plan.decode_count * arguments.op.shape.key_value_heads * arguments.row_tiles);
  launch(device, decode_kernel<kChannels, kWarps>,
         {grid, 32 * kWarps, kWarps * kStages * KeyTile<kChannels, kKeys>::kBytes}, arguments);
}

}  // namespace

void attend_decodes(const Device& device, const Attention& op, const StepPlan& plan,
                    AttentionWorkspace workspace) {
  const Arguments arguments{op, plan, workspace,
                            divide_up(op.shape.query_heads / op.shape.key_value_heads, kRows)};
  if (op.shape.head_size <= 64) return launch_decode<64, 4>(device, arguments);
  if (op.shape.head_size <= 128) return launch_decode<128, 4>(device, arguments);
  return launch_decode<256, 2>(device, arguments);
}

}  // namespace katydid::cuda::portable
