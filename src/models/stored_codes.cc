#include "models/stored_codes.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numeric>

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

std::vector<uint8_t> reorder_columns(const HostMatrix& part, std::span<const int32_t> order) {
  const int32_t bits = bits_of(part.codes);
  const int64_t row_bytes = part.row_stride * bits / 8;
  std::vector<uint8_t> out(part.rows * row_bytes);
  for (int64_t row = 0; row < part.rows; ++row) {
    for (int32_t column = 0; column < part.columns; ++column)
      out[row * row_bytes + column * bits / 8] |= part.code(row, order[column]) << (column * bits % 8);
  }
  return out;
}

// The stored group of each run of `group` columns in a part.
std::vector<int32_t> groups_within(Range columns, int32_t group, int32_t stored_group) {
  std::vector<int32_t> groups;
  for (int32_t column = 0; column < columns.size; column += group)
    groups.push_back((columns.first + column) / stored_group);
  return groups;
}

const uint8_t* keep(std::vector<uint8_t> bytes, UnpackedCodes& owner) {
  return owner.bytes.emplace_back(std::move(bytes)).data();
}

}  // namespace

CodeForm code_form_of(const CodeScheme& scheme, int32_t columns, int32_t kept) {
  if (scheme.packing == Packing::kMicroscaledFloat8) return {};
  const bool float4 =
      scheme.packing == Packing::kCompressedFloat4 || scheme.packing == Packing::kModelOptFloat4;
  const CodeType integers = scheme.bits == 8 ? CodeType::kInt8 : CodeType::kInt4;
  const int32_t group = scheme.group > 0 ? scheme.group : columns;
  return {float4 ? CodeType::kFloat4 : integers, kept == columns ? group : std::gcd(group, kept)};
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
    read_order(finder("g_idx"));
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
    read_order(finder("weight_g_idx"));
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

void StoredCodes::read_order(const StoredTensor* group_indices) {
  if (group_indices == nullptr) return;
  expect(*group_indices, kWords, {columns_});
  std::vector<int32_t> indices(columns_);
  std::memcpy(indices.data(), group_indices->data, group_indices->bytes);
  Safetensors::release(*group_indices);
  // compressed-tensors starts them at -1, and leaves them so where it has not reordered.
  if (std::ranges::count(indices, -1) == columns_) return;
  std::vector<int32_t> order(columns_);
  std::iota(order.begin(), order.end(), 0);
  const bool scattered = !std::ranges::is_sorted(indices);
  if (scattered) std::ranges::stable_sort(order, {}, [&](int32_t column) { return indices[column]; });
  for (int32_t place = 0; place < columns_; ++place) {
    if (indices[order[place]] == place / group()) continue;
    fail("{}: {} does not give each group {} columns", group_indices->file, group_indices->name, group());
  }
  if (scattered) order_ = std::move(order);
}

std::vector<float> StoredCodes::read_scales(Range rows, std::span<const int32_t> groups) const {
  const bool exponents = scheme_.packing == Packing::kMicroscaledFloat8;
  const DType type = exponents || global_scale_ != nullptr ? DType::kFloat8 : scales_->float_type();
  const float global =
      global_scale_ != nullptr ? load_element(global_scale_->data, global_scale_->float_type(), 0) : 1;
  const int64_t across = this->groups();
  const bool lone = elements_of(*scales_) == 1;
  std::vector<float> scales;
  scales.reserve(rows.size * groups.size());
  for (int64_t row = rows.first; row < rows.first + rows.size; ++row) {
    for (const int64_t group : groups) {
      const int64_t index = lone ? 0 : transposed() ? group * rows_ + row : row * across + group;
      float scale = exponents ? std::ldexp(1.0F, byte_at(*scales_, index) - 127)
                              : load_element(scales_->data, type, index);
      scale = scheme_.packing == Packing::kCompressedFloat4 ? scale / global : scale * global;
      if (!std::isfinite(scale)) fail("{}: {} holds a scale of {}", scales_->file, scales_->name, scale);
      scales.push_back(scale);
    }
  }
  return scales;
}

std::vector<uint8_t> StoredCodes::read_zero_points(Range rows, std::span<const int32_t> groups) const {
  const int32_t bits = scheme_.bits;
  const int32_t per_word = 32 / bits;
  const uint32_t mask = (1U << bits) - 1;
  // The first GPTQ format stores each less one, and a zero borrows from its neighbour.
  const uint32_t ones = scheme_.packing == Packing::kGptq ? UINT32_MAX / mask : 0;
  const bool plain = zero_points_->dtype == "I8";
  const int64_t across = this->groups();
  std::vector<uint8_t> zero_points;
  zero_points.reserve(rows.size * groups.size());
  for (int64_t row = rows.first; row < rows.first + rows.size; ++row) {
    const int64_t place = scheme_.packing == Packing::kAwq ? kAwqPlaces[row % per_word] : row % per_word;
    for (const int64_t group : groups) {
      if (plain) {
        const int64_t index = zero_points_->bytes == 1 ? 0 : row * across + group;
        zero_points.push_back((byte_at(*zero_points_, index) + mask / 2 + 1) & mask);
        continue;
      }
      const int64_t word =
          transposed() ? group * words_for(rows_) + row / per_word : row / per_word * across + group;
      zero_points.push_back((word_at(*zero_points_, word) + ones) >> (place * bits) & mask);
    }
  }
  return zero_points;
}

void StoredCodes::read_codes(Range rows, Range columns, HostMatrix& part, UnpackedCodes& owner) const {
  const int32_t per_word = 32 / scheme_.bits;
  const int64_t words = words_for(columns.size);
  part.row_stride = words * per_word;
  if (scheme_.packing == Packing::kAwq) {
    const int64_t stride = words_for(rows_);
    const auto word = [&](int64_t own_row, int64_t index) {
      const int64_t row = rows.first + own_row;
      uint32_t codes = 0;
      for (int64_t i = 0; i < 8; ++i) {
        const uint32_t outputs = word_at(*codes_, (columns.first + 8 * index + i) * stride + row / 8);
        codes |= (outputs >> (4 * kAwqPlaces[row % 8]) & 15) << (4 * i);
      }
      return codes;
    };
    part.data = keep(gather_words(rows.size, words, word), owner);
  } else if (transposed()) {
    const int64_t first = int64_t{columns.first} / per_word * rows_ + rows.first;
    const auto word = [&](int64_t row, int64_t index) {
      return word_at(*codes_, first + index * rows_ + row);
    };
    part.data = keep(gather_words(rows.size, words, word), owner);
  } else if (codes_->dtype == "I8") {
    std::vector<uint8_t> codes(rows.size * part.row_stride);
    for (int64_t row = 0; row < rows.size; ++row) {
      const std::byte* levels = codes_->data + (rows.first + row) * columns_ + columns.first;
      std::transform(levels, levels + columns.size, &codes[row * part.row_stride],
                     [](std::byte level) { return static_cast<uint8_t>(level ^ std::byte{0x80}); });
    }
    part.data = keep(std::move(codes), owner);
  } else {
    part.row_stride = codes_->dtype == kWords ? words_for(columns_) * per_word : columns_;
    part.data = codes_->data + (rows.first * part.row_stride + columns.first) * scheme_.bits / 8;
    part.mapping = codes_->mapping;
  }
}

// Four significant bits times a power of two are exact in BF16.
HostMatrix StoredCodes::widen_microscaled(Range rows, Range columns, UnpackedCodes& owner) const {
  std::array<float, 256> values{};
  for (size_t bits = 0; bits < values.size(); ++bits) values[bits] = widen_float8(static_cast<uint8_t>(bits));
  const int32_t run = std::gcd(group(), columns.size);
  const std::vector<int32_t> groups = groups_within(columns, run, group());
  std::vector<uint8_t> out(sizeof(uint16_t) * rows.size * columns.size);
  uint8_t* next = out.data();
  for (int32_t row = rows.first; row < rows.first + rows.size; ++row) {
    int64_t index = int64_t{row} * columns_ + columns.first;
    for (const float scale : read_scales({row, 1}, groups)) {
      for (const int64_t end = index + run; index < end; ++index, next += sizeof(uint16_t)) {
        const uint16_t wide = narrow_to_bfloat16(values[byte_at(*codes_, index)] * scale);
        std::memcpy(next, &wide, sizeof wide);
      }
    }
  }
  return {.data = keep(std::move(out), owner),
          .rows = rows.size,
          .columns = columns.size,
          .row_stride = columns.size};
}

HostMatrix StoredCodes::unpack(Range rows, Range columns, UnpackedCodes& owner) const {
  if (scheme_.packing == Packing::kMicroscaledFloat8) return widen_microscaled(rows, columns, owner);
  const CodeForm form = code_form_of(scheme_, columns_, columns.size);
  // The config may have said that this module is not quantised, and so let such a cut pass.
  if (columns.size < columns_ && (!order_.empty() || columns.size % kCodesPerCut != 0 ||
                                  (form.group % block_of(form.type) != 0 && form.group != columns.size))) {
    fail("{}: {} cannot be divided into parts of {} inputs", codes_->file, codes_->name, columns.size);
  }
  const std::vector<int32_t> groups = groups_within(columns, form.group, group());
  HostMatrix part{.type = global_scale_ != nullptr ? DType::kFloat32 : scales_->float_type(),
                  .rows = rows.size,
                  .columns = columns.size,
                  .scales = {owner.scales.emplace_back(read_scales(rows, groups)).data(), 1, form.group,
                             std::ssize(groups)},
                  .codes = form.type};
  if (zero_points_ != nullptr) {
    std::vector<uint8_t> zero_points = read_zero_points(rows, groups);
    // GPTQ stores them even where it is symmetric, and they would cost memory and time.
    const bool needless = scheme_.symmetric &&
                          std::ranges::count(zero_points, 1 << (scheme_.bits - 1)) == std::ssize(zero_points);
    if (!needless) part.zero_points = keep(std::move(zero_points), owner);
  }
  read_codes(rows, columns, part, owner);
  if (!order_.empty()) {
    part.data = keep(reorder_columns(part, order_), owner);
    part.mapping = {};
  }
  return part;
}

void StoredCodes::release() const {
  for (const StoredTensor* tensor : {codes_, scales_, zero_points_}) {
    if (tensor != nullptr) Safetensors::release(*tensor);
  }
}

}  // namespace katydid
