#pragma once

#include <cstddef>
#include <vector>

#include "backends/cuda/carver.h"
#include "backends/cuda/device.h"
#include "backends/cuda/index_plan.h"
#include "backends/cuda/plan_buffer.h"
#include "backends/cuda/portable/index_kernels.h"
#include "backends/cuda/step_plan.h"
#include "ops/backend.h"

namespace katydid::cuda {

// Runs on the best kernel that the device has.
void score_index(const Device& device, const IndexScores& op);

TopKWorkspace lay_out_top_k(Carver& carver, const Device& device, int32_t top_k);

// Steps 2 to 5 of Indexer. The two products of its step 1 are the caller's.
class IndexRunner {
 public:
  // Enough for a few hundred rows of the longest contexts, which keeps every multiprocessor selecting.
  static constexpr size_t kWaveBytes = size_t{256} << 20;

  // The capacity has a latent shape with a top_k.
  IndexRunner(const Device& device, const Capacity& capacity, size_t wave_bytes = kWaveBytes);

  // What the constructor allocates: the plan and the scores.
  static size_t device_bytes(const Device& device, const Capacity& capacity);
  // What `prepare` leaves for `select`. Reads only the op's shape and rows.
  static size_t scratch_bytes(const LatentAttention& op);

  // Queues one copy. For a step of at most Capacity::slots rows whose sequences have one new token each, or
  // that is empty, every launch below depends on the shape alone.
  void plan(const Batch& batch, StepShape shape, bool drafts = false);

  // One group, for the product that makes the queries: all of the step's rows, or none if no token needs
  // scores.
  Grouping scored_rows() const { return scored_rows_; }

  // Stores the keys in the cache and quantises the queries, in one launch.
  void prepare(const LatentAttention& op, const StepPlan& step, const IndexKeys& keys,
               const Tensor& queries,  // BF16 [token_rows, index_heads * index_size]
               void* scratch) const;

  // Scores the keys and writes op.selection.
  void select(const LatentAttention& op, const StepPlan& step, void* scratch) const;

  // The parts of `select`, for tests and benchmarks. Each wave's scores replace the last one's.
  static PreparedQueries queries_in(const LatentAttention& op, void* scratch);
  const std::vector<IndexWave>& waves() const { return waves_; }
  void score(const LatentAttention& op, const StepPlan& step, void* scratch, const IndexWave& wave) const;
  void choose(const LatentAttention& op, const StepPlan& step, const IndexWave& wave) const;

 private:
  const Device& device_;
  IndexPlanner planner_;
  PlanBuffer buffer_;
  Buffer memory_{nullptr, nullptr};
  float* scores_ = nullptr;
  TopKWorkspace workspace_;
  Grouping scored_rows_;
  std::vector<IndexWave> waves_;
};

}  // namespace katydid::cuda
