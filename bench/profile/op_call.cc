#include "bench/profile/op_call.h"

#include <algorithm>

#include "base/format.h"

namespace katydid::bench {
namespace {

// Of those that are present.
template <typename... Tensors>
double bytes_of(const Tensors&... tensors) {
  return static_cast<double>(((tensors.present() ? tensors.bytes() : 0) + ...));
}

// Of one expert.
double elements_of(const Weight& weight) { return static_cast<double>(weight.rows) * weight.columns; }

// A weight's type is its backend's secret, but its size gives the narrow ones away.
const char* precision_of(const Weight& weight) {
  const double element_bytes = static_cast<double>(weight.bytes) / elements_of(weight) / weight.experts;
  return element_bytes < 1 ? " mxfp4" : element_bytes < 2 ? " fp8" : "";
}

std::string shape_of(const Tensor& out) {
  return formatted("{} x {}{}", out.rows, out.columns, out.type == DType::kFloat8 ? " to fp8" : "");
}

std::string shape_of(const Linear& op) {
  const Weight& weight = *op.weight;
  return formatted("m={} n={} k={}{}{}", op.out.rows, weight.rows, weight.columns, precision_of(weight),
                   weight.gated ? " gated" : "");
}

}  // namespace

Work OpCall::work_in(const Batch& batch) const {
  Work work = fixed;
  work.bytes += bytes_per_sequence * static_cast<double>(batch.sequences.size());
  if (operations_per_pair == 0) return work;
  const int32_t reach = window > 0 ? window : INT32_MAX;
  for (const BatchSequence& sequence : batch.sequences) {
    work.bytes += bytes_per_key * (std::min(sequence.past_tokens, reach - 1) + sequence.new_tokens);
    for (int32_t token = 1; token <= sequence.new_tokens; ++token) {
      work.operations += operations_per_pair * std::min(sequence.past_tokens + token, reach);
    }
  }
  return work;
}

OpCall describe(const Embed& op) { return {"Embed", shape_of(op.out), {2 * bytes_of(op.out)}}; }

OpCall describe(const AddNorm& op) {
  const double written_back = op.pending.present() ? bytes_of(op.residual) : 0;
  return {"AddNorm", shape_of(op.out), {bytes_of(op.pending, op.residual, op.out) + written_back}};
}

OpCall describe(const Quantize& op) { return {"Quantize", shape_of(op.out), {bytes_of(op.input, op.out)}}; }

OpCall describe(const Linear& op) {
  return {"Linear",
          shape_of(op),
          {static_cast<double>(op.weight->bytes) + bytes_of(op.input, op.out),
           2 * elements_of(*op.weight) * op.out.rows}};
}

OpCall describe(const GroupedLinear& op) { return {"GroupedLinear", shape_of(op.linear)}; }

OpCall describe(const MixtureOfExperts& op) {
  const int32_t chosen = op.routing.experts_per_token;
  return {"MixtureOfExperts",
          formatted("m={}, {} of {} experts of {} x {}{}", op.out.rows, chosen, op.down->experts,
                    op.down->columns, op.down->rows, precision_of(*op.down)),
          {.operations = 2 * (elements_of(*op.gate_up) + elements_of(*op.down)) * chosen * op.out.rows}};
}

OpCall describe(const Attention& op) {
  const AttentionShape& shape = op.shape;
  return {.name = "Attention",
          .shape = formatted("{}/{} heads of {}{}{}", shape.query_heads, shape.key_value_heads,
                             shape.head_size, shape.float8_cache ? " fp8" : "",
                             op.window > 0 ? formatted(" window={}", op.window) : ""),
          .fixed = {bytes_of(op.qkv, op.gates, op.out)},
          .bytes_per_key = static_cast<double>(shape.cache_bytes_per_token()),
          .operations_per_pair = 4.0 * shape.query_heads * shape.head_size,
          .window = op.window};
}

OpCall describe(const LatentAttention& op) {
  const LatentShape& shape = op.shape;
  return {"LatentAttention",
          formatted("{} heads of rank {}{}{}{}", shape.heads, shape.rank, shape.float8_cache ? " fp8" : "",
                    shape.top_k > 0 ? formatted(" top_k={}", shape.top_k) : "",
                    op.indexer.present() ? " indexer" : "")};
}

OpCall describe(const GatedDelta& op) {
  const DeltaShape& shape = op.shape;
  const double elements = 1.0 * shape.value_heads * shape.key_size * shape.value_size;
  // Each token multiplies the matrices by its key and by its query, and adds a product to them.
  return {.name = "GatedDelta",
          .shape = formatted("{}/{} heads of {} x {}", shape.value_heads, shape.key_heads, shape.key_size,
                             shape.value_size),
          .fixed = {bytes_of(op.projected, op.rates, op.out), 6 * elements * op.out.rows},
          .bytes_per_sequence = 2 * sizeof(float) * elements};
}

OpCall describe(const CopyRows& op) {
  Tensor copied = op.input;
  if (op.order == RowOrder::kGather) copied.rows = op.out.rows;
  return {"CopyRows", shape_of(copied), {2 * bytes_of(copied)}};
}

OpCall describe(const GatherLogitRows& op) {
  return {"GatherLogitRows", shape_of(op.out), {2 * bytes_of(op.out)}};
}

OpCall describe(const AllReduce& op) { return {"AllReduce", shape_of(op.rows)}; }

OpCall describe(const AllGather& op) { return {"AllGather", shape_of(op.out), {bytes_of(op.input, op.out)}}; }

OpCall describe(const Sample& op) { return {"Sample", shape_of(op.logits), {bytes_of(op.logits)}}; }

}  // namespace katydid::bench
