#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "katydid/options.h"

namespace katydid::bench {

struct PlanOptions {
  std::string gpu;
  std::optional<int32_t> gpus;   // by default as many as the engine's options ask for
  std::vector<int32_t> batches;  // on all the GPUs together; by default 1, 16 and 128
  std::optional<int32_t> context;
  std::vector<std::string> serve_arguments;  // that gave the engine's options, for the launch command
};

// Prints each way to run the model on the GPUs, and the command for the best. If the engine's options have a
// layout, that is the only one. Fails if none fits.
void plan_model(const EngineOptions& engine, const PlanOptions& options);

}  // namespace katydid::bench
