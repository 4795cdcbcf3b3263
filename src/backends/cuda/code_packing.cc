#include "backends/cuda/code_packing.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

#include "ops/host/codes.h"

namespace katydid::cuda {
namespace {

// Whether the value has no more binary digits than these, but for the noise of FP32.
bool has_digits(float value, int32_t digits) {
  int exponent = 0;
  const float whole = std::ldexp(std::frexp(value, &exponent), digits);
  return !std::isfinite(value) || std::fabs(whole - std::round(whole)) < 1e-4F;
}

// What a row's scales are divided by before they are rounded to BF16. A power of two leaves BF16 scales
// exact, and one of the other candidates a row's only scale, or NVFP4's multiples of one number.
float choose_unit(std::span<const float> scales, CodeType type) {
  float largest = 0;
  for (const float scale : scales) largest = std::max(largest, std::isfinite(scale) ? std::fabs(scale) : 0);
  if (largest == 0) return 1;
  // A BF16 has eight digits, of which a product with E2M1 takes two.
  for (int32_t digits = type == CodeType::kFloat4 ? 6 : 8; digits <= 8; digits += 2) {
    for (int32_t eighths = 7; eighths < 16; ++eighths) {
      const float unit =
          eighths < 8 ? std::ldexp(1.0F, std::ilogb(largest)) : largest / (static_cast<float>(eighths) / 8);
      if (std::ranges::all_of(scales, [&](float scale) { return has_digits(scale / unit, digits); }))
        return unit;
    }
  }
  return largest;
}

// Adds one slab of a row to the words of its pair of rows. Constants let the loop unroll into plain shifts.
template <CodeType kType, int32_t kSide>
void place_codes(const uint8_t* __restrict codes, uint32_t* __restrict words) {
#pragma GCC unroll 64
  for (int32_t column = 0; column < kPieceColumns; ++column) {
    const CodePlace place(kType, kSide, column);
    words[place.word] |= place.bits_for(codes[column]);
  }
}

template <CodeType kType>
constexpr auto placer_for_side(int32_t row) {
  return row % 2 == 0 ? place_codes<kType, 0> : place_codes<kType, 1>;
}

auto placer_for(CodeType type, int32_t row) {
  if (type == CodeType::kInt8) return placer_for_side<CodeType::kInt8>(row);
  return type == CodeType::kInt4 ? placer_for_side<CodeType::kInt4>(row)
                                 : placer_for_side<CodeType::kFloat4>(row);
}

// Writes rows into a piece of each slab.
class StripPacker {
 public:
  StripPacker(const HostWeight& weight, std::byte* first_piece, int64_t slab_bytes)
      : format_(piece_format(weight)),
        columns_(weight.columns()),
        group_(weight.code_form().group),
        row_(weight.code_form(), columns_),
        codes_(round_up(columns_, kPieceColumns)),
        scales_(divide_up(columns_, std::min(group_, columns_))),
        first_piece_(first_piece),
        slab_bytes_(slab_bytes) {
    for (int32_t column = 0; column < columns_; column += kPieceColumns)
      std::memset(piece_at(column), 0, size_t{kPieceRows} * format_.row_bytes());
  }

  // Returns the row's channel scale. Columns past the edge have zeros for inputs, so their codes are free.
  float add(const HostMatrix& part, int64_t source_row, int32_t row) {
    row_.read(part, source_row);
    std::copy_n(row_.codes(), columns_, codes_.begin());
    const auto place = placer_for(format_.type, row);
    const int32_t first_word = CodePlace(format_.type, row, 0).word;
    for (int32_t column = 0; column < columns_; column += kPieceColumns)
      place(&codes_[column], reinterpret_cast<uint32_t*>(piece_at(column)) + first_word);

    for (int32_t group = 0; group < std::ssize(scales_); ++group) scales_[group] = row_.scale(group);
    const float unit = choose_unit(scales_, format_.type);
    const int32_t run = kPieceColumns / format_.groups;
    for (int32_t column = 0; column < columns_; column += run) {
      std::byte* piece = piece_at(column);
      const int32_t entry = column % kPieceColumns / run * kPieceRows + row;
      reinterpret_cast<uint16_t*>(piece + format_.scales_offset())[entry] =
          narrow_to_bfloat16(scales_[column / group_] / unit * kStoredScale);
      if (!format_.zero_points) continue;
      piece[format_.zero_points_offset() + entry] =
          static_cast<std::byte>(row_.zero_point(column / group_) << code_shift(format_.type, row));
    }
    return unit * channel_factor(format_.type, row);
  }

 private:
  std::byte* piece_at(int32_t column) const { return first_piece_ + column / kPieceColumns * slab_bytes_; }

  PieceFormat format_;
  int32_t columns_;
  int32_t group_;
  CodedRow row_;
  std::vector<uint8_t> codes_;  // on to a whole slab
  std::vector<float> scales_;
  std::byte* first_piece_;
  int64_t slab_bytes_;
};

}  // namespace

PieceFormat piece_format(const HostWeight& weight) {
  if (weight.float4()) return kMicroscaledPieces;
  const CodeLayout layout = code_layout(weight);
  if (!layout.form.present()) return {};
  if (layout.form.type == CodeType::kFloat4) return {.type = CodeType::kFloat4, .groups = 4};
  const bool whole_slabs = layout.form.group % kPieceColumns == 0 || layout.form.group >= weight.columns();
  return {layout.form.type, static_cast<uint8_t>(whole_slabs ? 1 : 2), layout.zero_points};
}

void pack_codes(const HostWeight& weight, int32_t matrix, int32_t first_row, std::span<float> channel_scales,
                std::byte* pieces, ThreadPool& threads) {
  const size_t parts_each = weight.gated ? 1 : weight.parts.size() / weight.experts;
  const int64_t piece_bytes = int64_t{kPieceRows} * piece_format(weight).row_bytes();
  const auto rows = static_cast<int32_t>(channel_scales.size());
  const int32_t strips = divide_up(rows, kPieceRows);
  threads.run(strips, [&](int64_t strip, int32_t /*thread*/) {
    StripPacker packer(weight, pieces + strip * piece_bytes, strips * piece_bytes);
    for (int64_t row = strip * kPieceRows; row < std::min<int64_t>(rows, (strip + 1) * kPieceRows); ++row) {
      const HostMatrix* part = &weight.parts[matrix * parts_each];
      int64_t source_row = first_row + row;
      for (; source_row >= part->rows; ++part) source_row -= part->rows;
      channel_scales[row] = packer.add(*part, source_row, static_cast<int32_t>(row % kPieceRows));
    }
  });
}

}  // namespace katydid::cuda
