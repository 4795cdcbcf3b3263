#include "backends/cpu/packing.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <optional>
#include <vector>

#include "backends/cpu/coded_packing.h"
#include "backends/cpu/source_row.h"
#include "base/error.h"
#include "ops/host/float8.h"

namespace katydid {
namespace {

constexpr int32_t kMaxPanelWidth = 32;
// Columns converted at a time. In a transposed source each is a cache line that the next row needs too, and
// the lines of a wide matrix crowd into few of the cache's sets.
constexpr int32_t kStretch = 256;
constexpr int32_t kTransposedStretch = 32;

// Where in a panel's input channel the output of a lane lies.
int32_t place_in_channel(PanelType type, int32_t lanes, int32_t vector, int32_t lane) {
  return type == PanelType::kBFloat16 ? 2 * lane + vector : vector * lanes + lane;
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

PanelType packed_type(const HostWeight& source, ThreadPool& pool) {
  if (source.code_form().present()) return PanelType::kCoded;
  if (source.float4()) return PanelType::kFloat4;
  if (source.float8()) return PanelType::kFloat8;
  for (const HostMatrix& part : source.parts) {
    if (part.data == nullptr || part.type == DType::kBFloat16) return PanelType::kBFloat16;
    if (part.type != DType::kFloat32) continue;
    // Above the lower bound, even FP16's subnormals are a thousand times finer than BF16 is at the peak.
    const auto peak = std::bit_cast<float>(largest_magnitude(part, pool));
    const bool fits = peak >= 0x1p-7F && peak <= 65504.0F;
    if (!fits) return PanelType::kBFloat16;
  }
  return PanelType::kFloat16;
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

// In the order of their places in a channel.
using PanelRows = std::array<SourceRow, kMaxPanelWidth>;

// `index` runs on through the experts.
PanelRows panel_rows(const HostWeight& source, const CpuWeight& weight, int32_t index) {
  const int32_t lanes = weight.lanes;
  const Panels& panels = weight.panels;
  PanelRows rows;
  for (int32_t i = 0; i < 2 * lanes; ++i) {
    rows[place_in_channel(panels.type, lanes, i / lanes, i % lanes)] =
        source_row(source, lanes, index / panels.count, index % panels.count, i / lanes, i % lanes);
  }
  return rows;
}

// The FP8 form of every part of a weight.
class Float8Source {
 public:
  Float8Source(const HostWeight& source, ThreadPool& pool) : first_part_(source.parts.data()) {
    std::vector<SourceRow> starts;
    for (const HostMatrix& part : source.parts) {
      first_bands_.push_back(starts.size());
      for (int32_t row = 0; row < part.rows; row += kScaleBlock) starts.push_back({&part, row});
    }
    bands_.resize(starts.size());
    pool.run(std::ssize(starts), [&](int64_t index, int32_t /*thread*/) {
      bands_[index].emplace(*starts[index].part, starts[index].row);
    });
  }

  const Float8Band& band_of(const SourceRow& row) const {
    return *bands_[first_bands_[row.part - first_part_] + row.row / kScaleBlock];
  }

 private:
  const HostMatrix* first_part_;
  std::vector<size_t> first_bands_;
  std::vector<std::optional<Float8Band>> bands_;
};

bool has_nan(const uint8_t* block) {
  uint8_t largest = 0;
  for (int32_t i = 0; i < kScaleBlock; ++i) largest = std::max<uint8_t>(largest, block[i] & 0x7F);
  return largest == 0x7F;
}

void pack_float8_panel(const Float8Source& source, const PanelRows& rows, int32_t width, int32_t columns,
                       uint16_t* out, float* scales) {
  constexpr int32_t kBlockWords = kScaleBlock / 2;
  for (int32_t column = 0; column < columns; column += kScaleBlock, scales += width) {
    const int32_t count = std::min(kScaleBlock, columns - column);
    uint16_t staged[kMaxPanelWidth][kBlockWords] = {};
    for (int32_t place = 0; place < width; ++place) {
      scales[place] = 0;
      if (rows[place].part == nullptr) continue;
      const Float8Band& band = source.band_of(rows[place]);
      const int32_t row = rows[place].row % kScaleBlock;
      auto* bits = reinterpret_cast<uint8_t*>(staged[place]);
      band.copy_bits(row, column, count, bits);
      // The kernels would read a NaN as a number, so its scale carries it.
      scales[place] = has_nan(bits) ? NAN : band.scale(row, column) * kFloat8Shortfall;
    }
    for (int32_t word = 0; 2 * word < count; word += 8) {
      for (int32_t place = 0; place < width; place += 8) {
        transpose_block(&staged[place][word], kBlockWords, out + int64_t{column / 2 + word} * width + place,
                        width);
      }
    }
  }
}

void copy_float4_block(const HostMatrix& part, int64_t row, int32_t column, uint8_t* out) {
  if (part.data != nullptr) {
    std::memcpy(out, static_cast<const uint8_t*>(part.data) + (row * part.row_stride + column) / 2,
                kFloat4Block / 2);
    return;
  }
  for (int32_t i = 0; i < kFloat4Block; i += 2)
    out[i / 2] = part.float4_code(row, column + i) | part.float4_code(row, column + i + 1) << 4;
}

void pack_float4_panel(const PanelRows& rows, int32_t width, int32_t columns, uint16_t* out,
                       std::byte* scales) {
  constexpr int32_t kBlockWords = kFloat4Block / 4;
  for (int32_t column = 0; column < columns;
       column += kFloat4Block, scales += width, out += kBlockWords * width) {
    uint16_t staged[kMaxPanelWidth][kBlockWords] = {};
    for (int32_t place = 0; place < width; ++place) {
      const auto [part, row] = rows[place];
      scales[place] = {};
      if (part == nullptr) continue;
      copy_float4_block(*part, row, column, reinterpret_cast<uint8_t*>(staged[place]));
      // A scale beyond 2^113 becomes infinite, as no real weight's is.
      scales[place] = static_cast<std::byte>(
          std::clamp(part->float4_exponent(row, column) + kFloat4ShortfallBits, 0, 255));
    }
    for (int32_t place = 0; place < width; place += 8)
      transpose_block(staged[place], kBlockWords, out + place, width);
  }
}

void pack_paired_panel(const HostWeight& source, const PanelRows& rows, const Kernels& kernels,
                       uint16_t* out) {
  const int32_t width = 2 * kernels.lanes;
  for (int32_t column = 0; column < source.columns(); column += kPairedDepthStep) {
    const int32_t count = std::min(kPairedDepthStep, source.columns() - column);
    for (int32_t place = 0; place < width; ++place) {
      uint16_t staged[kPairedDepthStep] = {};
      if (rows[place].part != nullptr)
        convert_stretch(*rows[place].part, rows[place].row, column, count, DType::kBFloat16, kernels, staged);
      for (int32_t channel = 0; channel < kPairedDepthStep; channel += 2)
        std::memcpy(out + int64_t{column + channel} * width + int64_t{2} * place, staged + channel,
                    sizeof(uint32_t));
    }
  }
}

void pack_panel(const HostWeight& source, const PanelRows& rows, const Kernels& kernels, DType type,
                uint16_t* out) {
  const int32_t width = 2 * kernels.lanes;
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
  if (panels.type == PanelType::kCoded) return add_coded_row(panels, lanes, row, columns, out);
  const int64_t width = int64_t{2} * lanes;
  const int32_t place = place_in_channel(panels.type, lanes, row / lanes % 2, row % lanes);
  const uint16_t* element = panels.data + row / width * panels.stride + place;
  KATYDID_CHECK(panels.type != PanelType::kFloat4);
  if (panels.type == PanelType::kFloat8) {
    const float* scales =
        reinterpret_cast<const float*>(panels.scales + row / width * panels.scale_stride) + place;
    for (int32_t column = 0; column < columns; ++column) {
      const auto bits = static_cast<uint8_t>(element[column / 2 * width] >> (column % 2 * 8));
      out[column] += widen_float8(bits) / kFloat8Shortfall * scales[column / kScaleBlock * width];
    }
    return;
  }
  if (panels.type == PanelType::kBFloat16Pairs) {
    element += place;  // a place is two elements wide
    for (int32_t column = 0; column < columns; ++column)
      out[column] += widen_bfloat16(element[(column - column % 2) * width + column % 2]);
    return;
  }
  for (int32_t column = 0; column < columns; ++column, element += width) {
    out[column] += panels.type == PanelType::kBFloat16 ? widen_bfloat16(*element) : widen_float16(*element);
  }
}

void pack_panels(const HostWeight& source, const Kernels& kernels, ThreadPool& pool, WeightArena& arena,
                 CpuWeight& weight) {
  Panels& panels = weight.panels;
  weight.lanes = kernels.lanes;
  panels.type = packed_type(source, pool);
  const bool paired = panels.type == PanelType::kBFloat16 && kernels.pairs.multiply != nullptr;
  if (paired) panels.type = PanelType::kBFloat16Pairs;
  panels.depth = round_up(weight.columns, paired ? kPairedDepthStep : kDepthStep);
  panels.count = round_up(divide_up(weight.rows, 2 * kernels.lanes), 2);
  const bool float8 = panels.type == PanelType::kFloat8;
  const bool float4 = panels.type == PanelType::kFloat4;
  const int64_t width = int64_t{2} * kernels.lanes;
  const int32_t count = weight.experts * panels.count;
  // Words are transposed eight at a time.
  panels.stride = width * round_up(panels.depth / (float4 ? 4 : float8 ? 2 : 1), 8);
  panels.scale_stride = width * (float4   ? panels.depth / kFloat4Block
                                 : float8 ? divide_up(panels.depth, kScaleBlock) * int64_t{sizeof(float)}
                                          : 0);
  if (panels.type == PanelType::kCoded) lay_out_coded_panels(source, kernels.lanes, panels);
  const size_t bytes = count * (panels.stride * sizeof(uint16_t) + panels.scale_stride);
  KATYDID_CHECK(!weight.memory || weight.bytes == bytes);
  weight.bytes = bytes;
  if (!weight.memory) weight.memory = arena.take(bytes);
  auto* data = static_cast<uint16_t*>(weight.memory.get());
  auto* scales = reinterpret_cast<std::byte*>(data + count * panels.stride);
  panels.data = data;
  panels.scales = scales;

  std::optional<Float8Source> float8_source;
  if (float8) float8_source.emplace(source, pool);
  // Long runs keep two threads from faulting on the same huge page, which each would clear.
  const int32_t run_length = divide_up(count, pool.threads());
  pool.run(divide_up(count, run_length), [&](int64_t task, int32_t /*thread*/) {
    const auto first = static_cast<int32_t>(task * run_length);
    for (int32_t panel = first; panel < std::min(first + run_length, count); ++panel) {
      const PanelRows rows = panel_rows(source, weight, panel);
      uint16_t* out = data + panel * panels.stride;
      std::byte* own_scales = scales + panel * panels.scale_stride;
      if (panels.type == PanelType::kCoded) {
        pack_coded_panel(source, panels, kernels.lanes, panel, reinterpret_cast<std::byte*>(out));
      } else if (float8) {
        pack_float8_panel(*float8_source, rows, 2 * kernels.lanes, weight.columns, out,
                          reinterpret_cast<float*>(own_scales));
      } else if (float4) {
        pack_float4_panel(rows, 2 * kernels.lanes, weight.columns, out, own_scales);
      } else if (paired) {
        pack_paired_panel(source, rows, kernels, out);
      } else {
        pack_panel(source, rows, kernels,
                   panels.type == PanelType::kBFloat16 ? DType::kBFloat16 : DType::kFloat16, out);
      }
    }
  });
}

}  // namespace katydid
