#include "tests/backends/matrix.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "base/format.h"
#include "base/tensor.h"

namespace katydid::testing {
namespace {

constexpr float kLargestFloat8 = 448;

// Of up to kScaleBlock elements of a row.
float float4_deviation(const HostMatrix& part, int32_t row, int32_t first) {
  constexpr float kCodeVariance = 8.5625F;
  const int32_t count = std::min(kScaleBlock, part.columns - first);
  float squares = 0;
  for (int32_t column = first; column < first + count; column += kFloat4Block)
    squares += std::ldexp(kFloat4Block * kCodeVariance, 2 * (part.float4_exponent(row, column) - 127));
  return std::sqrt(squares / static_cast<float>(count));
}

}  // namespace

Matrix random_matrix(int32_t rows, int32_t columns, uint64_t seed, float amplitude, float centre) {
  Matrix matrix{rows, columns, std::vector<float>(static_cast<size_t>(rows) * columns)};
  const uint64_t key = random_bits(seed, 0);
  for (size_t i = 0; i < matrix.values.size(); ++i) {
    matrix.values[i] = widen_bfloat16(narrow_to_bfloat16(centre + amplitude * random_signed(key, i)));
  }
  return matrix;
}

void add_noise(Matrix& matrix, float amplitude) {
  for (size_t i = 0; i < matrix.values.size(); ++i) matrix.values[i] += amplitude * random_signed(0, i);
}

void vary_magnitudes(Matrix& matrix, int32_t octaves) {
  const auto factor = [&](int64_t row, int32_t index) {
    return std::exp2(std::round(static_cast<float>(octaves) * random_signed(random_bits(row, 0), index)));
  };
  for (int64_t row = 0; row < matrix.rows; ++row) {
    for (int32_t first = 0; first < matrix.columns; first += kScaleBlock) {
      const float both = factor(row, 1) * factor(row, first);
      for (int32_t i = first; i < std::min(matrix.columns, first + kScaleBlock); ++i) {
        matrix.values[row * matrix.columns + i] *= both;
      }
    }
  }
}

Matrix select_rows(const Matrix& matrix, const std::vector<int32_t>& rows) {
  Matrix selection{static_cast<int32_t>(rows.size()), matrix.columns, {}};
  selection.values.reserve(rows.size() * matrix.columns);
  for (const int64_t row : rows) {
    const auto start = matrix.values.begin() + row * matrix.columns;
    selection.values.insert(selection.values.end(), start, start + matrix.columns);
  }
  return selection;
}

std::vector<int32_t> random_indices(int32_t count, int32_t limit, uint64_t seed) {
  std::vector<int32_t> indices(count);
  for (int32_t i = 0; i < count; ++i) indices[i] = static_cast<int32_t>(random_bits(seed, i) % limit);
  return indices;
}

std::vector<int32_t> shuffled_indices(int32_t count, uint64_t seed) {
  std::vector<int32_t> indices(count);
  std::iota(indices.begin(), indices.end(), 0);
  for (int32_t i = 1; i < count; ++i) std::swap(indices[i], indices[random_bits(seed, i) % (i + 1)]);
  return indices;
}

std::string differences(const Matrix& actual, const Matrix& expected, const Tolerance& tolerance) {
  if (actual.rows != expected.rows || actual.columns != expected.columns) {
    return formatted("{} x {} instead of {} x {}", actual.rows, actual.columns, expected.rows,
                     expected.columns);
  }
  std::string first;
  int64_t wrong = 0;
  int64_t last_wrong_row = 0;
  for (int64_t row = 0; row < expected.rows; ++row) {
    const float* got = actual.values.data() + row * expected.columns;
    const float* wanted = expected.values.data() + row * expected.columns;
    float peak = 0;
    if (tolerance.of_row_peak > 0) {
      for (int32_t i = 0; i < expected.columns; ++i) peak = std::max(peak, std::fabs(wanted[i]));
    }
    for (int32_t start = 0; start < expected.columns; start += kScaleBlock) {
      const Matrix* scales = tolerance.float8_scales;
      const double scale =
          scales != nullptr ? scales->values[row * scales->columns + start / kScaleBlock] : 0;
      double least_peak = 0;
      double most_peak = 2e-10;  // above the floor of a BlockScale
      for (int32_t i = start; i < std::min(expected.columns, start + kScaleBlock); ++i) {
        const double size = std::fabs(wanted[i]);
        double allowed = tolerance.absolute + tolerance.of_element * size + tolerance.of_row_peak * peak;
        if (tolerance.each != nullptr) allowed += tolerance.each->values[row * expected.columns + i];
        if (scales != nullptr) {
          allowed += 4 * roundoff(DType::kFloat32) * size;
          least_peak = std::max(least_peak, size - allowed);
          most_peak = std::max(most_peak, size + allowed);
          allowed += std::max(roundoff(DType::kFloat8) * (size + allowed), 0x1p-10 * scale);
        }
        if (std::fabs(got[i] - wanted[i]) <= allowed) continue;
        last_wrong_row = row;
        if (wrong++ > 0) continue;
        first = formatted("[{}, {}] is {} instead of {} +- {:.2g}", row, i, got[i], wanted[i], allowed);
      }
      if (scales == nullptr || wrong > 0) continue;
      if (scale * kLargestFloat8 < least_peak || scale * kLargestFloat8 > most_peak) {
        return formatted("the scale at [{}, {}] is {} instead of {} to {}", row, start, scale,
                         least_peak / kLargestFloat8, most_peak / kLargestFloat8);
      }
    }
  }
  if (wrong == 0) return "";
  return formatted("{}; {} of {} x {} are wrong, the last in row {}", first, wrong, expected.rows,
                   expected.columns, last_wrong_row);
}

RandomWeight::RandomWeight(const WeightRecipe& recipe, uint64_t seed, float amplitude)
    : amplitude_(amplitude) {
  const Storage storage = recipe.storage;
  const bool transposed = storage == Storage::kTransposed || storage == Storage::kTransposedSlice;
  const bool sliced =
      storage == Storage::kSlice || storage == Storage::kTransposedSlice || storage == Storage::kDummySlice;
  const size_t element_bytes = size_of(recipe.type);
  host_.gated = recipe.gated;
  host_.experts = recipe.experts;
  host_.quantize = recipe.quantize;

  // Lines are copied from random places in a pool, which is much faster than drawing every element.
  constexpr int32_t kPlaces = 1 << 16;
  const int32_t pooled = kPlaces + std::max(recipe.columns, std::ranges::max(recipe.part_rows));
  const float stored_amplitude = recipe.type == DType::kFloat8 ? kLargestFloat8 : amplitude;
  std::vector<uint8_t> pool(pooled * element_bytes);
  for (int32_t i = 0; i < pooled; ++i) {
    store_element(pool.data(), recipe.type, i, stored_amplitude * random_signed(seed, i));
  }

  for (size_t index = 0; index < recipe.experts * recipe.part_rows.size(); ++index) {
    const int32_t rows = recipe.part_rows[index % recipe.part_rows.size()];
    seed = random_bits(seed, 0);
    const int32_t lines = transposed ? recipe.columns : rows;
    const int32_t length = transposed ? rows : recipe.columns;
    const int64_t stride = length + (sliced ? 13 : 0);
    HostMatrix& part = host_.parts.emplace_back(HostMatrix{.type = recipe.type,
                                                           .rows = rows,
                                                           .columns = recipe.columns,
                                                           .row_stride = transposed ? 1 : stride,
                                                           .column_stride = transposed ? stride : 1});
    part.float4 = recipe.float4;
    if (part.float4) part.row_stride = int64_t{sliced ? 2 : 1} * part.columns;
    if (storage == Storage::kDummy || storage == Storage::kDummySlice) {
      part.seed = seed;
      part.amplitude = amplitude;
      part.first_index = sliced ? 1005 : 0;
      if (recipe.type == DType::kFloat8 && recipe.scaling != Scaling::kBlock) {
        part.amplitude = kLargestFloat8;
        part.scales = random_scales(recipe, part, seed + 2);
      }
      continue;
    }

    if (part.float4) {
      fill_float4(recipe, part, seed);
      continue;
    }
    const size_t offset = storage == Storage::kUnaligned ? 1 : 0;
    const size_t bytes = offset + ((lines - 1) * stride + length) * element_bytes;
    uint8_t* data = storage_.emplace_back(bytes, 0xFF).data() + offset;
    const std::vector<int32_t> places = random_indices(lines, kPlaces, seed + 1);
    for (int32_t line = 0; line < lines; ++line) {
      std::memcpy(data + line * stride * element_bytes, &pool[places[line] * element_bytes],
                  length * element_bytes);
    }
    part.data = data;
    if (recipe.type == DType::kFloat8) part.scales = random_scales(recipe, part, seed + 2);
  }
}

void RandomWeight::fill_float4(const WeightRecipe& recipe, HostMatrix& part, uint64_t seed) {
  const size_t offset = recipe.storage == Storage::kUnaligned ? 1 : 0;
  const int64_t elements = (part.rows - 1) * part.row_stride + part.columns;
  uint8_t* codes = storage_.emplace_back(offset + elements / 2, 0xFF).data() + offset;
  uint8_t* exponents = storage_.emplace_back(offset + elements / kFloat4Block, 0xFF).data() + offset;
  for (int64_t start = 0; start < elements; start += kFloat4Block) {
    if (start % part.row_stride >= part.columns) continue;
    const uint64_t bits[] = {random_bits(seed, start), random_bits(seed, start + 1)};
    std::memcpy(codes + start / 2, bits, sizeof(bits));
    const float octaves = std::log2(amplitude_ / 5) + recipe.scale_octaves * random_signed(seed, start + 2);
    exponents[start / kFloat4Block] = static_cast<uint8_t>(127 + std::lround(octaves));
  }
  part.data = codes;
  part.exponents = exponents;
}

HostScales RandomWeight::random_scales(const WeightRecipe& recipe, const HostMatrix& part, uint64_t seed) {
  HostScales scales{.block_rows = kScaleBlock, .block_columns = kScaleBlock};
  if (recipe.scaling != Scaling::kBlock) {
    scales = {.block_rows = recipe.scaling == Scaling::kRow ? 1 : part.rows, .block_columns = part.columns};
  }
  const int32_t across = divide_up(part.columns, scales.block_columns);
  scales.stride = across + (recipe.storage == Storage::kSlice ? 3 : 0);
  std::vector<float>& values =
      scales_.emplace_back(divide_up(part.rows, scales.block_rows) * scales.stride, NAN);
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    if (i % scales.stride >= across) continue;
    values[i] = amplitude_ / kLargestFloat8 * std::exp2(recipe.scale_octaves * random_signed(seed, i));
  }
  scales.values = values.data();
  return scales;
}

Matrix RandomWeight::deviations() const {
  Matrix deviations{host_.experts * host_.rows(), divide_up(host_.columns(), kScaleBlock), {}};
  for (const HostMatrix& part : host_.parts) {
    for (int32_t row = 0; row < part.rows; ++row) {
      for (int32_t column = 0; column < part.columns; column += kScaleBlock) {
        if (part.float4) {
          deviations.values.push_back(float4_deviation(part, row, column));
          continue;
        }
        const bool scaled = part.scales.values != nullptr;
        const float amplitude = scaled ? kLargestFloat8 * part.scales.at(row, column) : amplitude_;
        deviations.values.push_back(amplitude / std::sqrt(3.0F));
      }
    }
  }
  return deviations;
}

}  // namespace katydid::testing
