#include "tests/backends/matrix.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "base/format.h"

namespace katydid::testing {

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
    for (int32_t i = 0; i < expected.columns; ++i) {
      const double allowed =
          tolerance.absolute + tolerance.of_element * std::fabs(wanted[i]) + tolerance.of_row_peak * peak;
      if (std::fabs(got[i] - wanted[i]) <= allowed) continue;
      last_wrong_row = row;
      if (wrong++ > 0) continue;
      first = formatted("[{}, {}] is {} instead of {} +- {:.2g}", row, i, got[i], wanted[i], allowed);
    }
  }
  if (wrong == 0) return "";
  return formatted("{}; {} of {} x {} are wrong, the last in row {}", first, wrong, expected.rows,
                   expected.columns, last_wrong_row);
}

RandomWeight::RandomWeight(const WeightRecipe& recipe, uint64_t seed, float amplitude) {
  const Storage storage = recipe.storage;
  const bool transposed = storage == Storage::kTransposed || storage == Storage::kTransposedSlice;
  const bool sliced =
      storage == Storage::kSlice || storage == Storage::kTransposedSlice || storage == Storage::kDummySlice;
  const size_t element_bytes = size_of(recipe.type);
  host_.gated = recipe.gated;
  for (const int32_t rows : recipe.part_rows) {
    seed = random_bits(seed, 0);
    const int32_t lines = transposed ? recipe.columns : rows;
    const int32_t length = transposed ? rows : recipe.columns;
    const int64_t stride = length + (sliced ? 13 : 0);
    HostMatrix& part = host_.parts.emplace_back(HostMatrix{.type = recipe.type,
                                                           .rows = rows,
                                                           .columns = recipe.columns,
                                                           .row_stride = transposed ? 1 : stride,
                                                           .column_stride = transposed ? stride : 1});
    if (storage == Storage::kDummy || storage == Storage::kDummySlice) {
      part.seed = seed;
      part.amplitude = amplitude;
      part.first_index = sliced ? 1005 : 0;
      continue;
    }

    // Lines are copied from random places in a pool, which is much faster than drawing every element.
    constexpr int32_t kPlaces = 1 << 16;
    std::vector<uint8_t> pool((kPlaces + length) * element_bytes);
    for (int32_t i = 0; i < kPlaces + length; ++i) {
      store_element(pool.data(), recipe.type, i, amplitude * random_signed(seed, i));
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
  }
}

}  // namespace katydid::testing
