#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "ops/communicator.h"

namespace katydid {

// One for each rank, for as many threads of this process.
std::vector<std::unique_ptr<Communicator>> make_thread_communicators(int32_t ranks, double patience_seconds);

}  // namespace katydid
