#pragma once

#include <cstdint>
#include <deque>
#include <span>
#include <vector>

#include "ops/backend.h"
#include "ops/group_batch.h"
#include "ops/host/delta_sequence.h"
#include "ops/host/sampler_slot.h"

namespace katydid {

// One row of the step being launched.
struct TokenRow {
  int32_t token = 0;  // an id, never last_token_of
  int32_t position = 0;
  const int32_t* pages = nullptr;  // its sequence's page table
  int32_t type = 0;
  int32_t length = 0;                     // of its sequence, with all of this step's tokens
  const int32_t* window_pages = nullptr;  // the same table, unless windows have their own

  const int32_t* pages_of(const Attention& op) const { return op.window > 0 ? window_pages : pages; }
};

// Where a sequence's token is in a cache, counted in tokens.
inline int32_t slot_at(const int32_t* pages, int32_t page_size, int32_t position) {
  return pages[position / page_size] * page_size + position % page_size;
}

// All that backends in host memory have in common: everything but weights and arithmetic. Activations are
// FP32, steps run inside `launch`, and no step is padded.
class HostBackend : public Backend {
 public:
  bool is_gpu() const final { return false; }
  DType activation_type() const final { return DType::kFloat32; }
  MemoryInfo memory() const final;
  Buffer allocate(size_t bytes) final;
  void upload(void* destination, const void* source, size_t bytes) final;
  void download(void* destination, const void* source, size_t bytes) final;
  void join(Communicator& ranks) final { ranks_ = &ranks; }
  void reserve(const Capacity& capacity) override;
  void launch(const Batch& batch, const Forward& forward) final;
  void supply_masks(std::span<const uint32_t> masks) final;
  StepResult collect() final;

  // These check the op against its contract and pass it to `compute`, which sees only FP32 tensors.
  void run(const Embed& op) final;
  void run(const AddNorm& op) final;
  void run(const Quantize& op) final;
  void run(const Linear& op) final;
  void run(const AddLowRank& op) final;
  void run(const GroupedLinear& op) final;
  void run(const MixtureOfExperts& op) final;
  void run(const Attention& op) final;
  void run(const LatentAttention& op) final;
  void run(const GatedDelta& op) final;
  void run(const CopyRows& op) final;
  void run(const GatherLogitRows& op) final;
  void run(const AllReduce& op) final;
  void run(const AllGather& op) final;
  void run(const Sample& op) final;
  void run(const Deliver& op) final;

 protected:
  virtual void compute(const Embed& op) = 0;
  virtual void compute(const AddNorm& op) = 0;
  // A Linear is a single group of expert 0.
  virtual void compute(const Linear& op, std::span<const RowGroup> groups) = 0;
  // `slots` has each row's adapter slot.
  virtual void compute(const AddLowRank& op, std::span<const int32_t> slots) = 0;
  virtual void compute(const MixtureOfExperts& op) = 0;
  virtual void compute(const Attention& op) = 0;
  virtual void compute(const LatentAttention& op) = 0;
  // Of every value head of every sequence: the output, and the target's matrix.
  virtual void compute(const GatedDelta& op, std::span<const DeltaSequence> sequences) = 0;
  // `result` has an entry for each row already.
  virtual void compute(const Sample& op, StepResult& result) = 0;

  // Whether a weight with float8_input may be given FP32 rows too.
  virtual bool takes_unquantized_input() const { return false; }

  // Checks the parts and fills in the fields that every Weight has, except float8_input and its size in
  // bytes.
  static void describe(const HostWeight& source, Weight& packed);

  const Capacity& capacity() const { return capacity_; }
  const Batch& batch() const { return *batch_; }
  std::span<const TokenRow> token_rows() const { return token_rows_; }
  // The same for the ops that see only this backend's attention group.
  const Batch& group_batch() const { return grouped() ? group_.batch : *batch_; }
  std::span<const TokenRow> group_rows() const { return grouped() ? group_rows_ : token_rows_; }
  const SamplerSlot& slot_of(const SamplingRow& row) const { return slots_[row.slot]; }
  RowContext context_of(const SamplingRow& row) const;

 private:
  bool grouped() const { return capacity_.attention_groups > 1; }
  void check_token_rows(const Tensor& tensor) const;
  void check_group_rows(const Tensor& tensor) const;
  void check_window_pages(int32_t window) const;
  Linear as_checked(Linear op) const;
  void multiply(const Linear& op, std::span<const RowGroup> groups);
  void sample(const Sample& op);
  void score_listed_tokens(const Sample& op);
  void end_step();

  Capacity capacity_;
  const Batch* batch_ = nullptr;  // null between steps
  Sample awaiting_masks_;
  std::span<const uint32_t> masks_;
  std::vector<TokenRow> token_rows_;
  std::vector<int32_t> tokens_;  // those of token_rows_
  GroupBatch group_;
  std::vector<TokenRow> group_rows_;
  Communicator* ranks_ = nullptr;
  std::vector<SamplerSlot> slots_;
  std::vector<std::vector<int32_t>> listed_tokens_;  // by slot
  StepResult result_;
  std::deque<StepResult> uncollected_;
};

}  // namespace katydid
