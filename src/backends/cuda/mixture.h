#pragma once

#include <cstddef>

#include "backends/cuda/device.h"
#include "backends/cuda/gemm.h"
#include "backends/cuda/portable/routing.h"
#include "backends/cuda/step_plan.h"
#include "ops/expert_ops.h"

namespace katydid::cuda {

// Runs MixtureOfExperts without the host seeing any routing: tokens are copied into groups by expert, two
// grouped GEMMs follow, and each token then sums its own rows.
// `counts`, `places` and `given` are those of portable::Dispatch.
void run_mixture(const Device& device, const GemmRunner& gemm, const MixtureOfExperts& op, int32_t* counts,
                 const TokenPlace* places, const portable::GivenChoices& given = {});

// Keeps the counts for it.
class MixtureRunner {
 public:
  MixtureRunner(const Device& device, const GemmRunner& gemm);

  static size_t scratch_bytes(const MixtureOfExperts& op);

  // `places`, if given, marks the padding rows, which go to no expert.
  void run(const MixtureOfExperts& op, const TokenPlace* places) const;

 private:
  const Device& device_;
  const GemmRunner& gemm_;
  Buffer counts_;
};

}  // namespace katydid::cuda
