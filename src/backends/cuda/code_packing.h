#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "backends/cuda/code_pieces.h"
#include "base/thread_pool.h"

namespace katydid::cuda {

PieceFormat piece_format(const HostWeight& weight);

// Packs rows of one of a coded weight's matrices in host memory, from a multiple of kPieceRows on: as many as
// there are `channel_scales` to write. Their `pieces` lie as those of a matrix with no other rows would.
void pack_codes(const HostWeight& weight, int32_t matrix, int32_t first_row, std::span<float> channel_scales,
                std::byte* pieces, ThreadPool& threads);

}  // namespace katydid::cuda
