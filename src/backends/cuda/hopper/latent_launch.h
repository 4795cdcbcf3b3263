#pragma once

#include "backends/cuda/carver.h"
#include "backends/cuda/device.h"
#include "backends/cuda/hopper/latent_plan.h"
#include "backends/cuda/latent_heads.h"

namespace katydid::cuda::hopper {

// A block attends for a tile of 8, 16, 32 or this many heads.
inline constexpr int32_t kMostTileHeads = 64;
inline constexpr int32_t kMostLatentHeads = 256;

// Where the runs of split tokens meet. Each array starts with [partial][tile of heads].
struct LatentPartials {
  uint32_t* arrivals = nullptr;  // zero between launches
  float* log_sums = nullptr;     // [head]: log2 of the sum of the weights
  uint16_t* sums = nullptr;      // [head][rank], BF16, already divided by that sum
};

LatentPartials lay_out_partials(Carver& carver, const Device& device);
int32_t choose_tile_heads(int32_t heads, int32_t token_rows);

struct LatentArguments {
  LatentHeads heads;
  int32_t head_tiles;  // neighbouring blocks take the same lane of work, one for each
  const int32_t* lane_starts;
  const LatentWork* work;
  const int32_t* pages;
  int32_t page_shift;
  bool reads_keys_once;
  LatentPartials partials;
  int32_t absorbed_stride = kMaxLatentRank;  // from one head to the next
};

// Blocks wait for each other, so there may be no more than there are multiprocessors.
void launch_latent_attention(const Device& device, const LatentArguments& arguments, int32_t tile_heads,
                             int32_t blocks);

}  // namespace katydid::cuda::hopper
