#pragma once

#include <algorithm>

#include "backends/cpu/kernels.h"
#include "backends/cpu/kernels/rows.h"
#include "backends/cpu/kernels/simd.h"

// The cache is FP16 or FP8, in a run of tiles, each holding one key-value head for 16 places, or for a page
// if pages are smaller. Its keys come first, as [head_size, places], so that a vector of scores needs no sum
// across lanes. Its values follow, as [places, head_size].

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
        float8_(op.shape.float8_cache),
        place_bytes_(int64_t{float8_ ? 2 : 4} * op.shape.key_value_heads * head_size_),
        start_(static_cast<uint8_t*>(op.cache) + int64_t{float8_ ? 2 : 4} * head * places_ * head_size_) {}

  bool float8() const { return float8_; }
  // Also the distance from one channel of a key to the next.
  int32_t tile_places() const { return places_; }

  template <typename Element>
  Element* tile(int32_t position) const {
    const int64_t place = (int64_t{pages_[position >> page_shift_]} << page_shift_) +
                          (position & ((1 << page_shift_) - places_));
    return reinterpret_cast<Element*>(start_ + place * place_bytes_);
  }
  // In elements, from the start of the position's tile.
  int32_t key_offset(int32_t position) const { return position & (places_ - 1); }
  int32_t value_offset(int32_t position) const { return (places_ + key_offset(position)) * head_size_; }

 private:
  const int32_t* pages_;
  int32_t page_shift_;
  int32_t places_;
  int32_t head_size_;
  bool float8_;
  int64_t place_bytes_;
  uint8_t* start_;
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

// The bits of narrow_to_float8, in each lane.
inline Words float8_bits(Floats values) {
  const Floats size = magnitude(values);
  const Words rebiased = bits_as<Words>(size) - (120U << 23);
  const Words normal = (rebiased + 0x7FFFF + ((rebiased >> 20) & 1)) >> 20;
  // The last place of 2^14 is FP8's smallest step, so the sum rounds a subnormal and holds it in its low
  // bits.
  const Words subnormal = bits_as<Words>(size + 0x1p14F) & 0xF;
  const Words finite = size >= 448 ? Words{} + 0x7E : size < 0x1p-6F ? subnormal : normal;
  return bits_as<Words>(size) > 0x7F800000 ? Words{} + 0x7F
                                           : finite | ((bits_as<Words>(values) >> 24) & 0x80);
}

// `size` is a multiple of 16.
inline void store_head(const float* head, int32_t size, float scale, uint8_t* out, int32_t stride) {
  const float reciprocal = 1 / scale;
  uint32_t narrowed[kMaxHeadSize];
  for (int32_t i = 0; i < size; i += kLanes) store(narrowed + i, float8_bits(load(head + i) * reciprocal));
  for (int32_t i = 0; i < size; ++i) out[i * stride] = static_cast<uint8_t>(narrowed[i]);
}

// To FP16 that is kFloat8Shortfall times too small. `count` is a multiple of 32.
inline void widen_float8_tile(const uint8_t* bits, int32_t count, uint16_t* out) {
  using Bytes = int8_t __attribute__((vector_size(2 * kLanes)));
  using Pairs = uint16_t __attribute__((vector_size(4 * kLanes)));
  for (int32_t i = 0; i < count; i += 2 * kLanes) {
    const Pairs moved =
        (bits_as<Pairs>(__builtin_convertvector(load<Bytes>(bits + i), Shorts)) << 7) & 0xBF80;
    // Only NaN's seven ones carry into the top of the exponent, which keeps it NaN.
    store(out + i, moved | ((moved + 0x80) & 0x4000));
  }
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
    const float* value = head + shape.key_value_heads * shape.head_size;
    if (shape.float8_cache) {
      auto* tile = cache.tile<uint8_t>(position);
      store_head(head, shape.head_size, op.key_scale, tile + cache.key_offset(position), cache.tile_places());
      store_head(value, shape.head_size, op.value_scale, tile + cache.value_offset(position), 1);
    } else {
      auto* tile = cache.tile<uint16_t>(position);
      store_head(head, shape.head_size, tile + cache.key_offset(position), cache.tile_places());
      store_head(value, shape.head_size, tile + cache.value_offset(position), 1);
    }
  }
}

}  // namespace katydid::KATYDID_SIMD
