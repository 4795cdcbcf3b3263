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

// Multiplies each row, and then each run of kScaleBlock columns in it, by a power of two up to 2^octaves or
// down to its inverse.
void vary_magnitudes(Matrix& matrix, int32_t octaves);

Matrix select_rows(const Matrix& matrix, const std::vector<int32_t>& rows);

// `count` numbers from 0 to limit - 1.
std::vector<int32_t> random_indices(int32_t count, int32_t limit, uint64_t seed);

// The numbers from 0 to count - 1, in a random order.
std::vector<int32_t> shuffled_indices(int32_t count, uint64_t seed);

// The largest relative error of rounding to the type.
constexpr double roundoff(DType type) {
  if (type == DType::kFloat8) return 0x1p-4;
  if (type == DType::kFloat16) return 0x1p-11;
  return type == DType::kFloat32 ? 0x1p-24 : 0x1p-8;
}

// An element may be off by the sum of these.
struct Tolerance {
  double absolute = 0;
  double of_element = 0;         // times the expected element's magnitude
  double of_row_peak = 0;        // times the largest magnitude in the expected row
  const Matrix* each = nullptr;  // an amount for each element
  // Given for a dequantised matrix, as [rows, blocks]. Elements may then also be off by their rounding, but
  // each scale must be that of its block's largest magnitude, which is not rounded.
  const Matrix* float8_scales = nullptr;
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

// What shares a scale in stored FP8.
enum class Scaling : uint8_t { kBlock, kRow, kTensor };

struct WeightRecipe {
  std::vector<int32_t> part_rows;
  int32_t columns = 0;
  bool gated = false;
  DType type = DType::kBFloat16;
  Storage storage = Storage::kDense;
  Scaling scaling = Scaling::kBlock;
  int32_t experts = 1;
  bool quantize = false;
  float scale_octaves = 4;  // how far stored scales stray to either side
  bool float4 = false;      // in place of `type`. A slice is then every second row, as gpt-oss has its gates
};

// A weight whose elements are uniform within `amplitude` of zero, but for the straying of FP8 scales.
// Whatever lies between its rows is NaN.
class RandomWeight {
 public:
  RandomWeight(const WeightRecipe& recipe, uint64_t seed, float amplitude);
  RandomWeight(const RandomWeight&) = delete;
  RandomWeight& operator=(const RandomWeight&) = delete;

  const HostWeight& host() const { return host_; }
  // The deviation of the elements in each run of kScaleBlock columns, as [experts * rows, blocks].
  Matrix deviations() const;

 private:
  void fill_float4(const WeightRecipe& recipe, HostMatrix& part, uint64_t seed);
  HostScales random_scales(const WeightRecipe& recipe, const HostMatrix& part, uint64_t seed);

  std::vector<std::vector<uint8_t>> storage_;
  std::vector<std::vector<float>> scales_;
  float amplitude_;
  HostWeight host_;
};

}  // namespace katydid::testing
