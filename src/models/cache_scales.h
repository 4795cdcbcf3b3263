#pragma once

#include <functional>
#include <string>

#include "checkpoint/safetensors.h"
#include "models/parameters.h"

namespace katydid {

// Returns the checkpoint's tensor of this name, or null.
using FindTensor = std::function<const StoredTensor*(const std::string& name)>;

// What calibration chose for the FP8 cache of the attention module whose names start with `prefix`. A scale
// that the checkpoint lacks is 1.
CacheScales read_cache_scales(const std::string& prefix, const FindTensor& find);

}  // namespace katydid
