#pragma once

#include <cstddef>
#include <cstdint>
#include <numeric>

#include "ops/ops.h"

namespace katydid::cuda {

// One layer's keys and values. Distances are in bytes, and all are multiples of 16.
struct PagedCache {
  std::byte* data = nullptr;  // the first key
  int64_t value_offset = 0;   // from a key to its value
  int32_t page_stride = 0;
  int32_t head_stride = 0;
  int32_t token_stride = 0;
  int32_t row_bytes = 0;  // of one head of one token
  int32_t page_shift = 0;

  // The backend's own layout is [page][head][token in page][channel], with the value heads after the key
  // heads. A head's share of a page is then one piece of memory.
  static PagedCache of(const Attention& op, int32_t page_shift) {
    const int32_t row_bytes = op.shape.head_size * (op.shape.float8_cache ? 1 : 2);
    const int32_t key_bytes = op.shape.key_value_heads * row_bytes << page_shift;
    return {.data = static_cast<std::byte*>(op.cache),
            .value_offset = key_bytes,
            .page_stride = 2 * key_bytes,
            .head_stride = row_bytes << page_shift,
            .token_stride = row_bytes,
            .row_bytes = row_bytes,
            .page_shift = page_shift};
  }

  int32_t common_stride() const { return std::gcd(std::gcd(page_stride, head_stride), token_stride); }

  KATYDID_SHARED int32_t in_page(int32_t position) const { return position & ((1 << page_shift) - 1); }

  KATYDID_SHARED std::byte* at(int32_t page, int32_t head, int32_t position) const {
    return data + int64_t{page} * page_stride + (head * head_stride + in_page(position) * token_stride);
  }
};

}  // namespace katydid::cuda
