#include "ops/reference/reference_backend.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "base/machine.h"
#include "base/thread_pool.h"
#include "ops/host/float8.h"
#include "ops/host/host_backend.h"
#include "ops/host/routing.h"
#include "ops/reference/reference_sampling.h"

namespace katydid {
namespace {

struct ReferenceWeight final : Weight {
  std::unique_ptr<float[]> elements;  // [experts * rows, columns]
};

const float* row_of(const Weight* weight, int64_t row) {
  return static_cast<const ReferenceWeight*>(weight)->elements.get() + row * weight->columns;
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

// Writes the values of up to kScaleBlock rows of a part.
void unpack_band(const HostMatrix& part, int32_t first_row, bool float8, float* out) {
  if (float8) {
    const Float8Band band(part, first_row);
    for (int32_t row = 0; row < band.rows(); ++row) {
      for (int32_t column = 0; column < part.columns; ++column) {
        *out++ = widen_float8(band.bits(row, column)) * band.scale(row, column);
      }
    }
    return;
  }
  for (int32_t row = first_row; row < std::min(part.rows, first_row + kScaleBlock); ++row) {
    for (int32_t column = 0; column < part.columns; ++column) {
      const float value = part.element(row, column);
      *out++ = part.data != nullptr ? value : widen_bfloat16(narrow_to_bfloat16(value));
    }
  }
}

// One element of a Linear's output.
float project(const Linear& op, int32_t expert, std::span<const float> input, int32_t output) {
  const auto y = [&](int32_t row) {
    const int64_t index = int64_t{expert} * op.weight->rows + row;
    return std::transform_reduce(input.begin(), input.end(), row_of(op.weight, index),
                                 op.bias != nullptr ? op.bias[index] : 0.0, std::plus<double>(),
                                 std::multiplies<double>());
  };
  const double up = op.weight->gated ? y(op.weight->outputs() + output) : 1;
  return static_cast<float>(activated(op.activation, y(output)) * up);
}

// One token through one expert's matrix.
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

class ReferenceBackend final : public HostBackend {
 public:
  explicit ReferenceBackend(const ReferenceOptions& options) : options_(options), pool_(usable_cores()) {}

  std::string description() const override { return "reference"; }
  size_t scratch_bytes(const Capacity& /*capacity*/) const override { return 0; }
  size_t scratch_bytes(const MixtureOfExperts& /*op*/) const override { return 0; }

  std::unique_ptr<Weight> pack(const HostWeight& source) override {
    auto weight = std::make_unique<ReferenceWeight>();
    describe(source, *weight);
    weight->float8_input = source.float8() && options_.float8_input;
    const size_t count = size_t{1} * weight->experts * weight->rows * weight->columns;
    weight->elements = std::make_unique_for_overwrite<float[]>(count);
    weight->bytes = count * sizeof(float);

    struct Band {
      const HostMatrix* part;
      int32_t first_row;
      float* out;
    };
    std::vector<Band> bands;
    float* out = weight->elements.get();
    for (const HostMatrix& part : source.parts) {
      for (int32_t row = 0; row < part.rows; row += kScaleBlock) {
        bands.push_back({&part, row, out + int64_t{row} * part.columns});
      }
      out += int64_t{part.rows} * part.columns;
    }
    pool_.run(std::ssize(bands), [&](int64_t index, int32_t /*thread*/) {
      unpack_band(*bands[index].part, bands[index].first_row, source.float8(), bands[index].out);
    });
    return weight;
  }

 private:
  bool takes_unquantized_input() const override { return true; }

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

  void compute(const Linear& op, std::span<const RowGroup> groups) override {
    constexpr int32_t kTaskOutputs = 64;
    for (const RowGroup& group : groups) {
      pool_.run(divide_up(op.out.columns, kTaskOutputs), [&](int64_t task, int32_t /*thread*/) {
        const auto first = static_cast<int32_t>(task * kTaskOutputs);
        for (int32_t row = group.first_row; row < group.first_row + group.rows; ++row) {
          for (int32_t output = first; output < std::min(first + kTaskOutputs, op.out.columns); ++output) {
            row_of(op.out, row)[output] = project(op, group.expert, row_of(op.input, row), output);
          }
        }
      });
    }
  }

  void compute(const MixtureOfExperts& op) override {
    const int64_t per_token = op.routing.experts_per_token;
    std::vector<ExpertChoice> choices(op.input.rows * per_token);
    for (int32_t row = 0; row < op.input.rows; ++row) route_token(op, row, &choices[row * per_token]);

    std::vector<std::vector<float>> outputs(choices.size());
    pool_.run(std::ssize(choices), [&](int64_t index, int32_t /*thread*/) {
      const std::span<const float> input = row_of(op.input, index / per_token);
      const int32_t expert = choices[index].expert;
      outputs[index] = apply_expert({.weight = op.down}, expert,
                                    apply_expert({.weight = op.gate_up, .activation = op.activation}, expert,
                                                 {input.begin(), input.end()}));
    });

    for (int32_t row = 0; row < op.out.rows; ++row) {
      const double shared = shared_weight(op, row);
      for (int32_t column = 0; column < op.out.columns; ++column) {
        double sum = 0;
        for (int64_t index = row * per_token; index < (row + 1) * per_token; ++index) {
          sum += double{choices[index].weight} * outputs[index][column];
        }
        if (op.shared_output.present()) sum += shared * row_of(op.shared_output, row)[column];
        row_of(op.out, row)[column] = static_cast<float>(sum);
      }
    }
  }

  uint16_t to_cache(float value) const {
    if (options_.cache_type == DType::kBFloat16) return narrow_to_bfloat16(value);
    return narrow_to_float16(std::clamp(value, -65504.0F, 65504.0F));
  }

  float from_cache(uint16_t bits) const {
    return options_.cache_type == DType::kBFloat16 ? widen_bfloat16(bits) : widen_float16(bits);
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
                             [this](float value) { return to_cache(value); });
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
      for (size_t i = 0; i < size; ++i) product += static_cast<double>(query[i]) * from_cache(key[i]);
      scores.push_back(product * op.scale);
    }
    const double largest = std::ranges::max(scores);
    double total = 0;
    std::vector<double> sums(size);
    for (int32_t position = first; position <= token.position; ++position) {
      const uint16_t* value = cached(op, token, position) + value_offset;
      const double weight = std::exp(scores[position - first] - largest);
      total += weight;
      for (size_t i = 0; i < size; ++i) sums[i] += weight * from_cache(value[i]);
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

  ReferenceOptions options_;
  ThreadPool pool_;
};

}  // namespace

std::unique_ptr<Backend> make_reference_backend(const ReferenceOptions& options) {
  return std::make_unique<ReferenceBackend>(options);
}

}  // namespace katydid
