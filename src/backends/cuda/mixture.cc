#include "backends/cuda/mixture.h"

#include <algorithm>

#include "backends/cuda/carver.h"
#include "backends/cuda/portable/routing.h"
#include "base/error.h"

namespace katydid::cuda {
namespace {

struct Scratch {
  portable::Dispatch dispatch;
  Tensor activated;
};

Scratch lay_out(Carver& carver, const MixtureOfExperts& op) {
  const int32_t choices = op.input.rows * op.routing.experts_per_token;
  const int32_t groups = std::min(choices, op.gate_up->experts);
  const int32_t rows = round_up(choices + groups * (kGroupAlignment - 1), kGroupAlignment);
  const DType type = op.gate_up->float8_input ? DType::kFloat8 : DType::kBFloat16;
  Scratch scratch;
  scratch.dispatch.experts = op.gate_up->experts;
  scratch.dispatch.choices = carver.take<portable::Choice>(choices);
  scratch.dispatch.groups = carver.take<RowGroup>(groups);
  scratch.dispatch.group_count = groups;
  scratch.activated = carver.take_tensor(type, rows, op.down->columns);
  // The grouped inputs are spent by the time that the experts' outputs, which are no smaller, are written.
  const Tensor inputs{nullptr, type, rows, op.input.columns};
  const Tensor outputs{nullptr, DType::kBFloat16, rows, op.input.columns};
  void* memory = carver.take<std::byte>(std::max(inputs.bytes(), outputs.bytes()));
  scratch.dispatch.inputs = inputs;
  scratch.dispatch.outputs = outputs;
  scratch.dispatch.inputs.data = scratch.dispatch.outputs.data = memory;
  return scratch;
}

}  // namespace

MixtureRunner::MixtureRunner(const Device& device, const GemmRunner& gemm)
    : device_(device), gemm_(gemm), counts_(device.allocate_zeroed(kMaxExperts * sizeof(int32_t))) {}

size_t MixtureRunner::scratch_bytes(const MixtureOfExperts& op) {
  Carver carver;
  lay_out(carver, op);
  return carver.used();
}

void MixtureRunner::run(const MixtureOfExperts& op, const TokenPlace* places) const {
  run_mixture(device_, gemm_, op, static_cast<int32_t*>(counts_.get()), places);
}

void run_mixture(const Device& device, const GemmRunner& gemm, const MixtureOfExperts& op, int32_t* counts,
                 const TokenPlace* places, const portable::GivenChoices& given) {
  Carver carver(op.scratch);
  auto [dispatch, activated] = lay_out(carver, op);
  dispatch.counts = counts;
  dispatch.places = places;
  dispatch.given = given;
  const Grouping grouping{dispatch.groups, dispatch.group_count,
                          op.input.rows * op.routing.experts_per_token};

  portable::route_and_group(device, op, dispatch);
  const int32_t rarity = op.router_logits.columns / op.gate_up->experts;
  gemm.run({.input = dispatch.inputs,
            .weights = PackedWeight::of(*op.gate_up),
            .bias = op.gate_up_bias,
            .activation = op.activation,
            .out = activated,
            .grouping = grouping,
            .rarity = rarity});
  gemm.run({.input = activated,
            .weights = PackedWeight::of(*op.down),
            .bias = op.down_bias,
            .out = dispatch.outputs,
            .grouping = grouping,
            .groups_settled = true,
            .rarity = rarity});
  portable::combine_experts(device, op, dispatch);
}

}  // namespace katydid::cuda
