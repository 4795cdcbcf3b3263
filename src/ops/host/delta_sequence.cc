#include "ops/host/delta_sequence.h"

#include <algorithm>

namespace katydid {
namespace {

int64_t matrix_size(const DeltaShape& shape) { return int64_t{shape.key_size} * shape.value_size; }

// Where in a state a token's inputs are.
int64_t inputs_offset(const DeltaShape& shape, int64_t index) {
  return shape.value_heads * matrix_size(shape) + index * (shape.channels() + 2 * shape.value_heads);
}

float* state_at(const GatedDelta& op, int32_t state, int32_t draft_tokens) {
  return static_cast<float*>(op.states) + state * (op.shape.state_bytes(draft_tokens) / sizeof(float));
}

}  // namespace

DeltaSequence::DeltaSequence(const GatedDelta& op, const BatchSequence& sequence, int32_t first_row,
                             int32_t draft_tokens)
    : shape_(op.shape),
      history_(op.shape.taps - 1),
      kept_(sequence.kept_tokens),
      settled_(kept_ + sequence.new_tokens - sequence.tentative_tokens),
      first_row_(first_row),
      source_(sequence.past_tokens > 0 ? state_at(op, sequence.source_state, draft_tokens) : nullptr),
      target_(state_at(op, sequence.target_state, draft_tokens)),
      zeros_(source_ == nullptr ? shape_.channels() + 2 * shape_.value_heads : 0) {
  tokens_.reserve(history_ + kept_ + sequence.new_tokens);
  for (int32_t index = 0; index < history_ + kept_; ++index) {
    const float* inputs = source_ != nullptr ? source_ + inputs_offset(shape_, index) : zeros_.data();
    tokens_.push_back({inputs, inputs + shape_.channels()});
  }
  for (int64_t row = first_row; row < first_row + sequence.new_tokens; ++row) {
    tokens_.push_back({op.projected.as<float>() + row * op.projected.columns,
                       op.rates.as<float>() + row * op.rates.columns});
  }
}

float* DeltaSequence::start_matrix(int32_t head) const {
  const int64_t size = matrix_size(shape_);
  float* matrix = target_ + head * size;
  if (source_ == nullptr) {
    std::fill_n(matrix, size, 0.0F);
  } else if (source_ != target_) {
    std::copy_n(source_ + head * size, size, matrix);
  }
  return matrix;
}

void DeltaSequence::save_inputs() const {
  // Within one state, each token moves to a place before its own.
  for (int64_t index = settled_; index < std::ssize(tokens_); ++index) {
    float* place = target_ + inputs_offset(shape_, index - settled_);
    std::copy_n(tokens_[index].channels, shape_.channels(), place);
    std::copy_n(tokens_[index].rates, 2 * shape_.value_heads, place + shape_.channels());
  }
}

std::vector<DeltaSequence> delta_sequences(const GatedDelta& op, const Batch& batch, int32_t draft_tokens) {
  std::vector<DeltaSequence> sequences;
  sequences.reserve(batch.sequences.size());
  int32_t first_row = 0;
  for (const BatchSequence& sequence : batch.sequences) {
    sequences.emplace_back(op, sequence, first_row, draft_tokens);
    first_row += sequence.new_tokens;
  }
  return sequences;
}

}  // namespace katydid
