#pragma once

#include <cstdint>

#include "backends/cuda/device.h"
#include "backends/cuda/low_rank_layout.h"

namespace katydid::cuda::portable {

// `tiles` is in device memory, and holds each real row once.
void run_low_rank(const Device& device, const AddLowRank& op, const AdapterTile* tiles, int32_t tile_count);

}  // namespace katydid::cuda::portable
