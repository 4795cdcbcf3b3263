#include "ops/op_check.h"

#include "base/error.h"

namespace katydid {
namespace {

// For a tensor that may have either of two types.
DType either(const Tensor& tensor, DType usual, DType other) { return tensor.type == other ? other : usual; }

void check_product(const Linear& op, DType activations) {
  const Weight& weight = *op.weight;
  check_tensor(op.input, weight.float8_input ? DType::kFloat8 : activations, op.out.rows, weight.columns);
  const DType output = op.out.type == DType::kFloat8 && weight.gated && weight.float8_input
                           ? DType::kFloat8
                           : either(op.out, activations, DType::kFloat32);
  check_tensor(op.out, output, op.input.rows, weight.outputs());
}

void check_routing(const Routing& routing, int32_t experts) {
  KATYDID_CHECK(routing.groups >= 1 && routing.groups <= kMaxExpertGroups && experts % routing.groups == 0);
  KATYDID_CHECK(routing.kept_groups >= 1 && routing.kept_groups <= routing.groups);
  KATYDID_CHECK(routing.experts_per_token >= 1 && routing.experts_per_token <= kMaxExpertsPerToken);
  KATYDID_CHECK(routing.experts_per_token <= experts / routing.groups * routing.kept_groups);
}

}  // namespace

void check_tensor(const Tensor& tensor, DType type, int64_t rows, int32_t columns) {
  if (tensor.type == type && tensor.rows == rows && tensor.columns == columns) return;
  fail("internal error: an op was given a {} tensor of {} x {} instead of a {} one of {} x {}",
       name_of(tensor.type), tensor.rows, tensor.columns, name_of(type), rows, columns);
}

void check_weight(const HostWeight& weight) {
  const std::vector<HostMatrix>& parts = weight.parts;
  KATYDID_CHECK(weight.experts >= 1 && weight.experts <= kMaxExperts);
  KATYDID_CHECK(!parts.empty() && parts.size() % weight.experts == 0);
  const size_t parts_each = parts.size() / weight.experts;
  KATYDID_CHECK(!weight.gated || (parts_each == 2 && parts[0].rows == parts[1].rows));
  for (size_t index = 0; index < parts.size(); ++index) {
    const HostMatrix& part = parts[index];
    KATYDID_CHECK(part.rows > 0 && part.rows == parts[index % parts_each].rows);
    KATYDID_CHECK(part.columns > 0 && part.columns == weight.columns());
    KATYDID_CHECK((part.type == DType::kFloat8) == (parts[0].type == DType::kFloat8));
    KATYDID_CHECK(part.type != DType::kFloat8 || part.data == nullptr || part.scales.values != nullptr);
  }
}

void check_op(const AddNorm& op, DType activations) {
  check_tensor(op.residual, activations, op.out.rows, op.out.columns);
  check_tensor(op.out, either(op.out, activations, DType::kFloat8), op.residual.rows, op.residual.columns);
  if (op.pending.present()) check_tensor(op.pending, activations, op.out.rows, op.out.columns);
}

void check_op(const Quantize& op, DType activations) {
  check_tensor(op.input, activations, op.out.rows, op.out.columns);
  check_tensor(op.out, DType::kFloat8, op.input.rows, op.input.columns);
}

void check_op(const Linear& op, DType activations) {
  KATYDID_CHECK(op.weight->experts == 1);
  check_product(op, activations);
}

void check_op(const GroupedLinear& op, DType activations) {
  KATYDID_CHECK(op.grouping.groups != nullptr && op.grouping.count >= 1);
  check_product(op.linear, activations);
}

void check_op(const MixtureOfExperts& op, DType activations) {
  const Weight& gate_up = *op.gate_up;
  const Weight& down = *op.down;
  const int32_t rows = op.input.rows;
  KATYDID_CHECK(gate_up.gated && !down.gated && down.experts == gate_up.experts);
  KATYDID_CHECK(down.rows == gate_up.columns && down.columns == gate_up.outputs());
  KATYDID_CHECK(down.float8_input == gate_up.float8_input);
  check_routing(op.routing, gate_up.experts);
  check_tensor(op.input, activations, rows, down.rows);
  check_tensor(op.router_logits, DType::kFloat32, rows, gate_up.experts);
  check_tensor(op.out, activations, rows, down.rows);
  if (op.shared_output.present()) check_tensor(op.shared_output, activations, rows, down.rows);
  if (op.shared_gate.present()) {
    KATYDID_CHECK(op.shared_output.present());
    check_tensor(op.shared_gate, DType::kFloat32, rows, 1);
  }
}

void check_op(const Attention& op, DType activations) {
  const AttentionShape& shape = op.shape;
  check_tensor(op.qkv, activations, op.out.rows,
               (shape.query_heads + 2 * shape.key_value_heads) * shape.head_size);
  check_tensor(op.out, either(op.out, activations, DType::kFloat8), op.qkv.rows,
               shape.query_heads * shape.head_size);
  KATYDID_CHECK(op.rotary_size % 2 == 0 && op.rotary_size <= shape.head_size);
}

}  // namespace katydid
