#pragma once

#include <cstddef>

#include "ops/backend.h"

namespace katydid {

// Address space that takes memory only as it is written.
Buffer allocate_host_memory(size_t bytes);

}  // namespace katydid
