#pragma once

#include <algorithm>

#include "backends/cpu/kernels.h"
#include "backends/cpu/kernels/code_formats.h"
#include "backends/cpu/kernels/linear.h"
#include "backends/cpu/kernels/simd.h"

// Products of coded weights, in integers. A block's sum is exact, and each output adds up its scaled blocks
// in order, so here too a row's result is independent of its batch.

namespace katydid::KATYDID_SIMD {

// One pass of a tile over some whole panels.
struct CodedPass {
  const Panels* panels;
  const float* tile;
  const std::byte* weights;
  float* sums;      // rows are kSumsStride apart
  int32_t spacing;  // of the panels
  // What to fetch meanwhile, and how far to move on for each block.
  const std::byte* ahead;
  int64_t ahead_step;
};

template <typename Codes>
inline constexpr int32_t kBlockSteps = Codes::kBlock * sizeof(typename Codes::Input) / sizeof(uint32_t);

template <typename Codes, int32_t kRows>
[[gnu::always_inline]] inline void add_coded_block(const CodedPanels& coded, const std::byte* header,
                                                   const std::byte* steps, const InputBlock<Codes>* inputs,
                                                   float* out) {
  Words offsets[kRows][2];
#pragma GCC unroll 16
  for (int32_t i = 0; i < 2 * kRows; ++i) offsets[i / 2][i % 2] = broadcast_word(&inputs[i / 2].offset);
  if (coded.zero_points) {
    Words zero_points[2];
    load_zero_points<Codes>(coded, header, zero_points);
#pragma GCC unroll 16
    for (int32_t i = 0; i < 2 * kRows; ++i)
      offsets[i / 2][i % 2] = Codes::offsets(zero_points[i % 2], offsets[i / 2][i % 2]);
  }
  typename Codes::Sum sums[kRows][2];
#pragma GCC unroll 16
  for (int32_t i = 0; i < 2 * kRows; ++i) sums[i / 2][i % 2] = Codes::start(offsets[i / 2][i % 2]);
#pragma GCC unroll 16
  for (int32_t step = 0; step < kBlockSteps<Codes>; ++step) {
    Words first;
    Words second;
    Codes::split(pinned(load<Words>(steps + step * sizeof(Words))), first, second);
#pragma GCC unroll 8
    for (int32_t row = 0; row < kRows; ++row) {
      const Words input = broadcast_word(inputs[row].values + step * (Codes::kBlock / kBlockSteps<Codes>));
      sums[row][0] = Codes::add(sums[row][0], first, input);
      sums[row][1] = Codes::add(sums[row][1], second, input);
    }
  }
  asm volatile("" : "+r"(out));  // or GCC carries copies of the sums from block to block, on the stack
  Floats scales[2];
  load_group_scales(coded.scale_type, header, scales);
#pragma GCC unroll 16
  for (int32_t i = 0; i < 2 * kRows; ++i) {
    float* saved = out + i / 2 * kSumsStride + i % 2 * kLanes;
    store(saved,
          add_block(load(saved), Codes::total(sums[i / 2][i % 2]), scales[i % 2], inputs[i / 2].scale));
  }
}

template <typename Codes, int32_t kRows, int32_t kPanels>
[[gnu::noinline]] void multiply_coded_tile(const CodedPass& pass) {
  constexpr int32_t kBlockBytes = kBlockSteps<Codes> * sizeof(Words);
  const CodedPanels coded = pass.panels->coded;
  const int64_t weights_stride = pass.spacing * pass.panels->stride * int64_t{sizeof(uint16_t)};
  const int64_t sums_stride = int64_t{pass.spacing} * kPanelWidth;
  const int64_t ahead_step = pass.ahead_step;
  const auto* inputs = reinterpret_cast<const InputBlock<Codes>*>(pass.tile);
  const std::byte* weights = pass.weights;
  const std::byte* ahead = pass.ahead;
  const std::byte* header = nullptr;
  float* const out = pass.sums;
  for (int32_t i = 0; i < kPanels * kRows; ++i)
    std::memset(out + i % kRows * kSumsStride + i / kRows * sums_stride, 0, kPanelWidth * sizeof(float));
  int32_t left_in_group = 0;
  for (int32_t left = pass.panels->depth / Codes::kBlock; left > 0; --left, --left_in_group) {
    if (left_in_group == 0) {
      left_in_group = coded.group_blocks;
      header = weights;
      weights += coded.header_bytes;
    }
#pragma GCC unroll 1
    for (int32_t panel = 0; panel < kPanels; ++panel) {
      const int64_t distance = panel * weights_stride;
      for (int64_t line = 0; line < (kPanels > 1 ? kBlockBytes + 1 : ahead_step); line += kCacheLine)
        __builtin_prefetch(ahead + distance + line);
      add_coded_block<Codes, kRows>(coded, header + distance, weights + distance, inputs,
                                    out + panel * sums_stride);
    }
    ahead += ahead_step;
    inputs += kRows;
    weights += kBlockBytes;
  }
}

// Two vectors of sums for each row must leave room for two of levels, an input, a mask and products.
inline constexpr int32_t kMaxCodedTileRows = kLanes == 16 ? 8 : 4;

// One row fetches just ahead of itself. The tiles of more share the fetching of the next panel.
template <typename Codes>
void accumulate_coded(const LinearTask& task, float* sums) {
  const Panels& panels = task.panels;
  const int64_t panel_bytes = panels.stride * int64_t{sizeof(uint16_t)};
  const int64_t blocks = panels.depth / Codes::kBlock;
  const int64_t ahead_step = divide_up(panel_bytes, blocks * divide_up(task.rows, task.tile_rows));
  const auto pass_over = [&](int32_t panel, int32_t spacing, int64_t bytes_ahead) {
    const auto* weights = reinterpret_cast<const std::byte*>(whole_panel(task, panel).weights);
    return CodedPass{
        &panels, task.tiles, weights, sums + panel * kPanelWidth, spacing, weights + bytes_ahead, ahead_step};
  };
  if (task.rows == 1) {
    return in_streams<4>(task, [&]<int32_t kStreams>(int32_t panel, int32_t spacing) {
      multiply_coded_tile<Codes, 1, kStreams>(pass_over(panel, spacing, kStreamBytesAhead));
    });
  }
  for (int32_t panel = 0; panel < task.panel_count; ++panel) {
    CodedPass pass = pass_over(panel, 1, task.rows <= task.tile_rows ? 2 * kStreamBytesAhead : panel_bytes);
    for (int32_t row = 0; row < task.rows; row += task.tile_rows) {
      const int32_t rows = std::min(task.tile_rows, task.rows - row);
      fetch_outputs(task, row, rows, panel);
      with_constant<kMaxCodedTileRows>(rows,
                                       [&]<int32_t kRows> { multiply_coded_tile<Codes, kRows, 1>(pass); });
      pass.tile += int64_t{task.tile_rows} * task.row_floats;
      pass.sums += task.tile_rows * kSumsStride;
      pass.ahead += blocks * ahead_step;
    }
  }
}

inline void multiply_coded(const LinearTask& task) {
  alignas(kCacheLine) float sums[kMaxTaskRows * kSumsStride];
  with_codes(task.panels.coded.type, [&]<typename Codes> { accumulate_coded<Codes>(task, sums); });
  write_outputs(task, sums);
}

}  // namespace katydid::KATYDID_SIMD
