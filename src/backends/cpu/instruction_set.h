#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace katydid {

enum class InstructionSet : uint8_t {
  kPortable,
  kAvx2,
  kAvx512,
  kAvx512Vnni,
  kAvx512Bfloat16,  // rounds the inputs of BF16 weights to the nearest BF16
  kAmx,
  kNeon,
  kNeonDot,
};

// For people, such as "AVX-512 VNNI".
std::string_view name_of(InstructionSet instructions);
// As KATYDID_CPU_INSTRUCTIONS spells it, such as "avx512_vnni".
std::string_view keyword_of(InstructionSet instructions);

// Those of this build, and those of them that this process can run. Slowest first, and never empty.
std::vector<InstructionSet> compiled_instruction_sets();
std::vector<InstructionSet> supported_instruction_sets();

// The one that KATYDID_CPU_INSTRUCTIONS names, or else the fastest that costs no precision.
InstructionSet default_instruction_set();

}  // namespace katydid
