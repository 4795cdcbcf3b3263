#pragma once

// Turns one warp's 16 rows of weighted sums into outputs. A lane has two of the rows, called its sides.

#include "backends/cuda/hopper/attention_stage.cuh"

namespace katydid::cuda::hopper {

struct SoftmaxState {
  float largest[2] = {-INFINITY, -INFINITY};  // of the scores so far, in units of log2
  float weight_sums[2] = {};                  // this lane's share
};

template <typename Memory>
class TileOutput {
 public:
  using Sums = float[Memory::kChannels / 2];

  // The tile's queries are no longer needed, and the warp's rows of them put its outputs in order.
  __device__ __forceinline__ TileOutput(const AttentionArguments& arguments, const AttentionTile& tile,
                                        uint32_t queries, int warp)
      : arguments_(arguments), tile_(tile), buffer_(queries + warp * 16 * 128), warp_(warp) {}

  __device__ __forceinline__ void write(Sums& sums, SoftmaxState state) const {
    if (arguments_.token_of(warp_ * 16) >= tile_.work.tokens) return;
    if (tile_.work.splits > 1 && !merge_splits(sums, state)) return;
    const Attention& op = arguments_.op;
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const float scale = output_scale(op, row_at(lane_index() / 4 + side * 8).head, state.largest[side],
                                       warp_reduce(state.weight_sums[side], Sum{}, 4));
#pragma unroll
      for (int index = 0; index < kCount / 2; ++index) sums[index / 2 * 4 + side * 2 + index % 2] *= scale;
    }
    if constexpr (Memory::kChannels >= kScaleBlock) {
      if (op.out.type == DType::kFloat8) return write_float8(sums);
    }
#pragma unroll
    for (int step = 0; step < kCount / 8; ++step) store_matrices(matrix_row(step), sums + step * 8);
    copy_out<sizeof(BFloat16)>([](uint4 chunk) { return chunk; });
  }

 private:
  static constexpr int kCount = Memory::kChannels / 2;

  struct Row {
    bool exists;
    int token_row;
    int head;
  };

  __device__ __forceinline__ Row row_at(int own_row) const {
    const int row = warp_ * 16 + own_row;
    const int token = arguments_.token_of(row);
    return {token < tile_.work.tokens, tile_.work.token_row + token,
            (tile_.key_head - token) * arguments_.group + row};
  }

  // This lane's address for storing the matrices of 32 bytes of each row.
  __device__ __forceinline__ uint32_t matrix_row(int step) const {
    return buffer_ + step / 4 * Memory::kQuerySlabBytes +
           swizzled<128>(lane_index() % 16, step % 4 * 2 + lane_index() / 16);
  }

  template <int kElementBytes, typename Reorder>
  __device__ __forceinline__ void copy_out(Reorder reorder) const {
    const Attention& op = arguments_.op;
    __syncwarp();
#pragma unroll
    for (int pass = 0; pass < 4; ++pass) {
      const int own_row = pass * 4 + lane_index() / 8;
      const Row row = row_at(own_row);
      const int64_t first = int64_t{row.token_row} * op.out.columns + row.head * op.shape.head_size;
      auto* chunks =
          reinterpret_cast<uint4*>(op.out.as<std::byte>() + first * kElementBytes) + lane_index() % 8;
#pragma unroll
      for (int slab = 0; slab < Memory::kChannels * kElementBytes / 128; ++slab) {
        const uint4 chunk = *at_shared<uint4>(buffer_ + slab * Memory::kQuerySlabBytes +
                                              swizzled<128>(own_row, lane_index() % 8));
        if (row.exists && slab * 128 + lane_index() % 8 * 16 < op.shape.head_size * kElementBytes)
          chunks[slab * 8] = reorder(chunk);
      }
    }
  }

  __device__ __forceinline__ void write_float8(const Sums& sums) const {
    const Tensor& out = arguments_.op.out;
    constexpr int kBlocks = Memory::kChannels / kScaleBlock;
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      const float* own = sums + block * kScaleBlock / 2;
      float multipliers[2];
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        float largest = 0;
#pragma unroll
        for (int index = 0; index < kScaleBlock / 4; ++index)
          largest = LargestMagnitude{}(largest, own[index / 2 * 4 + side * 2 + index % 2]);
        const BlockScale quantum(warp_reduce(largest, LargestMagnitude{}, 4));
        multipliers[side] = quantum.multiplier;
        const Row row = row_at(lane_index() / 4 + side * 8);
        if (row.exists && lane_index() % 4 == 0)
          out.scales()[(row.head * kBlocks + block) * out.scale_stride() + row.token_row] = quantum.scale;
      }
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        uint32_t words[4];
#pragma unroll
        for (int matrix = 0; matrix < 4; ++matrix) {
          const float* pair = own + step * 16 + matrix / 2 * 8 + matrix % 2 * 2;
          const float multiplier = multipliers[matrix % 2];
          words[matrix] = pack_float8(pair[0] * multiplier, pair[1] * multiplier) |
                          uint32_t{pack_float8(pair[4] * multiplier, pair[5] * multiplier)} << 16;
        }
        store_matrices(matrix_row(block * 4 + step), words);
      }
    }
    // Each word came from one lane, which holds two channels and the two that are 8 further on.
    copy_out<1>([](uint4 chunk) {
      return uint4{__byte_perm(chunk.x, chunk.y, 0x5410), __byte_perm(chunk.z, chunk.w, 0x5410),
                   __byte_perm(chunk.x, chunk.y, 0x7632), __byte_perm(chunk.z, chunk.w, 0x7632)};
    });
  }

  // Every split leaves its registers in the workspace. The last warp to do so gets true, and their total.
  __device__ __forceinline__ bool merge_splits(Sums& sums, SoftmaxState& state) const {
    constexpr int kQuads = kCount / 4;
    const int warps = arguments_.op.shape.key_value_heads * kAttentionWarps;
    const int slot = tile_.work.first_partial * warps + tile_.key_head * kAttentionWarps + warp_;
    const auto partial = [&](int split) {
      return reinterpret_cast<float4*>(arguments_.workspace.partials) +
             (slot + split * warps) * (kQuads + 1) * 32 + lane_index();
    };
    float4* own = partial(tile_.work.split);
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad)
      own[quad * 32] = {sums[4 * quad], sums[4 * quad + 1], sums[4 * quad + 2], sums[4 * quad + 3]};
    own[kQuads * 32] = {state.largest[0], state.largest[1], state.weight_sums[0], state.weight_sums[1]};
    __syncwarp();
    const int splits = tile_.work.splits;
    if (!__any_sync(kWholeWarp,
                    lane_index() == 0 && is_last_arrival(arguments_.workspace.arrivals + slot, splits)))
      return false;
    __syncwarp();

    state = {};
#pragma unroll
    for (int index = 0; index < kCount; ++index) sums[index] = 0;
#pragma unroll 1
    for (int split = 0; split < splits; ++split) {
      const float4* source = partial(split);
      const float4 statistics = __ldcg(source + kQuads * 32);
      float old_weights[2];
      float new_weights[2];
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        const float largest = side == 0 ? statistics.x : statistics.y;
        const float best = fmaxf(state.largest[side], largest);
        old_weights[side] = power_of_two(state.largest[side] - reference_for(best));
        new_weights[side] = power_of_two(largest - reference_for(best));
        state.largest[side] = best;
        state.weight_sums[side] = state.weight_sums[side] * old_weights[side] +
                                  (side == 0 ? statistics.z : statistics.w) * new_weights[side];
      }
#pragma unroll
      for (int quad = 0; quad < kQuads; ++quad) {
        const float4 loaded = __ldcg(source + quad * 32);
        const float more[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
        for (int index = 0; index < 4; ++index) {
          sums[4 * quad + index] =
              sums[4 * quad + index] * old_weights[index / 2] + more[index] * new_weights[index / 2];
        }
      }
    }
    return true;
  }

  const AttentionArguments& arguments_;
  const AttentionTile& tile_;
  uint32_t buffer_;
  int warp_;
};

}  // namespace katydid::cuda::hopper
