#include "bench/profile/op_call.h"

#include <algorithm>
#include <cmath>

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
  return element_bytes < 1 ? " 4-bit" : element_bytes < 2 ? " 8-bit" : "";
}

// Of multiplying so many rows by one expert.
Work products_of(const Weight& weight, double rows) {
  const double operations = 2 * elements_of(weight) * rows;
  return {0, operations, weight.float8_input ? operations : 0};
}

// The same by every expert, all of which are read.
Work work_of(const Weight* weight, int32_t rows) {
  if (weight == nullptr) return {};
  Work work = products_of(*weight, 1.0 * rows * weight->experts);
  work.bytes = static_cast<double>(weight->bytes);
  return work;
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

Work& Work::operator+=(const Work& other) {
  bytes += other.bytes;
  operations += other.operations;
  float8_operations += other.float8_operations;
  return *this;
}

// Each rank's count is taken as binomial, and the mean of the largest is the sum of its chances to exceed
// each number.
double ExpertReads::likely_bytes(int32_t ranks) const {
  if (ranks == 1 || chance >= 1) return bytes_each * held * chance;
  double mean = 0;
  double at_most = 0;
  double log_chance = held * std::log1p(-chance);
  for (int32_t count = 0; count < held; ++count) {
    at_most += std::exp(log_chance);
    mean += 1 - std::pow(at_most, ranks);
    log_chance += std::log(chance / (1 - chance) * (held - count) / (count + 1));
  }
  return bytes_each * mean;
}

Work OpCall::work_in(const Batch& batch) const {
  Work work = fixed;
  work.bytes += bytes_per_sequence * static_cast<double>(batch.sequences.size());
  if (operations_per_pair == 0) return work;
  const int32_t reach = window > 0 ? window : INT32_MAX;
  bool scores = false;
  for (const BatchSequence& sequence : batch.sequences) {
    work.bytes += bytes_per_key * (std::min(sequence.past_tokens, reach - 1) + sequence.new_tokens);
    for (int32_t token = 1; token <= sequence.new_tokens; ++token) {
      const int32_t keys = sequence.past_tokens + token;
      work.operations += operations_per_pair * std::min(keys, reach);
      if (keys <= reach) continue;
      scores = true;
      work += {token == sequence.new_tokens ? scoring_per_key.bytes * keys : 0,
               scoring_per_key.operations * keys, scoring_per_key.float8_operations * keys};
    }
  }
  if (scores) work += scoring;
  return work;
}

OpCall describe(const Embed& op) { return {"Embed", shape_of(op.out), {2 * bytes_of(op.out)}}; }

OpCall describe(const AddNorm& op) {
  const double written_back = op.pending.present() ? bytes_of(op.residual) : 0;
  return {.name = "AddNorm",
          .shape = shape_of(op.out),
          .fixed = {bytes_of(op.pending, op.residual, op.out) + written_back},
          .summed_bytes = op.partial ? bytes_of(op.pending) : 0};
}

OpCall describe(const Quantize& op) { return {"Quantize", shape_of(op.out), {bytes_of(op.input, op.out)}}; }

OpCall describe(const Linear& op) {
  Work work = work_of(op.weight, op.out.rows);
  work.bytes += bytes_of(op.input, op.out);
  return {"Linear", shape_of(op), work};
}

OpCall describe(const GroupedLinear& op) { return {"GroupedLinear", shape_of(op.linear)}; }

OpCall describe(const MixtureOfExperts& op) {
  const int32_t chosen = op.routing.experts_per_token;
  const int32_t held = op.down->experts;
  const int32_t routed = op.router_logits.columns;
  const double rows = 1.0 * op.out.rows * chosen * held / routed;
  Work work = products_of(*op.gate_up, rows);
  work += products_of(*op.down, rows);
  return {.name = "MixtureOfExperts",
          .shape = formatted("m={}, {} of {} experts of {} x {}{}{}", op.out.rows, chosen, routed,
                             op.down->columns, op.down->rows, precision_of(*op.down),
                             held < routed ? formatted(", {} here", held) : ""),
          .fixed = work,
          .experts = {static_cast<double>(op.gate_up->bytes + op.down->bytes) / held, held,
                      1 - std::pow(1 - 1.0 * chosen / routed, op.out.rows)}};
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
  Work work{bytes_of(op.projected, op.indexer.input, op.out)};
  for (const Weight* weight : {op.query_up, op.key_up, op.value_up, op.indexer.key_and_weights})
    work += work_of(weight, op.out.rows);
  const double scoring = 2.0 * shape.index_heads * shape.index_size;
  return {.name = "LatentAttention",
          .shape = formatted("{} heads of rank {}{}{}{}", shape.heads, shape.rank,
                             shape.float8_cache ? " fp8" : "",
                             shape.top_k > 0 ? formatted(" top_k={}", shape.top_k) : "",
                             op.indexer.present() ? " indexer" : ""),
          .fixed = work,
          .bytes_per_key = static_cast<double>(shape.cache_bytes_per_token()),
          .operations_per_pair = 2.0 * shape.heads * (2 * shape.rank + shape.rotary_size),
          .window = shape.top_k,
          .scoring = work_of(op.indexer.query, op.out.rows),
          .scoring_per_key = op.indexer.present()
                                 ? Work{static_cast<double>(shape.index_bytes_per_token()), scoring, scoring}
                                 : Work{}};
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
  if (op.order != RowOrder::kSame && op.order != RowOrder::kScatter) copied.rows = op.out.rows;
  return {"CopyRows", shape_of(copied), {2 * bytes_of(copied)}};
}

OpCall describe(const GatherLogitRows& op) {
  return {"GatherLogitRows", shape_of(op.out), {2 * bytes_of(op.out)}};
}

OpCall describe(const AllReduce& op) {
  return {.name = "AllReduce", .shape = shape_of(op.rows), .summed_bytes = bytes_of(op.rows)};
}

OpCall describe(const AllGather& op) {
  return {.name = "AllGather",
          .shape = shape_of(op.out),
          .fixed = {bytes_of(op.input, op.out)},
          .gathered_bytes = bytes_of(op.out)};
}

OpCall describe(const Sample& op) { return {"Sample", shape_of(op.logits), {bytes_of(op.logits)}}; }

}  // namespace katydid::bench
