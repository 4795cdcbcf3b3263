#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "backends/cuda/gemm.h"

namespace katydid::cuda::hopper {

// There is a kernel for each of these shapes of tile. A wide tile has kWideTokens tokens, on wgmma's 64-row
// side. A narrow one puts weight rows on that side instead, since tokens can then come in any small number.
inline constexpr int32_t kWideTokens = 128;
inline constexpr std::array<int32_t, 7> kWideRows = {64, 96, 128, 160, 192, 224, 256};
inline constexpr std::array<int32_t, 3> kNarrowTokens = {16, 32, 64};
inline constexpr std::array<int32_t, 3> kNarrowRows = {64, 128, 256};

inline constexpr int32_t kMostSplits = 8;

// Registers allow two blocks of every narrow tile but the largest.
KATYDID_SHARED constexpr int32_t narrow_blocks_per_multiprocessor(int32_t tokens, int32_t rows) {
  return tokens * rows < 64 * 256 ? 2 : 1;
}

// What the two blocks of a cluster have in common, and so load once for both.
enum class Sharing : uint8_t { kNothing, kWeights, kTokens };

// One way to run a GEMM.
struct Tiling {
  int32_t tokens = 0;
  int32_t rows = 0;    // of the weights; for a gated GEMM half are gate and half up
  int32_t splits = 1;  // blocks of a cluster that divide a tile's K
  Sharing sharing = Sharing::kNothing;
  int32_t stages = 0;  // slabs in flight
  // Blocks, each taking tiles until none is left; or 0 for a block to every tile and split.
  int32_t persistent_blocks = 0;

  bool wide() const { return tokens == kWideTokens; }
  std::string name() const;
};

// Where things lie in a block's shared memory. The ring of stages comes first.
struct SharedLayout {
  uint32_t outputs = 0;  // finished sums on their way out; 0 when they reuse the ring
  uint32_t scales = 0;
  uint32_t barriers = 0;
  uint32_t bytes = 0;
};

inline constexpr uint32_t kMostSharedBytes = 232448;
inline constexpr uint32_t kDirectBufferBytes = 2 * 16 * 128;  // for each warp of a wide tile

KATYDID_SHARED constexpr uint32_t stage_bytes(int32_t tokens, int32_t rows) {
  return (tokens + rows) * kSlabBytes;
}
// A stage's token scales, then its weight scales.
KATYDID_SHARED constexpr uint32_t stage_scale_bytes(int32_t tokens) { return (tokens + 16) * sizeof(float); }
// The padding spreads a warp's stores over the banks.
KATYDID_SHARED constexpr int32_t sums_pitch(int32_t tokens, int32_t rows) {
  return rows + (tokens == kWideTokens ? 8 : 4);
}
// The width of the boxes in which a wide tile's outputs leave.
KATYDID_SHARED constexpr int32_t direct_box_bytes(int32_t row_bytes) {
  return row_bytes % 128 == 0 ? 128 : 64;
}

SharedLayout shared_layout(const Gemm& gemm, const Tiling& tiling);

// Whether a wide tile's outputs can go straight from registers to the copy engine, one warp at a time.
// Otherwise the sums gather in shared memory, which is slower and suits every output.
bool stores_directly(const Gemm& gemm, const Tiling& tiling);

// The tiles, or pairs of them, that there can be at most.
int32_t most_items(const Gemm& gemm, const Tiling& tiling);

// The copy engine needs rows that start on 16 bytes.
bool supports(const Gemm& gemm);

// Every tiling that can run the GEMM, and the one that a model of their cost expects to be fastest.
std::vector<Tiling> possible_tilings(const Device& device, const Gemm& gemm);
Tiling choose_tiling(const Device& device, const Gemm& gemm, bool repeatable);

void run_gemm(const Device& device, const Gemm& gemm, const Tiling& tiling);

}  // namespace katydid::cuda::hopper
