#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cuda/device.h"
#include "backends/cuda/paged_cache.h"
#include "backends/cuda/step_plan.h"
#include "ops/ops.h"

namespace katydid::cuda::portable {

// Where the splits of a work's keys leave their results. Each kernel has its own layout.
struct AttentionWorkspace {
  uint32_t* arrivals = nullptr;  // zero between launches
  float* partials = nullptr;
};

// A partial output is followed by its largest score and its sum of weights, padded to keep alignment.
inline constexpr int32_t kPartialExtra = 4;

// The first three steps of Attention. It brings the cache up to date and leaves the queries ready in op.qkv,
// as FP16 if the cache is FP8.
void rotate_and_store(const Device& device, const Attention& op, const StepPlan& plan);

// The last step. An FP8 output needs heads of whole scale blocks. The output may be op.qkv itself, and then
// takes the queries' place.

// With `prepare`, for a plan of one token each, it does the first three steps too, on a cache in the
// backend's own layout. The workspace has, for each partial result and query head, a counter and head_size +
// kPartialExtra floats.
void attend_decodes(const Device& device, const Attention& op, const PagedCache& cache, const StepPlan& plan,
                    bool prepare, AttentionWorkspace workspace);
// Splits no keys, so a token's result does not depend on the tile that it is in.
void attend_tiles(const Device& device, const Attention& op, const PagedCache& cache, const StepPlan& plan,
                  const WorkList& list);

}  // namespace katydid::cuda::portable
