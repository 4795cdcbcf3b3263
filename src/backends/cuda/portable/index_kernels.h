#pragma once

// The indexer's three stages.

#include <cstdint>

#include "backends/cuda/device.h"
#include "backends/cuda/index_plan.h"
#include "backends/cuda/step_plan.h"

namespace katydid::cuda {

// Only the rows of tokens that need a selection are written.
struct PreparedQueries {
  uint8_t* values = nullptr;  // FP8 [token_rows, index_heads, index_size]
  float* weights = nullptr;   // [token_rows, index_heads], with the query's scale and the score's divisor
};

// An IndexPlanner::Wave in device memory.
struct IndexWave {
  const IndexRow* rows = nullptr;
  int32_t row_count = 0;
  int32_t most_keys = 0;
  const ScoreSpan* spans = nullptr;  // for a block on each multiprocessor
  bool decoding = false;
  float* scores = nullptr;
  // When positive, the rows of scores are this many floats apart, and a score_tile counts rows.
  int32_t row_stride = 0;

  KATYDID_SHARED int32_t score_unit() const { return row_stride > 0 ? row_stride : kIndexTileKeys; }
  KATYDID_SHARED int32_t row_floats(const ScoreSpan& span) const {
    return row_stride > 0 ? row_stride : span.row_tiles() * kIndexTileKeys;
  }
};

// Step 4 of Indexer for one wave.
struct IndexScores {
  LatentShape shape;
  const void* cache = nullptr;
  PreparedQueries queries;
  StepPlan step;
  IndexWave wave;
};

// Where the blocks that share a long row leave their best keys, with a place for each multiprocessor.
struct TopKWorkspace {
  uint32_t* arrivals = nullptr;  // zero between launches
  float* scores = nullptr;       // top_k for each place, rounded up to a multiple of 4
  int32_t* slots = nullptr;      // likewise
};

// Step 5 of Indexer for one wave, whose rows have more than top_k keys.
struct TopK {
  IndexWave wave;
  const int32_t* pages = nullptr;
  int32_t page_shift = 0;
  int32_t top_k = 0;
  int32_t* selection = nullptr;
  TopKWorkspace workspace;
};

// The product of Indexer::key_and_weights.
struct IndexKeys {
  const float* sums = nullptr;  // [part][token_rows][index_size + index_heads], to be added up over the parts
  int32_t parts = 1;
};

namespace portable {

// `scored` is IndexRunner::scored_rows's group.
void prepare_index(const Device& device, const LatentAttention& op, const StepPlan& step,
                   const RowGroup* scored, const IndexKeys& keys, const Tensor& queries,
                   const PreparedQueries& out);

void score_index(const Device& device, const IndexScores& op);

void select_top_k(const Device& device, const TopK& op);

}  // namespace portable
}  // namespace katydid::cuda
