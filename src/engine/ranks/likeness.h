#pragma once

#include <string>
#include <vector>

#include "engine/loaded_model.h"

// Every rank draws its own tokens, so all must compute the same bits. These throw, on every process, an Error
// that names the first difference. All the processes call them together.

namespace katydid {

class Processes;

// The same build and options. Safe between different builds.
void check_same_start(const EngineOptions& options, Processes& processes);

// The same kind of device, and the same config. `processes` may be null.
void check_same_ranks(const std::vector<std::unique_ptr<LoadedModel>>& ranks, const ModelFiles& files,
                      Processes* processes);

}  // namespace katydid
