#include "backends/cpu/packing.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

namespace katydid {
namespace {

constexpr int32_t kMaxPanelWidth = 32;
// Columns converted at a time. In a transposed source each is a cache line that the next row needs too, and
// the lines of a wide matrix crowd into few of the cache's sets.
constexpr int32_t kStretch = 256;
constexpr int32_t kTransposedStretch = 32;

// Where in a panel's input channel the output of a lane lies.
int32_t place_in_channel(DType type, int32_t lanes, int32_t vector, int32_t lane) {
  return type == DType::kBFloat16 ? 2 * lane + vector : vector * lanes + lane;
}

const std::byte* address_of(const HostMatrix& part, int64_t row, int64_t column) {
  return static_cast<const std::byte*>(part.data) +
         (row * part.row_stride + column * part.column_stride) * static_cast<int64_t>(size_of(part.type));
}

template <typename Element>
void copy_elements(const HostMatrix& part, int32_t row, int32_t column, int32_t count, Element* out) {
  const std::byte* source = address_of(part, row, column);
  if (part.column_stride == 1) {
    std::memcpy(out, source, count * sizeof(Element));
    return;
  }
  const int64_t stride = part.column_stride * int64_t{sizeof(Element)};
  for (int32_t i = 0; i < count; ++i) std::memcpy(out + i, source + i * stride, sizeof(Element));
}

// Writes `count` elements and zeros after them, up to a multiple of 16.
void convert_stretch(const HostMatrix& part, int32_t row, int32_t column, int32_t count, DType type,
                     const Kernels& kernels, uint16_t* out) {
  const int32_t padded = round_up(count, 16);
  if (part.data != nullptr && part.type == type) {
    copy_elements(part, row, column, count, out);
    std::fill(out + count, out + padded, 0);
    return;
  }
  float values[kStretch];
  if (part.data != nullptr && part.type == DType::kFloat32) {
    copy_elements(part, row, column, count, values);
  } else {
    for (int32_t i = 0; i < count; ++i) values[i] = part.element(row, column + i);
  }
  std::fill(values + count, values + padded, 0.0F);
  kernels.narrow(values, padded, type, out);
}

// Of an FP32 matrix, as bits, in which a NaN is larger than any number.
uint32_t largest_magnitude(HostMatrix part, ThreadPool& pool) {
  using Quad = int32_t __attribute__((vector_size(16)));
  constexpr int32_t kTaskRows = 64;
  if (part.row_stride < part.column_stride) {
    std::swap(part.rows, part.columns);
    std::swap(part.row_stride, part.column_stride);
  }
  std::vector<int32_t> peaks(divide_up(part.rows, kTaskRows));
  pool.run(std::ssize(peaks), [&](int64_t task, int32_t /*thread*/) {
    const auto first = static_cast<int32_t>(task * kTaskRows);
    std::array<int32_t, kStretch> bits{};
    std::array<Quad, kStretch / 4> best{};
    for (int32_t row = first; row < std::min(first + kTaskRows, part.rows); ++row) {
      for (int32_t column = 0; column < part.columns; column += kStretch) {
        copy_elements(part, row, column, std::min(kStretch, part.columns - column), bits.data());
        for (size_t i = 0; i < best.size(); ++i) {
          Quad quad;
          std::memcpy(&quad, &bits[4 * i], sizeof quad);
          quad &= 0x7FFFFFFF;
          best[i] = quad > best[i] ? quad : best[i];
        }
      }
    }
    peaks[task] = std::ranges::max(std::bit_cast<decltype(bits)>(best));
  });
  return std::ranges::max(peaks);
}

DType packed_type(const HostWeight& source, ThreadPool& pool) {
  for (const HostMatrix& part : source.parts) {
    if (part.data == nullptr || part.type == DType::kBFloat16) return DType::kBFloat16;
    if (part.type != DType::kFloat32) continue;
    // Above the lower bound, even FP16's subnormals are a thousand times finer than BF16 is at the peak.
    const auto peak = std::bit_cast<float>(largest_magnitude(part, pool));
    const bool fits = peak >= 0x1p-7F && peak <= 65504.0F;
    if (!fits) return DType::kBFloat16;
  }
  return DType::kFloat16;
}

using Eight = uint16_t __attribute__((vector_size(16)));

// Interleaves four elements of each, from `kFirst` on.
template <int kFirst>
Eight interleave(Eight left, Eight right) {
#if __has_builtin(__builtin_shufflevector)
  return __builtin_shufflevector(left, right, kFirst, kFirst + 8, kFirst + 1, kFirst + 9, kFirst + 2,
                                 kFirst + 10, kFirst + 3, kFirst + 11);
#else
  return __builtin_shuffle(left, right, Eight{0, 8, 1, 9, 2, 10, 3, 11} + kFirst);
#endif
}

// Three perfect shuffles transpose eight rows of eight.
void transpose_block(const uint16_t* source, int64_t source_stride, uint16_t* out, int64_t out_stride) {
  std::array<Eight, 8> rows;
#pragma GCC unroll 8
  for (int row = 0; row < 8; ++row) std::memcpy(&rows[row], source + row * source_stride, sizeof(Eight));
#pragma GCC unroll 3
  for (int round = 0; round < 3; ++round) {
    rows = {interleave<0>(rows[0], rows[4]), interleave<4>(rows[0], rows[4]), interleave<0>(rows[1], rows[5]),
            interleave<4>(rows[1], rows[5]), interleave<0>(rows[2], rows[6]), interleave<4>(rows[2], rows[6]),
            interleave<0>(rows[3], rows[7]), interleave<4>(rows[3], rows[7])};
  }
#pragma GCC unroll 8
  for (int row = 0; row < 8; ++row) std::memcpy(out + row * out_stride, &rows[row], sizeof(Eight));
}

struct SourceRow {
  const HostMatrix* part = nullptr;  // null for padding
  int32_t row = 0;
};

SourceRow source_row(const HostWeight& source, int32_t lanes, int32_t panel, int32_t vector, int32_t lane) {
  if (source.gated) {
    const int32_t row = panel * lanes + lane;
    return row < source.parts[vector].rows ? SourceRow{&source.parts[vector], row} : SourceRow{};
  }
  int32_t row = (2 * panel + vector) * lanes + lane;
  for (const HostMatrix& part : source.parts) {
    if (row < part.rows) return {&part, row};
    row -= part.rows;
  }
  return {};
}

void pack_panel(const HostWeight& source, const Kernels& kernels, DType type, int32_t panel, uint16_t* out) {
  const int32_t lanes = kernels.lanes;
  const int32_t width = 2 * lanes;
  std::array<SourceRow, kMaxPanelWidth> rows;
  for (int32_t i = 0; i < width; ++i) {
    rows[place_in_channel(type, lanes, i / lanes, i % lanes)] =
        source_row(source, lanes, panel, i / lanes, i % lanes);
  }
  uint16_t staged[kMaxPanelWidth][kStretch];
  const int32_t stretch = source.parts.front().column_stride == 1 ? kStretch : kTransposedStretch;
  for (int32_t column = 0; column < source.columns(); column += stretch) {
    const int32_t count = std::min(stretch, source.columns() - column);
    for (int32_t place = 0; place < width; ++place) {
      if (rows[place].part == nullptr) {
        std::ranges::fill(staged[place], 0);
      } else {
        convert_stretch(*rows[place].part, rows[place].row, column, count, type, kernels, staged[place]);
      }
    }
    static_assert(kDepthStep == 8, "whole blocks must fill the padded depth exactly");
    for (int32_t channel = 0; channel < count; channel += 8) {
      for (int32_t place = 0; place < width; place += 8) {
        transpose_block(&staged[place][channel], kStretch, out + int64_t{column + channel} * width + place,
                        width);
      }
    }
  }
}

}  // namespace

void CpuWeight::add_row_to(int32_t row, float* out) const {
  const int64_t width = int64_t{2} * lanes;
  const uint16_t* element = panels.data + row / width * width * panels.depth +
                            place_in_channel(panels.type, lanes, row / lanes % 2, row % lanes);
  for (int32_t column = 0; column < columns; ++column, element += width) {
    out[column] += panels.type == DType::kBFloat16 ? widen_bfloat16(*element) : widen_float16(*element);
  }
}

void pack_panels(const HostWeight& source, const Kernels& kernels, ThreadPool& pool, WeightArena& arena,
                 CpuWeight& weight) {
  Panels& panels = weight.panels;
  weight.lanes = kernels.lanes;
  panels.type = packed_type(source, pool);
  panels.depth = round_up(weight.columns, kDepthStep);
  panels.count = round_up(divide_up(weight.rows, 2 * kernels.lanes), 2);
  const int64_t panel_elements = int64_t{panels.depth} * 2 * kernels.lanes;
  weight.bytes = panels.count * panel_elements * sizeof(uint16_t);
  weight.memory = arena.take(weight.bytes);
  auto* data = static_cast<uint16_t*>(weight.memory.get());
  panels.data = data;

  // Long runs keep two threads from faulting on the same huge page, which each would clear.
  const int32_t run_length = divide_up(panels.count, pool.threads());
  pool.run(divide_up(panels.count, run_length), [&](int64_t task, int32_t /*thread*/) {
    const auto first = static_cast<int32_t>(task * run_length);
    for (int32_t panel = first; panel < std::min(first + run_length, panels.count); ++panel) {
      pack_panel(source, kernels, panels.type, panel, data + panel * panel_elements);
    }
  });
}

}  // namespace katydid
