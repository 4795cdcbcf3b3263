#pragma once

// One warp's attention of 16 query rows over a stream of key tiles, with the softmax taken as it goes.

#include "backends/cuda/paged_cache.cuh"
#include "backends/cuda/portable/instructions.cuh"

namespace katydid::cuda::portable {

// kKeys keys, then their values, in shared memory as they are in the cache. Heads narrower than kChannels are
// padded with zeros.
template <int kChannels, int kKeys, bool kFloat8>
struct KeyTile {
  static constexpr int kRowBytes = kChannels * (kFloat8 ? 1 : 2);
  static constexpr int kValueOffset = kKeys * kRowBytes;
  static constexpr int kBytes = 2 * kValueOffset;

  // `first` is a multiple of kKeys. Keys from `end` on, and freed ones, become zeros: their weights are zero,
  // but zero times a stray NaN would not be.
  template <int kThreads>
  __device__ __forceinline__ static void load(uint32_t tile, const PagedCache& cache, const int32_t* pages,
                                              int head, int first, int end, int thread, Reuse reuse) {
    constexpr int kChunks = kRowBytes / 16;
    constexpr int kPassKeys = kThreads / kChunks;
    const int chunk = thread % kChunks;
    const int own_key = thread / kChunks;
    const int wanted = chunk * 16 < cache.row_bytes ? end - first - own_key : 0;
    const uint64_t policy = cache_policy(reuse);
    const auto copy = [&](int key, const std::byte* source, bool valid) {
      // Were `tile` added last, ptxas 13.0 could keep it in a uniform register, and then writes an illegal
      // instruction for a copy that has a policy.
      const uint32_t destination =
          (tile + swizzled<kRowBytes>(own_key + key, 0) + chunk / 8 * 128) ^ (chunk % 8 * 16);
      copy_async(destination, source, valid, policy);
      copy_async(destination + kValueOffset, source + cache.value_offset, valid, policy);
    };
    if (1 << cache.page_shift >= kKeys && cache.row_bytes == kRowBytes) {
      const std::byte* source = cache.at(pages[first >> cache.page_shift], head, first);
      if (cache.token_stride == kRowBytes) {
#pragma unroll
        for (int key = 0; key < kKeys; key += kPassKeys)
          copy(key, source + thread * 16 + key * kRowBytes, key < wanted);
        return;
      }
#pragma unroll 2
      for (int key = 0; key < kKeys; key += kPassKeys)
        copy(key, source + ((own_key + key) * cache.token_stride + chunk * 16), key < wanted);
      return;
    }
#pragma unroll 2
    for (int key = 0; key < kKeys; key += kPassKeys) {
      const int position = first + own_key + key;
      const int page = key < wanted ? pages[position >> cache.page_shift] : kFreedPage;
      copy(key, page != kFreedPage ? cache.at(page, head, position) + chunk * 16 : cache.data,
           page != kFreedPage);
    }
  }
};

// A lane holds parts of two rows, lane / 4 and that plus 8, called its sides. Of each it holds kPairs pairs
// of neighbouring channels.
template <int kChannels, int kKeys, bool kFloat8 = false>
struct WarpAttention {
  using Tile = KeyTile<kChannels, kKeys, kFloat8>;
  static constexpr int kPairs = kChannels / 8;

  uint32_t queries[kChannels / 16][4];
  float outputs[kPairs][4] = {};
  float largest[2] = {-INFINITY, -INFINITY};  // of the scores so far, in units of log2
  float weight_sums[2] = {};                  // this lane's share

  // A lane gets FP8 channels from shared memory four at a time, and its queries and outputs follow suit.
  __device__ __forceinline__ static int channel_of(int pair) {
    return kFloat8 ? pair / 2 * 16 + lane_index() % 4 * 4 + pair % 2 * 2 : pair * 8 + lane_index() % 4 * 2;
  }

  __device__ __forceinline__ float2 output(int side, int pair) const {
    if constexpr (kFloat8)
      return {outputs[pair & ~1][2 * side + pair % 2], outputs[pair | 1][2 * side + pair % 2]};
    return {outputs[pair][2 * side], outputs[pair][2 * side + 1]};
  }

  // A null row is padding. Its elements are FP16 if the cache is FP8.
  __device__ __forceinline__ void load_query(int side, const void* row, int head_size) {
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) {
      const bool valid = row != nullptr && pair * 8 < head_size;
      queries[pair / 2][pair % 2 * 2 + side] =
          valid ? static_cast<const uint32_t*>(row)[channel_of(pair) / 2] : 0;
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
    for (int step = 0; step < Tile::kRowBytes / 32; ++step) {
#pragma unroll
      for (int pair = 0; pair < kKeys / 16; ++pair) {
        uint32_t keys[4];
        load_matrices(keys, tile + swizzled<Tile::kRowBytes>(pair * 16 + lane / 16 * 8 + lane % 8,
                                                             step * 2 + lane / 8 % 2));
        if constexpr (kFloat8) {
#pragma unroll
          for (int matrix = 0; matrix < 4; ++matrix) {
            multiply_float16(scores[2 * pair + matrix / 2], queries[2 * step + matrix % 2],
                             widen_neighbours(keys[matrix], 0), widen_neighbours(keys[matrix], 1));
          }
        } else {
          multiply_bfloat16(scores[2 * pair], queries[step], keys[0], keys[1]);
          multiply_bfloat16(scores[2 * pair + 1], queries[step], keys[2], keys[3]);
        }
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
      const uint32_t weights[4] = {pack_halves<kFloat8>(low[0], low[1]), pack_halves<kFloat8>(low[2], low[3]),
                                   pack_halves<kFloat8>(high[0], high[1]),
                                   pack_halves<kFloat8>(high[2], high[3])};
#pragma unroll
      for (int pair = 0; pair < Tile::kRowBytes / 32; ++pair) {
        uint32_t values[4];
        load_matrices_transposed(
            values, tile + swizzled<Tile::kRowBytes>(step * 16 + lane % 16, pair * 2 + lane / 16));
        if constexpr (kFloat8) {
          // Transposing moved channels in twos. Parted again, the even and the odd ones are a product each.
#pragma unroll
          for (int block = 0; block < 4; ++block) {
            const uint32_t* both = values + block / 2 * 2;
            multiply_float16(outputs[4 * pair + block], weights,
                             widen_neighbours(__byte_perm(both[0], 0, 0x3120), block % 2),
                             widen_neighbours(__byte_perm(both[1], 0, 0x3120), block % 2));
          }
        } else {
          multiply_bfloat16(outputs[2 * pair], weights, values[0], values[1]);
          multiply_bfloat16(outputs[2 * pair + 1], weights, values[2], values[3]);
        }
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
      const float reference = reference_for(best);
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
template <int kAtOnce = 8>
struct Partial {
  Floats<4> values = {};
  float largest = -INFINITY;
  float weight_sum = 0;

  // Merges `count` stored rows, `stride` floats apart, with the loads of kAtOnce in flight.
  __device__ __forceinline__ Partial(const float* row, int stride, int count, int channel, int head_size) {
    for (int first = 0; first < count; first += kAtOnce) {
      Floats<4> parts[kAtOnce];
      float2 statistics[kAtOnce];
      float best = largest;
#pragma unroll
      for (int part = 0; part < kAtOnce; ++part) {
        const bool exists = first + part < count;
        const float* source = row + (first + part) * stride;
        parts[part] = exists ? *reinterpret_cast<const Floats<4>*>(source + channel) : Floats<4>{};
        statistics[part] =
            exists ? *reinterpret_cast<const float2*>(source + head_size) : float2{-INFINITY, 0};
      }
#pragma unroll
      for (int part = 0; part < kAtOnce; ++part) best = fmaxf(best, statistics[part].x);
      const float reference = reference_for(best);
      const float shrink = power_of_two(largest - reference);
      largest = best;
      weight_sum *= shrink;
#pragma unroll
      for (int index = 0; index < 4; ++index) values[index] *= shrink;
#pragma unroll
      for (int part = 0; part < kAtOnce; ++part) {
        const float weight = power_of_two(statistics[part].x - reference);
        weight_sum += statistics[part].y * weight;
#pragma unroll
        for (int index = 0; index < 4; ++index) values[index] += parts[part][index] * weight;
      }
    }
  }

  __device__ __forceinline__ void store(float* row, int channel, int head_size) const {
    *reinterpret_cast<Floats<4>*>(row + channel) = values;
    if (channel == 0) *reinterpret_cast<float2*>(row + head_size) = {largest, weight_sum};
  }

  __device__ __forceinline__ void store_scaled(const Tensor& out, int row, int column, float scale) const {
    store_columns<4>(out, row, column,
                     {values[0] * scale, values[1] * scale, values[2] * scale, values[3] * scale});
  }
};

}  // namespace katydid::cuda::portable
