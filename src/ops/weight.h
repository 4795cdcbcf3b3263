#pragma once

#include <cmath>
#include <cstdint>
#include <vector>

#include "base/dtype.h"
#include "base/mapping.h"
#include "base/random.h"

namespace katydid {

// What the elements of an FP8 or a coded matrix are multiplied by: one scale for each block. In FP8 a block
// is 128 x 128, or a whole row, or the whole matrix.
struct HostScales {
  const float* values = nullptr;  // [blocks down, stride]
  int32_t block_rows = 0;
  int32_t block_columns = 0;
  int64_t stride = 0;

  int64_t index(int64_t row, int64_t column) const {
    return row / block_rows * stride + column / block_columns;
  }
  float at(int64_t row, int64_t column) const { return values[index(row, column)]; }
};

// MXFP4: an element is an E2M1 code, and each run of this many in a row is multiplied by a power of two.
inline constexpr int32_t kFloat4Block = 32;

KATYDID_SHARED constexpr float widen_float4(uint32_t code) {
  const uint32_t size = code & 7U;
  const float value = size < 2 ? 0.5F * static_cast<float>(size)
                               : 0.25F * static_cast<float>((2 + (size & 1U)) << (size >> 1));
  return (code & 8U) != 0 ? -value : value;
}

// In a coded matrix each row falls into groups of columns, and an element is its group's scale times a level.
// An integer code is unsigned, and its level is itself less the group's zero point. That of kFloat4 is its
// value as E2M1.
enum class CodeType : uint8_t { kNone, kInt8, kInt4, kFloat4 };

KATYDID_SHARED constexpr int32_t bits_of(CodeType type) { return type == CodeType::kInt8 ? 8 : 4; }

// A group is a multiple of this many columns, or else holds the whole row.
KATYDID_SHARED constexpr int32_t block_of(CodeType type) { return type == CodeType::kFloat4 ? 16 : 32; }

struct CodeForm {
  CodeType type = CodeType::kNone;
  int32_t group = 0;  // columns; the last of a row may have fewer

  bool present() const { return type != CodeType::kNone; }
  bool operator==(const CodeForm&) const = default;
};

// A matrix in host memory, usually inside a mapped checkpoint and so not always aligned. Strides, in
// elements, express both transposed storage and one rank's slice.
struct HostMatrix {
  const void* data = nullptr;  // null for a dummy weight, whose elements come from dummy_element
  DType type = DType::kBFloat16;
  int32_t rows = 0;
  int32_t columns = 0;
  int64_t row_stride = 0;
  int64_t column_stride = 1;
  uint64_t seed = 0;
  float amplitude = 0;
  int64_t first_index = 0;  // of a dummy weight's slice within the whole
  // For FP8 elements. Those of a dummy weight that has scales are dummy_element, rounded.
  HostScales scales;
  Mapping mapping;  // of `data`
  // MXFP4, whatever `type` says: `data` has two codes to a byte, the earlier in the low bits, and rows are
  // contiguous. Block b of a row is multiplied by 2^(exponents[row * row_stride / kFloat4Block + b] - 127).
  // A dummy weight has no `exponents`, and its amplitude picks them.
  bool float4 = false;
  const uint8_t* exponents = nullptr;
  // A coded matrix, which is never a dummy. Rows are contiguous, and 4-bit codes lie as those of MXFP4 do,
  // each row starting on a byte. A block of `scales` is one group of one row, and `type`, which is not FP8,
  // holds every scale exactly.
  CodeType codes = CodeType::kNone;
  // Laid out as the scales are. Without them every zero point is the middle code: 8 or 128.
  const uint8_t* zero_points = nullptr;

  uint32_t code(int64_t row, int64_t column) const {
    if (codes != CodeType::kInt8) return float4_code(row, column);
    return static_cast<const uint8_t*>(data)[row * row_stride + column];
  }

  int32_t zero_point(int64_t row, int64_t column) const {
    return zero_points != nullptr ? zero_points[scales.index(row, column)] : 1 << (bits_of(codes) - 1);
  }

  float level(int64_t row, int64_t column) const {
    if (codes == CodeType::kFloat4) return widen_float4(code(row, column));
    return static_cast<float>(static_cast<int32_t>(code(row, column)) - zero_point(row, column));
  }

  KATYDID_SHARED uint32_t float4_code(int64_t row, int64_t column) const {
    const int64_t index = row * row_stride + column;
    if (data != nullptr) return static_cast<const uint8_t*>(data)[index / 2] >> (index % 2 * 4) & 15U;
    return static_cast<uint32_t>(8 + 8 * random_signed(seed, static_cast<uint64_t>(first_index + index))) &
           15U;
  }

  // Biased by 127.
  KATYDID_SHARED int32_t float4_exponent(int64_t row, int64_t column) const {
    if (data != nullptr) return exponents[(row * row_stride + column) / kFloat4Block];
    return 127 + ilogbf(amplitude / 4);
  }

  KATYDID_SHARED float dummy_element(int64_t row, int64_t column) const {
    const int64_t index = first_index + row * row_stride + column * column_stride;
    return amplitude * random_signed(seed, static_cast<uint64_t>(index));
  }

  float element(int64_t row, int64_t column) const {
    if (float4) return ldexpf(widen_float4(float4_code(row, column)), float4_exponent(row, column) - 127);
    if (codes != CodeType::kNone) return level(row, column) * scales.at(row, column);
    if (data == nullptr) {
      const float drawn = dummy_element(row, column);
      return scales.values != nullptr ? widen_float8(narrow_to_float8(drawn)) * scales.at(row, column)
                                      : drawn;
    }
    const float stored = load_element(data, type, row * row_stride + column * column_stride);
    return type == DType::kFloat8 ? stored * scales.at(row, column) : stored;
  }
};

// What a backend packs: [outputs, inputs], as parts of equal width stacked by rows (q, k and v, say).
struct HostWeight {
  std::vector<HostMatrix> parts;
  // Two parts of equal size, gate then up, for a Linear whose output is activation(gate) * up.
  bool gated = false;
  // With several, `parts` holds each expert's parts in turn, and all experts have one shape.
  int32_t experts = 1;
  // Brings parts that are not stored as FP8 to FP8, each 128 x 128 block of a part with its own BlockScale.
  bool quantize = false;
  // Brings parts of 16 or 32 bits to integer codes instead, as CodedRow (ops/host/codes.h) does.
  CodeForm round_to;

  // Every part is coded alike, or none is. A backend may round the input of a coded weight: each block_of
  // columns of a row to whole multiples of their largest magnitude over 127, or over 32767 for kInt8. A
  // backend may instead round each scale, and then each element, to its activation type.
  CodeForm code_form() const {
    const HostMatrix& first = parts.front();
    return first.codes != CodeType::kNone ? CodeForm{first.codes, first.scales.block_columns} : round_to;
  }
  // Either every part is stored as FP8 or none is. Stacked FP8 parts start on multiples of 16 rows.
  bool float8() const { return quantize || parts.front().type == DType::kFloat8; }
  // Likewise for MXFP4, whose columns are a multiple of kFloat4Block, and which cannot be quantised.
  bool float4() const { return parts.front().float4; }
  int32_t columns() const { return parts.front().columns; }
  // Of one expert.
  int32_t rows() const {
    int32_t total = 0;
    for (const HostMatrix& part : parts) total += part.rows;
    return total / experts;
  }
};

// A packed matrix, which owns its memory. The layout is the secret of the backend that made it. Codes,
// MXFP4, FP8 and BF16 keep their size and stay exact, and other types take 16 bits and are at least as
// precise as BF16.
struct Weight {
  virtual ~Weight();

  int32_t rows = 0;  // of all of one expert's parts together
  int32_t columns = 0;
  bool gated = false;
  int32_t experts = 1;
  // The backend multiplies these weights by FP8 activations; otherwise by those of its activation type.
  bool float8_input = false;
  size_t bytes = 0;

  int32_t outputs() const { return gated ? rows / 2 : rows; }
};

}  // namespace katydid
