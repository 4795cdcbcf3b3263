#pragma once

// What the warps of one gated-delta head share: a round of its tokens, convolved and normalised.

#include "backends/cuda/portable/instructions.cuh"
#include "ops/batch.h"

namespace katydid::cuda::portable {

inline constexpr int kDeltaWarps = 8;
inline constexpr int kDeltaSize = 128;  // smaller heads are padded with zeros
inline constexpr int kDeltaTaps = 4;    // likewise
inline constexpr int kRoundTokens = 32;
inline constexpr int kChunkTokens = 16;

enum DeltaPart : int { kQueries, kKeys, kValues, kGates };

// Rows are padded to spread eight of them over the banks.
struct alignas(16) DeltaRound {
  using HeadRow = BFloat16[kDeltaSize + 8];
  using ChunkRow = BFloat16[kChunkTokens + 8];

  HeadRow heads[3][kRoundTokens];  // by DeltaPart; a token's output replaces its value
  float strengths[kRoundTokens];
  float log_decays[kRoundTokens];
  float running_log_decays[kRoundTokens];  // from the start of the token's chunk, through the token

  // For each token of a chunk, its share of the earlier ones: in its correction, and in its output.
  ChunkRow solutions[kRoundTokens];
  ChunkRow readings[kRoundTokens];
  float couplings[kRoundTokens][kChunkTokens + 1];
};

}  // namespace katydid::cuda::portable
