// Chooses how to tile a GEMM, from a model of what each way would cost.

#include <algorithm>
#include <cmath>

#include "backends/cuda/hopper/gemm.h"
#include "base/error.h"

namespace katydid::cuda::hopper {
namespace {

// A multiprocessor has 228 KiB, of which each block pays 1 KiB.
constexpr uint32_t kSharedBytesForTwo = 113 * 1024;
constexpr int32_t kMostStages = 24;

// Adds the tiling with as many stages as fit and are of use, if enough do.
void add_with_stages(std::vector<Tiling>& tilings, const Gemm& gemm, Tiling tiling, uint32_t shared_bytes) {
  const int32_t useful =
      tiling.persistent_blocks > 0 ? kMostStages : divide_up(gemm.weights.slabs, tiling.splits);
  tiling.stages = std::min(
      {kMostStages, useful, static_cast<int32_t>(shared_bytes / stage_bytes(tiling.tokens, tiling.rows))});
  const int32_t fewest = std::min(useful, tiling.rows < 256 || tiling.wide() ? 3 : 2);
  while (tiling.stages >= fewest && shared_layout(gemm, tiling).bytes > shared_bytes) --tiling.stages;
  if (tiling.stages >= fewest) tilings.push_back(tiling);
}

// The fewest blocks that get through the items in as few rounds as all of them would.
int32_t even_blocks(int32_t items, int32_t most) { return divide_up(items, divide_up(items, most)); }

void add_tilings(std::vector<Tiling>& tilings, const Device& device, const Gemm& gemm, int32_t tokens,
                 int32_t rows) {
  if (gemm.out.type == DType::kFloat8 && rows != 2 * kScaleBlock) return;
  const int32_t multiprocessors = device.multiprocessors();
  const Tiling plain{tokens, rows};
  const int32_t tiles = most_items(gemm, plain);
  const bool two_fit = !plain.wide() && narrow_blocks_per_multiprocessor(tokens, rows) == 2;
  const uint32_t shared_bytes = two_fit ? kSharedBytesForTwo : kMostSharedBytes;

  for (int32_t splits = 2; splits <= std::min(kMostSplits, gemm.weights.slabs / 2); ++splits) {
    if (tiles * splits <= multiprocessors * (two_fit ? 2 : 1))
      add_with_stages(tilings, gemm, {tokens, rows, splits}, shared_bytes);
  }
  if (!plain.wide()) {
    add_with_stages(tilings, gemm, plain, shared_bytes);
    for (const int32_t slots : {multiprocessors, 2 * multiprocessors}) {
      if (tiles <= slots || (slots > multiprocessors && !two_fit)) continue;
      add_with_stages(tilings, gemm,
                      {.tokens = tokens, .rows = rows, .persistent_blocks = even_blocks(tiles, slots)},
                      shared_bytes);
    }
    return;
  }
  for (const Sharing sharing : {Sharing::kNothing, Sharing::kWeights, Sharing::kTokens}) {
    if (sharing == Sharing::kWeights && gemm.typical_group_rows() <= tokens) continue;
    Tiling tiling{tokens, rows, 1, sharing};
    const int32_t cluster = sharing == Sharing::kNothing ? 1 : 2;
    if (stores_directly(gemm, tiling)) {
      tiling.persistent_blocks = cluster * std::min(most_items(gemm, tiling), multiprocessors / cluster);
    }
    add_with_stages(tilings, gemm, tiling, shared_bytes);
  }
}

double estimated_microseconds(const Device& device, const Gemm& gemm, const Tiling& tiling) {
  const int32_t cluster = tiling.sharing == Sharing::kNothing ? tiling.splits : 2;
  const double blocks = most_items(gemm, tiling) * cluster;
  const double rounds = std::ceil(blocks / device.multiprocessors());
  const double slabs = divide_up(gemm.weights.slabs, tiling.splits);
  const double loaded = tiling.rows / (tiling.sharing == Sharing::kWeights ? 2.0 : 1.0) +
                        tiling.tokens / (tiling.sharing == Sharing::kTokens ? 2.0 : 1.0);
  const double slab = std::max({tiling.rows * tiling.tokens / 32.0 / 1600, loaded * 128 / 45000, 0.1});
  return rounds * (slabs * slab + 0.5 + (tiling.splits > 1 ? 1 + tiling.rows * tiling.tokens / 8000.0 : 0));
}

}  // namespace

std::vector<Tiling> possible_tilings(const Device& device, const Gemm& gemm) {
  std::vector<Tiling> tilings;
  const int32_t typical = gemm.typical_group_rows();
  for (const int32_t tokens : kNarrowTokens) {
    // Tiles far too small or too large for the rows are not worth weighing.
    if (typical > 4 * tokens || (tokens > kNarrowTokens.front() && tokens >= 4 * typical)) continue;
    for (const int32_t rows : kNarrowRows) add_tilings(tilings, device, gemm, tokens, rows);
  }
  if (typical > kNarrowTokens[1]) {
    for (const int32_t rows : kWideRows) add_tilings(tilings, device, gemm, kWideTokens, rows);
  }
  return tilings;
}

Tiling choose_tiling(const Device& device, const Gemm& gemm, bool repeatable) {
  Tiling best;
  double least = INFINITY;
  for (const Tiling& tiling : possible_tilings(device, gemm)) {
    if (repeatable && tiling.splits > 1) continue;
    if (const double cost = estimated_microseconds(device, gemm, tiling); cost < least) {
      least = cost;
      best = tiling;
    }
  }
  KATYDID_CHECK(best.tokens > 0);
  return best;
}

}  // namespace katydid::cuda::hopper
