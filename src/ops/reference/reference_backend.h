#pragma once

#include <memory>

#include "ops/backend.h"

namespace katydid {

struct ReferenceOptions {
  // Gives FP8 weights float8_input, as a GPU does. Otherwise they multiply FP32 activations, as on the CPU.
  bool float8_input = true;
  DType cache_type = DType::kBFloat16;  // as on a GPU; the CPU has FP16
};

// Defines the answer of every op: scalar code, with FP32 activations and sums in double. Weights keep their
// exact values, except dummy ones, which are rounded to BF16 or quantised. A weight with float8_input also
// takes FP32 input, as it stands. Far too slow to serve with.
std::unique_ptr<Backend> make_reference_backend(const ReferenceOptions& options = {});

}  // namespace katydid
