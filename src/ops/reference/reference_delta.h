#pragma once

#include <cstdint>

#include "ops/host/delta_sequence.h"

namespace katydid {

// GatedDelta for one value head of one sequence.
void reference_delta(const GatedDelta& op, const DeltaSequence& sequence, int32_t head);

}  // namespace katydid
