#pragma once

#include <cstddef>
#include <memory>

#include "backends/cuda/device.h"
#include "backends/cuda/step_plan.h"
#include "ops/backend.h"

namespace katydid::cuda {

// Steps 2 to 5 of Indexer. The two products of its step 1 are the caller's.
class IndexRunner {
 public:
  // The capacity has a latent shape with a top_k.
  IndexRunner(const Device& device, const Capacity& capacity);
  ~IndexRunner();
  IndexRunner(const IndexRunner&) = delete;
  IndexRunner& operator=(const IndexRunner&) = delete;

  // What the constructor allocates: the plan and the scores.
  static size_t device_bytes(const Device& device, const Capacity& capacity);
  // What `prepare` leaves for `select`. Reads only the op's shape and rows.
  static size_t scratch_bytes(const LatentAttention& op);

  // Queues one copy. For a step of at most Capacity::slots rows whose sequences have one new token each, or
  // that is empty, every launch below depends on the shape alone.
  void plan(const Batch& batch, StepShape shape);

  // One group, for the product that makes the queries: all of the step's rows, or none if no token needs
  // scores.
  Grouping scored_rows() const;

  // Stores the keys in the cache and quantises the queries, in one launch.
  void prepare(const LatentAttention& op, const StepPlan& step,
               const Tensor& keys_and_weights,  // FP32 [token_rows, index_size + index_heads]
               const Tensor& queries,           // BF16 [token_rows, index_heads * index_size]
               void* scratch) const;

  // Scores the keys and writes op.selection.
  void select(const LatentAttention& op, const StepPlan& step, void* scratch) const;

 private:
  struct State;
  const Device& device_;
  std::unique_ptr<State> state_;
};

}  // namespace katydid::cuda
