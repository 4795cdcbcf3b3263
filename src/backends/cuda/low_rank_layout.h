#pragma once

#include <cstddef>
#include <cstdint>

#include "base/arithmetic.h"
#include "ops/adapter_ops.h"

namespace katydid::cuda {

inline constexpr int32_t kAdapterTileRows = 16;
inline constexpr int32_t kUnusedTile = -2;

// Rows of a step, not always neighbours, that have the same adapter slot or none.
struct AdapterTile {
  int32_t slot = kUnusedTile;           // or as BatchSequence::adapter
  int32_t rows[kAdapterTileRows] = {};  // -1 after the last
};

// A * input is summed in pieces of this many inputs, whatever the batch, and for this many ranks at a time.
inline constexpr int32_t kShrinkPiece = 1024;
inline constexpr int32_t kRankChunk = 16;

// The op's scratch holds those sums: [rows, parts, chunks, pieces, kRankChunk].
inline size_t low_rank_scratch_bytes(const AddLowRank& op) {
  return sizeof(float) * op.input.rows * op.parts * round_up(op.max_rank, kRankChunk) *
         divide_up(op.input.columns, kShrinkPiece);
}

}  // namespace katydid::cuda
