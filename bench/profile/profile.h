#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "katydid/options.h"

namespace katydid::bench {

// The cases are every combination of the three lists.
struct ProfileOptions {
  std::vector<int32_t> batches;         // by default 1, or 0 if there are prefill tokens
  std::vector<int32_t> contexts;        // by default 1,024, or what the model allows
  std::vector<int32_t> prefill_tokens;  // by default 0
  std::optional<int32_t> prompt_tokens;
  std::optional<int32_t> steps;
  bool events = false;
  std::string trace;  // a file to write, if any
  std::string gpu;    // what `plan` is to assume, for comparison; by default the GPU in use, if it is known
};

// Prints a table for each case. Of several ranks only the first runs, with no communication.
// A case that does not fit the engine's limits fails the run, after the others.
void profile_model(const EngineOptions& engine, const ProfileOptions& options);

}  // namespace katydid::bench
