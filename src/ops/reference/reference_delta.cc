#include "ops/reference/reference_delta.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "ops/reference/reference_rows.h"

namespace katydid {
namespace {

using Values = std::vector<double>;

double softplus(double x) { return std::max(x, 0.0) + std::log1p(std::exp(-std::fabs(x))); }

double sum_of_squares(const Values& values) {
  return std::inner_product(values.begin(), values.end(), values.begin(), 0.0);
}

Values convolved(const GatedDelta& op, const DeltaToken* token, int32_t first_channel, int32_t count) {
  const int32_t taps = op.shape.taps;
  Values values;
  for (int32_t channel = first_channel; channel < first_channel + count; ++channel) {
    double sum = 0;
    for (int32_t tap = 0; tap < taps; ++tap)
      sum += double{op.filter[channel * taps + tap]} * token[tap + 1 - taps].channels[channel];
    values.push_back(sum * sigmoid(sum));
  }
  return values;
}

Values with_length(Values values, double length) {
  const double factor = length / std::sqrt(sum_of_squares(values) + 1e-6);
  for (double& value : values) value *= factor;
  return values;
}

// Takes a token through the matrix, and returns y.
Values advance(const GatedDelta& op, const DeltaToken* token, int32_t head, float* matrix) {
  const DeltaShape& shape = op.shape;
  const int32_t key_channels = shape.key_heads * shape.key_size;
  const int32_t query_start = head / (shape.value_heads / shape.key_heads) * shape.key_size;
  const Values query =
      with_length(convolved(op, token, query_start, shape.key_size), 1 / std::sqrt(shape.key_size));
  const Values key = with_length(convolved(op, token, key_channels + query_start, shape.key_size), 1);
  Values change = convolved(op, token, 2 * key_channels + head * shape.value_size, shape.value_size);
  const double strength = sigmoid(token->rates[head]);
  const double decay = std::exp(
      -op.decay_rate[head] * softplus(double{token->rates[shape.value_heads + head]} + op.decay_bias[head]));

  for (int32_t i = 0; i < shape.key_size; ++i) {
    for (int32_t j = 0; j < shape.value_size; ++j)
      change[j] -= decay * key[i] * matrix[i * shape.value_size + j];
  }
  Values y(shape.value_size);
  for (int32_t i = 0; i < shape.key_size; ++i) {
    for (int32_t j = 0; j < shape.value_size; ++j) {
      float& element = matrix[i * shape.value_size + j];
      element = static_cast<float>(decay * element + strength * key[i] * change[j]);
      y[j] += query[i] * element;
    }
  }
  return y;
}

}  // namespace

void reference_delta(const GatedDelta& op, const DeltaSequence& sequence, int32_t head) {
  const int32_t size = op.shape.value_size;
  float* matrix = sequence.start_matrix(head);
  std::vector<float> tentative;
  for (int32_t index = 0; index < sequence.count(); ++index) {
    if (index == sequence.settled()) {
      tentative.assign(matrix, matrix + op.shape.key_size * size);
      matrix = tentative.data();
    }
    const DeltaToken* token = sequence.tokens() + index;
    const Values y = advance(op, token, head, matrix);
    if (index < sequence.kept()) continue;
    const double deviation = std::sqrt(sum_of_squares(y) / size + op.norm_epsilon);
    const std::span<float> out = row_of(op.out, sequence.first_row() + index - sequence.kept());
    for (int32_t j = 0; j < size; ++j) {
      const double z = token->channels[op.shape.channels() + head * size + j];
      out[head * size + j] = static_cast<float>(y[j] / deviation * op.norm_gain[j] * z * sigmoid(z));
    }
  }
}

}  // namespace katydid
