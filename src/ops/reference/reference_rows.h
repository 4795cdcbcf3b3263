#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "ops/ops.h"

// What the reference's ops share: its weights, and arithmetic on one row.

namespace katydid {

struct ReferenceWeight final : Weight {
  std::unique_ptr<float[]> elements;  // [experts * rows, columns]
};

inline const float* row_of(const Weight* weight, int64_t row) {
  return static_cast<const ReferenceWeight*>(weight)->elements.get() + row * weight->columns;
}

inline std::span<float> row_of(const Tensor& tensor, int64_t row) {
  return {tensor.as<float>() + row * tensor.columns, static_cast<size_t>(tensor.columns)};
}

double sigmoid(double x);

// `out` may be `input`.
void normalise(std::span<const float> input, NormKind kind, float epsilon, const float* gain,
               const float* bias, std::span<float> out);

// Turns the pair by the angle whose cosine and sine are at `angle`.
void rotate_pair(const float* angle, float& first, float& second);

// To and from a 16-bit cache of BF16, or of FP16, which saturates.
uint16_t narrow_for_cache(DType type, float value);
float widen_from_cache(DType type, uint16_t bits);

// activation(y), times what the activation makes of `up`. That is 1 where there is no gate.
float activate(Activation activation, double y, double up);

// One element of a Linear's output.
float project(const Linear& op, int32_t expert, std::span<const float> input, int32_t output);

// One token through one expert's matrix, quantised first if that takes FP8 input.
std::vector<float> apply_expert(const Linear& op, int32_t expert, std::vector<float> input);

}  // namespace katydid
