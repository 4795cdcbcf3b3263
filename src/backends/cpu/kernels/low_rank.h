#pragma once

#include "backends/cpu/kernels.h"
#include "backends/cpu/kernels/linear.h"
#include "backends/cpu/kernels/simd.h"

// The two halves of AddLowRank, for one row.

namespace katydid::KATYDID_SIMD {

inline void shrink_row(const float* input, int32_t columns, const float* factors, int64_t stride,
                       int32_t rank, float* shrunk) {
  constexpr int32_t kTogether = 4;
  for (int32_t first = 0; first < rank; first += kTogether) {
    with_constant<kTogether>(rank - first, [&]<int32_t kCount>() {
      Floats sums[kCount] = {};
      for (int32_t i = 0; i < columns; i += kLanes) {
        const Floats values = load_up_to(input + i, columns - i);
        for (int32_t j = 0; j < kCount; ++j)
          sums[j] =
              multiply_add(values, load_up_to(factors + (first + j) * stride + i, columns - i), sums[j]);
      }
      for (int32_t j = 0; j < kCount; ++j) shrunk[first + j] = sum_of_lanes(sums[j]);
    });
  }
}

inline void expand_row(const float* shrunk, int32_t rank, const float* factors, int64_t stride,
                       int32_t columns, float* sums) {
  for (int32_t i = 0; i < columns; i += kLanes) {
    Floats change{};
    for (int32_t j = 0; j < rank; ++j)
      change = multiply_add(broadcast(shrunk[j]), load_up_to(factors + j * stride + i, columns - i), change);
    store_up_to(sums + i, load_up_to(sums + i, columns - i) + change, columns - i);
  }
}

inline void activate_row(Activation activation, const float* sums, const float* ups, int32_t columns,
                         float* out) {
  for (int32_t i = 0; i < columns; i += kLanes) {
    Floats result = activated(activation, load_up_to(sums + i, columns - i));
    if (ups != nullptr) result *= multiplier(activation, load_up_to(ups + i, columns - i));
    store_up_to(out + i, result, columns - i);
  }
}

}  // namespace katydid::KATYDID_SIMD
