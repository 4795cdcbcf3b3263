#pragma once

#include <string_view>
#include <vector>

#include "checkpoint/config.h"
#include "tests/support/expected.h"

// Short ways to run the checkpoints of tests/oracle/expected/seeded on the reference backend.

namespace katydid {
class Safetensors;
}

namespace katydid::testing {

SeededCheckpoint seeded(std::string_view name);
Config config_of(std::string_view name, std::string_view overrides = {});

// Those of a short prompt. With no tensors the weights are dummies.
std::vector<float> logits_with(const Config& config, Safetensors* tensors);
std::vector<float> logits_of(const SeededCheckpoint& checkpoint, std::string_view overrides = {});

}  // namespace katydid::testing
