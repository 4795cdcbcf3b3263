#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cuda/device.h"
#include "backends/cuda/step_plan.h"
#include "ops/ops.h"

namespace katydid::cuda::portable {

// Where the splits of a decode's keys leave their results.
struct AttentionWorkspace {
  uint32_t* arrivals = nullptr;  // [partial][query head], zero between launches
  float* partials = nullptr;     // [partial][query head][head size + kPartialExtra]
};

// A partial output is followed by its largest score and its sum of weights, padded to keep alignment.
inline constexpr int32_t kPartialExtra = 4;

// The first three steps of Attention: it leaves the queries ready in op.qkv and the cache up to date.
void rotate_and_store(const Device& device, const Attention& op, const StepPlan& plan);

// The last step, for the plan's two kinds of work. An FP8 output needs heads of whole scale blocks. The
// output may be op.qkv itself, and then takes the queries' place.
void attend_decodes(const Device& device, const Attention& op, const StepPlan& plan,
                    AttentionWorkspace workspace);
void attend_prefills(const Device& device, const Attention& op, const StepPlan& plan);

}  // namespace katydid::cuda::portable
