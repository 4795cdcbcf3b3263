#include "models/stored_codes.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numeric>

#include "base/error.h"
#include "base/machine.h"
#include "base/thread_pool.h"
#include "ops/host/codes.h"

namespace katydid {
namespace {

constexpr std::string_view kWords = "I32";
constexpr std::string_view kBytes = "U8";
constexpr std::string_view kFloat8 = "F8_E4M3";

// The place in a word of each of the eight outputs that AWQ packs into it.
constexpr int32_t kAwqPlaces[] = {0, 4, 1, 5, 2, 6, 3, 7};

// Words are transposed in tiles that read and write whole cache lines.
constexpr int32_t kBandRows = 128;
constexpr int32_t kTileWords = 16;
using Tile = std::array<std::array<uint32_t, kTileWords>, kBandRows>;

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

// Calls `work` with each band of the rows, on as many threads as are worth starting for rows of this many
// elements.
template <typename Work>
void in_bands(int32_t rows, int64_t row_elements, const Work& work) {
  constexpr int64_t kElementsPerThread = 1 << 19;
  constexpr int32_t kMostThreads = 16;  // every rank of the process has as many
  static const int32_t threads = std::min(usable_cores(), kMostThreads);
  ThreadPool(static_cast<int32_t>(std::clamp<int64_t>(rows * row_elements / kElementsPerThread, 1, threads)))
      .run(divide_up(rows, kBandRows), [&](int64_t band, int32_t /*thread*/) {
        const auto first = static_cast<int32_t>(band * kBandRows);
        work(Range{first, std::min(kBandRows, rows - first)});
      });
}

// Makes [rows, words] from fill(rows, words, tile), for ranges that fit a tile.
template <typename Fill>
const uint32_t* gather_words(int32_t rows, int32_t words, UnpackedCodes& owner, const Fill& fill) {
  auto* out = owner.take<uint32_t>(int64_t{rows} * words);
  in_bands(rows, int64_t{8} * words, [&](Range band) {
    Tile tile;
    for (int32_t first = 0; first < words; first += kTileWords) {
      const int32_t count = std::min(kTileWords, words - first);
      fill(band, Range{first, count}, tile);
      for (int64_t row = 0; row < band.size; ++row)
        std::copy_n(tile[row].data(), count, out + (band.first + row) * words + first);
    }
  });
  return out;
}

// Nibble j of word i changes places with nibble i of word j.
void transpose_nibbles(std::array<uint32_t, 8>& words) {
  const auto exchange = [&](size_t distance, uint32_t low_halves) {
    for (size_t i = 0; i < words.size(); ++i) {
      if ((i & distance) != 0) continue;
      const uint32_t difference = (words[i] >> (4 * distance) ^ words[i + distance]) & low_halves;
      words[i] ^= difference << (4 * distance);
      words[i + distance] ^= difference;
    }
  };
  exchange(4, 0x0000FFFF);
  exchange(2, 0x00FF00FF);
  exchange(1, 0x0F0F0F0F);
}

// Gives `part` those columns of `whole`, in that order.
void pick_columns(const HostMatrix& whole, std::span<const int32_t> columns, HostMatrix& part,
                  UnpackedCodes& owner) {
  const int32_t bits = bits_of(whole.codes);
  const int64_t whole_bytes = whole.row_stride * bits / 8;
  part.row_stride = round_up(std::ssize(columns), 8);
  const int64_t part_bytes = part.row_stride * bits / 8;
  auto* const picked = owner.take<uint8_t>(part.rows * part_bytes);
  in_bands(part.rows, whole.columns, [&](Range band) {
    std::vector<uint8_t> spread(whole.row_stride);
    std::vector<uint8_t> sorted(part.row_stride);
    // Copies, since a store of a byte could change whatever is reached through a reference.
    uint8_t* const all = spread.data();
    uint8_t* const chosen = sorted.data();
    const std::span<const int32_t> order = columns;
    const int64_t bytes_in = whole_bytes;
    const int64_t bytes_out = part_bytes;
    for (int64_t row = band.first; row < band.first + band.size; ++row) {
      const uint8_t* codes = static_cast<const uint8_t*>(whole.data) + row * bytes_in;
      uint8_t* const out = picked + row * bytes_out;
      if (bits == 8) {
        std::ranges::transform(order, out, [codes](int32_t column) { return codes[column]; });
        continue;
      }
      for (int64_t i = 0; i < bytes_in; ++i) {
        all[2 * i] = codes[i] & 15;
        all[2 * i + 1] = codes[i] >> 4;
      }
      std::ranges::transform(order, chosen, [all](int32_t column) { return all[column]; });
      for (int64_t i = 0; i < bytes_out; ++i) out[i] = chosen[2 * i] | chosen[2 * i + 1] << 4;
    }
  });
  part.data = picked;
}

// The stored group of each run of `group` columns in a part.
std::vector<int32_t> groups_within(Range columns, int32_t group, int32_t stored_group) {
  std::vector<int32_t> groups;
  for (int32_t column = 0; column < columns.size; column += group)
    groups.push_back((columns.first + column) / stored_group);
  return groups;
}

template <typename Value>
const Value* gather(const Value* whole, int64_t row_size, std::span<const int32_t> rows,
                    UnpackedCodes& owner) {
  auto* out = owner.take<Value>(std::ssize(rows) * row_size);
  for (int64_t row = 0; row < std::ssize(rows); ++row)
    std::copy_n(whole + rows[row] * row_size, row_size, out + row * row_size);
  return out;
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

bool can_cut_codes(const CodeForm& form, int32_t kept) {
  return kept % 8 == 0 && (form.group % block_of(form.type) == 0 || form.group == kept);
}

HostMatrix gather_rows(const HostMatrix& whole, std::span<const int32_t> rows, UnpackedCodes& owner) {
  HostMatrix part = whole;
  part.rows = static_cast<int32_t>(rows.size());
  part.mapping = {};
  const auto* stored = static_cast<const std::byte*>(whole.data);
  if (whole.codes != CodeType::kNone) {
    part.data = gather(stored, whole.row_stride * bits_of(whole.codes) / 8, rows, owner);
    part.scales.values = gather(whole.scales.values, whole.scales.stride, rows, owner);
    if (whole.zero_points != nullptr)
      part.zero_points = gather(whole.zero_points, whole.scales.stride, rows, owner);
    return part;
  }
  KATYDID_CHECK(whole.type != DType::kFloat8);
  const size_t size = size_of(whole.type);
  auto* next = owner.take<std::byte>(std::ssize(rows) * whole.columns * static_cast<int64_t>(size));
  part.data = next;
  part.row_stride = whole.columns;
  part.column_stride = 1;
  for (const int64_t row : rows) {
    for (int64_t column = 0; column < whole.columns; ++column, next += size)
      std::memcpy(next, stored + (row * whole.row_stride + column * whole.column_stride) * size, size);
  }
  return part;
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

void StoredCodes::read_scales(Range rows, std::span<const int32_t> groups, float* out) const {
  const bool exponents = scheme_.packing == Packing::kMicroscaledFloat8;
  const DType type = exponents || global_scale_ != nullptr ? DType::kFloat8 : scales_->float_type();
  const float global =
      global_scale_ != nullptr ? load_element(global_scale_->data, global_scale_->float_type(), 0) : 1;
  const int64_t across = this->groups();
  const bool lone = elements_of(*scales_) == 1;
  for (int64_t row = rows.first; row < rows.first + rows.size; ++row) {
    for (const int64_t group : groups) {
      const int64_t index = lone ? 0 : transposed() ? group * rows_ + row : row * across + group;
      float scale = exponents ? std::ldexp(1.0F, byte_at(*scales_, index) - 127)
                              : load_element(scales_->data, type, index);
      scale = scheme_.packing == Packing::kCompressedFloat4 ? scale / global : scale * global;
      if (!std::isfinite(scale)) fail("{}: {} holds a scale of {}", scales_->file, scales_->name, scale);
      *out++ = scale;
    }
  }
}

void StoredCodes::read_zero_points(Range rows, std::span<const int32_t> groups, uint8_t* out) const {
  const int32_t bits = scheme_.bits;
  const int32_t per_word = 32 / bits;
  const uint32_t mask = (1U << bits) - 1;
  // The first GPTQ format stores each less one, and a zero borrows from its neighbour.
  const uint32_t ones = scheme_.packing == Packing::kGptq ? UINT32_MAX / mask : 0;
  const bool plain = zero_points_->dtype == "I8";
  const int64_t across = this->groups();
  for (int64_t row = rows.first; row < rows.first + rows.size; ++row) {
    const int64_t place = scheme_.packing == Packing::kAwq ? kAwqPlaces[row % per_word] : row % per_word;
    for (const int64_t group : groups) {
      if (plain) {
        const int64_t index = zero_points_->bytes == 1 ? 0 : row * across + group;
        *out++ = (byte_at(*zero_points_, index) + mask / 2 + 1) & mask;
        continue;
      }
      const int64_t word =
          transposed() ? group * words_for(rows_) + row / per_word : row / per_word * across + group;
      *out++ = (word_at(*zero_points_, word) + ones) >> (place * bits) & mask;
    }
  }
}

void StoredCodes::read_codes(Range rows, Range columns, HostMatrix& part, UnpackedCodes& owner) const {
  const int32_t per_word = 32 / scheme_.bits;
  const int32_t words = words_for(columns.size);
  const int64_t first_word = columns.first / per_word;
  part.row_stride = int64_t{words} * per_word;
  if (scheme_.packing == Packing::kAwq) {
    const int64_t stride = words_for(rows_);
    part.data = gather_words(rows.size, words, owner, [&](Range band, Range run, Tile& tile) {
      const int64_t first = rows.first + band.first;
      for (int64_t index = 0; index < run.size; ++index) {
        const int64_t column = 8 * (first_word + run.first + index);
        for (int64_t row = first / 8 * 8; row < first + band.size; row += 8) {
          std::array<uint32_t, 8> square{};
          for (int64_t i = 0; i < 8; ++i) square[i] = word_at(*codes_, (column + i) * stride + row / 8);
          transpose_nibbles(square);
          for (int64_t i = 0; i < 8; ++i) {
            const int64_t place = row + i - first;
            if (place >= 0 && place < band.size) tile[place][index] = square[kAwqPlaces[i]];
          }
        }
      }
    });
  } else if (transposed()) {
    part.data = gather_words(rows.size, words, owner, [&](Range band, Range run, Tile& tile) {
      for (int64_t index = 0; index < run.size; ++index) {
        const int64_t first = (first_word + run.first + index) * rows_ + rows.first + band.first;
        for (int64_t row = 0; row < band.size; ++row) tile[row][index] = word_at(*codes_, first + row);
      }
    });
  } else if (codes_->dtype == "I8") {
    auto* codes = owner.take<std::byte>(rows.size * part.row_stride);
    in_bands(rows.size, columns.size, [&](Range band) {
      for (int64_t row = band.first; row < band.first + band.size; ++row) {
        const std::byte* levels = codes_->data + (rows.first + row) * columns_ + columns.first;
        std::transform(levels, levels + columns.size, codes + row * part.row_stride,
                       [](std::byte level) { return level ^ std::byte{0x80}; });
      }
    });
    part.data = codes;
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
  auto* out = owner.take<uint16_t>(int64_t{rows.size} * columns.size);
  in_bands(rows.size, columns.size, [&](Range band) {
    std::vector<float> scales(groups.size());
    uint16_t* next = out + int64_t{band.first} * columns.size;
    for (int32_t row = rows.first + band.first; row < rows.first + band.first + band.size; ++row) {
      int64_t index = int64_t{row} * columns_ + columns.first;
      read_scales({row, 1}, groups, scales.data());
      for (const float scale : scales) {
        for (const int64_t end = index + run; index < end; ++index)
          *next++ = narrow_to_bfloat16(values[byte_at(*codes_, index)] * scale);
      }
    }
  });
  return {.data = out, .rows = rows.size, .columns = columns.size, .row_stride = columns.size};
}

HostMatrix StoredCodes::unpack(Range rows, Range columns, UnpackedCodes& owner) const {
  if (scheme_.packing == Packing::kMicroscaledFloat8) return widen_microscaled(rows, columns, owner);
  const CodeForm form = code_form_of(scheme_, columns_, columns.size);
  // The config may have said that this module is not quantised, and so let such a cut pass.
  if (columns.size < columns_ && !can_cut_codes(form, columns.size))
    fail("{}: {} cannot be divided into parts of {} inputs", codes_->file, codes_->name, columns.size);
  const std::vector<int32_t> groups = groups_within(columns, form.group, group());
  const int64_t count = rows.size * std::ssize(groups);
  auto* scales = owner.take<float>(count);
  auto* zero_points = zero_points_ != nullptr ? owner.take<uint8_t>(count) : nullptr;
  in_bands(rows.size, columns.size, [&](Range band) {
    const Range stored{rows.first + band.first, band.size};
    read_scales(stored, groups, scales + band.first * groups.size());
    if (zero_points != nullptr) read_zero_points(stored, groups, zero_points + band.first * groups.size());
  });
  // GPTQ stores them even where it is symmetric, and they would cost memory and time.
  const bool needless = zero_points != nullptr && scheme_.symmetric &&
                        std::count(zero_points, zero_points + count, 1 << (scheme_.bits - 1)) == count;
  HostMatrix part{.type = global_scale_ != nullptr ? DType::kFloat32 : scales_->float_type(),
                  .rows = rows.size,
                  .columns = columns.size,
                  .scales = {scales, 1, form.group, std::ssize(groups)},
                  .codes = form.type,
                  .zero_points = needless ? nullptr : zero_points};
  if (order_.empty()) {
    read_codes(rows, columns, part, owner);
    return part;
  }
  UnpackedCodes unsorted;
  HostMatrix whole{.columns = columns_, .codes = form.type};
  read_codes(rows, {0, columns_}, whole, unsorted);
  pick_columns(whole, column_order().subspan(columns.first, columns.size), part, owner);
  return part;
}

HostMatrix StoredCodes::widen(Range rows, Range columns, UnpackedCodes& owner) const {
  if (scheme_.packing == Packing::kMicroscaledFloat8) return widen_microscaled(rows, columns, owner);
  UnpackedCodes narrow;
  const HostMatrix whole = unpack(rows, {0, columns_}, narrow);
  std::vector<int32_t> places(columns_);
  for (int32_t place = 0; place < columns_; ++place) places[order_.empty() ? place : order_[place]] = place;
  auto* out = owner.take<uint16_t>(int64_t{rows.size} * columns.size);
  in_bands(rows.size, columns_, [&](Range band) {
    CodedRow coded(form(), columns_);
    for (int64_t row = band.first; row < band.first + band.size; ++row) {
      coded.read(whole, row);
      for (int32_t column = 0; column < columns.size; ++column)
        out[row * columns.size + column] = narrow_to_bfloat16(coded.element(places[columns.first + column]));
    }
  });
  return {.data = out, .rows = rows.size, .columns = columns.size, .row_stride = columns.size};
}

void StoredCodes::release() const {
  for (const StoredTensor* tensor : {codes_, scales_, zero_points_}) {
    if (tensor != nullptr) Safetensors::release(*tensor);
  }
}

}  // namespace katydid
