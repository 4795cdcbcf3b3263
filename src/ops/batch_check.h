#pragma once

#include "ops/backend.h"

namespace katydid {

// Each throws an Error that says which promise of ops/backend.h or ops/batch.h is broken. Kernels index
// memory with these numbers unchecked.
void check_capacity(const Capacity& capacity);
void check_batch(const Batch& batch, const Capacity& capacity);

}  // namespace katydid
