#pragma once

#include <algorithm>

#include "backends/cpu/kernels.h"
#include "backends/cpu/kernels/code_formats.h"
#include "backends/cpu/kernels/linear.h"
#include "backends/cpu/kernels/simd.h"

// Products of coded weights, in integers. A block's sum is exact, and each output adds up its scaled blocks
// in order, so here too a row's result is independent of its batch.

namespace katydid::KATYDID_SIMD {

// One pass of a tile over a whole panel.
struct CodedPass {
  const Panels* panels;
  const float* tile;
  const std::byte* weights;
  float* sums;  // rows are kSumsStride apart
  // What to fetch meanwhile, and how far to move on for each block.
  const std::byte* ahead;
  int64_t ahead_step;
};

template <typename Codes, int32_t kRows>
[[gnu::noinline]] void multiply_coded_tile(const CodedPass& pass) {
  constexpr int32_t kSteps = Codes::kBlock * sizeof(typename Codes::Input) / sizeof(uint32_t);
  constexpr int32_t kBlockBytes = kSteps * sizeof(Words);
  const CodedPanels coded = pass.panels->coded;
  const auto* inputs = reinterpret_cast<const InputBlock<Codes>*>(pass.tile);
  const std::byte* weights = pass.weights;
  const std::byte* ahead = pass.ahead;
  const std::byte* header = nullptr;
  float* const out = pass.sums;
  for (int32_t i = 0; i < 2 * kRows; ++i) store(out + i / 2 * kSumsStride + i % 2 * kLanes, Floats{});
  int32_t left_in_group = 0;
  for (int32_t left = pass.panels->depth / Codes::kBlock; left > 0; --left, --left_in_group) {
    if (left_in_group == 0) {
      left_in_group = coded.group_blocks;
      header = weights;
      weights += coded.header_bytes;
    }
#pragma GCC unroll 17
    for (int32_t line = 0; line <= kBlockBytes; line += kCacheLine) __builtin_prefetch(ahead + line);
    ahead += pass.ahead_step;

    Words zero_points[2];
    load_zero_points<Codes>(coded, header, zero_points);
    typename Codes::Sum sums[kRows][2];
#pragma GCC unroll 16
    for (int32_t i = 0; i < 2 * kRows; ++i)
      sums[i / 2][i % 2] =
          Codes::start(Codes::spread(zero_points[i % 2]), broadcast_word(&inputs[i / 2].negated_sum));
#pragma GCC unroll 16
    for (int32_t step = 0; step < kSteps; ++step) {
      Words first;
      Words second;
      Codes::split(load<Words>(weights + step * sizeof(Words)), first, second);
#pragma GCC unroll 8
      for (int32_t row = 0; row < kRows; ++row) {
        const Words input = broadcast_word(inputs[row].values + step * (Codes::kBlock / kSteps));
        sums[row][0] = Codes::add(sums[row][0], first, input);
        sums[row][1] = Codes::add(sums[row][1], second, input);
      }
    }
    Floats scales[2];
    load_group_scales(coded.scale_type, header, scales);
#pragma GCC unroll 16
    for (int32_t i = 0; i < 2 * kRows; ++i) {
      float* saved = out + i / 2 * kSumsStride + i % 2 * kLanes;
      store(saved,
            add_block(load(saved), Codes::total(sums[i / 2][i % 2]), scales[i % 2], inputs[i / 2].scale));
    }
    inputs += kRows;
    weights += kBlockBytes;
  }
}

// Two vectors of sums for each row must leave room for two of levels, an input, a mask and products.
inline constexpr int32_t kMaxCodedTileRows = kLanes == 16 ? 8 : 4;

// A lone tile fetches just ahead of itself. Several share the fetching of the next panel.
inline void multiply_coded(const LinearTask& task) {
  constexpr int32_t kBytesAhead = 2048;
  alignas(kCacheLine) float sums[kMaxTaskRows * kSumsStride];
  const Panels& panels = task.panels;
  const int64_t panel_bytes = panels.stride * int64_t{sizeof(uint16_t)};
  const int32_t tiles = divide_up(task.rows, task.tile_rows);
  with_codes(panels.coded.type, [&]<typename Codes> {
    const int32_t blocks = panels.depth / Codes::kBlock;
    for (int32_t panel = 0; panel < task.panel_count; ++panel) {
      CodedPass pass{.panels = &panels,
                     .weights = reinterpret_cast<const std::byte*>(whole_panel(task, panel).weights),
                     .ahead_step = panel_bytes / blocks / tiles};
      pass.ahead = pass.weights + (tiles == 1 ? kBytesAhead : panel_bytes);
      for (int32_t row = 0; row < task.rows; row += task.tile_rows) {
        pass.tile = task.tiles + int64_t{row} * panels.depth;
        pass.sums = sums + row * kSumsStride + panel * kPanelWidth;
        with_constant<kMaxCodedTileRows>(std::min(task.tile_rows, task.rows - row),
                                         [&]<int32_t kRows> { multiply_coded_tile<Codes, kRows>(pass); });
        pass.ahead += blocks * pass.ahead_step;
      }
    }
  });
  write_outputs(task, sums);
}

}  // namespace katydid::KATYDID_SIMD
