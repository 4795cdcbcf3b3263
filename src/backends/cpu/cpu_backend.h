#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "ops/backend.h"

namespace katydid {

enum class InstructionSet : uint8_t { kPortable, kAvx2, kAvx512, kAvx512Vnni };

// "portable", "AVX2", "AVX-512" or "AVX-512 VNNI"
std::string_view name_of(InstructionSet instructions);

// Those that this build and this processor can run, slowest first. Never empty.
std::vector<InstructionSet> supported_instruction_sets();

struct CpuOptions {
  int32_t threads = 0;                         // 0 is every core that this process may use
  std::optional<InstructionSet> instructions;  // by default the fastest supported
};

// Activations are FP32, even for FP8 weights, and are rounded only for coded ones. The cache is FP16. A row's
// result is the same to the bit whatever its batch mates, chunking, pages or the number of threads.
std::unique_ptr<Backend> make_cpu_backend(const CpuOptions& options = {});

}  // namespace katydid
