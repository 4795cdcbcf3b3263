#pragma once

#include <string>
#include <vector>

#include "tests/backends/latent_layer.h"

namespace katydid::testing {

struct LatentOutput {
  Matrix values;  // may have padding rows
  Matrix scales;  // if it is FP8
};

// What a backend made of a scene.
struct LatentOutcome {
  LatentState state;
  std::vector<LatentOutput> outputs;  // of the layer, and of any that followed
};

// Holds each stage of a step to the reference, given what the backend itself made of the stages before. So an
// error is put down to the stage that made it, and a near tie in the selection cannot excuse the attention.
//
// Every token's cache entries are checked, and the form of its selection and output. Scores and outputs are
// recomputed for as many tokens as a fraction of a second allows, those at boundaries first.
//
// `layer` is in the reference backend. Describes the first stage that is wrong; empty if there is none.
std::string latent_faults(const Backend& backend, const LatentCase& test, const LatentAttention& layer,
                          const LatentScene& scene, const LatentOutcome& outcome);

}  // namespace katydid::testing
