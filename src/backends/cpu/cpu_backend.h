#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "backends/cpu/instruction_set.h"
#include "ops/backend.h"

namespace katydid {

struct CpuOptions {
  int32_t threads = 0;                         // 0 is every core that this process may use
  std::optional<InstructionSet> instructions;  // or else default_instruction_set()
};

// Activations are FP32, even for FP8 weights, and are rounded only for coded ones, and by kAvx512Bfloat16 for
// BF16 ones. The cache is FP16. A row's result is the same to the bit whatever its batch mates, chunking,
// pages or the number of threads.
std::unique_ptr<Backend> make_cpu_backend(const CpuOptions& options = {});

}  // namespace katydid
