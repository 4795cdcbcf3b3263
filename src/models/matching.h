#pragma once

#include <map>

#include "checkpoint/safetensors.h"
#include "models/parameters.h"

namespace katydid {

using Matches = std::map<const Source*, const StoredTensor*>;

// Finds the tensor of every source. Fails when one is missing or has the wrong shape or type, and when the
// checkpoint holds a weight of the model that the config does not call for.
Matches match_tensors(const Parameters& parameters, Safetensors& tensors);

}  // namespace katydid
