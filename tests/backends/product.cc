#include "tests/backends/product.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/format.h"

namespace katydid::testing {
namespace {

// The sum of squares in each run of kScaleBlock columns.
Matrix block_energies(const Matrix& matrix) {
  const int32_t blocks = divide_up(matrix.columns, kScaleBlock);
  Matrix energies{matrix.rows, blocks, std::vector<float>(static_cast<size_t>(matrix.rows) * blocks)};
  for (int64_t row = 0; row < matrix.rows; ++row) {
    for (int32_t column = 0; column < matrix.columns; ++column) {
      const float value = matrix.values[row * matrix.columns + column];
      energies.values[row * blocks + column / kScaleBlock] += value * value;
    }
  }
  return energies;
}

}  // namespace

Product::Product(Backend& backend, Backend& reference, const ProductCase& test) : test_(test) {
  const int32_t columns = test.weight.columns;
  const int32_t experts = test.weight.experts;
  const RandomWeight weight(test.weight, 1, 1 / std::sqrt(static_cast<float>(columns)));
  packed_ = backend.pack(weight.host());
  const int64_t elements = int64_t{experts} * packed_->rows * columns;
  inputs_ =
      random_matrix(static_cast<int32_t>(std::clamp<int64_t>(10'000'000 / elements, 5, 47)), columns, 2);
  vary_magnitudes(inputs_, 3);
  bias_ = random_matrix(experts, packed_->rows, 3, test.bias ? 1 : 0);

  expert_stride_ = round_up(inputs_.rows, kGroupAlignment);
  std::vector<RowGroup> groups;
  std::vector<int32_t> order(static_cast<size_t>(experts) * expert_stride_, -1);
  for (int32_t expert = 0; expert < experts; ++expert) {
    groups.push_back({expert, expert * expert_stride_, inputs_.rows});
    std::iota(order.begin() + groups.back().first_row, order.begin() + groups.back().first_row + inputs_.rows,
              0);
  }
  Rig rig(reference);
  const Linear op{rig.input_rows(inputs_, order, packed_->float8_input ? DType::kFloat8 : DType::kFloat32),
                  rig.pack(weight), rig.vector(bias_), test.activation,
                  rig.output(experts * expert_stride_, packed_->outputs())};
  rig.run(plain_batch(1), GroupedLinear{op, {groups.data(), experts, op.out.rows}});
  expected_ = rig.read(op.out);
  set_tolerances(weight.deviations(), backend.activation_type());
}

void Product::set_tolerances(const Matrix& deviations, DType activations) {
  // In deviations of an element of y. Sums lose a truncated FP32 addition for every few terms, and FP8 tensor
  // cores keep only about 14 bits of each term that they add within a block.
  const double summing = (64 + inputs_.columns / 2.0) * roundoff(DType::kFloat32) +
                         (packed_->float8_input ? kScaleBlock * 0x1p-14 : 0);
  // Where activations are BF16, a hardware tanh with 11 good bits is as good as any.
  const double activating = roundoff(activations) / 8 + 4 * roundoff(DType::kFloat32);
  const Matrix energies = block_energies(inputs_);
  struct Estimate {
    double size;
    double error;
  };
  const auto estimate = [&](int64_t input, int64_t weight_row) {
    double variance = 0;
    for (int32_t block = 0; block < energies.columns; ++block) {
      const double deviation = deviations.values[weight_row * energies.columns + block];
      variance += deviation * deviation * energies.values[input * energies.columns + block];
    }
    const double size = 4 * std::sqrt(variance) + std::fabs(bias_.values[weight_row]);
    return Estimate{size, summing * std::sqrt(variance) + 4 * roundoff(DType::kFloat32) * size};
  };

  allowed_ = expected_;
  for (int64_t row = 0; row < allowed_.rows; ++row) {
    const int64_t input = row % expert_stride_;
    if (input >= inputs_.rows) continue;
    for (int32_t output = 0; output < allowed_.columns; ++output) {
      const int64_t weight_row = row / expert_stride_ * packed_->rows + output;
      auto [size, error] = estimate(input, weight_row);
      // No activation is steeper than 1.13.
      if (test_.activation != Activation::kNone) error = 1.13 * error + activating * size;
      if (packed_->gated) {
        Estimate up = estimate(input, weight_row + allowed_.columns);
        if (test_.activation == Activation::kClampedSwish) {
          size = std::min<double>(size, kSwishLimit);
          up.size = std::min<double>(up.size, kSwishLimit) + 1;
          up.error += roundoff(DType::kFloat32) * up.size;
        }
        error = error * up.size + size * up.error;
      }
      allowed_.values[row * allowed_.columns + output] = static_cast<float>(error);
    }
  }
}

int32_t Product::source_of(int32_t row) const {
  return static_cast<int32_t>(random_bits(4, row) % inputs_.rows);
}

Linear Product::linear(Rig& rig, int32_t rows) const {
  const DType input = packed_->float8_input ? DType::kFloat8 : rig.backend().activation_type();
  DType output = rig.backend().activation_type();
  if (test_.output == Output::kFloat32) output = DType::kFloat32;
  if (test_.output == Output::kFloat8) output = input;
  return {rig.output(rows, inputs_.columns, input), packed_.get(), test_.bias ? rig.vector(bias_) : nullptr,
          test_.activation, rig.output(rows, packed_->outputs(), output)};
}

void Product::prepare(const Rig& rig, const Linear& op, const std::vector<RowGroup>& groups) const {
  std::vector<int32_t> order(op.input.rows, -1);
  for (const RowGroup& group : groups) {
    for (int32_t row = group.first_row; row < group.first_row + group.rows; ++row)
      order[row] = source_of(row);
  }
  rig.write(op.input, inputs_, order);
  rig.write(op.out, {}, {});
}

std::string Product::faults(const Rig& rig, const Linear& op, const std::vector<RowGroup>& groups) const {
  const Matrix out = rig.read(op.out);
  const Matrix all_scales = rig.read_scales(op.out);
  std::vector<bool> accounted_for = rig.poisoned_rows(op.out);
  for (const RowGroup& group : groups) {
    if (group.rows == 0) continue;
    std::fill_n(accounted_for.begin() + group.first_row,
                std::min(round_up(group.rows, kGroupAlignment), out.rows - group.first_row), true);
    std::vector<int32_t> rows(group.rows);
    std::iota(rows.begin(), rows.end(), group.first_row);
    std::vector<int32_t> answers;
    for (const int32_t row : rows) answers.push_back(group.expert * expert_stride_ + source_of(row));
    const Matrix allowed = select_rows(allowed_, answers);
    const Matrix scales = select_rows(all_scales, rows);
    const bool float8 = op.out.type == DType::kFloat8;
    const std::string wrong =
        differences(select_rows(out, rows), select_rows(expected_, answers),
                    {.of_element = roundoff(float8 ? rig.backend().activation_type() : op.out.type),
                     .each = &allowed,
                     .float8_scales = float8 ? &scales : nullptr});
    if (!wrong.empty()) return formatted("expert {} from row {}: {}", group.expert, group.first_row, wrong);
  }
  const auto stray = std::find(accounted_for.begin(), accounted_for.end(), false);
  if (stray == accounted_for.end()) return "";
  return formatted("row {} is in no group and was written", stray - accounted_for.begin());
}

std::string Product::faults(Backend& backend, const std::vector<int32_t>& row_counts) const {
  std::string all;
  for (const int32_t rows : row_counts) {
    if (!backend.is_gpu() && int64_t{rows} * packed_->rows * packed_->columns > 150'000'000) continue;
    Rig rig(backend);
    const Linear op = linear(rig, rows);
    prepare(rig, op, {{.rows = rows}});
    rig.run(plain_batch(1), op);
    if (const std::string wrong = faults(rig, op, {{.rows = rows}}); !wrong.empty())
      all += formatted("{}, {} rows: {}\n", test_.name, rows, wrong);
  }
  return all;
}

}  // namespace katydid::testing
