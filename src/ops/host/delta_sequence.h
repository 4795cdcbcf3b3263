#pragma once

#include <cstdint>
#include <vector>

#include "ops/batch.h"
#include "ops/recurrent_ops.h"

namespace katydid {

// One token's inputs to a GatedDelta. Only a new token has z, after its channels.
struct DeltaToken {
  const float* channels = nullptr;
  const float* rates = nullptr;
};

// One sequence's share of a GatedDelta in host memory.
//
// A state there holds the matrices as they were before any tentative token, and then the inputs of the
// taps - 1 tokens before that point and of the tentative ones. Those that are kept go through the matrices
// again, just as they did the first time, so drafts leave no trace even in the last bit.
class DeltaSequence {
 public:
  DeltaSequence(const GatedDelta& op, const BatchSequence& sequence, int32_t first_row, int32_t draft_tokens);

  // The kept tokens and then the new ones. The taps - 1 before them can be read too.
  const DeltaToken* tokens() const { return tokens_.data() + history_; }
  int32_t count() const { return static_cast<int32_t>(tokens_.size()) - history_; }
  int32_t kept() const { return kept_; }
  // How many of them the target's matrices are to stand for.
  int32_t settled() const { return settled_; }
  int32_t first_row() const { return first_row_; }  // of the first new token

  // Gives the target's matrix for a value head its starting value, and returns it.
  float* start_matrix(int32_t head) const;
  // Completes the target. It spoils `tokens`, so it comes after every head.
  void save_inputs() const;

 private:
  DeltaShape shape_;
  int32_t history_;
  int32_t kept_;
  int32_t settled_;
  int32_t first_row_;
  const float* source_;  // null at the sequence's start
  float* target_;
  std::vector<float> zeros_;
  std::vector<DeltaToken> tokens_;
};

std::vector<DeltaSequence> delta_sequences(const GatedDelta& op, const Batch& batch, int32_t draft_tokens);

}  // namespace katydid
