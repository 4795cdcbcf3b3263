#pragma once

#include <algorithm>

#include "backends/cpu/kernels.h"
#include "backends/cpu/kernels/rows.h"
#include "backends/cpu/kernels/simd.h"

// The cache is FP16, in a run of tiles, each holding one key-value head for 16 places, or for a page if pages
// are smaller. Its keys come first, as [head_size, places], so that a vector of scores needs no sum across
// lanes. Its values follow, as [places, head_size].

namespace katydid::KATYDID_SIMD {

inline constexpr int32_t kTilePlaces = 16;

// Finds the keys and values of one head of one sequence.
class CacheView {
 public:
  CacheView(const Attention& op, const int32_t* pages, int32_t page_size, int32_t head)
      : pages_(pages),
        page_shift_(__builtin_ctz(page_size)),
        places_(page_size < kTilePlaces ? page_size : kTilePlaces),
        head_size_(op.shape.head_size),
        place_elements_(2 * int64_t{op.shape.key_value_heads} * head_size_),
        start_(static_cast<uint16_t*>(op.cache) + 2 * int64_t{head} * places_ * head_size_) {}

  // Also the distance from one channel of a key to the next.
  int32_t tile_places() const { return places_; }

  uint16_t* tile(int32_t position) const {
    const int64_t place = (int64_t{pages_[position >> page_shift_]} << page_shift_) +
                          (position & ((1 << page_shift_) - places_));
    return start_ + place * place_elements_;
  }
  uint16_t* key(int32_t position) const { return tile(position) + (position & (places_ - 1)); }
  uint16_t* value(int32_t position) const {
    return tile(position) + (places_ + (position & (places_ - 1))) * head_size_;
  }

 private:
  const int32_t* pages_;
  int32_t page_shift_;
  int32_t places_;
  int32_t head_size_;
  int64_t place_elements_;
  uint16_t* start_;
};

inline constexpr int32_t kMaxHeadSize = 256;

inline void rotate(const float* __restrict table, int32_t half, float* __restrict first,
                   float* __restrict second) {
  for (int32_t i = 0; i < half; ++i) {
    const float cosine = table[2 * i];
    const float sine = table[2 * i + 1];
    const float rotated = first[i] * cosine - second[i] * sine;
    second[i] = second[i] * cosine + first[i] * sine;
    first[i] = rotated;
  }
}

// Saturates, since one infinite key or value would make NaN of every later token.
inline void store_head(const float* head, int32_t size, uint16_t* out, int32_t stride) {
  const Floats limit = broadcast(65504);
  uint16_t narrowed[kMaxHeadSize];
  for (int32_t i = 0; i < size; i += kLanes) {
    const Floats values = load_up_to(head + i, size - i);
    store_float16(narrowed + i, values > limit ? limit : values < -limit ? -limit : values);
  }
  for (int32_t i = 0; i < size; ++i) out[i * stride] = narrowed[i];
}

inline void cache_token(const Attention& op, int32_t row, int32_t position, const int32_t* pages,
                        int32_t page_size) {
  const AttentionShape shape = op.shape;
  const int32_t half = op.rotary_size / 2;
  float* head = row_of(op.qkv, row);
  for (int32_t index = 0; index < shape.query_heads + shape.key_value_heads;
       ++index, head += shape.head_size) {
    const bool is_query = index < shape.query_heads;
    if (const float* gain = is_query ? op.query_gain : op.key_gain) {
      normalise(head, shape.head_size, NormKind::kRootMeanSquare, op.norm_epsilon, gain, nullptr, head);
    }
    rotate(op.rotary_table + int64_t{position} * op.rotary_size, half, head, head + half);
    if (is_query) continue;
    const CacheView cache(op, pages, page_size, index - shape.query_heads);
    store_head(head, shape.head_size, cache.key(position), cache.tile_places());
    store_head(head + shape.key_value_heads * shape.head_size, shape.head_size, cache.value(position), 1);
  }
}

}  // namespace katydid::KATYDID_SIMD
