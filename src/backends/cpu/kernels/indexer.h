#pragma once

#include <algorithm>
#include <cmath>

#include "backends/cpu/kernels.h"
#include "backends/cpu/kernels/head_panels.h"
#include "backends/cpu/kernels/rows.h"
#include "ops/host/float8.h"

namespace katydid::KATYDID_SIMD {

// The rotation, and step 3 of the indexer. Returns the scale.
inline float finish_index_vector(const LatentToken& token, float* values, uint8_t* bits) {
  const int32_t size = token.op->shape.index_size;
  rotate_channels(token, token.op->indexer.pairs, values);
  for (int32_t span = 1; span < size; span *= 2) {
    for (int32_t start = 0; start < size; start += 2 * span) {
      for (int32_t i = start; i < start + span; ++i) {
        const float difference = values[i] - values[i + span];
        values[i] += values[i + span];
        values[i + span] = difference;
      }
    }
  }
  const float factor = 1 / sqrtf(static_cast<float>(size));
  for (int32_t i = 0; i < size; ++i) values[i] *= factor;
  return quantize_index_vector(values, size, bits);
}

struct IndexKey {
  uint8_t* bits;
  float* scale;
};

inline IndexKey index_key_at(const LatentToken& token, int32_t position) {
  const LatentShape& shape = token.op->shape;
  const int64_t page_size = token.page_size;
  const int64_t place = position & (page_size - 1);
  uint8_t* page = static_cast<uint8_t*>(token.op->indexer.cache) +
                  token.pages[position / token.page_size] * page_size * shape.index_bytes_per_token();
  return {page + place * shape.index_size,
          reinterpret_cast<float*>(page + page_size * shape.index_size) + place};
}

inline void cache_index_key(const LatentToken& token, const float* projection) {
  const Indexer& indexer = token.op->indexer;
  float values[kMaxIndexSize];
  normalise(projection, token.op->shape.index_size, NormKind::kLayer, indexer.norm_epsilon, indexer.key_gain,
            indexer.key_bias, values);
  const IndexKey key = index_key_at(token, token.position);
  *key.scale = finish_index_vector(token, values, key.bits);
}

inline void make_index_panels(const LatentToken& token, float* heads, const float* weights, float* panels) {
  const int32_t size = token.op->shape.index_size;
  const int32_t count = token.op->shape.index_heads;
  const float factor = 1 / sqrtf(static_cast<float>(size * count));
  std::memset(panels, 0, sizeof(float) * round_up(count, kPanelWidth) * (size + 1));
  for (int32_t head = 0; head < count; ++head, heads += size) {
    float* lane = panels + head / kPanelWidth * kPanelWidth * (size + 1) + head % kPanelWidth;
    uint8_t bits[kMaxIndexSize];
    lane[size * kPanelWidth] = finish_index_vector(token, heads, bits) * weights[head] * factor;
    widen_float8s(bits, size, 1, heads);
    for (int32_t i = 0; i < size; ++i) lane[i * kPanelWidth] = heads[i];
  }
}

inline void score_index_keys(const LatentToken& token, const float* panels, int32_t begin, int32_t end,
                             float* scores) {
  const int32_t size = token.op->shape.index_size;
  alignas(kCacheLine) float keys[kKeyBlock * kMaxIndexSize];
  alignas(kCacheLine) float products[kKeyBlock * kPanelWidth];
  for (int32_t start = begin; start < end; start += kKeyBlock) {
    const int32_t count = std::min(kKeyBlock, end - start);
    Floats sums[kKeyBlock];
    for (int32_t i = 0; i < count; ++i) {
      const IndexKey key = index_key_at(token, start + i);
      widen_float8s(key.bits, size, 1, keys + i * size);
      scores[start + i] = *key.scale;
      sums[i] = Floats{};
    }
    for (int32_t head = 0; head < token.op->shape.index_heads; head += kPanelWidth) {
      const float* panel = panels + head * (size + 1);
      std::memset(products, 0, sizeof products);
      add_panel_product({keys, size, 1}, count, panel, size, products);
      for (int32_t i = 0; i < 2 * count; ++i) {
        const Floats product = load(products + i * kLanes);
        const Floats weights = load(panel + size * kPanelWidth + i % 2 * kLanes);
        sums[i / 2] = multiply_add(product < 0 ? Floats{} : product, weights, sums[i / 2]);
      }
    }
    for (int32_t i = 0; i < count; ++i) scores[start + i] *= sum_of_lanes(sums[i]);
  }
}

}  // namespace katydid::KATYDID_SIMD
