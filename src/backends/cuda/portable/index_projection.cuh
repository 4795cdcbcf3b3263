#pragma once

// The indexer's key and head weights for a few tokens, as blocks of the kernel that opens a latent layer. A
// GEMM of its own would take twice as long and hold up everything after it. These blocks make one trip to
// memory after their wait, and leave it to the reader to add up the parts into which they cut K.

#include "backends/cuda/packed_weight.h"
#include "backends/cuda/portable/instructions.cuh"

namespace katydid::cuda::portable {

struct IndexProjection {
  static constexpr int kThreads = 256;
  static constexpr int kWarps = kThreads / 32;
  // A block's share.
  static constexpr int kRows = 16;
  static constexpr int kTokens = 32;
  static constexpr int kWarpSlabs = 2;

  Tensor input;            // BF16, of whole slabs
  PackedMatrices weights;  // BF16
  float* out = nullptr;    // [part][token][row]

  KATYDID_SHARED static int parts(int slabs) { return divide_up(slabs, kWarps * kWarpSlabs); }
  KATYDID_SHARED int row_tiles() const { return divide_up(weights.rows, kRows); }
  KATYDID_SHARED int blocks() const {
    return row_tiles() * parts(weights.slabs) * divide_up(input.rows, kTokens);
  }

  __device__ __forceinline__ void run(int block) const {
    __shared__ float warp_sums[kWarps][kTokens][kRows + 4];
    const int first_row = block % row_tiles() * kRows;
    const int part = block / row_tiles() % parts(weights.slabs);
    const int first_token = block / row_tiles() / parts(weights.slabs) * kTokens;
    const int warp = warp_index();

    // A lane takes 32 bytes of a slab from both operands, so the order of channels within it does not matter.
    using Words = Vector<8, uint32_t>;
    const auto slab_of = [&](int index) { return (part * kWarps + warp) * kWarpSlabs + index; };
    const auto load = [&](const std::byte* slab_row, bool exists) {
      return exists ? reinterpret_cast<const Words*>(slab_row)[lane_index() % 4] : Words{};
    };
    Words left[kWarpSlabs][2];
#pragma unroll
    for (int index = 0; index < 2 * kWarpSlabs; ++index) {
      const int row = first_row + index % 2 * 8 + lane_index() / 4;
      left[index / 2][index % 2] = load(weights.slab_row(0, slab_of(index / 2), row),
                                        slab_of(index / 2) < weights.slabs && row < weights.rows);
    }
    wait_for_predecessor();
    Words right[kTokens / 8][kWarpSlabs];
#pragma unroll
    for (int index = 0; index < kTokens / 8 * kWarpSlabs; ++index) {
      const int token = first_token + index / kWarpSlabs * 8 + lane_index() / 4;
      const int slab = slab_of(index % kWarpSlabs);
      right[index / kWarpSlabs][index % kWarpSlabs] =
          load(input.as<std::byte>() + (token * weights.slabs + slab) * kSlabBytes,
               slab < weights.slabs && token < input.rows);
    }
#pragma unroll
    for (int eight = 0; eight < kTokens / 8; ++eight) {
      float sums[4] = {};
#pragma unroll
      for (int step = 0; step < 4 * kWarpSlabs; ++step) {
        const Words(&rows)[2] = left[step / 4];
        const int word = step % 4 * 2;
        multiply_bfloat16(sums, {rows[0][word], rows[1][word], rows[0][word + 1], rows[1][word + 1]},
                          right[eight][step / 4][word], right[eight][step / 4][word + 1]);
      }
#pragma unroll
      for (int index = 0; index < 4; ++index)
        warp_sums[warp][eight * 8 + lane_index() % 4 * 2 + index % 2][lane_index() / 4 + index / 2 * 8] =
            sums[index];
    }
    __syncthreads();
#pragma unroll
    for (int pass = 0; pass < kTokens * kRows / kThreads; ++pass) {
      const int token = pass * (kThreads / kRows) + threadIdx.x / kRows;
      const int row = threadIdx.x % kRows;
      float total = 0;
#pragma unroll
      for (int source = 0; source < kWarps; ++source) total += warp_sums[source][token][row];
      if (first_token + token < input.rows && first_row + row < weights.rows)
        out[(part * input.rows + first_token + token) * weights.rows + first_row + row] = total;
    }
  }
};

}  // namespace katydid::cuda::portable
