#include "backends/cuda/hopper/tiling_chooser.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"

namespace katydid::cuda::hopper {
namespace {

// Costs in microseconds and rates in bytes a microsecond, fitted to `katydid bench kernels --all-tilings`.

// One slab of a tile takes the longest of its arithmetic, its loads, and its share of one load's latency.
constexpr double kWideProduct = 1.89e-05;    // for each sum
constexpr double kNarrowProduct = 7.42e-06;  // likewise
constexpr double kScaling = 7.63e-06;        // likewise, for FP8
constexpr double kWeightRow = 2.02e-05;  // which wgmma reads from shared memory however few the tokens are
constexpr double kSlabOverhead = 0.117;
constexpr double kMultiprocessorRate = 129000;
constexpr double kCacheRate = 7.32e+06;
constexpr double kLoadLatency = 0.88;

// Turning a tile's sums into outputs.
constexpr double kFinish = 1.13;
constexpr double kDirectStore = 1.28e-05;    // for each sum
constexpr double kGatheredStore = 2.03e-06;  // likewise
constexpr double kSplit = 0.00501;           // for each block of the cluster
constexpr double kSplitExchange = 0.000203;  // for each sum that moves between blocks
constexpr double kBlockStart = 4.88;         // of a block that takes another's place

// Once for the whole GEMM.
constexpr double kLaunch = 1.16;
constexpr double kPairing = 0.265;
constexpr double kLateStart = 1.11;  // when the next kernel finds no room to fetch its weights early
// Factors on the time that memory takes: when L2 keeps the weights, and when two blocks land on one
// multiprocessor though others are free.
constexpr double kKeptWeights = 1.11;
constexpr double kUnevenPlacement = 1.09;

// Near the largest, and more when several limits are close, since they never overlap perfectly.
template <typename... Times>
double overlapped(Times... times) {
  return std::sqrt(std::sqrt(((times * times * times * times) + ...)));
}

// The clusters' items. Real routing is uneven, so where a larger tile is to be had, a tenth of the groups are
// taken to exceed the mean by a deviation.
double expected_items(const Gemm& gemm, const Tiling& tiling) {
  const double rows = gemm.typical_group_rows();
  const int32_t large_groups = tiling.wide() || !gemm.grouped() ? 0 : gemm.grouping.count / 10;
  const double token_tiles = (gemm.products() - large_groups) * std::ceil(rows / tiling.token_span()) +
                             large_groups * std::ceil((rows + std::sqrt(rows)) / tiling.token_span());
  return token_tiles * divide_up(gemm.column_tiles(tiling.rows), tiling.column_tiles());
}

double memory_bytes(const Gemm& gemm) {
  const PackedMatrices& weights = gemm.weights;
  const double weight_bytes = (weights.gated ? 2.0 : 1.0) * weights.rows * weights.slabs * kSlabBytes;
  const auto token_bytes = static_cast<double>(row_bytes(gemm.input) + row_bytes(gemm.out)) /
                           (gemm.per_head() ? weights.matrices : 1);
  return gemm.products() * (weight_bytes + gemm.typical_group_rows() * token_bytes);
}

// How a tiling's blocks spread over the GPU.
struct Occupancy {
  Occupancy(const Machine& machine, const Gemm& gemm, const Tiling& tiling) {
    const double tiles = expected_items(gemm, tiling) * tiling.cluster();
    blocks = tiling.persistent_blocks > 0 ? std::min<double>(tiles, tiling.persistent_blocks) : tiles;
    two_fit = !tiling.wide() && narrow_blocks_per_multiprocessor(tiling.tokens, tiling.rows) == 2 &&
              shared_layout(gemm, tiling).bytes <= kSharedBytesForTwo;
    const double usable = machine.resident_blocks[tiling.cluster()];
    busy = std::min(blocks, usable);
    together = two_fit && blocks > usable ? 2 : 1;
    rounds = tiling.persistent_blocks > 0 ? std::ceil(tiles / blocks) * together : std::ceil(tiles / usable);
  }

  double blocks;
  bool two_fit;
  double busy;      // multiprocessors
  double together;  // blocks on each of them at once
  double rounds;    // tiles on the busiest
};

double slab_microseconds(const Gemm& gemm, const Tiling& tiling, const Occupancy& occupancy) {
  const double tokens = std::min(gemm.typical_group_rows(), tiling.tokens);
  const double rows = tiling.rows;
  // A wide tile's second warpgroup rests when it has no tokens.
  const double multiplied = tiling.wide() && tokens <= 64 ? 64 : tiling.tokens;
  const double per_sum =
      (tiling.wide() ? kWideProduct : kNarrowProduct) + (gemm.weights.type == DType::kFloat8 ? kScaling : 0);
  const double arithmetic = per_sum * multiplied * rows + kWeightRow * rows * (tiling.wide() ? 0 : 1) +
                            kSlabOverhead / occupancy.together;
  const double fetched = rows * tiling.tokens / tiling.token_span() + tokens / tiling.column_tiles();
  const bool refills =
      tiling.persistent_blocks > 0 || divide_up(gemm.weights.slabs, tiling.splits) > tiling.stages;
  return overlapped(arithmetic, (rows + tokens) * kSlabBytes / kMultiprocessorRate,
                    fetched * kSlabBytes * occupancy.busy / kCacheRate,
                    refills ? kLoadLatency / (tiling.stages * occupancy.together) : 0.0);
}

double finish_microseconds(const Gemm& gemm, const Tiling& tiling) {
  const double share = 1.0 * std::min(gemm.typical_group_rows(), tiling.tokens) * tiling.rows / tiling.splits;
  return kFinish + share * (stores_directly(gemm, tiling) ? kDirectStore : kGatheredStore) +
         (tiling.splits > 1 ? kSplit * tiling.splits + kSplitExchange * share * (tiling.splits - 1) : 0);
}

double estimated_microseconds(const Machine& machine, const Gemm& gemm, const Tiling& tiling) {
  const Occupancy occupancy(machine, gemm, tiling);
  const double finish = finish_microseconds(gemm, tiling);
  const double between_tiles = finish + (tiling.persistent_blocks > 0 ? 0 : kBlockStart);
  const double work = occupancy.rounds * divide_up(gemm.weights.slabs, tiling.splits) *
                          slab_microseconds(gemm, tiling, occupancy) +
                      (occupancy.rounds / occupancy.together - 1) * between_tiles;

  const double fill = occupancy.blocks / machine.multiprocessors();
  const bool uneven = occupancy.two_fit && fill > 0.55 && fill < 1.6;
  const double memory = memory_bytes(gemm) / machine.bytes_per_microsecond * (uneven ? kUnevenPlacement : 1) *
                        (streams_weights(gemm, tiling) ? 1 : kKeptWeights);
  const bool leaves_room = fill <= (occupancy.two_fit ? 1 : 0.5);
  return kLaunch + overlapped(work, memory) + finish + (leaves_room ? 0 : kLateStart) +
         (tiling.sharing == Sharing::kNothing ? 0 : kPairing);
}

}  // namespace

Tiling TilingChooser::choose(const Gemm& gemm) {
  const PackedMatrices& weights = gemm.weights;
  const std::array<int32_t, 9> key = {gemm.grouped() ? gemm.grouping.total_rows : gemm.input.rows,
                                      gemm.grouped() ? gemm.grouping.count : -gemm.products(),
                                      weights.slabs,
                                      weights.rows,
                                      weights.equal_scale_rows,
                                      weights.gated ? 1 : 0,
                                      static_cast<int32_t>(weights.type),
                                      static_cast<int32_t>(gemm.out.type),
                                      static_cast<int32_t>(gemm.activation)};
  Tiling& best = chosen_[key];
  if (best.tokens > 0) return best;
  double least = INFINITY;
  for (const Tiling& tiling : possible_tilings(machine_, gemm)) {
    if (repeatable_ && tiling.splits > 1) continue;
    if (const double cost = estimated_microseconds(machine_, gemm, tiling); cost < least) {
      least = cost;
      best = tiling;
    }
  }
  KATYDID_CHECK(best.tokens > 0);
  return best;
}

}  // namespace katydid::cuda::hopper
