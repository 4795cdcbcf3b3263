#pragma once

// One warp's attention of 16 query rows over a stream of key tiles, with the softmax taken as it goes.

#include "backends/cuda/paged_cache.cuh"
#include "backends/cuda/portable/instructions.cuh"

namespace katydid::cuda::portable {

// kKeys keys, then their values, in shared memory. Heads narrower than kChannels are padded with zeros.
template <int kChannels, int kKeys>
struct KeyTile {
  static constexpr int kRowBytes = kChannels * sizeof(BFloat16);
  static constexpr int kValueOffset = kKeys * kRowBytes;
  static constexpr int kBytes = 2 * kValueOffset;

  // Keys from `end` on become zeros: their weights are zero, but zero times a stray NaN would not be.
  template <int kThreads>
  __device__ __forceinline__ static void load(uint32_t tile, const PagedCache& cache, const int32_t* pages,
                                              int head, int first, int end, int thread) {
    constexpr int kChunks = kRowBytes / 16;
    constexpr int kPasses = kKeys * kChunks / kThreads;
    const int chunk = thread % kChunks;
    const auto key_of = [&](int pass) { return thread / kChunks + pass * (kThreads / kChunks); };
    int page[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass)
      page[pass] = pages[min(first + key_of(pass), end - 1) >> cache.page_shift];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int position = first + key_of(pass);
      const bool valid = position < end && chunk * 8 < cache.head_size;
      const BFloat16* key = cache.at(page[pass], head, position) + (valid ? chunk * 8 : 0);
      const uint32_t destination = tile + swizzled<kRowBytes>(key_of(pass), chunk);
      copy_async(destination, key, valid);
      copy_async(destination + kValueOffset, key + cache.value_offset(), valid);
    }
  }
};

// A lane holds parts of two rows, lane / 4 and that plus 8, called its sides.
template <int kChannels, int kKeys>
struct WarpAttention {
  using Tile = KeyTile<kChannels, kKeys>;

  uint32_t queries[kChannels / 16][4];
  float outputs[kChannels / 8][4] = {};
  float largest[2] = {-INFINITY, -INFINITY};  // of the scores so far, in units of log2
  float weight_sums[2] = {};                  // this lane's share

  // A null row is padding.
  __device__ __forceinline__ void load_query(int side, const BFloat16* row, int head_size) {
#pragma unroll
    for (int block = 0; block < kChannels / 8; ++block) {
      const bool valid = row != nullptr && block * 8 < head_size;
      queries[block / 2][block % 2 * 2 + side] =
          valid ? reinterpret_cast<const uint32_t*>(row)[block * 4 + lane_index() % 4] : 0;
    }
  }

  // `visible(side, key in the tile)` is consulted only when `masked`.
  template <typename Visible>
  __device__ __forceinline__ void add_tile(uint32_t tile, float scale, bool masked, Visible visible) {
    float scores[kKeys / 8][4] = {};
    add_scores(tile, scores);
    add_values(tile + Tile::kValueOffset, scores, scale, masked, visible);
  }

  __device__ __forceinline__ void add_scores(uint32_t tile, float (&scores)[kKeys / 8][4]) const {
    const int lane = lane_index();
#pragma unroll
    for (int step = 0; step < kChannels / 16; ++step) {
#pragma unroll
      for (int pair = 0; pair < kKeys / 16; ++pair) {
        uint32_t keys[4];
        load_matrices(keys, tile + swizzled<Tile::kRowBytes>(pair * 16 + lane / 16 * 8 + lane % 8,
                                                             step * 2 + lane / 8 % 2));
        multiply_bfloat16(scores[2 * pair], queries[step], keys[0], keys[1]);
        multiply_bfloat16(scores[2 * pair + 1], queries[step], keys[2], keys[3]);
      }
    }
  }

  template <typename Visible>
  __device__ __forceinline__ void add_values(uint32_t tile, float (&scores)[kKeys / 8][4], float scale,
                                             bool masked, Visible visible) {
    const int lane = lane_index();
    if (masked) {
#pragma unroll
      for (int index = 0; index < kKeys / 2; ++index) {
        if (!visible(index / 2 % 2, index / 4 * 8 + lane % 4 * 2 + index % 2))
          scores[index / 4][index % 4] = -INFINITY;
      }
    }
    weigh(scores, scale * kLog2E);

#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
      const float (&low)[4] = scores[2 * step];
      const float (&high)[4] = scores[2 * step + 1];
      const uint32_t weights[4] = {pack_bfloat16(low[0], low[1]), pack_bfloat16(low[2], low[3]),
                                   pack_bfloat16(high[0], high[1]), pack_bfloat16(high[2], high[3])};
#pragma unroll
      for (int pair = 0; pair < kChannels / 16; ++pair) {
        uint32_t values[4];
        load_matrices_transposed(
            values, tile + swizzled<Tile::kRowBytes>(step * 16 + lane % 16, pair * 2 + lane / 16));
        multiply_bfloat16(outputs[2 * pair], weights, values[0], values[1]);
        multiply_bfloat16(outputs[2 * pair + 1], weights, values[2], values[3]);
      }
    }
  }

  __device__ __forceinline__ float weight_sum(int side) const {
    return warp_reduce(weight_sums[side], Sum{}, 4);
  }

 private:
  // Turns scores into weights relative to the largest so far, and brings earlier sums to the same footing.
  __device__ __forceinline__ void weigh(float (&scores)[kKeys / 8][4], float scale) {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      float best = -INFINITY;
#pragma unroll
      for (int index = 0; index < kKeys / 4; ++index)
        best = fmaxf(best, scores[index / 2][2 * side + index % 2]);
      best = fmaxf(largest[side], scale * warp_reduce(best, Largest{}, 4));
      // A row that has seen no key yet would subtract infinity from itself.
      const float reference = best == -INFINITY ? 0.0F : best;
      const float shrink = power_of_two(largest[side] - reference);
      largest[side] = best;
      weight_sums[side] *= shrink;
#pragma unroll
      for (int index = 0; index < kKeys / 4; ++index) {
        float& score = scores[index / 2][2 * side + index % 2];
        score = power_of_two(score * scale - reference);
        weight_sums[side] += score;
      }
#pragma unroll
      for (int index = 0; index < kChannels / 4; ++index) outputs[index / 2][2 * side + index % 2] *= shrink;
    }
  }
};

// Four channels of an unnormalised output, with what is needed to merge it with another.
struct Partial {
  Floats<4> values = {};
  float largest = -INFINITY;
  float weight_sum = 0;

  // Merges `count` stored rows, `stride` floats apart, in order.
  __device__ __forceinline__ Partial(const float* row, int stride, int count, int channel, int head_size) {
#pragma unroll 8
    for (int part = 0; part < count; ++part) {
      const Floats<4> more = *reinterpret_cast<const Floats<4>*>(row + part * stride + channel);
      const float2 statistics = *reinterpret_cast<const float2*>(row + part * stride + head_size);
      const float best = fmaxf(largest, statistics.x);
      const float reference = best == -INFINITY ? 0.0F : best;
      const float old_weight = power_of_two(largest - reference);
      const float new_weight = power_of_two(statistics.x - reference);
      largest = best;
      weight_sum = weight_sum * old_weight + statistics.y * new_weight;
#pragma unroll
      for (int index = 0; index < 4; ++index)
        values[index] = values[index] * old_weight + more[index] * new_weight;
    }
  }

  __device__ __forceinline__ void store(float* row, int channel, int head_size) const {
    *reinterpret_cast<Floats<4>*>(row + channel) = values;
    if (channel == 0) *reinterpret_cast<float2*>(row + head_size) = {largest, weight_sum};
  }

  __device__ __forceinline__ void store_normalised(const Tensor& out, int row, int column) const {
    const float scale = 1.0F / weight_sum;
    store_columns<4>(out, row, column,
                     {values[0] * scale, values[1] * scale, values[2] * scale, values[3] * scale});
  }
};

}  // namespace katydid::cuda::portable
