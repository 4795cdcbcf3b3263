#include "backends/cpu/instruction_set.h"

#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <string>

#include "backends/cpu/kernels.h"
#include "base/error.h"

namespace katydid {
namespace {

#if defined(__x86_64__)
// These tests also ask whether the operating system saves the wide registers.
bool has_avx2() {
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("f16c");
}

bool has_avx512() {
  return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

bool has_vnni() { return has_avx512() && __builtin_cpu_supports("avx512vnni"); }

bool has_bfloat16() { return has_vnni() && __builtin_cpu_supports("avx512bf16"); }

// Linux kills a process that uses the tiles without having asked. It refuses before version 5.16, in some
// sandboxes, and where a signal stack is too small for them.
bool has_amx() {
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  static const bool permitted = has_bfloat16() && __builtin_cpu_supports("amx-tile") &&
                                __builtin_cpu_supports("amx-bf16") && __builtin_cpu_supports("amx-int8") &&
                                syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
  return permitted;
}

Kernels vnni_with(const ProductKernels& pairs, const ProductKernels& codes,
                  const ProductKernels& exact_pairs = {}) {
  Kernels kernels = avx512_vnni::kKernels;
  kernels.pairs = pairs;
  kernels.codes = codes;
  kernels.exact_pairs = exact_pairs;
  return kernels;
}
#endif

struct Compiled {
  InstructionSet instructions;
  bool (*supported)();
  Kernels (*kernels)();
};

constexpr Compiled kCompiled[] = {
    {InstructionSet::kPortable, [] { return true; }, [] { return portable::kKernels; }},
#if defined(__x86_64__)
    {InstructionSet::kAvx2, has_avx2, [] { return avx2::kKernels; }},
    {InstructionSet::kAvx512, has_avx512, [] { return avx512::kKernels; }},
    {InstructionSet::kAvx512Vnni, has_vnni, [] { return avx512_vnni::kKernels; }},
    {InstructionSet::kAvx512Bfloat16, has_bfloat16,
     [] { return vnni_with(avx512_bf16::kPairs, avx512_vnni::kKernels.codes, avx512_bf16::kExactPairs); }},
    {InstructionSet::kAmx, has_amx, [] { return vnni_with(avx512_bf16::kAmxPairs, avx512_bf16::kAmxCodes); }},
#elif defined(__aarch64__)
    {InstructionSet::kNeon, [] { return true; }, [] { return neon::kKernels; }},
    {InstructionSet::kNeonDot, [] { return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0; },
     [] { return neon_dot::kKernels; }},
#endif
};

struct Names {
  std::string_view name;
  std::string_view keyword;
};

Names names_of(InstructionSet instructions) {
  switch (instructions) {
    case InstructionSet::kPortable:
      break;
    case InstructionSet::kAvx2:
      return {"AVX2", "avx2"};
    case InstructionSet::kAvx512:
      return {"AVX-512", "avx512"};
    case InstructionSet::kAvx512Vnni:
      return {"AVX-512 VNNI", "avx512_vnni"};
    case InstructionSet::kAvx512Bfloat16:
      return {"AVX-512 BF16", "avx512_bf16"};
    case InstructionSet::kAmx:
      return {"AMX", "amx"};
    case InstructionSet::kNeon:
      return {"NEON", "neon"};
    case InstructionSet::kNeonDot:
      return {"NEON with dot products", "neon_dot"};
  }
  return {"portable", "portable"};
}

}  // namespace

std::string_view name_of(InstructionSet instructions) { return names_of(instructions).name; }

std::string_view keyword_of(InstructionSet instructions) { return names_of(instructions).keyword; }

std::vector<InstructionSet> compiled_instruction_sets() {
  std::vector<InstructionSet> sets;
  for (const Compiled& set : kCompiled) sets.push_back(set.instructions);
  return sets;
}

std::vector<InstructionSet> supported_instruction_sets() {
  std::vector<InstructionSet> sets;
  for (const Compiled& set : kCompiled) {
    if (set.supported()) sets.push_back(set.instructions);
  }
  return sets;
}

InstructionSet default_instruction_set() {
  std::vector<InstructionSet> sets = supported_instruction_sets();
  const char* wanted = std::getenv("KATYDID_CPU_INSTRUCTIONS");
  if (wanted == nullptr || *wanted == '\0') {
    std::erase(sets, InstructionSet::kAvx512Bfloat16);
    return sets.back();
  }
  std::string choices;
  for (const InstructionSet instructions : sets) {
    if (keyword_of(instructions) == wanted) return instructions;
    choices += formatted("{}{}", choices.empty() ? "" : ", ", keyword_of(instructions));
  }
  fail("KATYDID_CPU_INSTRUCTIONS is {}, but this processor can run only: {}", wanted, choices);
}

Kernels kernels_for(InstructionSet instructions) {
  const Compiled* set = std::ranges::find(kCompiled, instructions, &Compiled::instructions);
  if (set == std::end(kCompiled) || !set->supported()) fail("this processor lacks {}", name_of(instructions));
  return set->kernels();
}

}  // namespace katydid
