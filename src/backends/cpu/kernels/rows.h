#pragma once

#include <algorithm>
#include <cmath>

#include "backends/cpu/kernels.h"
#include "backends/cpu/kernels/simd.h"

// Kernels that sweep one row: conversion, norms, and the passes of sampling.

namespace katydid::KATYDID_SIMD {

inline void narrow(const float* values, int32_t count, DType type, uint16_t* out) {
  if (type == DType::kFloat16) {
    for (int32_t i = 0; i < count; i += kLanes) store_float16(out + i, load(values + i));
  } else {
    for (int32_t i = 0; i < count; ++i) out[i] = narrow_to_bfloat16(values[i]);
  }
}

inline Floats load_or(const float* values, int32_t count, float filler) {
  if (count >= kLanes) return load(values);
  return lane_numbers() < count ? load_up_to(values, count) : broadcast(filler);
}

inline float inverse_deviation(const float* input, int32_t count, float mean, float epsilon) {
  Floats squares{};
  for (int32_t i = 0; i < count; i += kLanes) {
    const Floats centred = load_or(input + i, count - i, mean) - mean;
    squares = multiply_add(centred, centred, squares);
  }
  return 1 / sqrtf(sum_of_lanes(squares) / static_cast<float>(count) + epsilon);
}

// `out` may be `input`.
inline void normalise(const float* input, int32_t count, NormKind kind, float epsilon, const float* gain,
                      const float* bias, float* out) {
  float mean = 0;
  if (kind == NormKind::kLayer) {
    Floats sums{};
    for (int32_t i = 0; i < count; i += kLanes) sums += load_up_to(input + i, count - i);
    mean = sum_of_lanes(sums) / static_cast<float>(count);
  }
  const float scale = inverse_deviation(input, count, mean, epsilon);
  for (int32_t i = 0; i < count; i += kLanes) {
    Floats result = (load_up_to(input + i, count - i) - mean) * scale * load_up_to(gain + i, count - i);
    if (bias != nullptr) result += load_up_to(bias + i, count - i);
    store_up_to(out + i, result, count - i);
  }
}

inline float* row_of(const Tensor& tensor, int32_t row) {
  return static_cast<float*>(tensor.data) + int64_t{row} * tensor.columns;
}

inline void add_norm(const AddNorm& op, int32_t row) {
  const int32_t count = op.residual.columns;
  float* residual = row_of(op.residual, row);
  if (op.pending.data != nullptr) {
    const float* pending = row_of(op.pending, row);
    if (const float* gain = op.pending_gain) {
      const float scale = inverse_deviation(pending, count, 0, op.epsilon);
      for (int32_t i = 0; i < count; i += kLanes) {
        const Floats sum = multiply_add(load_up_to(pending + i, count - i) * scale,
                                        load_up_to(gain + i, count - i), load_up_to(residual + i, count - i));
        store_up_to(residual + i, sum, count - i);
      }
    } else {
      for (int32_t i = 0; i < count; ++i) residual[i] += pending[i];
    }
  }
  normalise(residual, count, op.kind, op.epsilon, op.gain, op.bias, row_of(op.out, row));
}

inline void add_scaled(const float* values, int32_t count, float factor, float* sums) {
  for (int32_t i = 0; i < count; i += kLanes) {
    const Floats sum =
        multiply_add(load_up_to(values + i, count - i), broadcast(factor), load_up_to(sums + i, count - i));
    store_up_to(sums + i, sum, count - i);
  }
}

inline float largest(const float* values, int32_t count) {
  Floats best = broadcast(-INFINITY);
  Integers broken{};
  for (int32_t i = 0; i < count; i += kLanes) {
    const Floats vector = load_or(values + i, count - i, -INFINITY);
    best = maximum(vector, best);
    broken |= bits_as<Integers>(magnitude(vector)) > 0x7F800000;
  }
  return largest_lane(broken ? broadcast(1) : Floats{}) > 0 ? NAN : largest_lane(best);
}

inline int32_t select_at_least(const float* values, int32_t count, float floor, int32_t* indices) {
  constexpr int32_t kBlock = 32;
  int32_t selected = 0;
  for (int32_t start = 0; start < count; start += kBlock) {
    if (start + kBlock <= count) {
      Floats best = load(values + start);
      for (int32_t i = kLanes; i < kBlock; i += kLanes) best = maximum(load(values + start + i), best);
      if (largest_lane(best) < floor) continue;
    }
    for (int32_t i = start; i < std::min(start + kBlock, count); ++i) {
      indices[selected] = i;
      selected += values[i] >= floor ? 1 : 0;
    }
  }
  return selected;
}

inline double exponentiate(const float* values, int32_t count, float largest, float temperature, float* out) {
  // Summed in blocks, or the long tail of a vocabulary would vanish beside its likeliest token.
  constexpr int32_t kBlock = 16 * kLanes;
  double total = 0;
  for (int32_t start = 0; start < count; start += kBlock) {
    Floats sums{};
    for (int32_t i = start; i < std::min(start + kBlock, count); i += kLanes) {
      const Floats mass =
          exp_nonpositive((load_or(values + i, count - i, -INFINITY) - largest) / temperature);
      store_up_to(out + i, mass, count - i);
      sums += mass;
    }
    total += sum_of_lanes(sums);
  }
  return total;
}

}  // namespace katydid::KATYDID_SIMD
