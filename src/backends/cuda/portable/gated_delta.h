#pragma once

#include "backends/cuda/device.h"
#include "backends/cuda/step_plan.h"
#include "ops/recurrent_ops.h"

namespace katydid::cuda::portable {

// With `token_by_token` no run of tokens goes through the tensor cores, so a token's bits do not depend on
// how its sequence is cut into steps.
void run_gated_delta(const Device& device, const GatedDelta& op, const StepPlan& plan, int32_t draft_tokens,
                     bool token_by_token);

}  // namespace katydid::cuda::portable
