#include "ops/reference/reference_rows.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "ops/host/float8.h"

namespace katydid {
namespace {

double activated(Activation activation, double x) {
  switch (activation) {
    case Activation::kNone:
      break;
    case Activation::kSilu:
      return x * sigmoid(x);
    case Activation::kGeluTanh:
      return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
    case Activation::kGeluErf:
      return x / 2 * (1 + std::erf(x / std::numbers::sqrt2));
    case Activation::kRelu:
      return x < 0 ? 0 : x;
    case Activation::kTanh:
      return std::tanh(x);
    case Activation::kClampedSwish:
      x = std::min<double>(x, kSwishLimit);
      return x * sigmoid(kSwishSlope * x);
  }
  return x;
}

}  // namespace

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

void normalise(std::span<const float> input, NormKind kind, float epsilon, const float* gain,
               const float* bias, std::span<float> out) {
  const auto count = static_cast<double>(input.size());
  const double mean = kind == NormKind::kLayer ? std::accumulate(input.begin(), input.end(), 0.0) / count : 0;
  double squares = 0;
  for (const float x : input) squares += (x - mean) * (x - mean);
  const double deviation = std::sqrt(squares / count + epsilon);
  for (size_t i = 0; i < input.size(); ++i) {
    out[i] = static_cast<float>((input[i] - mean) / deviation * gain[i] + (bias != nullptr ? bias[i] : 0));
  }
}

void rotate_pair(const float* angle, float& first, float& second) {
  const double cosine = angle[0];
  const double sine = angle[1];
  const double rotated = first * cosine - second * sine;
  second = static_cast<float>(second * cosine + first * sine);
  first = static_cast<float>(rotated);
}

uint16_t narrow_for_cache(DType type, float value) {
  if (type == DType::kBFloat16) return narrow_to_bfloat16(value);
  return narrow_to_float16(std::clamp(value, -65504.0F, 65504.0F));
}

float widen_from_cache(DType type, uint16_t bits) {
  return type == DType::kBFloat16 ? widen_bfloat16(bits) : widen_float16(bits);
}

float activate(Activation activation, double y, double up) {
  if (activation == Activation::kClampedSwish) up = std::clamp<double>(up, -kSwishLimit, kSwishLimit) + 1;
  return static_cast<float>(activated(activation, y) * up);
}

float project(const Linear& op, int32_t expert, std::span<const float> input, int32_t output) {
  const auto y = [&](int32_t row) {
    const int64_t index = int64_t{expert} * op.weight->rows + row;
    return std::transform_reduce(input.begin(), input.end(), row_of(op.weight, index),
                                 op.bias != nullptr ? op.bias[index] : 0.0, std::plus<double>(),
                                 std::multiplies<double>());
  };
  return activate(op.activation, y(output), op.weight->gated ? y(op.weight->outputs() + output) : 1);
}

std::vector<float> apply_expert(const Linear& op, int32_t expert, std::vector<float> input) {
  if (op.weight->float8_input) {
    Tensor narrow{.type = DType::kFloat8, .rows = 1, .columns = op.weight->columns};
    std::vector<float> storage(narrow.bytes() / sizeof(float));
    narrow.data = storage.data();
    quantize_row(input.data(), narrow, 0);
    dequantize_row(narrow, 0, input.data());
  }
  std::vector<float> out(op.weight->outputs());
  for (int32_t output = 0; output < op.weight->outputs(); ++output) {
    out[output] = project(op, expert, input, output);
  }
  return out;
}

}  // namespace katydid
