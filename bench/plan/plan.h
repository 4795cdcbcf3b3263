#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "katydid/options.h"

namespace katydid::bench {

// What the command line says of the layout, and leaves open.
struct LayoutFlags {
  std::optional<int32_t> tp_size;
  std::optional<int32_t> ep_size;
  std::optional<int32_t> dp_size;
  bool expert_parallel = false;
  bool dp_attention = false;
};

struct PlanOptions {
  std::string gpu;
  std::optional<int32_t> gpus;   // by default as many as the engine's options ask for
  std::vector<int32_t> batches;  // on all the GPUs together; by default 1, 16 and 128
  std::optional<int32_t> context;
  LayoutFlags layout;
  std::vector<std::string> serve_arguments;  // that gave the engine's other options, for the launch command
};

// Prints each way to run the model on the GPUs, and the command for the best. With `gpus`, the ways
// are those that agree with `layout`, and otherwise there is only that of the engine's options. Fails if none
// fits.
void plan_model(const EngineOptions& asked, const PlanOptions& given);

}  // namespace katydid::bench
