#pragma once

#include <algorithm>

#include "backends/cpu/kernels.h"
#include "backends/cpu/kernels/amx.h"
#include "backends/cpu/kernels/linear.h"
#include "backends/cpu/kernels/simd.h"

// Products of BF16 weights by instructions that multiply pairs of BF16. As in linear.h, each output is one
// chain over the input channels in order.

namespace katydid::KATYDID_SIMD {

inline constexpr int32_t kStepInputBytes = kPairedDepthStep * sizeof(uint16_t);
inline constexpr int32_t kPairBytes = 2 * sizeof(Words);  // of a panel
inline constexpr int32_t kStepWeightBytes = kPairedDepthStep / 2 * kPairBytes;

// A tile is [depth / kPairedDepthStep, kParts, rows, kPairedDepthStep] in BF16. One part is the input,
// rounded. Three hold eight of its bits each, and so add up to it exactly.
template <int32_t kParts>
void tile_paired_row(const Panels& /*panels*/, const float* input, int32_t columns, int32_t row, int32_t rows,
                     float* tile) {
  std::byte* step = reinterpret_cast<std::byte*>(tile) + row * kStepInputBytes;
  for (int32_t start = 0; start < columns;
       start += kPairedDepthStep, step += kParts * rows * kStepInputBytes) {
    for (int32_t channel = 0; channel < kPairedDepthStep; channel += kLanes) {
      const int32_t left = columns - start - channel;
      Floats rest = left > 0 ? load_up_to(input + start + channel, left) : Floats{};
      for (int32_t part = 0; part < kParts; ++part) {
        Words bits = bits_as<Words>(rest);
        if constexpr (kParts == 1)
          bits = (bits & 0x7FFFFFFF) > 0x7F800000 ? bits | 0x400000 : bits + 0x7FFF + (bits >> 16 & 1);
        store(step + part * rows * kStepInputBytes + 2 * channel,
              __builtin_convertvector(bits >> 16, Halves));
        rest -= widen_high(bits);
      }
    }
  }
}

// One pass of a tile over a piece of a panel.
struct PairedPass {
  const std::byte* inputs;
  const std::byte* weights;
  int32_t rows;
  int32_t steps;
  float* sums;  // rows are kSumsStride apart
  bool resume;  // from `sums`, rather than from zero
  // What to fetch meanwhile, and how much of it in each step.
  const std::byte* ahead;
  int32_t ahead_bytes;

  [[gnu::always_inline]] void fetch(int32_t step) const {
    for (int32_t line = 0; line < ahead_bytes; line += kCacheLine)
      __builtin_prefetch(ahead + int64_t{step} * ahead_bytes + line, 0, 2);
  }
};

// A lone tile goes down whole panels, and fetches just ahead of itself. Several pass over a piece while it is
// in the first-level cache, each fetching its share of the next piece.
template <int32_t kParts, typename Multiply>
void multiply_paired(const LinearTask& task, int32_t piece_steps, const Multiply& multiply_tile) {
  alignas(kCacheLine) float sums[kMaxTaskRows * kSumsStride];
  const int32_t steps = task.panels.depth / kPairedDepthStep;
  const int32_t tiles = divide_up(task.rows, task.tile_rows);
  piece_steps = tiles == 1 ? steps : divide_up(steps, divide_up(steps, piece_steps));
  const auto piece_at = [&](int32_t panel, int64_t step) {
    return reinterpret_cast<const std::byte*>(whole_panel(task, panel).weights) + step * kStepWeightBytes;
  };
  for (int32_t start = 0; start < steps; start += piece_steps) {
    for (int32_t panel = 0; panel < task.panel_count; ++panel) {
      PairedPass pass{.weights = piece_at(panel, start),
                      .steps = std::min(piece_steps, steps - start),
                      .resume = start > 0,
                      .ahead_bytes = round_up(divide_up(kStepWeightBytes, tiles), kCacheLine)};
      pass.ahead = tiles == 1                     ? piece_at(panel, 2)
                   : panel + 1 < task.panel_count ? piece_at(panel + 1, start)
                                                  : piece_at(0, start + pass.steps);
      for (int32_t row = 0; row < task.rows; row += task.tile_rows) {
        pass.rows = std::min(task.tile_rows, task.rows - row);
        pass.inputs = reinterpret_cast<const std::byte*>(task.tiles + int64_t{row} * task.row_floats) +
                      int64_t{start} * kParts * pass.rows * kStepInputBytes;
        pass.sums = sums + row * kSumsStride + panel * kPanelWidth;
        if (start + piece_steps >= steps) fetch_outputs(task, row, pass.rows, panel);
        multiply_tile(pass);
        pass.ahead += int64_t{pass.steps} * pass.ahead_bytes;
      }
    }
  }
  write_outputs(task, sums);
}

inline void add_pair_products(Floats& sum, Words inputs, Words weights) {
  Floats held = sum;
  asm("vdpbf16ps %2, %1, %0" : "+v"(held) : "v"(inputs), "v"(weights));
  sum = held;
}

template <int32_t kParts, int32_t kRows>
[[gnu::noinline]] void multiply_paired_vectors(const PairedPass& pass) {
  Floats sums[kRows][2];
#pragma GCC unroll 24
  for (int32_t i = 0; i < 2 * kRows; ++i)
    sums[i / 2][i % 2] = pass.resume ? load(pass.sums + i / 2 * kSumsStride + i % 2 * kLanes) : Floats{};
  const std::byte* inputs = pass.inputs;
  const std::byte* weights = pass.weights;
  int32_t step = 0;
  // With no way round the loop, the compiler keeps every sum in its register.
  do {
    pass.fetch(step);
#pragma GCC unroll 4
    for (int32_t pair = 0; pair < kPairedDepthStep / 2; ++pair, weights += kPairBytes) {
      const auto first = load<Words>(weights);
      const auto second = load<Words>(weights + sizeof(Words));
#pragma GCC unroll 36
      for (int32_t row = 0; row < kParts * kRows; ++row) {
        const Words input = broadcast_word(inputs + row * kStepInputBytes + pair * sizeof(uint32_t));
        add_pair_products(sums[row % kRows][0], input, first);
        add_pair_products(sums[row % kRows][1], input, second);
      }
    }
    inputs += kParts * kRows * kStepInputBytes;
  } while (++step < pass.steps);
  float* const out = pass.sums;
#pragma GCC unroll 24
  for (int32_t i = 0; i < 2 * kRows; ++i)
    store(out + i / 2 * kSumsStride + i % 2 * kLanes, sums[i / 2][i % 2]);
}

template <int32_t kParts>
inline constexpr int32_t kMaxPairedRows = kMaxTileRows / kParts;

template <int32_t kParts>
void multiply_pairs(const LinearTask& task) {
  multiply_paired<kParts>(task, 8, [](const PairedPass& pass) {
    with_constant<kMaxPairedRows<kParts>>(
        pass.rows, [&]<int32_t kRows> { multiply_paired_vectors<kParts, kRows>(pass); });
  });
}

// AMX is fast enough to take every input in three parts, and so to lose nothing.
inline constexpr int32_t kAmxParts = 3;

// Registers 0 and 1 hold the sums of the first 16 rows and 4 their inputs; 2, 3 and 5 serve any further rows;
// 6 and 7 hold the two vectors of weights.
template <bool kTwoHalves>
void multiply_paired_tiles(const PairedPass& pass) {
  constexpr int64_t kSumsBytes = kSumsStride * sizeof(float);
  float* const lower_sums = pass.sums + amx::kMaxRows * kSumsStride;
  const auto begin = [&]<int kTile>(const float* saved) {
    pass.resume ? amx::load<kTile>(saved, kSumsBytes) : amx::zero<kTile>();
  };
  begin.template operator()<0>(pass.sums);
  begin.template operator()<1>(pass.sums + kLanes);
  if constexpr (kTwoHalves) {
    begin.template operator()<2>(lower_sums);
    begin.template operator()<3>(lower_sums + kLanes);
  }
  const std::byte* inputs = pass.inputs;
  const std::byte* weights = pass.weights;
  for (int32_t step = 0; step < pass.steps; ++step, weights += kStepWeightBytes) {
    amx::load<6>(weights, kPairBytes);
    amx::load<7>(weights + sizeof(Words), kPairBytes);
    pass.fetch(step);
    for (int32_t part = 0; part < kAmxParts; ++part, inputs += pass.rows * kStepInputBytes) {
      amx::load<4>(inputs, kStepInputBytes);
      amx::add_bfloat16_products<0, 4, 6>();
      amx::add_bfloat16_products<1, 4, 7>();
      if constexpr (kTwoHalves) {
        amx::load<5>(inputs + amx::kMaxRows * kStepInputBytes, kStepInputBytes);
        amx::add_bfloat16_products<2, 5, 6>();
        amx::add_bfloat16_products<3, 5, 7>();
      }
    }
  }
  amx::store<0>(pass.sums, kSumsBytes);
  amx::store<1>(pass.sums + kLanes, kSumsBytes);
  if constexpr (kTwoHalves) {
    amx::store<2>(lower_sums, kSumsBytes);
    amx::store<3>(lower_sums + kLanes, kSumsBytes);
  }
}

// A short last tile runs on into whatever follows it, for sums that nothing reads.
inline void multiply_pairs_with_amx(const LinearTask& task) {
  const bool two_halves = task.tile_rows > amx::kMaxRows;
  amx::Shapes shapes;
  for (const int32_t tile : {0, 1, 4}) shapes.set(tile, two_halves ? amx::kMaxRows : task.tile_rows);
  if (two_halves) {
    for (const int32_t tile : {2, 3, 5}) shapes.set(tile, task.tile_rows - amx::kMaxRows);
  }
  for (const int32_t tile : {6, 7}) shapes.set(tile, kPairedDepthStep / 2);
  amx::configure(shapes);
  multiply_paired<kAmxParts>(task, 16,
                             two_halves ? multiply_paired_tiles<true> : multiply_paired_tiles<false>);
  amx::release();
}

}  // namespace katydid::KATYDID_SIMD
