#pragma once

#include <gtest/gtest.h>

#include <memory>
#include <optional>
#include <ostream>
#include <string>
#include <vector>

#include "backends/cpu/cpu_backend.h"
#include "backends/cuda/cuda_backend.h"
#include "ops/reference/reference_backend.h"

// Runs a suite on every backend. Its target USES cpu and cuda.
//
//   using ModelTest = BackendTest;
//   KATYDID_ON_EVERY_BACKEND(ModelTest);
//   TEST_P(ModelTest, Works) { const auto backend = GetParam().make(); }
//
// --gtest_filter='*cuda*' then picks the GPU's instances.

namespace katydid::testing {

// With neither `cpu` nor `cuda`, the reference.
struct BackendChoice {
  std::string name;
  std::optional<CpuOptions> cpu;
  std::optional<CudaOptions> cuda;

  // Why this machine cannot run it, if it cannot.
  std::optional<std::string> obstacle() const {
    if (cuda) return cuda_obstacle(cuda->device_index);
    if (!cpu || !cpu->instructions) return std::nullopt;
    for (const InstructionSet instructions : supported_instruction_sets()) {
      if (instructions == *cpu->instructions) return std::nullopt;
    }
    return "this processor lacks " + std::string(name_of(*cpu->instructions));
  }

  std::unique_ptr<Backend> make() const {
    if (cuda) return make_cuda_backend(*cuda);
    return cpu ? make_cpu_backend(*cpu) : make_reference_backend();
  }

  friend std::ostream& operator<<(std::ostream& out, const BackendChoice& choice) {
    return out << choice.name;
  }
};

inline std::vector<BackendChoice> cpu_backends() {
  std::vector<BackendChoice> choices;
  for (const InstructionSet instructions : compiled_instruction_sets()) {
    choices.push_back({.name = "cpu_" + std::string(keyword_of(instructions)),
                       .cpu = CpuOptions{.threads = 2, .instructions = instructions}});
  }
  return choices;
}

// Whether what a BF16 weight multiplies is first rounded to BF16, even within an op.
inline bool multiplies_in_bfloat16(const Backend& backend) {
  return backend.activation_type() == DType::kBFloat16 ||
         backend.description().find(name_of(InstructionSet::kAvx512Bfloat16)) != std::string::npos;
}

inline std::vector<BackendChoice> every_backend() {
  std::vector<BackendChoice> choices = cpu_backends();
  choices.push_back({.name = "cuda", .cuda = CudaOptions{}});
  choices.push_back({.name = "cuda_portable", .cuda = CudaOptions{.portable_only = true}});
  return choices;
}

// For suites that multiply or attend, which a GPU has one more way of doing.
inline std::vector<BackendChoice> every_multiplier() {
  std::vector<BackendChoice> choices = every_backend();
  choices.push_back({.name = "cuda_repeatable", .cuda = CudaOptions{.deterministic = true}});
  return choices;
}

// Skips, with the reason, where the backend cannot run.
class BackendTest : public ::testing::TestWithParam<BackendChoice> {
 protected:
  void SetUp() override {
    if (const std::optional<std::string> obstacle = GetParam().obstacle()) GTEST_SKIP() << *obstacle;
  }
};

}  // namespace katydid::testing

#define KATYDID_ON_BACKENDS(suite, choices) \
  INSTANTIATE_TEST_SUITE_P(, suite, ::testing::ValuesIn(choices), ::testing::PrintToStringParamName())
#define KATYDID_ON_EVERY_BACKEND(suite) KATYDID_ON_BACKENDS(suite, ::katydid::testing::every_backend())
