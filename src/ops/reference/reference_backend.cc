#include "ops/reference/reference_backend.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "ops/host/host_backend.h"
#include "ops/reference/reference_sampling.h"

namespace katydid {
namespace {

struct ReferenceWeight final : Weight {
  std::vector<float> elements;
};

const float* row_of(const Weight* weight, int64_t row) {
  return static_cast<const ReferenceWeight*>(weight)->elements.data() + row * weight->columns;
}

std::span<float> row_of(const Tensor& tensor, int64_t row) {
  return {tensor.as<float>() + row * tensor.columns, static_cast<size_t>(tensor.columns)};
}

double activated(Activation activation, double x) {
  switch (activation) {
    case Activation::kNone:
      break;
    case Activation::kSilu:
      return x / (1 + std::exp(-x));
    case Activation::kGeluTanh:
      return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
    case Activation::kGeluErf:
      return x / 2 * (1 + std::erf(x / std::numbers::sqrt2));
    case Activation::kRelu:
      return x < 0 ? 0 : x;
  }
  return x;
}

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

void normalise_and_rotate(const Attention& op, const float* gain, int64_t position, std::span<float> head) {
  if (gain != nullptr) normalise(head, NormKind::kRootMeanSquare, op.norm_epsilon, gain, nullptr, head);
  const int64_t half = op.rotary_size / 2;
  for (int64_t i = 0; i < half; ++i) {
    const double cosine = op.rotary_table[(position * half + i) * 2];
    const double sine = op.rotary_table[(position * half + i) * 2 + 1];
    const double first = head[i];
    const double second = head[i + half];
    head[i] = static_cast<float>(first * cosine - second * sine);
    head[i + half] = static_cast<float>(second * cosine + first * sine);
  }
}

class ReferenceBackend final : public HostBackend {
 public:
  std::string description() const override { return "reference"; }
  size_t scratch_bytes(const Capacity& /*capacity*/) const override { return 0; }

  std::unique_ptr<Weight> pack(const HostWeight& source) override {
    auto weight = std::make_unique<ReferenceWeight>();
    describe(source, *weight);
    weight->elements.reserve(static_cast<size_t>(weight->rows) * weight->columns);
    for (const HostMatrix& part : source.parts) {
      for (int32_t row = 0; row < part.rows; ++row) {
        for (int32_t column = 0; column < part.columns; ++column) {
          const float value = part.element(row, column);
          weight->elements.push_back(part.data != nullptr ? value
                                                          : widen_bfloat16(narrow_to_bfloat16(value)));
        }
      }
    }
    weight->bytes = weight->elements.size() * sizeof(float);
    return weight;
  }

 private:
  void compute(const Embed& op) override {
    for (int32_t row = 0; row < op.out.rows; ++row) {
      const TokenRow& token = token_rows()[row];
      const std::span<float> out = row_of(op.out, row);
      std::copy_n(row_of(op.table, token.token), out.size(), out.begin());
      if (op.position_table == nullptr) continue;
      for (size_t i = 0; i < out.size(); ++i) out[i] += row_of(op.position_table, token.position)[i];
    }
  }

  void compute(const AddNorm& op) override {
    for (int32_t row = 0; row < op.out.rows; ++row) {
      const std::span<float> residual = row_of(op.residual, row);
      if (op.pending.present()) {
        for (size_t i = 0; i < residual.size(); ++i) residual[i] += row_of(op.pending, row)[i];
      }
      normalise(residual, op.kind, op.epsilon, op.gain, op.bias, row_of(op.out, row));
    }
  }

  void compute(const Linear& op) override {
    for (int32_t row = 0; row < op.out.rows; ++row) {
      const std::span<const float> input = row_of(op.input, row);
      const auto y = [&](int32_t output) {
        return std::inner_product(input.begin(), input.end(), row_of(op.weight, output),
                                  op.bias != nullptr ? op.bias[output] : 0.0, std::plus<double>(),
                                  std::multiplies<double>());
      };
      for (int32_t output = 0; output < op.out.columns; ++output) {
        const double up = op.weight->gated ? y(op.out.columns + output) : 1;
        row_of(op.out, row)[output] = static_cast<float>(activated(op.activation, y(output)) * up);
      }
    }
  }

  // A token's place in the cache holds its key heads and then its value heads, as its row of qkv does.
  uint16_t* cached(const Attention& op, const TokenRow& token, int32_t position) const {
    const int32_t page_size = capacity().page_size;
    const int64_t place = int64_t{token.pages[position / page_size]} * page_size + position % page_size;
    return static_cast<uint16_t*>(op.cache) + place * 2 * op.shape.key_value_heads * op.shape.head_size;
  }

  void compute(const Attention& op) override {
    const auto size = static_cast<size_t>(op.shape.head_size);
    for (int32_t row = 0; row < op.qkv.rows; ++row) {
      const TokenRow& token = token_rows()[row];
      const std::span<float> qkv = row_of(op.qkv, row);
      for (int32_t head = 0; head < op.shape.query_heads + op.shape.key_value_heads; ++head) {
        const float* gain = head < op.shape.query_heads ? op.query_gain : op.key_gain;
        normalise_and_rotate(op, gain, token.position, qkv.subspan(head * size, size));
      }
      std::ranges::transform(qkv.subspan(op.shape.query_heads * size), cached(op, token, token.position),
                             narrow_to_bfloat16);
    }
    for (int32_t row = 0; row < op.qkv.rows; ++row) {
      for (int32_t head = 0; head < op.shape.query_heads; ++head) attend(op, row, head);
    }
  }

  void attend(const Attention& op, int32_t row, int32_t head) const {
    const TokenRow& token = token_rows()[row];
    const auto size = static_cast<size_t>(op.shape.head_size);
    const size_t key_offset = head / (op.shape.query_heads / op.shape.key_value_heads) * size;
    const size_t value_offset = key_offset + op.shape.key_value_heads * size;
    const std::span<const float> query = row_of(op.qkv, row).subspan(head * size, size);
    const int32_t first = op.window > 0 ? std::max(0, token.position - op.window + 1) : 0;

    std::vector<double> scores;
    for (int32_t position = first; position <= token.position; ++position) {
      const uint16_t* key = cached(op, token, position) + key_offset;
      double product = 0;
      for (size_t i = 0; i < size; ++i) product += static_cast<double>(query[i]) * widen_bfloat16(key[i]);
      scores.push_back(product * op.scale);
    }
    const double largest = std::ranges::max(scores);
    double total = 0;
    std::vector<double> sums(size);
    for (int32_t position = first; position <= token.position; ++position) {
      const uint16_t* value = cached(op, token, position) + value_offset;
      const double weight = std::exp(scores[position - first] - largest);
      total += weight;
      for (size_t i = 0; i < size; ++i) sums[i] += weight * widen_bfloat16(value[i]);
    }
    for (size_t i = 0; i < size; ++i)
      row_of(op.out, row)[head * size + i] = static_cast<float>(sums[i] / total);
  }

  void compute(const Sample& op, StepResult& result) override {
    for (int32_t index = 0; index < op.logits.rows; ++index) {
      const SamplingRow& row = batch().sampling[index];
      result.chosen[index] = reference_sample(row, slot_of(row), row_of(op.logits, index), result.top[index]);
    }
  }
};

}  // namespace

std::unique_ptr<Backend> make_reference_backend() { return std::make_unique<ReferenceBackend>(); }

}  // namespace katydid
