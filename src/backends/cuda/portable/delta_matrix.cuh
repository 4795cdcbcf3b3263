#pragma once

// The arithmetic of the gated delta rule. A warp keeps 16 value channels of the state, transposed, in the
// registers in which mma.sync leaves its sums, so neither a token nor a chunk needs the other warps.
//
// Token t adds k * c^T to the decayed state, where c is its correction. Within a chunk, with d(t, s) the
// decay from after token s through token t, and S the state before the chunk:
//   c[t] = strength[t] * (v[t] - d(t, start) * S^T k[t] - sum over s < t of d(t, s) * (k[t] . k[s]) * c[s])
//   y[t] = d(t, start) * S^T q[t] + sum over s <= t of d(t, s) * (q[t] . k[s]) * c[s]
// The first is a triangular system that does not involve S, and so is inverted for all chunks at once.

#include "backends/cuda/portable/delta_round.cuh"

namespace katydid::cuda::portable {

// Sixteen rows and columns as the left operand of a product, or after transposing as the right one.
template <typename Row>
__device__ __forceinline__ uint32_t left_address(const Row* rows, int column) {
  return shared_address(rows[lane_index() % 16] + column + lane_index() / 16 * 8);
}

// The same as the right operand, with a row for each column of the result.
template <typename Row>
__device__ __forceinline__ uint32_t right_address(const Row* rows, int column) {
  return shared_address(rows[lane_index() / 16 * 8 + lane_index() % 8] + column + lane_index() / 8 % 2 * 8);
}

// A warp's 16 x 16 sums.
struct Square {
  float sums[2][4] = {};

  __device__ __forceinline__ static int row_of(int index) { return lane_index() / 4 + index / 2 % 2 * 8; }
  __device__ __forceinline__ static int column_of(int index) {
    return index / 4 * 8 + lane_index() % 4 * 2 + index % 2;
  }
  __device__ __forceinline__ float& operator[](int index) { return sums[index / 4][index % 4]; }

  template <typename Row>
  __device__ __forceinline__ void add_product(const uint32_t (&left)[4], const Row* right_rows, int column) {
    uint32_t right[4];
    load_matrices(right, right_address(right_rows, column));
    multiply_bfloat16(sums[0], left, right[0], right[1]);
    multiply_bfloat16(sums[1], left, right[2], right[3]);
  }

  __device__ __forceinline__ void pack(uint32_t (&left)[4]) {
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) left[pair] = pack_bfloat16((*this)[2 * pair], (*this)[2 * pair + 1]);
  }
};

// One warp fills a chunk's `solutions`, or else its `readings`.
__device__ __forceinline__ void relate_chunk(DeltaRound& round, int first, bool solving) {
  Square products;
#pragma unroll
  for (int column = 0; column < kDeltaSize; column += 16) {
    uint32_t left[4];
    load_matrices(left, left_address(round.heads[solving ? kKeys : kQueries] + first, column));
    products.add_product(left, round.heads[kKeys] + first, column);
  }
#pragma unroll
  for (int index = 0; index < 8; ++index) {
    const int token = first + Square::row_of(index);
    const int column = Square::column_of(index);
    const float decay = __expf(round.running_log_decays[token] - round.running_log_decays[first + column]);
    const float related = first + column <= token ? products[index] * decay : 0.0F;
    if (solving) {
      round.couplings[token][column] = related * round.strengths[token];
    } else {
      round.readings[token][column] = related;
    }
  }
  __syncwarp();
  if (!solving || lane_index() >= kChunkTokens) return;
  float solution[kChunkTokens];
#pragma unroll
  for (int token = 0; token < kChunkTokens; ++token) {
    solution[token] = token == lane_index() ? round.strengths[first + token] : 0.0F;
#pragma unroll
    for (int earlier = 0; earlier < token; ++earlier)
      solution[token] -= round.couplings[first + token][earlier] * solution[earlier];
    round.solutions[first + token][lane_index()] = solution[token];
  }
}

class DeltaMatrix {
 public:
  // `memory` is the head's state, or null for zeros.
  __device__ __forceinline__ DeltaMatrix(const float* memory, int key_size) : key_size_(key_size) {
#pragma unroll
    for (int block = 0; block < 2 * kSquares; ++block) {
      const bool stored = memory != nullptr && block * 8 < key_size;
      const float4 quad =
          stored ? __ldcs(reinterpret_cast<const float4*>(memory) + first_place() + block * 32) : float4{};
      float (&own)[4] = squares_[block / 2].sums[block % 2];
      own[0] = quad.x, own[1] = quad.y, own[2] = quad.z, own[3] = quad.w;
    }
  }

  __device__ __forceinline__ void store(float* memory) const {
#pragma unroll
    for (int block = 0; block < 2 * kSquares; ++block) {
      const float (&own)[4] = squares_[block / 2].sums[block % 2];
      if (block * 8 < key_size_)
        __stcs(reinterpret_cast<float4*>(memory) + first_place() + block * 32,
               {own[0], own[1], own[2], own[3]});
    }
  }

  __device__ __forceinline__ void add_token(DeltaRound& round, int token) {
    const float decay = __expf(round.log_decays[token]);
    BFloat16* values = round.heads[kValues][token] + first_channel_ + lane_index() / 4;
    const float2 recalled = multiply(round.heads[kKeys][token]);
    const float corrections[2] = {
        round.strengths[token] * (static_cast<float>(values[0]) - decay * recalled.x),
        round.strengths[token] * (static_cast<float>(values[8]) - decay * recalled.y)};
    for_each_pair(round.heads[kKeys][token], [&](float (&own)[4], float2 key) {
#pragma unroll
      for (int index = 0; index < 4; ++index)
        own[index] = fmaf(index % 2 == 0 ? key.x : key.y, corrections[index / 2], decay * own[index]);
    });
    const float2 output = multiply(round.heads[kQueries][token]);
    if (lane_index() % 4 < 2) values[lane_index() % 4 * 8] = lane_index() % 4 == 0 ? output.x : output.y;
  }

  __device__ __forceinline__ void add_chunk(DeltaRound& round, int first) {
    Square recalled;
    Square outputs;
    uint32_t left[4];
#pragma unroll
    for (int square = 0; square < kSquares; ++square) {
      squares_[square].pack(left);
      recalled.add_product(left, round.heads[kKeys] + first, square * 16);
      outputs.add_product(left, round.heads[kQueries] + first, square * 16);
    }
    const auto log_decay = [&](int index) {
      return round.running_log_decays[first + Square::column_of(index)];
    };
    load_matrices_transposed(left, right_address(round.heads[kValues] + first, first_channel_));
#pragma unroll
    for (int index = 0; index < 8; ++index) {
      const float2 values = unpack_bfloat16(left[index / 2]);
      const float decay = __expf(log_decay(index));
      recalled[index] = (index % 2 == 0 ? values.x : values.y) - decay * recalled[index];
      outputs[index] *= decay;
    }
    recalled.pack(left);
    Square corrections;
    corrections.add_product(left, round.solutions + first, 0);
    corrections.pack(left);
    outputs.add_product(left, round.readings + first, 0);

    const float whole_log_decay = round.running_log_decays[first + kChunkTokens - 1];
#pragma unroll
    for (int index = 0; index < 8; ++index) {
      round.heads[kValues][first + Square::column_of(index)][first_channel_ + Square::row_of(index)] =
          outputs[index];
      corrections[index] *= __expf(whole_log_decay - log_decay(index));
    }
    corrections.pack(left);
    const float whole_decay = __expf(whole_log_decay);
#pragma unroll
    for (int square = 0; square < kSquares; ++square) {
      uint32_t keys[4];
      load_matrices_transposed(keys, left_address(round.heads[kKeys] + first, square * 16));
#pragma unroll
      for (int index = 0; index < 8; ++index) squares_[square][index] *= whole_decay;
      multiply_bfloat16(squares_[square].sums[0], left, keys[0], keys[1]);
      multiply_bfloat16(squares_[square].sums[1], left, keys[2], keys[3]);
    }
  }

 private:
  static constexpr int kSquares = kDeltaSize / 16;

  __device__ __forceinline__ int first_place() const {
    return first_channel_ / 16 * (key_size_ / 8) * 32 + lane_index();
  }

  // Calls use(four of the state, the two channels of `head` that they belong to).
  template <typename Use>
  __device__ __forceinline__ void for_each_pair(const BFloat16* head, Use use) {
#pragma unroll
    for (int first = 0; first < 2 * kSquares; first += 4) {
      uint32_t pairs[4];
      load_matrices(pairs, shared_address(head + (first + lane_index() / 8) * 8));
#pragma unroll
      for (int block = first; block < first + 4; ++block)
        use(squares_[block / 2].sums[block % 2], unpack_bfloat16(pairs[block % 4]));
    }
  }

  // S^T head, for this lane's two value channels.
  __device__ __forceinline__ float2 multiply(const BFloat16* head) {
    float sums[4] = {};
    for_each_pair(head, [&](float (&own)[4], float2 pair) {
#pragma unroll
      for (int index = 0; index < 4; ++index)
        sums[index] = fmaf(own[index], index % 2 == 0 ? pair.x : pair.y, sums[index]);
    });
    return {warp_reduce(sums[0] + sums[1], Sum{}, 4), warp_reduce(sums[2] + sums[3], Sum{}, 4)};
  }

  Square squares_[kSquares];
  int key_size_;
  int first_channel_ = warp_index() % kDeltaWarps * 16;
};

}  // namespace katydid::cuda::portable
