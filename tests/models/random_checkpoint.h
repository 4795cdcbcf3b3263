#pragma once

#include <cstdint>
#include <filesystem>

#include "checkpoint/config.h"

namespace katydid::testing {

// Writes every tensor that a config calls for, with random values, in the format of its quantization_config.
// Under act-order, modules with equally many inputs have one order. Not for gpt-oss, whose experts are fused.
void write_random_checkpoint(const Config& config, const std::filesystem::path& folder, uint64_t seed = 0);

}  // namespace katydid::testing
