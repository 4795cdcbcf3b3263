#pragma once

#include <algorithm>

#include "backends/cpu/kernels.h"
#include "backends/cpu/kernels/simd.h"

// Lanes hold different outputs, so each output is one chain of multiply-adds over the input channels in
// order, however the work is tiled. That is what makes a row's result independent of its batch.

namespace katydid::KATYDID_SIMD {

inline constexpr int32_t kPanelWidth = 2 * kLanes;
inline constexpr int32_t kSumsStride = kMaxTaskPanels * kPanelWidth;

// A weight format turns one input channel of a panel into two vectors. The channel is one of the kDepthStep
// that begin at `step`. Each takes kChannelWords there, and took kPackedWords in the packed weight. A scaled
// format has, for every kBlock channels, a scale of kScaleBytes for each output.
struct BFloat16Format {
  static constexpr int32_t kChannelWords = kPanelWidth;
  static constexpr int32_t kPackedWords = kChannelWords;
  static constexpr bool kScaled = false;

  static void widen(const uint16_t* step, int32_t channel, Floats& first, Floats& second) {
    const auto pairs = load<Words>(step + channel * kPanelWidth);
    first = widen_low(pairs);
    second = widen_high(pairs);
  }
};

struct Float16Format {
  static constexpr int32_t kChannelWords = kPanelWidth;
  static constexpr int32_t kPackedWords = kChannelWords;
  static constexpr bool kScaled = false;

  static void widen(const uint16_t* step, int32_t channel, Floats& first, Floats& second) {
    first = load_float16(step + channel * kPanelWidth);
    second = load_float16(step + channel * kPanelWidth + kLanes);
  }
};

// Going by way of FP16 is exact even for subnormals, and makes none in FP32, where they would be slow.
struct Float8Format {
  static constexpr int32_t kChannelWords = kPanelWidth / 2;
  static constexpr int32_t kPackedWords = kChannelWords;
  static constexpr bool kScaled = true;
  static constexpr int32_t kBlock = kScaleBlock;
  static constexpr int32_t kScaleBytes = sizeof(float);

  static Floats load_scales(const std::byte* scales) { return load(scales); }

  static void widen(const uint16_t* step, int32_t channel, Floats& first, Floats& second) {
    constexpr auto kSignAndSevenBits = static_cast<int16_t>(0xBF80);
    const auto pairs = load<Shorts>(step + channel / 2 * kPanelWidth);
    widen_halves(((channel % 2 == 0 ? pairs << 8 : pairs) >> 1) & kSignAndSevenBits, first, second);
  }
};

struct Float4Format {
  static constexpr int32_t kChannelWords = kPanelWidth / 4;
  static constexpr int32_t kPackedWords = kChannelWords;
  static constexpr bool kScaled = true;
  static constexpr int32_t kBlock = kFloat4Block;
  static constexpr int32_t kScaleBytes = 1;

  static Floats load_scales(const std::byte* scales) { return bits_as<Floats>(load_bytes(scales) << 23); }

  static void widen(const uint16_t* step, int32_t channel, Floats& first, Floats& second) {
    constexpr auto kSignAndThreeBits = static_cast<int16_t>(0x8E00);
    const auto codes = load<Shorts>(step + channel / 4 * kPanelWidth);
    widen_halves((codes << (12 - channel % 4 * 4) >> 3) & kSignAndThreeBits, first, second);
  }
};

// A piece of a panel that has been widened once, for several tiles to use.
template <typename Packed>
struct WidenedFormat : Packed {
  static constexpr int32_t kChannelWords = 2 * kPanelWidth;

  static void widen(const uint16_t* step, int32_t channel, Floats& first, Floats& second) {
    first = load(step + channel * kChannelWords);
    second = load(step + channel * kChannelWords + kPanelWidth);
  }

  static void make(const uint16_t* packed, int32_t depth, uint16_t* out) {
    for (int32_t done = 0; done < depth; done += kDepthStep, packed += kDepthStep * Packed::kPackedWords) {
#pragma GCC unroll 8
      for (int32_t channel = 0; channel < kDepthStep; ++channel, out += kChannelWords) {
        Floats first;
        Floats second;
        Packed::widen(packed, channel, first, second);
        store(out, first);
        store(out + kPanelWidth, second);
      }
    }
  }
};

// A tile is [depth / kDepthStep, rows, kDepthStep], padded with zeros.
inline void tile_row(const Panels& /*panels*/, const float* input, int32_t columns, int32_t row, int32_t rows,
                     float* tile) {
  float* out = tile + row * kDepthStep;
  constexpr size_t kStepBytes = kDepthStep * sizeof(float);
  const int32_t whole = columns / kDepthStep * kDepthStep;
  for (int32_t column = 0; column < whole; column += kDepthStep, out += int64_t{rows} * kDepthStep) {
    std::memcpy(out, input + column, kStepBytes);
  }
  if (whole == columns) return;
  std::memset(out, 0, kStepBytes);
  std::memcpy(out, input + whole, (columns - whole) * sizeof(float));
}

// One pass over a stretch of depth.
struct TilePass {
  const float* tile;
  const uint16_t* weights;
  int64_t panel_stride;
  const std::byte* scales;  // for a scaled format, whose stretches start on a block
  int64_t scale_stride;
  int32_t depth;
  float* sums;          // rows are kSumsStride apart
  int32_t sums_stride;  // from one panel to the next
  bool resume;          // from `sums`, rather than from zero
  // What to fetch meanwhile, and how far to move on for each cache line of weights used.
  const char* ahead;
  int64_t ahead_step;
};

template <typename Format>
const std::byte* scales_of(const TilePass& pass, int32_t vector) {
  return pass.scales + vector / 2 * pass.scale_stride + vector % 2 * kLanes * Format::kScaleBytes;
}

// For a scaled format the pass is one block, which is summed from zero and then added to what came before.
template <typename Format, int32_t kRows, int32_t kPanels>
[[gnu::noinline]] void multiply_block(const TilePass& pass) {
  constexpr int32_t kVectors = 2 * kPanels;
  constexpr int32_t kChannelsPerLine = kCacheLine / (2 * Format::kPackedWords);
  const auto place_of = [stride = pass.sums_stride](int32_t i) {
    return i / kVectors * kSumsStride + i % kVectors / 2 * stride + i % 2 * kLanes;
  };
  Floats sums[kRows][kVectors];
#pragma GCC unroll 24
  for (int32_t i = 0; i < kRows * kVectors; ++i) {
    const float* saved = pass.sums + place_of(i);
    sums[i / kVectors][i % kVectors] = !Format::kScaled && pass.resume ? load(saved) : Floats{};
    if constexpr (Format::kScaled) {
      if (i < kVectors)
        __builtin_prefetch(scales_of<Format>(pass, i) +
                           std::max(kCacheLine, kPanelWidth * Format::kScaleBytes));
    }
  }
  const float* tile = pass.tile;
  const uint16_t* weights = pass.weights;
  const char* ahead = pass.ahead;
  int32_t left = pass.depth;
  // With no way round the loop, the compiler keeps every sum in its register.
  do {
#pragma GCC unroll 8
    for (int32_t channel = 0; channel < kDepthStep; ++channel) {
      const bool new_line = channel % kChannelsPerLine == 0;
#pragma GCC unroll 4
      for (int32_t panel = 0; panel < kPanels; ++panel) {
        if (new_line) __builtin_prefetch(ahead + panel * pass.panel_stride * 2);
        Floats first;
        Floats second;
        Format::widen(weights + panel * pass.panel_stride, channel, first, second);
#pragma GCC unroll 12
        for (int32_t row = 0; row < kRows; ++row) {
#if defined(KATYDID_NEON)  // which multiplies by any lane of a register, so that one load serves four
                           // channels
          const float input = load(tile + row * kDepthStep + channel / kLanes * kLanes)[channel % kLanes];
#else
          const float& input = tile[row * kDepthStep + channel];
#endif
          add_products(&sums[row][2 * panel], input, first, second);
        }
      }
      if (new_line) ahead += pass.ahead_step;
      // Makes the compiler load a pair of channels again, which is cheaper than a register to hold it.
      if (Format::kScaled && kRows > 2) asm("" : "+r"(weights));
    }
    tile += kRows * kDepthStep;
    weights += kDepthStep * Format::kChannelWords;
    left -= kDepthStep;
  } while (left > 0);
  float* const out = pass.sums;
  const bool resume = pass.resume;
#pragma GCC unroll 24
  for (int32_t i = 0; i < kRows * kVectors; ++i) {
    float* saved = out + place_of(i);
    Floats sum = sums[i / kVectors][i % kVectors];
    if constexpr (Format::kScaled) {
      sum = multiply_add(sum, Format::load_scales(scales_of<Format>(pass, i % kVectors)),
                         resume ? load(saved) : Floats{});
    }
    store(saved, sum);
  }
}

template <typename Format, int32_t kRows, int32_t kPanels>
void multiply_tile(const TilePass& pass) {
  if constexpr (Format::kScaled) {
    TilePass block = pass;
    for (int32_t start = 0; start < pass.depth; start += Format::kBlock) {
      block.depth = std::min(Format::kBlock, pass.depth - start);
      multiply_block<Format, kRows, kPanels>(block);
      block.tile += Format::kBlock * kRows;
      block.weights += Format::kBlock * Format::kChannelWords;
      block.scales += kPanelWidth * Format::kScaleBytes;
      block.resume = true;
      block.ahead += Format::kBlock * 2 * Format::kPackedWords / kCacheLine * pass.ahead_step;
    }
  } else {
    multiply_block<Format, kRows, kPanels>(pass);
  }
}

// A pass over all of one of the task's panels, but for its inputs and sums.
inline TilePass whole_panel(const LinearTask& task, int32_t panel) {
  const Panels& panels = task.panels;
  const int64_t index = int64_t{task.expert} * panels.count + task.first_panel + panel;
  return {.weights = panels.data + index * panels.stride,
          .panel_stride = panels.stride,
          .scales = panels.scales + index * panels.scale_stride,
          .scale_stride = panels.scale_stride,
          .depth = panels.depth};
}

// Claims the lines that a tile's outputs for a panel will go to, which other cores read last. GCC drops a
// call that only prefetches, unless it is inlined first.
[[gnu::always_inline]] inline void fetch_outputs(const LinearTask& task, int32_t row, int32_t rows,
                                                 int32_t panel) {
  const Tensor& out = task.op->out;
  const int32_t panel_outputs = task.op->weight->gated ? kLanes : kPanelWidth;
  const float* first = static_cast<const float*>(out.data) + int64_t{task.first_row + row} * out.columns +
                       (task.first_panel + panel) * panel_outputs;
  for (; rows > 0; --rows, first += out.columns) {
    __builtin_prefetch(first, 1);
    if (panel_outputs * sizeof(float) > kCacheLine) __builtin_prefetch(first + kLanes, 1);
  }
}

// A core reads memory fastest in about four streams. This calls body<kStreams>(panel, spacing) for the
// panels `panel + stream * spacing`, in such an order that each stream runs on unbroken.
template <int32_t kMostStreams, typename Body>
void in_streams(const LinearTask& task, const Body& body) {
  const int32_t spacing = task.panel_count / kMostStreams;
  for (int32_t panel = 0; panel < spacing; ++panel) body.template operator()<kMostStreams>(panel, spacing);
  if (task.panel_count % kMostStreams != 0) body.template operator()<2>(task.panel_count - 2, 1);
}

inline constexpr int32_t kStreamBytesAhead = 1024;

// One or two rows use each weight once, as it arrives from memory.
template <typename Format, int32_t kRows>
void stream_panels(const LinearTask& task, float* sums) {
  in_streams<4 / kRows>(task, [&]<int32_t kStreams>(int32_t panel, int32_t spacing) {
    TilePass pass = whole_panel(task, panel);
    pass.tile = task.tiles;
    pass.panel_stride *= spacing;
    pass.scale_stride *= spacing;
    pass.sums = sums + panel * kPanelWidth;
    pass.sums_stride = spacing * kPanelWidth;
    pass.ahead = reinterpret_cast<const char*>(pass.weights) + kStreamBytesAhead;
    pass.ahead_step = kCacheLine;
    multiply_tile<Format, kRows, kStreams>(pass);
  });
}

// More rows go through a panel in pieces that stay in the first-level cache while every tile passes over
// them, each tile fetching its share of the next piece. The inputs for a stretch of depth stay in the second
// level.
template <typename Format>
void reuse_panels(const LinearTask& task, float* sums) {
  constexpr bool kWidened = Format::kChannelWords != Format::kPackedWords;
  constexpr int32_t kMaxPieceDepth = kWidened ? 2048 / kLanes : kLanes == 16 ? 384 : 576;
  alignas(kCacheLine) uint16_t widened[kWidened ? kMaxPieceDepth * Format::kChannelWords : 1];
  const int32_t depth = task.panels.depth;
  const int32_t piece_depth = round_up(divide_up(depth, divide_up(depth, kMaxPieceDepth)),
                                       Format::kScaled ? kScaleBlock : kDepthStep);
  const int32_t ahead_step = divide_up(kCacheLine, divide_up(task.rows, task.tile_rows));
  for (int64_t start = 0; start < depth; start += piece_depth) {
    for (int32_t panel = 0; panel < task.panel_count; ++panel) {
      TilePass pass = whole_panel(task, panel);
      pass.weights += start * Format::kPackedWords;
      if constexpr (Format::kScaled)
        pass.scales += start / Format::kBlock * kPanelWidth * Format::kScaleBytes;
      const uint16_t* next = pass.weights + pass.panel_stride;
      if (panel + 1 == task.panel_count) {
        next = pass.weights;
        if (start + piece_depth < depth)
          next += piece_depth * Format::kPackedWords - panel * pass.panel_stride;
      }
      pass.depth = std::min(piece_depth, static_cast<int32_t>(depth - start));
      pass.resume = start > 0;
      pass.ahead = reinterpret_cast<const char*>(next);
      pass.ahead_step = ahead_step;
      if constexpr (kWidened) {
        Format::make(pass.weights, pass.depth, widened);
        pass.weights = widened;
      }
      for (int32_t row = 0; row < task.rows; row += task.tile_rows) {
        const int32_t rows = std::min(task.tile_rows, task.rows - row);
        pass.tile = task.tiles + int64_t{row} * depth + start * rows;
        pass.sums = sums + row * kSumsStride + panel * kPanelWidth;
        if (start + piece_depth >= depth) fetch_outputs(task, row, rows, panel);
        with_constant<kMaxTileRows>(rows, [&]<int32_t kRows> { multiply_tile<Format, kRows, 1>(pass); });
        pass.ahead += pass.depth * 2 * Format::kPackedWords / kCacheLine * ahead_step;
      }
    }
  }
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
    case Activation::kTanh:
      return 2.0F * sigmoid(2.0F * x) - 1.0F;
    case Activation::kClampedSwish:
      x = x > kSwishLimit ? broadcast(kSwishLimit) : x;
      return x * sigmoid(kSwishSlope * x);
  }
  return x;
}

// What the activated gate is multiplied by.
inline Floats multiplier(Activation activation, Floats up) {
  if (activation != Activation::kClampedSwish) return up;
  const Floats limit = broadcast(kSwishLimit);
  return (up > limit ? limit : up < -limit ? -limit : up) + 1;
}

inline void write_outputs(const LinearTask& task, const float* sums) {
  Linear op = *task.op;
  if (op.bias != nullptr) op.bias += int64_t{task.expert} * op.weight->rows;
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
      if (gated) result *= multiplier(op.activation, take(outputs + column));
      store_up_to(out + column, result, end - column);
    }
  }
}

template <typename Streamed, typename Reused = Streamed>
void accumulate(const LinearTask& task, float* sums) {
  if (task.rows == 1) {
    stream_panels<Streamed, 1>(task, sums);
  } else if (task.rows == 2 && task.tile_rows >= 2) {
    stream_panels<Streamed, 2>(task, sums);
  } else {
    reuse_panels<Reused>(task, sums);
  }
}

inline void multiply(const LinearTask& task) {
  alignas(kCacheLine) float sums[kMaxTaskRows * kSumsStride];
  if (task.panels.type == PanelType::kBFloat16) {
    accumulate<BFloat16Format>(task, sums);
  } else if (task.panels.type == PanelType::kFloat16) {
    accumulate<Float16Format>(task, sums);
  } else if (task.panels.type == PanelType::kFloat4) {
    accumulate<Float4Format, WidenedFormat<Float4Format>>(task, sums);
  } else if (task.rows > task.tile_rows) {
    reuse_panels<WidenedFormat<Float8Format>>(task, sums);
  } else {
    accumulate<Float8Format>(task, sums);
  }
  write_outputs(task, sums);
}

}  // namespace katydid::KATYDID_SIMD
