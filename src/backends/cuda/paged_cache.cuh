#pragma once

#include "backends/cuda/primitives.cuh"

namespace katydid::cuda {

// One layer's keys and values, as [page][head][token in page][channel] with the value heads after the key
// heads. A head's share of a page is one piece of memory.
struct PagedCache {
  std::byte* data;
  int heads;      // key and value heads together
  int row_bytes;  // of one head of one token
  int page_shift;

  __host__ __device__ PagedCache(const Attention& op, int shift)
      : data(static_cast<std::byte*>(op.cache)),
        heads(2 * op.shape.key_value_heads),
        row_bytes(op.shape.head_size * (op.shape.float8_cache ? 1 : 2)),
        page_shift(shift) {}

  __device__ int64_t row_of(int page, int head, int position) const {
    return int64_t{page} * (heads << page_shift) +
           ((head << page_shift) + (position & ((1 << page_shift) - 1)));
  }
  __device__ std::byte* at(int page, int head, int position) const {
    return data + row_of(page, head, position) * row_bytes;
  }

  // From a key to its value.
  __device__ int value_rows() const { return heads / 2 << page_shift; }
};

// What a product of a query and a cached key is multiplied by.
__device__ __forceinline__ float score_scale(const Attention& op) {
  return op.shape.float8_cache ? op.scale * op.key_scale : op.scale;
}

// What weights are relative to. A row that has seen no key yet would subtract infinity from itself.
__device__ __forceinline__ float reference_for(float largest) {
  return largest == -INFINITY ? 0.0F : largest;
}

// What a head's weighted sum of cached values is multiplied by. The weights are powers of two, of each score
// less `largest`.
__device__ __forceinline__ float output_scale(const Attention& op, int head, float largest,
                                              float weight_sum) {
  if (op.sinks != nullptr) weight_sum += power_of_two(fmaf(op.sinks[head], kLog2E, -largest));
  return (op.shape.float8_cache ? op.value_scale : 1.0F) / weight_sum;
}

}  // namespace katydid::cuda
