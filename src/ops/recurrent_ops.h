#pragma once

#include <cstddef>
#include <cstdint>

#include "base/arithmetic.h"
#include "base/tensor.h"

// Layers that keep a state of fixed size in place of a cache. The conventions of ops/ops.h apply.

namespace katydid {

struct DeltaShape {
  int32_t key_heads = 0;
  int32_t value_heads = 0;  // a multiple of key_heads
  int32_t key_size = 0;     // both sizes are multiples of 16, and at most 128
  int32_t value_size = 0;
  int32_t taps = 0;  // of the convolution: 2 to 4

  // Those that are convolved: queries, keys and values.
  KATYDID_SHARED int32_t channels() const { return 2 * key_heads * key_size + value_heads * value_size; }

  // A state has FP32's precision, in a layout that is the backend's secret. Besides a matrix for each head
  // and the convolution's history, there is room for twice the inputs of `draft_tokens` tentative tokens.
  KATYDID_SHARED size_t state_bytes(int32_t draft_tokens) const {
    const size_t floats = size_t{1} * value_heads * key_size * value_size +
                          size_t{2} * (taps - 1 + draft_tokens) * (channels() + 2 * value_heads);
    return round_up(floats * sizeof(float), 256);
  }
  bool operator==(const DeltaShape&) const = default;
};

// Linear attention by the gated delta rule, for every sequence of the batch. For each token in turn:
// 1. Each of the first shape.channels() channels becomes silu(sum over i of filter[i] * x[i]), where x is
//    that channel in the last `taps` tokens, oldest first, and zero before the sequence's start.
// 2. Each query and key head is divided by sqrt(its sum of squares + 1e-6), and a query also by
//    sqrt(key_size). Value head h uses query and key head h / (value_heads / key_heads).
// 3. Each value head has a matrix S, [key_size, value_size], which starts as zero. With its rates b and a:
//      S *= exp(-decay_rate * softplus(a + decay_bias));  S += k * (sigmoid(b) * (v - S^T k))^T;  y = S^T q
// 4. out = y / sqrt(mean(y^2) + norm_epsilon) * norm_gain * silu(z), for each head.
// BatchSequence says which state a sequence starts from, and where it leaves its own.
struct GatedDelta {
  Tensor projected;  // [token_rows, channels + value_heads * value_size]: q, k, v, then z; may be overwritten
  Tensor rates;      // [token_rows, 2 * value_heads], FP32: every head's b, then every head's a
  DeltaShape shape;
  const float* filter = nullptr;      // [channels, taps]
  const float* decay_rate = nullptr;  // [value_heads], positive
  const float* decay_bias = nullptr;  // [value_heads]
  const float* norm_gain = nullptr;   // [value_size]
  float norm_epsilon = 0;
  void* states = nullptr;  // end to end, each of shape.state_bytes(Capacity::draft_tokens)
  Tensor out;              // [token_rows, value_heads * value_size]
};

}  // namespace katydid
