#pragma once

#include <vector>

#include "ops/adapter_ops.h"
#include "ops/collective_ops.h"
#include "ops/expert_ops.h"
#include "ops/latent_ops.h"
#include "ops/ops.h"
#include "ops/recurrent_ops.h"

// Lists all that decides an op's result but its inputs and weights, so that two models can be compared.

namespace katydid {

template <typename... Values>
void note(std::vector<double>& list, Values... values) {
  (list.push_back(static_cast<double>(values)), ...);
}

inline void note_settings(std::vector<double>& list, const Embed& op) {
  note(list, op.out.columns, op.scale);
}

inline void note_settings(std::vector<double>& list, const AddNorm& op) { note(list, op.kind, op.epsilon); }

inline void note_settings(std::vector<double>& /*list*/, const Quantize& /*op*/) {}

inline void note_settings(std::vector<double>& list, const Linear& op) {
  note(list, op.activation, op.out.columns);
}

inline void note_settings(std::vector<double>& list, const AddLowRank& op) { note(list, op.activation); }

inline void note_settings(std::vector<double>& list, const MixtureOfExperts& op) {
  const Routing& routing = op.routing;
  note(list, op.activation, routing.experts_per_token, routing.score, routing.groups, routing.kept_groups,
       routing.normalize, routing.scale);
}

inline void note_settings(std::vector<double>& list, const Attention& op) {
  note(list, op.shape.query_heads, op.shape.key_value_heads, op.norm_epsilon, op.rotary_size, op.scale,
       op.window, op.bidirectional, op.shape.float8_cache);
}

inline void note_settings(std::vector<double>& list, const LatentAttention& op) {
  note(list, op.shape.heads, op.shape.top_k, op.norm_epsilon, op.pairs, op.scale, op.indexer.norm_epsilon,
       op.indexer.pairs);
}

inline void note_settings(std::vector<double>& list, const GatedDelta& op) {
  const DeltaShape& shape = op.shape;
  note(list, shape.key_heads, shape.value_heads, shape.key_size, shape.value_size, shape.taps,
       op.norm_epsilon);
}

inline void note_settings(std::vector<double>& list, const CopyRows& op) {
  note(list, op.first_column, op.order);
}

inline void note_settings(std::vector<double>& /*list*/, const AllReduce& /*op*/) {}

inline void note_settings(std::vector<double>& /*list*/, const AllGather& /*op*/) {}

inline void note_settings(std::vector<double>& list, const GatherLogitRows& op) { note(list, op.pooling); }

}  // namespace katydid
