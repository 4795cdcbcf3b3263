#include "backends/cpu/mixture.h"

#include <algorithm>
#include <array>

#include "ops/host/routing.h"

namespace katydid {
namespace {

// Tokens go through this many at a time. That bounds the scratch, and still gives each expert enough rows to
// repay reading its weights.
constexpr int32_t kPassTokens = 1024;

constexpr int32_t kElsewhere = -1;

// Each array has an entry for every choice of a pass. A choice's place is its row once sorted by expert.
struct Scratch {
  Tensor outputs;         // by place
  Tensor activated;       // by place
  ExpertChoice* choices;  // by token
  int32_t* places;        // by token; kElsewhere for another rank's expert
  int32_t* tokens;        // by place
};

Scratch lay_out(const MixtureOfExperts& op, int32_t count) {
  const Tensor outputs{op.scratch, DType::kFloat32, count, op.down->rows};
  const Tensor activated{outputs.as<std::byte>() + round_up(outputs.bytes(), 256), DType::kFloat32, count,
                         op.down->columns};
  auto* choices = reinterpret_cast<ExpertChoice*>(activated.as<std::byte>() + activated.bytes());
  auto* places = reinterpret_cast<int32_t*>(choices + count);
  return {outputs, activated, choices, places, places + count};
}

void run_pass(const Multiplier& multiplier, const MixtureOfExperts& op, int32_t first_token, int32_t tokens) {
  const int32_t per_token = op.routing.experts_per_token;
  const int32_t count = tokens * per_token;
  const int32_t experts = op.down->experts;
  const Scratch scratch = lay_out(op, count);
  // An exponential costs as much as many plain elements.
  for_each_row(multiplier.pool, tokens, int64_t{16} * op.router_logits.columns, [&](int64_t token) {
    route_token(op, first_token + static_cast<int32_t>(token), scratch.choices + token * per_token);
  });

  std::array<RowGroup, kMaxExperts> all_groups;
  const std::span groups = std::span(all_groups).first(experts);
  for (int32_t index = 0; index < count; ++index) {
    const int32_t expert = scratch.choices[index].expert -= op.first_expert;
    scratch.places[index] = expert >= 0 && expert < experts ? groups[expert].rows++ : kElsewhere;
  }
  for (int32_t expert = 1; expert < experts; ++expert) {
    groups[expert].expert = expert;
    groups[expert].first_row = groups[expert - 1].first_row + groups[expert - 1].rows;
  }
  for (int32_t index = 0; index < count; ++index) {
    if (scratch.places[index] == kElsewhere) continue;
    scratch.places[index] += groups[scratch.choices[index].expert].first_row;
    scratch.tokens[scratch.places[index]] = first_token + index / per_token;
  }
  // The busiest first, so that no thread is left with a long task at the end.
  const auto busy = groups.first(std::ranges::partition(groups, &RowGroup::rows).begin() - groups.begin());
  std::ranges::sort(busy, std::greater(), &RowGroup::rows);

  run_linear(multiplier, {op.input, op.gate_up, op.gate_up_bias, op.activation, scratch.activated}, busy,
             scratch.tokens);
  run_linear(multiplier,
             {.input = scratch.activated, .weight = op.down, .bias = op.down_bias, .out = scratch.outputs},
             busy);

  const int32_t hidden = op.out.columns;
  const auto row_of = [&](const Tensor& tensor, int64_t row) { return tensor.as<float>() + row * hidden; };
  for_each_row(multiplier.pool, tokens, int64_t{per_token} * hidden, [&](int32_t token) {
    const int32_t row = first_token + token;
    float* out = row_of(op.out, row);
    std::fill_n(out, hidden, 0.0F);
    for (int32_t index = token * per_token; index < (token + 1) * per_token; ++index) {
      if (scratch.places[index] == kElsewhere) continue;
      multiplier.kernels.add_scaled(row_of(scratch.outputs, scratch.places[index]), hidden,
                                    scratch.choices[index].weight, out);
    }
    if (!op.shared_output.present()) return;
    multiplier.kernels.add_scaled(row_of(op.shared_output, row), hidden, shared_weight(op, row), out);
  });
}

}  // namespace

size_t mixture_scratch_bytes(const MixtureOfExperts& op) {
  const size_t count = size_t{1} * std::min(op.input.rows, kPassTokens) * op.routing.experts_per_token;
  return round_up(count * op.down->rows * sizeof(float), 256) +
         count * (op.down->columns * sizeof(float) + sizeof(ExpertChoice) + 2 * sizeof(int32_t));
}

void run_mixture(const Multiplier& multiplier, const MixtureOfExperts& op) {
  const int32_t rows = op.input.rows;
  const int32_t pass_tokens = divide_up(rows, std::max(1, divide_up(rows, kPassTokens)));
  for (int32_t first = 0; first < rows; first += pass_tokens) {
    run_pass(multiplier, op, first, std::min(pass_tokens, rows - first));
  }
}

}  // namespace katydid
