#pragma once

#include "backends/cuda/primitives.cuh"

namespace katydid::cuda {

// One layer's keys and values, as [page][head][token in page][channel] with the value heads after the key
// heads. A head's share of a page is one piece of memory.
struct PagedCache {
  BFloat16* data;
  int heads;  // key and value heads together
  int head_size;
  int page_shift;

  __device__ PagedCache(const Attention& op, int shift)
      : data(static_cast<BFloat16*>(op.cache)),
        heads(2 * op.shape.key_value_heads),
        head_size(op.shape.head_size),
        page_shift(shift) {}

  __device__ BFloat16* at(int page, int head, int position) const {
    const int in_page = ((head << page_shift) + (position & ((1 << page_shift) - 1))) * head_size;
    return data + int64_t{page} * ((heads * head_size) << page_shift) + in_page;
  }

  // From a key to its value.
  __device__ int value_offset() const { return (heads / 2 * head_size) << page_shift; }
};

}  // namespace katydid::cuda
