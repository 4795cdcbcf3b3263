#pragma once

#include <memory>

#include "ops/backend.h"

namespace katydid {

// Defines the answer of every op: scalar code on one thread, with FP32 activations and sums in double.
// Weights keep their exact values, except dummy ones, which are rounded to BF16. Far too slow to serve with.
std::unique_ptr<Backend> make_reference_backend();

}  // namespace katydid
