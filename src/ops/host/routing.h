#pragma once

#include <cstdint>

#include "ops/expert_ops.h"

namespace katydid {

struct ExpertChoice {
  int32_t expert = 0;
  float weight = 0;
};

// Writes one token's experts_per_token choices, best first. They are distinct experts whatever the logits.
void route_token(const MixtureOfExperts& op, int32_t row, ExpertChoice* choices);

// What the token's shared output is multiplied by.
float shared_weight(const MixtureOfExperts& op, int32_t row);

}  // namespace katydid
