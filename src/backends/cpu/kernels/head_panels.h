#pragma once

#include <algorithm>

#include "backends/cpu/kernels.h"
#include "backends/cpu/kernels/cache.h"
#include "backends/cpu/kernels/linear.h"
#include "backends/cpu/kernels/simd.h"

// What latent attention and its indexer share. All the heads of a token meet the same keys, so lanes hold
// different heads, a panel of them at a time, and keys are widened to FP32 a block at a time. Each sum is
// then one chain of multiply-adds, wherever its key falls in a block.

namespace katydid::KATYDID_SIMD {

inline constexpr int32_t kKeyBlock = 48;

// Element [row, step] is at data[row * row_stride + step * step_stride].
struct Factors {
  const float* data;
  int64_t row_stride;
  int64_t step_stride;
};

template <int32_t kRows>
[[gnu::noinline]] void add_panel_tile(Factors factors, const float* panel, int32_t steps, float* out) {
  Floats sums[kRows][2];
#pragma GCC unroll 24
  for (int32_t i = 0; i < 2 * kRows; ++i) sums[i / 2][i % 2] = load(out + i * kLanes);
  const float* column = factors.data;
  do {
    const Floats first = load(panel);
    const Floats second = load(panel + kLanes);
#pragma GCC unroll 12
    for (int32_t row = 0; row < kRows; ++row)
      add_products(sums[row], column[row * factors.row_stride], first, second);
    column += factors.step_stride;
    panel += kPanelWidth;
  } while (--steps > 0);
#pragma GCC unroll 24
  for (int32_t i = 0; i < 2 * kRows; ++i) store(out + i * kLanes, sums[i / 2][i % 2]);
}

// out [rows, kPanelWidth] += factors [rows, steps] * panel [steps, kPanelWidth]
inline void add_panel_product(Factors factors, int32_t rows, const float* panel, int32_t steps, float* out) {
  for (int32_t row = 0; row < rows; row += kMaxTileRows) {
    with_constant<kMaxTileRows>(std::min(kMaxTileRows, rows - row), [&]<int32_t kRows> {
      add_panel_tile<kRows>(factors, panel, steps, out + row * kPanelWidth);
    });
    factors.data += kMaxTileRows * factors.row_stride;
  }
}

// `count` is a multiple of 16.
inline void widen_float8s(const uint8_t* bits, int32_t count, float scale, float* out) {
  using Bytes = int8_t __attribute__((vector_size(kLanes)));
  for (int32_t i = 0; i < count; i += kLanes) {
    uint16_t halves[kLanes];
    store(halves, (__builtin_convertvector(load<Bytes>(bits + i), Halves) << 7) & 0xBF80);
    const Floats values = load_float16(halves) * kFloat8Shortfall;
    // FP8's NaN comes through as the next number after its largest.
    store(out + i, (magnitude(values) > 448 ? broadcast(__builtin_nanf("")) : values) * scale);
  }
}

inline void rotate_channels(const LatentToken& token, RotaryPairs pairs, float* channels) {
  const int32_t size = token.op->shape.rotary_size;
  const float* table = token.op->rotary_table + int64_t{token.position} * size;
  if (pairs == RotaryPairs::kHalves) return rotate(table, size / 2, channels, channels + size / 2);
  for (int32_t i = 0; i < size; i += 2) rotate(table + i, 1, channels + i, channels + i + 1);
}

}  // namespace katydid::KATYDID_SIMD
