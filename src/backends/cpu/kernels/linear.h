#pragma once

#include <algorithm>

#include "backends/cpu/kernels.h"
#include "backends/cpu/kernels/simd.h"

// Lanes hold different outputs, so each output is one chain of multiply-adds over the input channels in
// order, however the work is tiled. That is what makes a row's result independent of its batch.

namespace katydid::KATYDID_SIMD {

inline constexpr int32_t kPanelWidth = 2 * kLanes;
inline constexpr int32_t kSumsStride = kMaxTaskPanels * kPanelWidth;

// A weight format turns one input channel of a panel into two vectors.
struct BFloat16Format {
  static void widen(const uint16_t* channel, Floats& first, Floats& second) {
    const auto pairs = load<Words>(channel);
    first = widen_low(pairs);
    second = widen_high(pairs);
  }
};

struct Float16Format {
  static void widen(const uint16_t* channel, Floats& first, Floats& second) {
    first = load_float16(channel);
    second = load_float16(channel + kLanes);
  }
};

inline void tile_input(const float* input, int32_t rows, int32_t columns, float* tile) {
  constexpr size_t kStepBytes = kDepthStep * sizeof(float);
  const int32_t whole = columns / kDepthStep * kDepthStep;
  for (int64_t row = 0; row < rows; ++row, input += columns) {
    float* out = tile + row * kDepthStep;
    for (int32_t column = 0; column < whole; column += kDepthStep, out += int64_t{rows} * kDepthStep) {
      std::memcpy(out, input + column, kStepBytes);
    }
    if (whole == columns) continue;
    std::memset(out, 0, kStepBytes);
    std::memcpy(out, input + whole, (columns - whole) * sizeof(float));
  }
}

// One pass over a stretch of depth.
struct TilePass {
  const float* tile;
  const uint16_t* weights;
  int64_t panel_stride;
  int32_t depth;
  float* sums;  // rows are kSumsStride apart
  bool resume;  // from `sums`, rather than from zero
  // What to fetch meanwhile, and how far to move on for each cache line of weights used.
  const char* ahead;
  int64_t ahead_step;
};

template <typename Format, int32_t kRows, int32_t kPanels>
[[gnu::noinline]] void multiply_tile(const TilePass& pass) {
  constexpr int32_t kVectors = 2 * kPanels;
  constexpr int32_t kChannelsPerLine = kCacheLine / (2 * kPanelWidth);
  Floats sums[kRows][kVectors];
#pragma GCC unroll 24
  for (int32_t i = 0; i < kRows * kVectors; ++i) {
    const float* saved = pass.sums + i / kVectors * kSumsStride + i % kVectors * kLanes;
    sums[i / kVectors][i % kVectors] = pass.resume ? load(saved) : Floats{};
  }
  const float* tile = pass.tile;
  const uint16_t* weights = pass.weights;
  const char* ahead = pass.ahead;
  for (int32_t done = 0; done < pass.depth; done += kDepthStep, tile += kRows * kDepthStep) {
#pragma GCC unroll 8
    for (int32_t channel = 0; channel < kDepthStep; ++channel, weights += kPanelWidth) {
      const bool new_line = channel % kChannelsPerLine == 0;
      for (int32_t panel = 0; panel < kPanels; ++panel) {
        if (new_line) __builtin_prefetch(ahead + panel * pass.panel_stride * 2);
        Floats first;
        Floats second;
        Format::widen(weights + panel * pass.panel_stride, first, second);
#pragma GCC unroll 12
        for (int32_t row = 0; row < kRows; ++row) {
          const Floats input = broadcast(tile[row * kDepthStep + channel]);
          add_product(sums[row][2 * panel], input, first);
          add_product(sums[row][2 * panel + 1], input, second);
        }
      }
      if (new_line) ahead += pass.ahead_step;
    }
  }
  float* const out = pass.sums;
#pragma GCC unroll 24
  for (int32_t i = 0; i < kRows * kVectors; ++i) {
    store(out + i / kVectors * kSumsStride + i % kVectors * kLanes, sums[i / kVectors][i % kVectors]);
  }
}

// One or two rows use each weight once, as it arrives from memory. Two panels at a time give them enough
// independent sums to keep up with it.
template <typename Format>
void stream_panels(const LinearTask& task, float* sums) {
  constexpr int32_t kBytesAhead = 1024;
  const int64_t stride = int64_t{task.panels.depth} * kPanelWidth;
  for (int32_t panel = 0; panel < task.panel_count; panel += 2) {
    const uint16_t* weights = task.panels.data + (task.first_panel + panel) * stride;
    const TilePass pass{.tile = task.tiles,
                        .weights = weights,
                        .panel_stride = stride,
                        .depth = task.panels.depth,
                        .sums = sums + panel * kPanelWidth,
                        .resume = false,
                        .ahead = reinterpret_cast<const char*>(weights) + kBytesAhead,
                        .ahead_step = kCacheLine};
    with_constant<2>(task.rows, [&]<int32_t kRows> { multiply_tile<Format, kRows, 2>(pass); });
  }
}

// More rows go through a panel in pieces that stay in the first-level cache while every tile passes over
// them, each tile fetching its share of the next piece. The inputs for a stretch of depth stay in the second
// level.
template <typename Format>
void reuse_panels(const LinearTask& task, float* sums) {
  constexpr int32_t kMaxPieceDepth = kLanes == 16 ? 384 : 576;
  const int32_t depth = task.panels.depth;
  const int32_t piece_depth = round_up(divide_up(depth, divide_up(depth, kMaxPieceDepth)), kDepthStep);
  const int64_t stride = int64_t{depth} * kPanelWidth;
  const uint16_t* panels = task.panels.data + task.first_panel * stride;
  const int32_t ahead_step = divide_up(kCacheLine, divide_up(task.rows, task.tile_rows));
  for (int64_t start = 0; start < depth; start += piece_depth) {
    for (int32_t panel = 0; panel < task.panel_count; ++panel) {
      const uint16_t* weights = panels + panel * stride + start * kPanelWidth;
      const uint16_t* next = weights + stride;
      if (panel + 1 == task.panel_count) {
        next = start + piece_depth < depth ? panels + (start + piece_depth) * kPanelWidth : weights;
      }
      TilePass pass{.weights = weights,
                    .depth = std::min(piece_depth, static_cast<int32_t>(depth - start)),
                    .resume = start > 0,
                    .ahead = reinterpret_cast<const char*>(next),
                    .ahead_step = ahead_step};
      for (int32_t row = 0; row < task.rows; row += task.tile_rows) {
        const int32_t rows = std::min(task.tile_rows, task.rows - row);
        pass.tile = task.tiles + int64_t{row} * depth + start * rows;
        pass.sums = sums + row * kSumsStride + panel * kPanelWidth;
        with_constant<kMaxTileRows>(rows, [&]<int32_t kRows> { multiply_tile<Format, kRows, 1>(pass); });
        pass.ahead += pass.depth * 2 * kPanelWidth / kCacheLine * ahead_step;
      }
    }
  }
}

inline Floats sigmoid(Floats x) {
  const Floats decay = exp_nonpositive(-magnitude(x));
  return (x < 0 ? decay : broadcast(1)) / (1 + decay);
}

// The standard normal distribution function, within 1e-7 (Abramowitz and Stegun, 26.2.17).
inline Floats normal_cdf(Floats x) {
  constexpr float kCoefficients[] = {1.330274429F, -1.821255978F, 1.781477937F, -0.356563782F, 0.319381530F};
  const Floats t = 1 / (1 + 0.2316419F * magnitude(x));
  Floats series{};
  for (const float coefficient : kCoefficients) series = (series + coefficient) * t;
  const Floats tail = 0.3989422804F * exp_nonpositive(-0.5F * x * x) * series;
  return x < 0 ? tail : 1 - tail;
}

inline Floats activated(Activation activation, Floats x) {
  switch (activation) {
    case Activation::kNone:
      break;
    case Activation::kSilu:
      return x * sigmoid(x);
    case Activation::kGeluTanh:  // (1 + tanh(u)) / 2 is sigmoid(2u)
      return x * sigmoid(1.5957691216F * (x + 0.044715F * x * x * x));
    case Activation::kGeluErf:
      return x * normal_cdf(x);
    case Activation::kRelu:
      return x < 0 ? Floats{} : x;
  }
  return x;
}

inline void write_outputs(const LinearTask& task, const float* sums) {
  const Linear op = *task.op;
  const bool gated = op.weight->gated;
  const int32_t outputs = op.out.columns;
  const int32_t panel_outputs = gated ? kLanes : kPanelWidth;
  const int32_t begin = task.first_panel * panel_outputs;
  const int32_t end = std::min(outputs, begin + task.panel_count * panel_outputs);
  for (int32_t row = 0; row < task.rows; ++row) {
    float* out = static_cast<float*>(op.out.data) + int64_t{task.first_row + row} * outputs;
    const float* next = sums + row * kSumsStride;
    for (int32_t column = begin; column < end; column += kLanes) {
      const auto take = [&](int32_t bias_column) {
        const Floats sum = load(next);
        next += kLanes;
        return op.bias != nullptr ? sum + load_up_to(op.bias + bias_column, end - column) : sum;
      };
      Floats result = activated(op.activation, take(column));
      if (gated) result *= take(outputs + column);
      store_up_to(out + column, result, end - column);
    }
  }
}

template <typename Format>
void accumulate(const LinearTask& task, float* sums) {
  if (task.rows <= 2 && task.rows <= task.tile_rows) {
    stream_panels<Format>(task, sums);
  } else {
    reuse_panels<Format>(task, sums);
  }
}

inline void multiply(const LinearTask& task) {
  alignas(kCacheLine) float sums[kMaxTaskRows * kSumsStride];
  if (task.panels.type == DType::kBFloat16) {
    accumulate<BFloat16Format>(task, sums);
  } else {
    accumulate<Float16Format>(task, sums);
  }
  write_outputs(task, sums);
}

}  // namespace katydid::KATYDID_SIMD
