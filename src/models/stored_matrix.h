#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "checkpoint/quantization.h"
#include "checkpoint/safetensors.h"
#include "models/shard.h"
#include "ops/weight.h"

namespace katydid {

// How many scales a matrix has down and across.
struct ScaleGrid {
  int32_t block_rows = 0;
  int32_t block_columns = 0;
  int32_t down = 0;
  int32_t across = 0;

  ScaleGrid(ScaleLayout layout, int32_t rows, int32_t columns);
  int64_t count() const { return int64_t{down} * across; }
};

// A tensor of a checkpoint as a stack of one or more matrices, with their scales if it is FP8.
class StoredMatrices {
 public:
  // The tensor's shape has been checked.
  StoredMatrices(const StoredTensor& tensor, int32_t count, int32_t rows, int32_t columns);

  // Finds the scales of an FP8 tensor, and fails unless they have the layout's shape and are finite.
  void read_scales(Safetensors& tensors, ScaleLayout layout);

  const StoredTensor& tensor() const { return *tensor_; }
  // Lasts as long as this object.
  HostMatrix matrix(int32_t index) const;

 private:
  const StoredTensor* tensor_;
  int32_t count_;
  HostMatrix first_;
  std::vector<float> scales_;
};

// Makes BF16 copies of parts of stored FP8 matrices, which last as long as it does.
class Widener {
 public:
  // Unlike a slice, the part may start and end inside blocks of scales.
  HostMatrix widen(const HostMatrix& whole, Range rows, Range columns);

 private:
  std::vector<std::vector<uint16_t>> copies_;
};

bool is_float8(const StoredTensor& tensor);

}  // namespace katydid
