#include "backends/cpu/coded_packing.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "backends/cpu/source_row.h"
#include "ops/host/codes.h"

namespace katydid {
namespace {

constexpr int64_t kWordBytes = sizeof(uint32_t);

// The kernels read E2M1 as integers that are twice too large.
float scale_factor(CodeType type) { return type == CodeType::kFloat4 ? 0.5F : 1.0F; }

int32_t step_channels(CodeType type) { return 16 / bits_of(type); }

int32_t group_columns(const CodedPanels& coded) { return coded.group_blocks * block_of(coded.type); }

int64_t group_bytes(const CodedPanels& coded, int32_t lanes) {
  return coded.header_bytes + group_columns(coded) / step_channels(coded.type) * kWordBytes * lanes;
}

int32_t scale_place(const CodedPanels& coded, int32_t lanes, int32_t vector, int32_t lane) {
  return coded.scale_type == DType::kBFloat16 ? 2 * lane + vector : vector * lanes + lane;
}

// In bytes from the start of a header.
int64_t zero_point_place(const CodedPanels& coded, int32_t lanes, int32_t vector, int32_t lane) {
  return coded.header_bytes - (lanes - lane) * kWordBytes + int64_t{2} * vector;
}

template <typename Word>
uint32_t word_at(const uint8_t* codes) {
  Word word = 0;
  std::memcpy(&word, codes, sizeof word);
  return word;
}

// Writes one lane's word in each step of `count` channels.
void pack_steps(CodeType type, const uint8_t* first, const uint8_t* second, int32_t count, int64_t step_bytes,
                std::byte* out) {
  const auto spread = [](uint32_t pair) { return (pair | pair << 8) & 0x00FF00FF; };
  for (int32_t channel = 0; channel < count; channel += step_channels(type), out += step_bytes) {
    const uint32_t word =
        type == CodeType::kInt8
            ? spread(word_at<uint16_t>(first + channel)) | spread(word_at<uint16_t>(second + channel)) << 8
            : word_at<uint32_t>(first + channel) | word_at<uint32_t>(second + channel) << 4;
    std::memcpy(out, &word, sizeof word);
  }
}

}  // namespace

void lay_out_coded_panels(const HostWeight& source, int32_t lanes, Panels& panels) {
  const CodeLayout layout = code_layout(source);
  const CodeType type = layout.form.type;
  // Half of a scale need not be exact in 16 bits.
  const DType scale_type = type == CodeType::kFloat4 ? DType::kFloat32 : layout.scale_type;
  const int32_t header_vectors = (scale_type == DType::kFloat32 ? 2 : 1) + (layout.zero_points ? 1 : 0);
  panels.depth = round_up(source.columns(), block_of(type));
  panels.coded = {.type = type,
                  .scale_type = scale_type,
                  .zero_points = layout.zero_points,
                  .group_blocks = divide_up(std::min(layout.form.group, panels.depth), block_of(type)),
                  .header_bytes = static_cast<int32_t>(kWordBytes * lanes * header_vectors)};
  const int64_t groups = divide_up(panels.depth, group_columns(panels.coded));
  const int64_t steps = panels.depth / step_channels(type);
  panels.stride = (groups * panels.coded.header_bytes + steps * kWordBytes * lanes) / 2;
}

void pack_coded_panel(const HostWeight& source, const Panels& panels, int32_t lanes, int32_t index,
                      std::byte* out) {
  const CodedPanels& coded = panels.coded;
  const int32_t columns = group_columns(coded);
  const int64_t bytes = group_bytes(coded, lanes);
  std::array rows{CodedRow(source.code_form(), source.columns()),
                  CodedRow(source.code_form(), source.columns())};
  // Padding keeps its scales of zero, so its codes may be any.
  std::memset(out, 0, panels.stride * sizeof(uint16_t));
  for (int32_t lane = 0; lane < lanes; ++lane) {
    for (const int32_t vector : {0, 1}) {
      const auto [part, row] =
          source_row(source, lanes, index / panels.count, index % panels.count, vector, lane);
      if (part == nullptr) continue;
      rows[vector].read(*part, row);
      for (int32_t group = 0; group * columns < panels.depth; ++group) {
        std::byte* header = out + group * bytes;
        store_element(header, coded.scale_type, scale_place(coded, lanes, vector, lane),
                      rows[vector].scale(group) * scale_factor(coded.type));
        if (!coded.zero_points) continue;
        header[zero_point_place(coded, lanes, vector, lane)] =
            static_cast<std::byte>(rows[vector].zero_point(group));
      }
    }
    std::byte* steps = out + coded.header_bytes + lane * kWordBytes;
    for (int32_t column = 0; column < panels.depth; column += columns, steps += bytes) {
      pack_steps(coded.type, rows[0].codes() + column, rows[1].codes() + column,
                 std::min(columns, panels.depth - column), lanes * kWordBytes, steps);
    }
  }
}

void add_coded_row(const Panels& panels, int32_t lanes, int32_t row, int32_t columns, float* out) {
  const CodedPanels& coded = panels.coded;
  const int32_t vector = row / lanes % 2;
  const int32_t lane = row % lanes;
  const int32_t bits = bits_of(coded.type);
  const auto* header = reinterpret_cast<const uint8_t*>(panels.data + row / (2 * lanes) * panels.stride);
  for (int32_t first = 0; first < columns;
       first += group_columns(coded), header += group_bytes(coded, lanes)) {
    const float scale = load_element(header, coded.scale_type, scale_place(coded, lanes, vector, lane)) /
                        scale_factor(coded.type);
    const int32_t zero_point =
        coded.zero_points ? header[zero_point_place(coded, lanes, vector, lane)] : 1 << (bits - 1);
    const uint8_t* step = header + coded.header_bytes + lane * kWordBytes;
    const int32_t end = std::min(columns, first + group_columns(coded));
    for (int32_t column = first; column < end; step += lanes * kWordBytes) {
      for (int32_t shift = vector * bits; shift < 32 && column < end; shift += 2 * bits, ++column) {
        const auto code = static_cast<int32_t>(word_at<uint32_t>(step) >> shift & ((1U << bits) - 1));
        out[column] += scale * (coded.type == CodeType::kFloat4 ? widen_float4(code)
                                                                : static_cast<float>(code - zero_point));
      }
    }
  }
}

}  // namespace katydid
