#include "backends/cpu/cpu_backend.h"

#include "ops/reference/reference_backend.h"

namespace katydid {

std::string_view name_of(InstructionSet instructions) {
  if (instructions == InstructionSet::kPortable) return "portable";
  return instructions == InstructionSet::kAvx2 ? "AVX2" : "AVX-512";
}

std::vector<InstructionSet> supported_instruction_sets() { return {InstructionSet::kPortable}; }

std::unique_ptr<Backend> make_cpu_backend(const CpuOptions& /*options*/) { return make_reference_backend(); }

}  // namespace katydid
