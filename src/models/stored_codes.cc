#include "models/stored_codes.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "base/error.h"

namespace katydid {
namespace {

constexpr std::string_view kWords = "I32";
constexpr std::string_view kBytes = "U8";
constexpr std::string_view kFloat8 = "F8_E4M3";

// The place in a word of each of the eight outputs that AWQ packs into it.
constexpr int32_t kAwqPlaces[] = {0, 4, 1, 5, 2, 6, 3, 7};

uint32_t word_at(const StoredTensor& tensor, int64_t index) {
  uint32_t word = 0;
  std::memcpy(&word, tensor.data + index * sizeof word, sizeof word);
  return word;
}

uint8_t byte_at(const StoredTensor& tensor, int64_t index) {
  return static_cast<uint8_t>(tensor.data[index]);
}

void expect(const StoredTensor& tensor, std::string_view dtype, const std::vector<int64_t>& shape) {
  if (tensor.dtype != dtype)
    fail("{}: {} is {}, but its quantization_config calls for {}", tensor.file, tensor.name, tensor.dtype,
         dtype);
  tensor.expect_shape(shape);
}

int64_t elements_of(const StoredTensor& tensor) {
  int64_t elements = 1;
  for (const int64_t size : tensor.shape) elements *= size;
  return elements;
}

// Makes [rows, words] from word(row, index), in bands whose lines stay in the cache.
template <typename Word>
std::vector<uint8_t> gather_words(int64_t rows, int64_t words, const Word& word) {
  constexpr int64_t kBandRows = 64;
  std::vector<uint8_t> out(rows * words * sizeof(uint32_t));
  for (int64_t first = 0; first < rows; first += kBandRows) {
    for (int64_t index = 0; index < words; ++index) {
      for (int64_t row = first; row < std::min(rows, first + kBandRows); ++row) {
        const uint32_t value = word(row, index);
        std::memcpy(&out[(row * words + index) * sizeof value], &value, sizeof value);
      }
    }
  }
  return out;
}

// Four significant bits times a power of two are exact in BF16.
std::vector<uint8_t> widen_microscaled(const StoredTensor& tensor, const std::vector<float>& scales,
                                       int32_t group) {
  std::array<float, 256> values{};
  for (size_t bits = 0; bits < values.size(); ++bits) values[bits] = widen_float8(static_cast<uint8_t>(bits));
  std::vector<uint8_t> out(2 * tensor.bytes);
  int64_t index = 0;
  for (const float scale : scales) {
    for (const int64_t end = index + group; index < end; ++index) {
      const uint16_t wide = narrow_to_bfloat16(values[byte_at(tensor, index)] * scale);
      std::memcpy(&out[2 * index], &wide, sizeof wide);
    }
  }
  return out;
}

}  // namespace

CodeForm code_form_of(const CodeScheme& scheme, int32_t columns) {
  if (scheme.packing == Packing::kMicroscaledFloat8) return {};
  const bool float4 =
      scheme.packing == Packing::kCompressedFloat4 || scheme.packing == Packing::kModelOptFloat4;
  const CodeType integers = scheme.bits == 8 ? CodeType::kInt8 : CodeType::kInt4;
  return {float4 ? CodeType::kFloat4 : integers, scheme.group > 0 ? scheme.group : columns};
}

StoredCodes::StoredCodes(const CodeScheme& scheme, const StoredTensor& codes, int32_t rows, int32_t columns)
    : scheme_(scheme), rows_(rows), columns_(columns), codes_(&codes) {}

std::optional<StoredCodes> StoredCodes::find(const CodeScheme& scheme, const Finder& finder, int32_t rows,
                                             int32_t columns) {
  const StoredTensor* codes = nullptr;
  const auto weight_if = [&](std::string_view dtype) {
    const StoredTensor* weight = finder("weight");
    return weight != nullptr && weight->dtype == dtype ? weight : nullptr;
  };
  switch (scheme.packing) {
    case Packing::kGptq:
    case Packing::kGptqV2:
    case Packing::kAwq:
      codes = finder("qweight");
      break;
    case Packing::kCompressedIntegers:
      codes = finder("weight_packed");
      if (codes == nullptr && scheme.bits == 8) codes = weight_if("I8");
      break;
    case Packing::kCompressedFloat4:
      codes = finder("weight_packed");
      break;
    case Packing::kModelOptFloat4:
      codes = weight_if(kBytes);
      break;
    case Packing::kMicroscaledFloat8:
      codes = weight_if(kFloat8);
      break;
  }
  if (codes == nullptr) return std::nullopt;
  StoredCodes stored(scheme, *codes, rows, columns);
  stored.find_others(finder);
  return stored;
}

bool StoredCodes::transposed() const {
  return scheme_.packing == Packing::kGptq || scheme_.packing == Packing::kGptqV2 ||
         scheme_.packing == Packing::kAwq;
}

void StoredCodes::find_others(const Finder& finder) {
  const auto required = [&](std::string_view name) {
    const StoredTensor* tensor = finder(name);
    if (tensor == nullptr)
      fail("{}: there is {}, but its module has no {}", codes_->file, codes_->name, name);
    return tensor;
  };
  const auto require_multiple = [&](int32_t size, int32_t unit) {
    if (size % unit != 0)
      fail("{}: {} has a side of {}, which is not a multiple of {}", codes_->file, codes_->name, size, unit);
  };
  scales_ = required(transposed() ? "scales" : "weight_scale");
  if (transposed()) {
    const bool awq = scheme_.packing == Packing::kAwq;
    require_multiple(columns_, 32 / scheme_.bits);
    expect(*codes_, kWords, {awq ? columns_ : words_for(columns_), awq ? words_for(rows_) : rows_});
    scales_->float_type();
    scales_->expect_shape({groups(), rows_});
    zero_points_ = required("qzeros");
    expect(*zero_points_, kWords, {groups(), words_for(rows_)});
    check_order(finder("g_idx"));
  } else if (scheme_.packing == Packing::kCompressedIntegers) {
    const bool packed = codes_->name.ends_with("_packed");
    expect(*codes_, packed ? kWords : "I8", {rows_, packed ? words_for(columns_) : columns_});
    finder("weight_shape");  // the config has told us
    scales_->float_type();
    if (!scheme_.one_scale || elements_of(*scales_) != 1) scales_->expect_shape({rows_, groups()});
    zero_points_ = scheme_.symmetric ? finder("weight_zero_point") : required("weight_zero_point");
    if (zero_points_ != nullptr && zero_points_->dtype == "I8") {
      zero_points_->expect_shape(scales_->shape);
    } else if (zero_points_ != nullptr) {
      expect(*zero_points_, kWords, {words_for(rows_), groups()});
    }
    check_order(finder("weight_g_idx"));
  } else if (scheme_.packing == Packing::kMicroscaledFloat8) {
    require_multiple(columns_, group());
    codes_->expect_shape({rows_, columns_});
    expect(*scales_, kBytes, {rows_, groups()});
  } else {
    require_multiple(columns_, group());
    expect(*codes_, kBytes, {rows_, columns_ / 2});
    expect(*scales_, kFloat8, {rows_, groups()});
    global_scale_ =
        required(scheme_.packing == Packing::kModelOptFloat4 ? "weight_scale_2" : "weight_global_scale");
    global_scale_->float_type();
    if (elements_of(*global_scale_) != 1) global_scale_->expect_shape({1});
  }
}

void StoredCodes::check_order(const StoredTensor* group_indices) const {
  if (group_indices == nullptr) return;
  expect(*group_indices, kWords, {columns_});
  for (int32_t column = 0; column < columns_; ++column) {
    if (static_cast<int32_t>(word_at(*group_indices, column)) == column / group()) continue;
    fail("{}: {} scatters the groups of columns (act-order), which is not supported", group_indices->file,
         group_indices->name);
  }
}

std::vector<float> StoredCodes::read_scales() const {
  const bool exponents = scheme_.packing == Packing::kMicroscaledFloat8;
  const DType type = exponents || global_scale_ != nullptr ? DType::kFloat8 : scales_->float_type();
  const float global =
      global_scale_ != nullptr ? load_element(global_scale_->data, global_scale_->float_type(), 0) : 1;
  const int64_t across = groups();
  const bool lone = elements_of(*scales_) == 1;
  std::vector<float> scales(rows_ * across);
  for (int64_t row = 0; row < rows_; ++row) {
    for (int64_t group = 0; group < across; ++group) {
      const int64_t index = lone ? 0 : transposed() ? group * rows_ + row : row * across + group;
      float scale = exponents ? std::ldexp(1.0F, byte_at(*scales_, index) - 127)
                              : load_element(scales_->data, type, index);
      scale = scheme_.packing == Packing::kCompressedFloat4 ? scale / global : scale * global;
      if (!std::isfinite(scale)) fail("{}: {} holds a scale of {}", scales_->file, scales_->name, scale);
      scales[row * across + group] = scale;
    }
  }
  return scales;
}

std::vector<uint8_t> StoredCodes::read_zero_points() const {
  const int32_t bits = scheme_.bits;
  const int32_t per_word = 32 / bits;
  const uint32_t mask = (1U << bits) - 1;
  // The first GPTQ format stores each less one, and a zero borrows from its neighbour.
  const uint32_t ones = scheme_.packing == Packing::kGptq ? UINT32_MAX / mask : 0;
  const bool plain = zero_points_->dtype == "I8";
  const int64_t across = groups();
  std::vector<uint8_t> zero_points(rows_ * across);
  for (int64_t row = 0; row < rows_; ++row) {
    const int64_t place = scheme_.packing == Packing::kAwq ? kAwqPlaces[row % per_word] : row % per_word;
    for (int64_t group = 0; group < across; ++group) {
      const int64_t index = row * across + group;
      if (plain) {
        zero_points[index] =
            (byte_at(*zero_points_, zero_points_->bytes == 1 ? 0 : index) + mask / 2 + 1) & mask;
        continue;
      }
      const int64_t word =
          transposed() ? group * words_for(rows_) + row / per_word : row / per_word * across + group;
      zero_points[index] = (word_at(*zero_points_, word) + ones) >> (place * bits) & mask;
    }
  }
  return zero_points;
}

HostMatrix StoredCodes::unpack(UnpackedCodes& owner) const {
  const auto keep = [&](std::vector<uint8_t> bytes) {
    return owner.bytes.emplace_back(std::move(bytes)).data();
  };
  HostMatrix matrix{.data = codes_->data, .rows = rows_, .columns = columns_, .row_stride = columns_};
  if (scheme_.packing == Packing::kMicroscaledFloat8) {
    matrix.data = keep(widen_microscaled(*codes_, read_scales(), group()));
    return matrix;
  }
  matrix.codes = form().type;
  matrix.type = global_scale_ != nullptr ? DType::kFloat32 : scales_->float_type();
  matrix.scales = {owner.scales.emplace_back(read_scales()).data(), 1, group(), groups()};
  if (zero_points_ != nullptr) matrix.zero_points = keep(read_zero_points());

  const int64_t words = words_for(columns_);
  if (codes_->dtype == kWords) matrix.row_stride = words * 32 / scheme_.bits;
  if (scheme_.packing == Packing::kAwq) {
    const int64_t stride = words_for(rows_);
    matrix.data = keep(gather_words(rows_, words, [&](int64_t row, int64_t index) {
      uint32_t word = 0;
      for (int64_t i = 0; i < 8; ++i)
        word |= (word_at(*codes_, (8 * index + i) * stride + row / 8) >> (4 * kAwqPlaces[row % 8]) & 15)
                << (4 * i);
      return word;
    }));
  } else if (transposed()) {
    matrix.data = keep(gather_words(
        rows_, words, [&](int64_t row, int64_t index) { return word_at(*codes_, index * rows_ + row); }));
  } else if (codes_->dtype == "I8") {
    std::vector<uint8_t> codes(codes_->bytes);
    std::transform(codes_->data, codes_->data + codes_->bytes, codes.begin(),
                   [](std::byte level) { return static_cast<uint8_t>(level ^ std::byte{0x80}); });
    matrix.data = keep(std::move(codes));
  }
  return matrix;
}

void StoredCodes::release() const {
  for (const StoredTensor* tensor : {codes_, scales_, zero_points_}) {
    if (tensor != nullptr) Safetensors::release(*tensor);
  }
}

}  // namespace katydid
