#pragma once

#include "backends/cuda/portable/index_kernels.h"
#include "backends/cuda/primitives.cuh"

namespace katydid::cuda {

// One layer's index keys. A page holds its tokens' FP8 keys and then their scales.
struct IndexCache {
  uint8_t* data;
  int size;
  int page_shift;

  __device__ IndexCache(const void* cache, int index_size, int shift)
      : data(static_cast<uint8_t*>(const_cast<void*>(cache))), size(index_size), page_shift(shift) {}

  __device__ uint8_t* key(int page, int position) const { return start(page) + in_page(position) * size; }
  __device__ float* scale(int page, int position) const {
    return reinterpret_cast<float*>(start(page) + (size << page_shift)) + in_page(position);
  }

  __device__ uint8_t* start(int page) const { return data + int64_t{page} * ((size + 4) << page_shift); }
  __device__ int in_page(int position) const { return position & ((1 << page_shift) - 1); }
};

// Where a token of the span's group keeps the score of position 0.
__device__ __forceinline__ float* score_row(const IndexWave& wave, const ScoreSpan& span, int token) {
  return wave.scores + int64_t{span.score_tile} * wave.score_unit() + int64_t{token} * wave.row_floats(span);
}

// Of a matrix product's sums, four neighbouring lanes hold parts of an upper and a lower row. Even lanes get
// the upper row's total, and odd lanes the lower's.
__device__ __forceinline__ float total_of_row(float upper, float lower) {
  const bool odd = threadIdx.x % 2 != 0;
  const float half = (odd ? lower : upper) + __shfl_xor_sync(kWholeWarp, odd ? upper : lower, 1);
  return half + __shfl_xor_sync(kWholeWarp, half, 2);
}

}  // namespace katydid::cuda
