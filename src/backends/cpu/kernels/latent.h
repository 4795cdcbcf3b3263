#pragma once

#include <algorithm>
#include <cfloat>

#include "backends/cpu/kernels.h"
#include "backends/cpu/kernels/cache.h"
#include "backends/cpu/kernels/head_panels.h"
#include "backends/cpu/kernels/rows.h"
#include "ops/host/float8.h"
#include "ops/host/host_backend.h"

// The latent cache, whose 16-bit form is FP16, and attention over it.

namespace katydid::KATYDID_SIMD {

inline constexpr int32_t kMaxEntrySize = kMaxLatentRank + kMaxLatentRotarySize;

inline uint8_t* latent_slot(const LatentAttention& op, int64_t slot) {
  return static_cast<uint8_t*>(op.cache) + slot * op.shape.cache_bytes_per_token();
}

inline void cache_latent(const LatentToken& token) {
  const LatentAttention& op = *token.op;
  const int32_t rank = op.shape.rank;
  const int32_t size = rank + op.shape.rotary_size;
  float entry[kMaxEntrySize];
  std::memcpy(entry, row_of(op.projected, token.row + 1) - size, sizeof(float) * size);
  normalise(entry, rank, NormKind::kRootMeanSquare, op.norm_epsilon, op.latent_gain, nullptr, entry);
  rotate_channels(token, op.pairs, entry + rank);

  uint8_t* slot = latent_slot(op, slot_at(token.pages, token.page_size, token.position));
  if (!op.shape.float8_cache) {
    for (int32_t i = 0; i < size; i += kMaxHeadSize) {
      store_head(entry + i, std::min(kMaxHeadSize, size - i), reinterpret_cast<uint16_t*>(slot) + i, 1);
    }
    return;
  }
  auto* scales = reinterpret_cast<float*>(slot + rank);
  for (int32_t i = 0; i < rank; i += kScaleBlock)
    *scales++ = quantize_block(entry + i, kScaleBlock, slot + i);
  narrow(entry + rank, op.shape.rotary_size, DType::kBFloat16, reinterpret_cast<uint16_t*>(scales));
}

inline void widen_entry(const LatentShape& shape, const uint8_t* slot, float* entry) {
  if (!shape.float8_cache) {
    for (int32_t i = 0; i < shape.rank + shape.rotary_size; i += kLanes) {
      store(entry + i, load_float16(reinterpret_cast<const uint16_t*>(slot) + i));
    }
    return;
  }
  const auto* scales = reinterpret_cast<const float*>(slot + shape.rank);
  for (int32_t i = 0; i < shape.rank; i += kScaleBlock)
    widen_float8s(slot + i, kScaleBlock, *scales++, entry + i);
  const auto* key = reinterpret_cast<const uint16_t*>(scales);
  for (int32_t i = 0; i < shape.rotary_size; ++i) entry[shape.rank + i] = widen_bfloat16(key[i]);
}

// Writes the task's queries as a panel, times the softmax's scale.
inline void make_query_panel(const LatentTask& task, float* panel) {
  const LatentAttention& op = *task.token.op;
  const int32_t rank = op.shape.rank;
  const int32_t rotary_size = op.shape.rotary_size;
  if (task.heads < kPanelWidth) std::memset(panel, 0, sizeof(float) * (rank + rotary_size) * kPanelWidth);
  for (int64_t head = 0; head < task.heads; ++head) {
    float query[kMaxEntrySize];
    std::memcpy(query, task.latents + head * task.latent_stride, sizeof(float) * rank);
    std::memcpy(query + rank, task.rotary + head * task.rotary_stride, sizeof(float) * rotary_size);
    rotate_channels(task.token, op.pairs, query + rank);
    for (int32_t i = 0; i < rank + rotary_size; ++i) panel[i * kPanelWidth + head] = query[i] * op.scale;
  }
}

// Turns a block's scores into weights for one vector of heads, and brings what they have gathered so far to
// the new largest score.
inline void weigh_block(float* scores, int32_t count, int32_t rank, float* partial) {
  float* largest_place = partial + rank * kPanelWidth;
  float* total_place = largest_place + kPanelWidth;
  Floats largest = load(largest_place);
  for (int32_t i = 0; i < count; ++i) largest = maximum(load(scores + i * kPanelWidth), largest);
  const Floats decay = exp_nonpositive(load(largest_place) - largest);
  Floats total = load(total_place) * decay;
  for (int32_t i = 0; i < count; ++i) {
    const Floats weights = exp_nonpositive(load(scores + i * kPanelWidth) - largest);
    store(scores + i * kPanelWidth, weights);
    total += weights;
  }
  for (int32_t i = 0; i < rank; ++i)
    store(partial + i * kPanelWidth, load(partial + i * kPanelWidth) * decay);
  store(largest_place, largest);
  store(total_place, total);
}

inline void attend_latent(const LatentTask& task, int32_t begin, int32_t end, float* partial) {
  const LatentToken& token = task.token;
  const LatentShape& shape = token.op->shape;
  const int32_t size = shape.rank + shape.rotary_size;
  alignas(kCacheLine) float queries[kMaxEntrySize * kPanelWidth];
  alignas(kCacheLine) float entries[kKeyBlock * kMaxEntrySize];
  alignas(kCacheLine) float scores[kKeyBlock * kPanelWidth];
  make_query_panel(task, queries);
  std::memset(partial, 0, sizeof(float) * (shape.rank + kLatentPartialExtra) * kPanelWidth);
  for (int32_t lane = 0; lane < kPanelWidth; ++lane) partial[shape.rank * kPanelWidth + lane] = -FLT_MAX;

  for (int32_t start = begin; start < end; start += kKeyBlock) {
    const int32_t count = std::min(kKeyBlock, end - start);
    for (int32_t i = 0; i < count; ++i) {
      const int32_t slot = task.selection != nullptr ? task.selection[start + i]
                                                     : slot_at(token.pages, token.page_size, start + i);
      widen_entry(shape, latent_slot(*token.op, slot), entries + i * size);
    }
    std::memset(scores, 0, sizeof scores);
    add_panel_product({entries, size, 1}, count, queries, size, scores);
    for (int32_t lane = 0; lane < kPanelWidth; lane += kLanes) {
      weigh_block(scores + lane, count, shape.rank, partial + lane);
    }
    add_panel_product({entries, 1, size}, shape.rank, scores, count, partial);
  }
}

inline void merge_latent(const LatentTask& task, const float* partials, int32_t count) {
  const int32_t rank = task.token.op->shape.rank;
  for (int32_t first = 0; first < task.heads; first += kLanes) {
    const auto at = [&](int64_t segment, int32_t row) {
      return load(partials + (segment * (rank + kLatentPartialExtra) + row) * kPanelWidth + first);
    };
    Floats largest = at(0, rank);
    for (int32_t segment = 1; segment < count; ++segment) largest = maximum(at(segment, rank), largest);
    Floats factors[kMaxLatentSegments];
    for (int32_t segment = 0; segment < count; ++segment) {
      factors[segment] = exp_nonpositive(at(segment, rank) - largest);
    }
    const auto merged = [&](int32_t row) {
      Floats sum{};
      for (int32_t segment = 0; segment < count; ++segment) {
        sum = multiply_add(at(segment, row), factors[segment], sum);
      }
      return sum;
    };
    const Floats total = merged(rank + 1);
    const int32_t lanes = std::min(kLanes, task.heads - first);
    for (int32_t i = 0; i < rank; ++i) {
      const Floats result = merged(i) / total;
      for (int32_t lane = 0; lane < lanes; ++lane) {
        task.latents[(first + lane) * task.latent_stride + i] = result[lane];
      }
    }
  }
}

}  // namespace katydid::KATYDID_SIMD
