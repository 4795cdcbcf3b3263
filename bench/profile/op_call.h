#pragma once

#include <cstdint>
#include <string>

#include "ops/backend.h"

namespace katydid::bench {

// The least that an op must move and compute. Zero where that depends on its data.
struct Work {
  double bytes = 0;
  double operations = 0;         // a product and its sum count as two
  double float8_operations = 0;  // the part of those that is in FP8

  Work& operator+=(const Work& other);
};

// Of a mixture, whose routing decides which of them are read.
struct ExpertReads {
  double bytes_each = 0;
  int32_t held = 0;
  double chance = 0;  // that one is chosen by any token, if routing is even

  // What the busiest of so many ranks, each with other experts, can be expected to read.
  double likely_bytes(int32_t ranks) const;
};

// What a profile knows of one op of a step.
struct OpCall {
  std::string name;
  std::string shape;
  Work fixed;

  // Attention's work depends on the batch, which differs from one replay of a graph to the next.
  double bytes_per_key = 0;
  double operations_per_pair = 0;  // of a query and a key
  int32_t window = 0;
  double bytes_per_sequence = 0;  // of a recurrent state
  // An indexer's, where a sequence is longer than `window`: for a step, and for each of a query's keys.
  Work scoring;
  Work scoring_per_key;

  ExpertReads experts;
  // The size of what the ranks sum, or gather.
  double summed_bytes = 0;
  double gathered_bytes = 0;

  // Takes the sequences of the rank's own attention group.
  Work work_in(const Batch& batch) const;
};

OpCall describe(const Embed& op);
OpCall describe(const AddNorm& op);
OpCall describe(const Quantize& op);
OpCall describe(const Linear& op);
OpCall describe(const GroupedLinear& op);
OpCall describe(const MixtureOfExperts& op);
OpCall describe(const Attention& op);
OpCall describe(const LatentAttention& op);
OpCall describe(const GatedDelta& op);
OpCall describe(const CopyRows& op);
OpCall describe(const GatherLogitRows& op);
OpCall describe(const AllReduce& op);
OpCall describe(const AllGather& op);
OpCall describe(const Sample& op);

}  // namespace katydid::bench
