#include "ops/op_check.h"

#include <bit>
#include <cmath>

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
  KATYDID_CHECK(op.activation != Activation::kClampedSwish || weight.gated);
}

void check_routing(const Routing& routing, int32_t experts) {
  KATYDID_CHECK(routing.groups >= 1 && routing.groups <= kMaxExpertGroups && experts % routing.groups == 0);
  KATYDID_CHECK(routing.kept_groups >= 1 && routing.kept_groups <= routing.groups);
  KATYDID_CHECK(routing.experts_per_token >= 1 && routing.experts_per_token <= kMaxExpertsPerToken);
  KATYDID_CHECK(routing.experts_per_token <= experts / routing.groups * routing.kept_groups);
}

bool is_matrix(const Weight* weight, int32_t experts, int32_t rows, int32_t columns) {
  return weight != nullptr && !weight->gated && weight->experts == experts && weight->rows == rows &&
         weight->columns == columns;
}

void check_indexer(const LatentAttention& op, DType activations) {
  const Indexer& indexer = op.indexer;
  const LatentShape& shape = op.shape;
  KATYDID_CHECK(shape.top_k > 0 && op.query_up != nullptr);
  check_tensor(indexer.input, activations, op.out.rows, indexer.key_and_weights->columns);
  KATYDID_CHECK(
      is_matrix(indexer.key_and_weights, 1, shape.index_size + shape.index_heads, indexer.input.columns));
  KATYDID_CHECK(is_matrix(indexer.query, 1, shape.index_heads * shape.index_size, op.query_up->columns));
  KATYDID_CHECK(!indexer.key_and_weights->float8_input);
  KATYDID_CHECK(indexer.query->float8_input == op.query_up->float8_input);
  KATYDID_CHECK(indexer.key_gain != nullptr && indexer.key_bias != nullptr && indexer.cache != nullptr);
}

void check_multiple_of_16(const char* what, int32_t size, int32_t most) {
  if (size < 16 || size > most || size % 16 != 0) {
    fail("{} must be a multiple of 16 from 16 to {}, not {}", what, most, size);
  }
}

void check_codes(const HostWeight& weight, const HostMatrix& part) {
  const CodeForm form = weight.code_form();
  KATYDID_CHECK(!weight.float8() && !weight.float4());
  KATYDID_CHECK(form.group > 0 && (form.group % block_of(form.type) == 0 || form.group >= part.columns));
  if (part.codes == CodeType::kNone) {
    KATYDID_CHECK(form.type != CodeType::kFloat4);
    return;
  }
  KATYDID_CHECK(!weight.round_to.present() && part.data != nullptr && part.scales.values != nullptr);
  KATYDID_CHECK(part.scales.block_rows == 1 && part.scales.block_columns == form.group);
  KATYDID_CHECK(part.column_stride == 1 && part.row_stride * bits_of(form.type) % 8 == 0);
  KATYDID_CHECK(form.type != CodeType::kFloat4 || part.zero_points == nullptr);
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
    KATYDID_CHECK(part.type == DType::kFloat8 || part.codes != CodeType::kNone ||
                  part.scales.values == nullptr);
    KATYDID_CHECK(part.codes == parts[0].codes);
    if (weight.code_form().present()) check_codes(weight, part);
    KATYDID_CHECK(part.float4 == weight.float4());
    if (!part.float4) continue;
    KATYDID_CHECK(!weight.float8() && (part.data == nullptr) == (part.exponents == nullptr));
    KATYDID_CHECK(part.column_stride == 1 && part.columns % kFloat4Block == 0);
    KATYDID_CHECK(part.data == nullptr || part.row_stride % kFloat4Block == 0);
  }
}

void check_replacement(const HostWeight& source, const Weight& weight) {
  check_weight(source);
  KATYDID_CHECK(source.rows() == weight.rows && source.columns() == weight.columns);
  KATYDID_CHECK(source.gated == weight.gated && source.experts == weight.experts);
}

void check_latent_shape(const LatentShape& shape) {
  if (shape.heads < 1 || shape.heads > kMaxExperts) {
    fail("latent attention must have from 1 to {} heads, not {}", kMaxExperts, shape.heads);
  }
  check_multiple_of_16("the rank of the cached latent", shape.rank, kMaxLatentRank);
  check_multiple_of_16("the rotary size of latent attention", shape.rotary_size, kMaxLatentRotarySize);
  if (shape.float8_cache && shape.rank != kMaxLatentRank) {
    fail("an FP8 cache needs a latent of rank {}, not {}", kMaxLatentRank, shape.rank);
  }
  if (shape.top_k < 0) fail("the indexer cannot select {} tokens", shape.top_k);
  if (shape.top_k == 0) return;
  if (shape.index_heads < 1 || shape.index_heads > kMaxIndexHeads) {
    fail("the indexer must have from 1 to {} heads, not {}", kMaxIndexHeads, shape.index_heads);
  }
  if (shape.index_size < shape.rotary_size || shape.index_size > kMaxIndexSize ||
      !std::has_single_bit(static_cast<uint32_t>(shape.index_size))) {
    fail("the indexer's head size must be a power of two from the rotary size, {}, to {}, not {}",
         shape.rotary_size, kMaxIndexSize, shape.index_size);
  }
}

void check_delta_shape(const DeltaShape& shape) {
  if (shape.key_heads < 1 || shape.value_heads < 1 || shape.value_heads % shape.key_heads != 0) {
    fail("{} value heads of linear attention cannot share {} key heads evenly", shape.value_heads,
         shape.key_heads);
  }
  check_multiple_of_16("the key size of linear attention", shape.key_size, 128);
  check_multiple_of_16("the value size of linear attention", shape.value_size, 128);
  if (shape.taps < 2 || shape.taps > 4)
    fail("the convolution of linear attention must have from 2 to 4 taps, not {}", shape.taps);
}

void check_op(const AddNorm& op, DType activations) {
  check_tensor(op.residual, activations, op.out.rows, op.out.columns);
  check_tensor(op.out, either(op.out, activations, DType::kFloat8), op.residual.rows, op.residual.columns);
  if (op.pending.present()) check_tensor(op.pending, activations, op.out.rows, op.out.columns);
  KATYDID_CHECK(!op.partial || op.pending.present());
}

void check_op(const Quantize& op, DType activations) {
  check_tensor(op.input, activations, op.out.rows, op.out.columns);
  check_tensor(op.out, DType::kFloat8, op.input.rows, op.input.columns);
}

void check_op(const Linear& op, DType activations) {
  KATYDID_CHECK(op.weight->experts == 1);
  check_product(op, activations);
}

void check_op(const AddLowRank& op, DType activations) {
  const int32_t rows = op.input.rows;
  KATYDID_CHECK(op.parts >= 1 && op.parts <= kMaxAdaptedParts);
  KATYDID_CHECK(op.max_rank >= 1 && op.max_rank <= kMaxAdapterRank);
  for (int32_t part = 0; part < op.parts; ++part) KATYDID_CHECK(op.part_ends[part] > op.part_start(part));
  check_tensor(op.input, activations, rows, op.input.columns);
  check_tensor(op.sums, either(op.sums, activations, DType::kFloat32), rows, op.part_ends[op.parts - 1]);
  check_tensor(op.out, op.sums.type, rows, op.gated ? op.sums.columns / 2 : op.sums.columns);
  KATYDID_CHECK(op.gated ? op.sums.columns % 2 == 0 && op.out.data != op.sums.data
                         : op.out.data == op.sums.data);
  KATYDID_CHECK(op.activation != Activation::kClampedSwish || op.gated);
  KATYDID_CHECK(op.ranks != nullptr && op.factors != nullptr && op.scratch != nullptr);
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
  const int32_t routed = op.router_logits.columns;
  KATYDID_CHECK(op.first_expert >= 0 && op.first_expert + gate_up.experts <= routed);
  check_routing(op.routing, routed);
  check_tensor(op.input, activations, rows, down.rows);
  check_tensor(op.router_logits, DType::kFloat32, rows, routed);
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
  KATYDID_CHECK(!op.bidirectional || op.window == 0);
  KATYDID_CHECK(op.key_scale > 0 && std::isfinite(op.key_scale));
  KATYDID_CHECK(op.value_scale > 0 && std::isfinite(op.value_scale));
  KATYDID_CHECK(shape.float8_cache || (op.key_scale == 1 && op.value_scale == 1));
  if (!op.gates.present()) return;
  KATYDID_CHECK(op.out.type == activations);
  check_tensor(op.gates, activations, op.out.rows, op.out.columns);
}

void check_op(const LatentAttention& op, DType activations) {
  const LatentShape& shape = op.shape;
  KATYDID_CHECK(op.key_up != nullptr && op.value_up != nullptr);
  const int32_t key_size = op.key_up->columns;
  const int32_t value_size = op.value_up->rows;
  KATYDID_CHECK(key_size % 16 == 0 && value_size % 16 == 0);
  KATYDID_CHECK(is_matrix(op.key_up, shape.heads, shape.rank, key_size) && !op.key_up->float8_input);
  KATYDID_CHECK(is_matrix(op.value_up, shape.heads, value_size, shape.rank) && !op.value_up->float8_input);
  int32_t query_part = shape.heads * (key_size + shape.rotary_size);
  if (op.query_up != nullptr) {
    KATYDID_CHECK(is_matrix(op.query_up, 1, query_part, op.query_up->columns) && op.query_gain != nullptr);
    query_part = op.query_up->columns;
  }
  check_tensor(op.projected, activations, op.out.rows, query_part + shape.rank + shape.rotary_size);
  check_tensor(op.out, either(op.out, activations, DType::kFloat8), op.projected.rows,
               shape.heads * value_size);
  KATYDID_CHECK(op.latent_gain != nullptr && op.rotary_table != nullptr && op.cache != nullptr);
  KATYDID_CHECK(shape.top_k == 0 || op.selection != nullptr);
  if (op.indexer.present()) check_indexer(op, activations);
}

void check_op(const GatedDelta& op, DType activations) {
  const DeltaShape& shape = op.shape;
  const int32_t rows = op.out.rows;
  check_tensor(op.out, activations, rows, shape.value_heads * shape.value_size);
  check_tensor(op.projected, activations, rows, shape.channels() + op.out.columns);
  check_tensor(op.rates, DType::kFloat32, rows, 2 * shape.value_heads);
  KATYDID_CHECK(op.filter != nullptr && op.decay_rate != nullptr && op.decay_bias != nullptr);
  KATYDID_CHECK(op.norm_gain != nullptr && op.states != nullptr);
}

void check_op(const CopyRows& op, DType activations) {
  KATYDID_CHECK(op.input.type == activations && op.out.type == activations);
  KATYDID_CHECK(op.input.columns % 8 == 0 && op.out.columns % 8 == 0 && op.first_column % 8 == 0);
  KATYDID_CHECK(op.first_column >= 0 && op.first_column + op.input.columns <= op.out.columns);
  KATYDID_CHECK(op.order != RowOrder::kSame || op.input.rows <= op.out.rows);
}

void check_op(const AllReduce& op, DType activations) {
  KATYDID_CHECK(op.rows.type == activations && op.rows.columns % 8 == 0);
}

void check_op(const AllGather& op, int32_t rank, int32_t ranks) {
  const int32_t last_share = op.out.columns - (ranks - 1) * op.share;
  KATYDID_CHECK(op.out.type == DType::kFloat32 && last_share > 0 && last_share <= op.share);
  check_tensor(op.input, DType::kFloat32, op.out.rows, rank == ranks - 1 ? last_share : op.share);
  check_tensor(op.scratch, DType::kFloat32, int64_t{ranks} * op.out.rows, op.share);
}

}  // namespace katydid
