#pragma once

#include <span>
#include <vector>

#include "ops/batch.h"
#include "ops/host/sampler_slot.h"

namespace katydid {

// Steps 1 to 4 of Sample for one row. Overwrites the logits.
ScoredToken reference_sample(const SamplingRow& row, const SamplerSlot& slot, const RowContext& context,
                             std::span<float> logits, std::vector<ScoredToken>& top);

}  // namespace katydid
