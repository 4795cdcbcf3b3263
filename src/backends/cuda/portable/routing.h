#pragma once

#include <cstdint>

#include "backends/cuda/device.h"
#include "backends/cuda/step_plan.h"
#include "ops/expert_ops.h"

namespace katydid::cuda::portable {

// One of a token's experts.
struct alignas(16) Choice {
  int32_t expert = -1;  // of this rank's; negative for any other, and for a padding token
  int32_t rank = 0;     // among that expert's tokens; any order gives the same outputs
  int32_t row = -1;     // of the grouped tensors
  float weight = 0;
};

// Choices that come ready made, each [token][experts_per_token], in place of the router's logits.
struct GivenChoices {
  const int32_t* experts = nullptr;
  int32_t expert_stride = 1;  // 2 reads the low halves of 64-bit numbers
  const float* weights = nullptr;
};

// The way of tokens to their experts and back.
struct Dispatch {
  int32_t experts = 0;                 // that this rank holds
  const TokenPlace* places = nullptr;  // optional
  int32_t* counts = nullptr;           // [expert], zero between layers unless the choices are given
  Choice* choices = nullptr;           // [token][experts_per_token]
  RowGroup* groups = nullptr;          // the experts in use, then empty groups
  int32_t group_count = 0;
  Tensor inputs;       // the tokens' rows by group, in the experts' input type
  Tensor outputs;      // what the experts made of them
  GivenChoices given;  // optional
};

// Fills the choices, the groups and the inputs.
void route_and_group(const Device& device, const MixtureOfExperts& op, const Dispatch& dispatch);

void combine_experts(const Device& device, const MixtureOfExperts& op, const Dispatch& dispatch);

}  // namespace katydid::cuda::portable
