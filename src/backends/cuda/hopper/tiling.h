#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "backends/cuda/gemm.h"

namespace katydid::cuda::hopper {

// There is a kernel for each of these shapes of tile. A wide tile has kWideTokens tokens, on wgmma's 64-row
// side. A narrow one puts weight rows on that side instead, since tokens can then come in any small number.
// Coded rows are on that side in every tile, and a wide one has 128 or 256.
inline constexpr int32_t kWideTokens = 128;
inline constexpr std::array<int32_t, 7> kWideRows = {64, 96, 128, 160, 192, 224, 256};
inline constexpr std::array<int32_t, 3> kNarrowTokens = {16, 32, 64};
inline constexpr std::array<int32_t, 3> kNarrowRows = {64, 128, 256};
// Coded weights have thin tiles in place of the narrowest, and their stages hold several slabs.
inline constexpr std::array<int32_t, 2> kThinTokens = {8, 16};
inline constexpr std::array<int32_t, 2> kThinRows = {64, 128};

KATYDID_SHARED constexpr bool is_thin(WeightForm form, int32_t tokens) {
  return is_coded(form) && tokens <= 16;
}
KATYDID_SHARED constexpr int32_t stage_slabs(WeightForm form, int32_t tokens, int32_t rows) {
  return is_thin(form, tokens) ? 256 / rows : 1;
}

// Registers allow two blocks of every narrow tile but the largest.
KATYDID_SHARED constexpr int32_t narrow_blocks_per_multiprocessor(int32_t tokens, int32_t rows) {
  return tokens * rows < 64 * 256 ? 2 : 1;
}

// A tile takes one FP8 scale for each run of this many weight rows. Every extra multiplication in a wide
// tile's loop costs tensor-core time, so its runs are as long as its edges and halves allow.
KATYDID_SHARED constexpr int32_t scale_run(int32_t tokens, int32_t rows) {
  if (tokens != kWideTokens) return kScaleRows;
  if (rows == 256) return 128;
  return rows == 128 || rows == 192 ? 64 : 32;
}

// What the two blocks of a cluster have in common, and so load once for both.
enum class Sharing : uint8_t { kNothing, kWeights, kTokens };

// One way to run a GEMM.
struct Tiling {
  int32_t tokens = 0;
  int32_t rows = 0;    // of the weights; for a gated GEMM half are gate and half up
  int32_t splits = 1;  // blocks of a cluster that divide a tile's K
  Sharing sharing = Sharing::kNothing;
  int32_t stages = 0;  // in flight
  // Blocks, each taking tiles until none is left; or 0 for a block to every tile and split.
  int32_t persistent_blocks = 0;

  bool wide() const { return tokens == kWideTokens; }
  int32_t cluster() const { return sharing == Sharing::kNothing ? splits : 2; }
  // What one cluster covers.
  int32_t token_span() const { return sharing == Sharing::kWeights ? 2 * tokens : tokens; }
  int32_t column_tiles() const { return sharing == Sharing::kTokens ? 2 : 1; }
  std::string name() const;
  bool operator==(const Tiling&) const = default;
};

// Where things lie in a block's shared memory. The ring of stages comes first.
struct SharedLayout {
  uint32_t stage_tokens = 0;  // within a stage; only thin tiles read this and the next
  uint32_t stage_bytes = 0;
  uint32_t outputs = 0;  // finished sums on their way out; 0 when they reuse the ring
  uint32_t controls = 0;
  uint32_t bytes = 0;
};

inline constexpr uint32_t kMostSharedBytes = 227 * 1024;
// A multiprocessor has 228 KiB, of which each block pays 1 KiB.
inline constexpr uint32_t kSharedBytesForTwo = 113 * 1024;
inline constexpr uint32_t kDirectBufferBytes = 2 * 16 * 128;  // for each warp of a wide tile

// The tokens that follow start where the swizzle's pattern does.
KATYDID_SHARED constexpr uint32_t stage_weight_bytes(WeightForm form, int32_t rows) {
  return round_up(rows * most_row_bytes(form), 1024);
}
KATYDID_SHARED constexpr uint32_t stage_bytes(WeightForm form, int32_t tokens, int32_t rows) {
  return stage_weight_bytes(form, rows) + tokens * kSlabBytes;
}
// A stage's two barriers, and for FP8 its token scales and then its weight scales.
KATYDID_SHARED constexpr uint32_t stage_control_bytes(WeightForm form, int32_t tokens) {
  return 2 * sizeof(uint64_t) + (form == WeightForm::kBlockScaled ? (tokens + 16) * sizeof(float) : 0);
}
// The padding spreads a warp's stores over the banks.
KATYDID_SHARED constexpr int32_t sums_pitch(int32_t tokens, int32_t rows) {
  return rows + (tokens == kWideTokens ? 8 : 4);
}
// The width of the boxes in which a wide tile's outputs leave.
KATYDID_SHARED constexpr int32_t direct_box_bytes(int32_t row_bytes) {
  return row_bytes % 128 == 0 ? 128 : 64;
}

// Tokens arrive in boxes, as many as a tile's tokens need.
int32_t token_box_rows(const Gemm& gemm, const Tiling& tiling);

SharedLayout shared_layout(const Gemm& gemm, const Tiling& tiling);

// Whether a wide tile's outputs can go straight from registers to the copy engine, one warp at a time.
// Otherwise the sums gather in shared memory, which is slower and suits every output.
bool stores_directly(const Gemm& gemm, const Tiling& tiling);

// How many stages a block's share of one tile fills.
int32_t stages_of_block(const Gemm& gemm, const Tiling& tiling);

// The tiles, or pairs of them, that there can be at most.
int32_t most_items(const Gemm& gemm, const Tiling& tiling);

// Whether every read of a piece of the weights comes at about the same time, so that L2 need not keep it.
bool streams_weights(const Gemm& gemm, const Tiling& tiling);

inline int64_t row_bytes(const Tensor& tensor) {
  return tensor.columns * static_cast<int64_t>(size_of(tensor.type));
}

// What the choice of a tiling needs to know of a GPU.
struct Machine {
  Machine() = default;
  explicit Machine(const Device& device);

  int32_t multiprocessors() const { return resident_blocks[1]; }

  double bytes_per_microsecond = 0;
  // By size of cluster, how many blocks run at once when each takes a whole multiprocessor. A cluster must
  // fit in one of the GPU's unequal parts, so some sizes leave many idle.
  std::array<int32_t, kMostSplits + 1> resident_blocks = {};
};

std::vector<Tiling> possible_tilings(const Machine& machine, const Gemm& gemm);

}  // namespace katydid::cuda::hopper
