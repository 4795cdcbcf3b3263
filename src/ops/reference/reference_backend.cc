#include "ops/reference/reference_backend.h"

#include <algorithm>
#include <cmath>

#include "base/machine.h"
#include "base/thread_pool.h"
#include "ops/host/codes.h"
#include "ops/host/float8.h"
#include "ops/host/host_backend.h"
#include "ops/host/routing.h"
#include "ops/op_check.h"
#include "ops/reference/reference_delta.h"
#include "ops/reference/reference_latent.h"
#include "ops/reference/reference_rows.h"
#include "ops/reference/reference_sampling.h"

namespace katydid {
namespace {

void normalise_and_rotate(const Attention& op, const float* gain, int64_t position, std::span<float> head) {
  if (gain != nullptr) normalise(head, NormKind::kRootMeanSquare, op.norm_epsilon, gain, nullptr, head);
  const int64_t half = op.rotary_size / 2;
  for (int64_t i = 0; i < half; ++i) {
    rotate_pair(op.rotary_table + (position * half + i) * 2, head[i], head[i + half]);
  }
}

// Of an element of a token's place in an FP8 cache.
float cache_scale(const Attention& op, size_t index) {
  return index < size_t{1} * op.shape.key_value_heads * op.shape.head_size ? op.key_scale : op.value_scale;
}

// Writes the values of up to kScaleBlock rows of a part.
void unpack_band(const HostMatrix& part, int32_t first_row, const HostWeight& source, float* out) {
  const int32_t end = std::min(part.rows, first_row + kScaleBlock);
  if (source.round_to.present()) {
    CodedRow coded(source.round_to, part.columns);
    for (int32_t row = first_row; row < end; ++row) {
      coded.read(part, row);
      for (int32_t column = 0; column < part.columns; ++column) *out++ = coded.element(column);
    }
    return;
  }
  if (source.float8()) {
    const Float8Band band(part, first_row);
    for (int32_t row = 0; row < band.rows(); ++row) {
      for (int32_t column = 0; column < part.columns; ++column) {
        *out++ = widen_float8(band.bits(row, column)) * band.scale(row, column);
      }
    }
    return;
  }
  for (int32_t row = first_row; row < end; ++row) {
    for (int32_t column = 0; column < part.columns; ++column) {
      const float value = part.element(row, column);
      *out++ = part.data != nullptr ? value : widen_bfloat16(narrow_to_bfloat16(value));
    }
  }
}

void add_low_rank(const AddLowRank& op, int32_t slot, std::span<const float> input, std::span<double> y) {
  for (int32_t part = 0; part < op.parts; ++part) {
    for (int32_t j = 0; j < op.ranks[slot * kMaxAdaptedParts + part]; ++j) {
      const float* factors = static_cast<const float*>(op.factors) + j * op.factor_columns();
      double shrunk = 0;
      for (size_t i = 0; i < input.size(); ++i)
        shrunk += double{input[i]} * factors[op.first_of_a(slot, part) + i];
      for (int32_t column = op.part_start(part); column < op.part_ends[part]; ++column)
        y[column] += shrunk * factors[op.first_of_b(slot) + column];
    }
  }
}

class ReferenceBackend final : public HostBackend {
 public:
  explicit ReferenceBackend(const ReferenceOptions& options) : options_(options), pool_(usable_cores()) {}

  std::string description() const override { return "reference"; }
  size_t scratch_bytes(const Capacity& /*capacity*/) const override { return 0; }
  size_t scratch_bytes(const MixtureOfExperts& /*op*/) const override { return 0; }
  size_t scratch_bytes(const LatentAttention& /*op*/) const override { return 0; }
  size_t scratch_bytes(const AddLowRank& /*op*/) const override { return 0; }

  std::unique_ptr<Weight> pack(const HostWeight& source) override {
    auto weight = std::make_unique<ReferenceWeight>();
    describe(source, *weight);
    weight->float8_input = source.float8() && options_.float8_input;
    const size_t count = size_t{1} * weight->experts * weight->rows * weight->columns;
    weight->elements = std::make_unique_for_overwrite<float[]>(count);
    weight->bytes = count * sizeof(float);
    repack(source, *weight);
    return weight;
  }

  void repack(const HostWeight& source, Weight& weight) override {
    check_replacement(source, weight);
    struct Band {
      const HostMatrix* part;
      int32_t first_row;
      float* out;
    };
    std::vector<Band> bands;
    float* out = static_cast<ReferenceWeight&>(weight).elements.get();
    for (const HostMatrix& part : source.parts) {
      for (int32_t row = 0; row < part.rows; row += kScaleBlock) {
        bands.push_back({&part, row, out + int64_t{row} * part.columns});
      }
      out += int64_t{part.rows} * part.columns;
    }
    pool_.run(std::ssize(bands), [&](int64_t index, int32_t /*thread*/) {
      unpack_band(*bands[index].part, bands[index].first_row, source, bands[index].out);
    });
  }

 private:
  bool takes_unquantized_input() const override { return true; }

  void compute(const Embed& op) override {
    for (int32_t row = 0; row < op.out.rows; ++row) {
      const TokenRow& token = token_rows()[row];
      const std::span<float> out = row_of(op.out, row);
      const int32_t entry = token.token - op.first_token;
      for (size_t i = 0; i < out.size(); ++i) {
        out[i] = entry >= 0 && entry < op.table->rows ? op.scale * row_of(op.table, entry)[i] : 0;
        if (op.position_table != nullptr) out[i] += row_of(op.position_table, token.position)[i];
        if (op.type_table != nullptr) out[i] += row_of(op.type_table, token.type)[i];
      }
    }
  }

  void compute(const AddNorm& op) override {
    for (int32_t row = 0; row < op.out.rows; ++row) {
      const std::span<float> residual = row_of(op.residual, row);
      if (op.pending.present()) {
        std::vector<float> pending(row_of(op.pending, row).begin(), row_of(op.pending, row).end());
        if (op.pending_gain != nullptr)
          normalise(pending, NormKind::kRootMeanSquare, op.epsilon, op.pending_gain, nullptr, pending);
        for (size_t i = 0; i < residual.size(); ++i) residual[i] += pending[i];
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

  void compute(const AddLowRank& op, std::span<const int32_t> slots) override {
    pool_.run(op.out.rows, [&](int64_t row, int32_t /*thread*/) {
      std::vector<double> y(row_of(op.sums, row).begin(), row_of(op.sums, row).end());
      if (slots[row] >= 0) add_low_rank(op, slots[row], row_of(op.input, row), y);
      const std::span<float> out = row_of(op.out, row);
      for (size_t i = 0; i < out.size(); ++i)
        out[i] = activate(op.activation, y[i], op.gated ? y[out.size() + i] : 1);
    });
  }

  void compute(const MixtureOfExperts& op) override {
    const int64_t per_token = op.routing.experts_per_token;
    std::vector<ExpertChoice> choices(op.input.rows * per_token);
    for (int32_t row = 0; row < op.input.rows; ++row) route_token(op, row, &choices[row * per_token]);

    std::vector<std::vector<float>> outputs(choices.size());
    pool_.run(std::ssize(choices), [&](int64_t index, int32_t /*thread*/) {
      const std::span<const float> input = row_of(op.input, index / per_token);
      const int32_t expert = choices[index].expert - op.first_expert;
      if (expert < 0 || expert >= op.down->experts) return;
      outputs[index] = apply_expert(
          {.weight = op.down, .bias = op.down_bias}, expert,
          apply_expert({.weight = op.gate_up, .bias = op.gate_up_bias, .activation = op.activation}, expert,
                       {input.begin(), input.end()}));
    });

    for (int32_t row = 0; row < op.out.rows; ++row) {
      const double shared = shared_weight(op, row);
      for (int32_t column = 0; column < op.out.columns; ++column) {
        double sum = 0;
        for (int64_t index = row * per_token; index < (row + 1) * per_token; ++index) {
          if (!outputs[index].empty()) sum += double{choices[index].weight} * outputs[index][column];
        }
        if (op.shared_output.present()) sum += shared * row_of(op.shared_output, row)[column];
        row_of(op.out, row)[column] = static_cast<float>(sum);
      }
    }
  }

  // A token's place in the cache holds its key heads and then its value heads, as its row of qkv does.
  std::byte* cached(const Attention& op, const TokenRow& token, int32_t position) const {
    const int32_t page_size = capacity().page_size;
    const int64_t place =
        int64_t{token.pages_of(op)[position / page_size]} * page_size + position % page_size;
    return static_cast<std::byte*>(op.cache) + place * op.shape.cache_bytes_per_token();
  }

  void store_cached(const Attention& op, std::byte* place, size_t index, float value) const {
    if (op.shape.float8_cache) {
      place[index] = std::byte{narrow_to_float8(value * (1 / cache_scale(op, index)))};
    } else {
      reinterpret_cast<uint16_t*>(place)[index] = narrow_for_cache(options_.cache_type, value);
    }
  }

  double load_cached(const Attention& op, const std::byte* place, size_t index) const {
    if (!op.shape.float8_cache)
      return widen_from_cache(options_.cache_type, reinterpret_cast<const uint16_t*>(place)[index]);
    return double{widen_float8(static_cast<uint8_t>(place[index]))} * cache_scale(op, index);
  }

  void compute(const Attention& op) override {
    const auto size = static_cast<size_t>(op.shape.head_size);
    for (int32_t row = 0; row < op.qkv.rows; ++row) {
      const TokenRow& token = group_rows()[row];
      const std::span<float> qkv = row_of(op.qkv, row);
      for (int32_t head = 0; head < op.shape.query_heads + op.shape.key_value_heads; ++head) {
        const float* gain = head < op.shape.query_heads ? op.query_gain : op.key_gain;
        normalise_and_rotate(op, gain, token.position, qkv.subspan(head * size, size));
      }
      const std::span<const float> fresh = qkv.subspan(op.shape.query_heads * size);
      std::byte* place = cached(op, token, token.position);
      for (size_t i = 0; i < fresh.size(); ++i) store_cached(op, place, i, fresh[i]);
    }
    for (int32_t row = 0; row < op.qkv.rows; ++row) {
      for (int32_t head = 0; head < op.shape.query_heads; ++head) attend(op, row, head);
    }
  }

  void attend(const Attention& op, int32_t row, int32_t head) const {
    const TokenRow& token = group_rows()[row];
    const auto size = static_cast<size_t>(op.shape.head_size);
    const size_t key_offset = head / (op.shape.query_heads / op.shape.key_value_heads) * size;
    const size_t value_offset = key_offset + op.shape.key_value_heads * size;
    const std::span<const float> query = row_of(op.qkv, row).subspan(head * size, size);
    const int32_t first = op.window > 0 ? std::max(0, token.position - op.window + 1) : 0;
    const int32_t last = op.bidirectional ? token.length - 1 : token.position;

    std::vector<double> scores;
    for (int32_t position = first; position <= last; ++position) {
      const std::byte* place = cached(op, token, position);
      double product = 0;
      for (size_t i = 0; i < size; ++i) product += query[i] * load_cached(op, place, key_offset + i);
      scores.push_back(product * op.scale);
    }
    const double sink = op.sinks != nullptr ? op.sinks[head] : -INFINITY;
    const double largest = std::max(std::ranges::max(scores), sink);
    double total = std::exp(sink - largest);
    std::vector<double> sums(size);
    for (int32_t position = first; position <= last; ++position) {
      const std::byte* place = cached(op, token, position);
      const double weight = std::exp(scores[position - first] - largest);
      total += weight;
      for (size_t i = 0; i < size; ++i) sums[i] += weight * load_cached(op, place, value_offset + i);
    }
    for (size_t i = 0; i < size; ++i) {
      const double gate = op.gates.present() ? sigmoid(row_of(op.gates, row)[head * size + i]) : 1;
      row_of(op.out, row)[head * size + i] = static_cast<float>(sums[i] / total * gate);
    }
  }

  void compute(const LatentAttention& op) override {
    for (const auto stage : {cache_latent_token, attend_latent_token}) {
      pool_.run(op.out.rows, [&](int64_t row, int32_t /*thread*/) {
        const TokenRow& token = group_rows()[row];
        stage(op, options_.cache_type, static_cast<int32_t>(row), token.position, token.pages,
              capacity().page_size);
      });
    }
  }

  void compute(const GatedDelta& op, std::span<const DeltaSequence> sequences) override {
    const int32_t heads = op.shape.value_heads;
    pool_.run(std::ssize(sequences) * heads, [&](int64_t index, int32_t /*thread*/) {
      reference_delta(op, sequences[index / heads], static_cast<int32_t>(index % heads));
    });
  }

  void compute(const Sample& op, StepResult& result) override {
    for (int32_t index = 0; index < op.logits.rows; ++index) {
      const SamplingRow& row = batch().sampling[index];
      result.chosen[index] =
          reference_sample(row, slot_of(row), context_of(row), row_of(op.logits, index), result.top[index]);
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
