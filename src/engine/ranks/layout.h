#pragma once

#include <cstdint>
#include <string>

#include "base/placement.h"
#include "katydid/options.h"

// What the options say of ranks.

namespace katydid {

// Throws an Error that names the sizes that do not go together. The rest is for options that pass.
void check_layout(const EngineOptions& options);
// Likewise unless so many processes, which `launcher` started, can each drive an equal share of the ranks.
void check_processes(const EngineOptions& options, int32_t processes, const char* launcher);

// Of each copy of the model.
Layout layout_of(const EngineOptions& options);
int32_t replicas_of(const EngineOptions& options);
inline int32_t all_ranks_of(const EngineOptions& options) { return replicas_of(options) * options.tp_size; }

// "2 replicas of 4 ranks, in 2 expert groups"
std::string describe_layout(const EngineOptions& options);

}  // namespace katydid
