#pragma once

#include <cstddef>

#include "backends/cpu/schedule.h"
#include "ops/expert_ops.h"

namespace katydid {

size_t mixture_scratch_bytes(const MixtureOfExperts& op);

// Sorts the tokens by expert, so that each expert's weights are read once for all its tokens, and shares the
// panels of all the experts among the threads.
void run_mixture(const Multiplier& multiplier, const MixtureOfExperts& op);

}  // namespace katydid
