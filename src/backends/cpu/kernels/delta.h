#pragma once

#include <cmath>

#include "backends/cpu/kernels.h"
#include "backends/cpu/kernels/rows.h"
#include "backends/cpu/kernels/simd.h"

// The gated delta rule, a token at a time, which is the one order that no chunking can change. Lanes hold
// value channels. A matrix is a run of strips, each [key_size, its width], so that the second of a token's
// two passes over a strip finds it in the first-level cache.

namespace katydid::KATYDID_SIMD {

inline constexpr int32_t kStripVectors = 4;

// The convolution of one head's queries, keys or values.
class HeadFilter {
 public:
  HeadFilter(const GatedDelta& op, int32_t first_channel, int32_t size)
      : first_channel_(first_channel), size_(size), taps_(op.shape.taps) {
    for (int32_t i = 0; i < size; ++i) {
      for (int32_t tap = 0; tap < taps_; ++tap)
        weights_[tap][i] = op.filter[(first_channel + i) * taps_ + tap];
    }
  }

  // Returns the results' sum of squares.
  float apply(const DeltaToken* token, float* out) const {
    Floats squares{};
    for (int32_t i = 0; i < size_; i += kLanes) {
      Floats sum{};
      for (int32_t tap = 0; tap < taps_; ++tap) {
        sum = multiply_add(load(weights_[tap] + i),
                           load(token[tap + 1 - taps_].channels + first_channel_ + i), sum);
      }
      sum *= sigmoid(sum);
      store(out + i, sum);
      squares = multiply_add(sum, sum, squares);
    }
    return sum_of_lanes(squares);
  }

  void apply_with_length(const DeltaToken* token, float length, float* out) const {
    const float factor = length / sqrtf(apply(token, out) + 1e-6F);
    for (int32_t i = 0; i < size_; ++i) out[i] *= factor;
  }

 private:
  int32_t first_channel_;
  int32_t size_;
  int32_t taps_;
  float weights_[kMaxDeltaTaps][kMaxDeltaSize];
};

struct DeltaUpdate {
  float query[kMaxDeltaSize];
  float key[kMaxDeltaSize];
  float value[kMaxDeltaSize];
  float decay;
  float strength;
};

template <int32_t kVectors>
void advance_strip(const DeltaUpdate& update, int32_t key_size, int32_t column, float* matrix, float* y) {
  float* const strip = matrix + column * key_size;
  Floats change[kVectors] = {};
  for (int32_t i = 0; i < key_size; ++i) {
    for (int32_t j = 0; j < kVectors; ++j)
      add_product(change[j], broadcast(update.key[i]), load(strip + (i * kVectors + j) * kLanes));
  }
  const Floats decay = broadcast(update.decay);
  for (int32_t j = 0; j < kVectors; ++j)
    change[j] = multiply_add(change[j], -decay, load(update.value + column + j * kLanes)) * update.strength;
  Floats sums[kVectors] = {};
  for (int32_t i = 0; i < key_size; ++i) {
    const Floats key = broadcast(update.key[i]);
    const Floats query = broadcast(update.query[i]);
    for (int32_t j = 0; j < kVectors; ++j) {
      float* place = strip + (i * kVectors + j) * kLanes;
      const Floats element = multiply_add(key, change[j], decay * load(place));
      store(place, element);
      add_product(sums[j], query, element);
    }
  }
  for (int32_t j = 0; j < kVectors; ++j) store(y + column + j * kLanes, sums[j]);
}

inline void advance_matrix(const DeltaUpdate& update, const DeltaShape& shape, float* matrix, float* y) {
  int32_t column = 0;
  for (; column + kStripVectors * kLanes <= shape.value_size; column += kStripVectors * kLanes)
    advance_strip<kStripVectors>(update, shape.key_size, column, matrix, y);
  for (; column < shape.value_size; column += kLanes)
    advance_strip<1>(update, shape.key_size, column, matrix, y);
}

inline void run_delta(const DeltaTask& task) {
  const GatedDelta& op = *task.op;
  const DeltaShape& shape = op.shape;
  const int32_t key_channels = shape.key_heads * shape.key_size;
  const int32_t query_start = task.head / (shape.value_heads / shape.key_heads) * shape.key_size;
  const int32_t value_start = task.head * shape.value_size;
  const int32_t z_start = op.projected.columns - op.out.columns + value_start;
  const HeadFilter queries(op, query_start, shape.key_size);
  const HeadFilter keys(op, key_channels + query_start, shape.key_size);
  const HeadFilter values(op, 2 * key_channels + value_start, shape.value_size);

  alignas(kCacheLine) float tentative[kMaxDeltaSize * kMaxDeltaSize];
  float* matrix = task.matrix;
  for (int32_t index = 0; index < task.count; ++index) {
    if (index == task.settled) {
      std::memcpy(tentative, matrix, sizeof(float) * shape.key_size * shape.value_size);
      matrix = tentative;
    }
    const DeltaToken* token = task.tokens + index;
    DeltaUpdate update;
    queries.apply_with_length(token, 1 / sqrtf(static_cast<float>(shape.key_size)), update.query);
    keys.apply_with_length(token, 1, update.key);
    values.apply(token, update.value);
    const float rate = token->rates[shape.value_heads + task.head] + op.decay_bias[task.head];
    const float softplus = (rate > 0 ? rate : 0) + log1pf(expf(-fabsf(rate)));
    update.decay = exp_nonpositive(broadcast(-op.decay_rate[task.head] * softplus))[0];
    update.strength = sigmoid(broadcast(token->rates[task.head]))[0];
    float y[kMaxDeltaSize];
    advance_matrix(update, shape, matrix, y);
    if (index < task.kept) continue;

    normalise(y, shape.value_size, NormKind::kRootMeanSquare, op.norm_epsilon, op.norm_gain, nullptr, y);
    float* out = row_of(op.out, task.first_row + index - task.kept) + value_start;
    for (int32_t j = 0; j < shape.value_size; j += kLanes) {
      const Floats z = load(token->channels + z_start + j);
      store(out + j, load(y + j) * z * sigmoid(z));
    }
  }
}

}  // namespace katydid::KATYDID_SIMD
