#pragma once

#include <algorithm>

#include "backends/cpu/kernels.h"
#include "backends/cpu/kernels/amx.h"
#include "backends/cpu/kernels/code_formats.h"
#include "backends/cpu/kernels/linear.h"
#include "backends/cpu/kernels/simd.h"

// Products of coded weights in which AMX sums the blocks. The sums are exact, so the results are those of
// coded_linear.h to the bit, and that serves the batches too small to fill AMX's rows.

namespace katydid::KATYDID_SIMD {

// Some blocks of a panel as signed bytes. A 16-bit input is two bytes, so its level stands in two planes:
// beside a zero to meet the low byte, and after one to meet the high byte.
template <typename Codes>
class UnpackedBlocks {
 public:
  static constexpr int32_t kPlanes = sizeof(typename Codes::Input);
  static constexpr int32_t kSteps = Codes::kBlock * kPlanes / sizeof(uint32_t);
  static constexpr int32_t kMostBlocks = 8 / kPlanes;

  UnpackedBlocks(const CodedPanels& coded, const void* panel)
      : coded_(coded), next_(static_cast<const std::byte*>(panel)) {}

  void unpack_next(int32_t count) {
    using Bytes = uint8_t __attribute__((vector_size(sizeof(Words))));
    constexpr int32_t kBytesAhead = 8192;
    count_ = count;
    for (int32_t block = 0; block < count; ++block, --left_in_group_) {
      if (left_in_group_ == 0) {
        left_in_group_ = coded_.group_blocks;
        header_ = next_;
        next_ += coded_.header_bytes;
        __builtin_prefetch(header_ + kBytesAhead, 0, 2);
      }
      load_group_scales(coded_.scale_type, header_, scales_[block]);
      Words* zero_points = zero_points_[block];
      load_zero_points<Codes>(coded_, header_, zero_points);
      for (int32_t step = 0; step < kSteps; ++step, next_ += sizeof(Words)) {
        __builtin_prefetch(next_ + kBytesAhead, 0, 2);
        Words levels[2];
        Codes::split(load<Words>(next_), levels[0], levels[1]);
        for (int32_t vector = 0; vector < 2; ++vector) {
          if constexpr (kPlanes == 1) {
            levels_[block][vector][step] = bits_as<Words>(bits_as<Bytes>(levels[vector]) -
                                                          bits_as<Bytes>(zero_points[vector] * 0x01010101));
          } else {  // less the middle code, since less another zero point it might not fit
            levels_[block][vector][step] = levels[vector] ^ 0x00800080;
            levels_[block][2 + vector][step] = levels_[block][vector][step] << 8;
          }
        }
      }
    }
  }

  // `inputs` are [blocks, rows], and the rows of `sums` are kSumsStride apart.
  void multiply(const InputBlock<Codes>* inputs, int32_t rows, bool resume, float* sums) {
    for (int32_t block = 0; block < count_; ++block) {
      amx::load<4>(inputs + block * rows, sizeof *inputs);
      // Taking turns lets one pair of registers be stored while the other is filled.
      if constexpr (kPlanes == 2) {
        sum_block<0, false>(block, 0);
        sum_block<2, true>(block, 2);
      } else if (block % 2 == 0) {
        sum_block<0, true>(block, 0);
      } else {
        sum_block<2, true>(block, 0);
      }
    }
    for (int32_t row = 0; row < rows; ++row, sums += kSumsStride) {
      Floats row_sums[2] = {resume ? load(sums) : Floats{}, resume ? load(sums + kLanes) : Floats{}};
      for (int32_t block = 0; block < count_; ++block) {
        const InputBlock<Codes>& input = inputs[block * rows + row];
        for (int32_t vector = 0; vector < 2; ++vector) {
          Words total = totals_[block][vector][row];
          if constexpr (kPlanes == 2) {
            total += totals_[block][2 + vector][row] << 8;
            if (coded_.zero_points) total += (zero_points_[block][vector] - Codes::kMiddle) * input.offset;
          }
          row_sums[vector] = add_block(row_sums[vector], total, scales_[block][vector], input.scale);
        }
      }
      store(sums, row_sums[0]);
      store(sums + kLanes, row_sums[1]);
    }
  }

 private:
  // For the two vectors from `first` on.
  template <int kSums, bool kSignedInputs>
  void sum_block(int32_t block, int32_t first) {
    amx::load<6>(levels_[block][first], sizeof(Words));
    amx::load<7>(levels_[block][first + 1], sizeof(Words));
    amx::zero<kSums>();
    amx::zero<kSums + 1>();
    if constexpr (kSignedInputs) {
      amx::add_signed_products<kSums, 4, 6>();
      amx::add_signed_products<kSums + 1, 4, 7>();
    } else {
      amx::add_unsigned_products<kSums, 4, 6>();
      amx::add_unsigned_products<kSums + 1, 4, 7>();
    }
    amx::store<kSums>(totals_[block][first], sizeof(Words));
    amx::store<kSums + 1>(totals_[block][first + 1], sizeof(Words));
  }

  Words levels_[kMostBlocks][2 * kPlanes][kSteps];
  Words totals_[kMostBlocks][2 * kPlanes][amx::kMaxRows];
  Floats scales_[kMostBlocks][2];
  Words zero_points_[kMostBlocks][2];
  CodedPanels coded_;
  const std::byte* next_;
  const std::byte* header_ = nullptr;
  int32_t left_in_group_ = 0;
  int32_t count_ = 0;
};

// A short last tile runs on into whatever follows it, for sums that nothing reads.
inline void multiply_coded_with_amx(const LinearTask& task) {
  const ProductKernels& vectors = avx512_vnni::kKernels.codes;
  if (task.tile_rows <= vectors.max_tile_rows) return vectors.multiply(task);
  alignas(kCacheLine) float sums[kMaxTaskRows * kSumsStride];
  with_codes(task.panels.coded.type, [&]<typename Codes> {
    using Unpacked = UnpackedBlocks<Codes>;
    amx::Shapes shapes;
    for (const int32_t tile : {0, 1, 2, 3}) shapes.set(tile, task.tile_rows);
    shapes.set(4, task.tile_rows, Unpacked::kSteps * sizeof(uint32_t));
    for (const int32_t tile : {6, 7}) shapes.set(tile, Unpacked::kSteps);
    amx::configure(shapes);
    const int32_t blocks = task.panels.depth / Codes::kBlock;
    for (int32_t panel = 0; panel < task.panel_count; ++panel) {
      Unpacked unpacked(task.panels.coded, whole_panel(task, panel).weights);
      for (int32_t block = 0; block < blocks; block += Unpacked::kMostBlocks) {
        unpacked.unpack_next(std::min(Unpacked::kMostBlocks, blocks - block));
        for (int32_t row = 0; row < task.rows; row += task.tile_rows) {
          const int32_t rows = std::min(task.tile_rows, task.rows - row);
          const auto* tile =
              reinterpret_cast<const InputBlock<Codes>*>(task.tiles + int64_t{row} * task.row_floats);
          unpacked.multiply(tile + int64_t{block} * rows, rows, block > 0,
                            sums + row * kSumsStride + panel * kPanelWidth);
        }
      }
    }
    amx::release();
  });
  write_outputs(task, sums);
}

}  // namespace katydid::KATYDID_SIMD
