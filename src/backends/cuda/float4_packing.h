#pragma once

#include "backends/cuda/packed_weight.h"

namespace katydid::cuda {

// Packs whole rows of MXFP4, whose codes and exponents are on the device, from a multiple of kPieceRows on.
void pack_float4(const Device& device, const HostMatrix& source, const PackedMatrices& destination,
                 int32_t matrix, int32_t first_row);

}  // namespace katydid::cuda
