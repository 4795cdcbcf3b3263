#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "ops/weight.h"

namespace katydid::testing {

struct Matrix {
  int32_t rows = 0;
  int32_t columns = 0;
  std::vector<float> values;
};

// Uniform within `amplitude` of `centre`, and exact in BF16, so that every backend starts from the same
// numbers.
Matrix random_matrix(int32_t rows, int32_t columns, uint64_t seed, float amplitude = 1, float centre = 0);

// Moves each element by up to `amplitude`, using all the bits of FP32.
void add_noise(Matrix& matrix, float amplitude);

Matrix select_rows(const Matrix& matrix, const std::vector<int32_t>& rows);

// `count` numbers from 0 to limit - 1.
std::vector<int32_t> random_indices(int32_t count, int32_t limit, uint64_t seed);

// The numbers from 0 to count - 1, in a random order.
std::vector<int32_t> shuffled_indices(int32_t count, uint64_t seed);

// The largest relative error of rounding to the type.
constexpr double roundoff(DType type) { return type == DType::kFloat32 ? 0x1p-24 : 0x1p-8; }

// An element may be off by the sum of these.
struct Tolerance {
  double absolute = 0;
  double of_element = 0;   // times the expected element's magnitude
  double of_row_peak = 0;  // times the largest magnitude in the expected row
};

// Describes the first wrong element and counts the others. Empty if there is none. NaN is always wrong.
std::string differences(const Matrix& actual, const Matrix& expected, const Tolerance& tolerance = {});

// The ways in which a checkpoint holds a matrix.
enum class Storage : uint8_t {
  kDense,
  kUnaligned,
  kSlice,
  kTransposed,
  kTransposedSlice,
  kDummy,
  kDummySlice
};

struct WeightRecipe {
  std::vector<int32_t> part_rows;
  int32_t columns = 0;
  bool gated = false;
  DType type = DType::kBFloat16;
  Storage storage = Storage::kDense;
};

// A weight whose elements are uniform within `amplitude` of zero. Whatever lies between its rows is NaN.
class RandomWeight {
 public:
  RandomWeight(const WeightRecipe& recipe, uint64_t seed, float amplitude);
  RandomWeight(const RandomWeight&) = delete;
  RandomWeight& operator=(const RandomWeight&) = delete;

  const HostWeight& host() const { return host_; }

 private:
  std::vector<std::vector<uint8_t>> storage_;
  HostWeight host_;
};

}  // namespace katydid::testing
