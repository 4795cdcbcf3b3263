#include "backends/cuda/hopper/tiling_chooser.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/format.h"

namespace katydid::cuda::hopper {
namespace {

// A block that needs a whole multiprocessor waits for the kernels that it should run beside.
constexpr double kNoRoomBeside = 4;

// What a step of a few tokens gains from thin blocks that each have a multiprocessor to themselves and fetch
// their whole tile early. Whole models show 2 to 5 us, and GEMMs timed by themselves nothing.
constexpr double kWholeTileGain = 3;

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
  const double weight_bytes =
      (weights.gated ? 2.0 : 1.0) * weights.rows * weights.slabs * weights.row_bytes();
  const auto token_bytes = static_cast<double>(row_bytes(gemm.input) + row_bytes(gemm.out)) /
                           (gemm.per_head() ? weights.matrices : 1);
  return gemm.products() * (weight_bytes + gemm.typical_group_rows() * token_bytes);
}

// Of blocks that start only to find no tile.
double idle_rounds(const Machine& machine, const Gemm& gemm, const Tiling& tiling) {
  if (!gemm.mostly_empty || tiling.persistent_blocks > 0) return 0;
  return std::max(0.0, most_items(gemm, tiling) - expected_items(gemm, tiling)) * tiling.cluster() /
         machine.multiprocessors();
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

double arithmetic_microseconds(const TilingCosts& costs, const Gemm& gemm, const Tiling& tiling,
                               double tokens) {
  if (is_thin(gemm.weights.form(), tiling.tokens))
    return (costs.thin_product * tiling.tokens + costs.thin_row) * tiling.rows;
  if (gemm.weights.coded()) {
    const double multiplied = tiling.wide() ? 32 * std::ceil(tokens / 32) : tiling.tokens;
    return overlapped(costs.coded_product * multiplied, costs.coded_row) * tiling.rows;
  }
  // A wide tile's second warpgroup rests when it has no tokens.
  const double multiplied = tiling.wide() && tokens <= 64 ? 64 : tiling.tokens;
  const double per_sum = (tiling.wide() ? costs.wide_product : costs.narrow_product) +
                         (gemm.weights.type == DType::kFloat8 ? costs.scaling : 0);
  return (per_sum * multiplied + (tiling.wide() ? 0 : costs.weight_row)) * tiling.rows;
}

double slab_microseconds(const TilingCosts& costs, const Gemm& gemm, const Tiling& tiling,
                         const Occupancy& occupancy) {
  const double tokens = std::min(gemm.typical_group_rows(), tiling.tokens);
  const double at_once = occupancy.together * stage_slabs(gemm.weights.form(), tiling.tokens, tiling.rows);
  const double arithmetic =
      arithmetic_microseconds(costs, gemm, tiling, tokens) + costs.slab_overhead / at_once;
  const double weight_bytes = 1.0 * tiling.rows * gemm.weights.row_bytes();
  const double fetched =
      weight_bytes * tiling.tokens / tiling.token_span() + tokens * kSlabBytes / tiling.column_tiles();
  const bool refills = tiling.persistent_blocks > 0 || stages_of_block(gemm, tiling) > tiling.stages;
  return overlapped(arithmetic, (weight_bytes + tokens * kSlabBytes) / costs.multiprocessor_rate,
                    fetched * occupancy.busy / costs.cache_rate,
                    refills ? costs.load_latency / (tiling.stages * at_once) : 0.0);
}

double finish_microseconds(const TilingCosts& costs, const Gemm& gemm, const Tiling& tiling) {
  const double share = 1.0 * std::min(gemm.typical_group_rows(), tiling.tokens) * tiling.rows / tiling.splits;
  return costs.finish + share * (stores_directly(gemm, tiling) ? costs.direct_store : costs.gathered_store) +
         (tiling.splits > 1 ? costs.split_start + costs.split * tiling.splits +
                                  costs.split_exchange * share * (tiling.splits - 1)
                            : 0);
}

}  // namespace

double estimated_microseconds(const TilingCosts& costs, const Machine& machine, const Gemm& gemm,
                              const Tiling& tiling) {
  const Occupancy occupancy(machine, gemm, tiling);
  const double finish = finish_microseconds(costs, gemm, tiling);
  const double between_tiles = finish + (tiling.persistent_blocks > 0 ? 0 : costs.block_start);
  const double work = occupancy.rounds * divide_up(gemm.weights.slabs, tiling.splits) *
                          slab_microseconds(costs, gemm, tiling, occupancy) +
                      (occupancy.rounds / occupancy.together - 1) * between_tiles;

  const double fill = occupancy.blocks / machine.multiprocessors();
  const bool uneven = occupancy.two_fit && fill > 0.55 && fill < 1.6;
  const double memory =
      memory_bytes(gemm) / machine.bytes_per_microsecond * (uneven ? costs.uneven_placement : 1);
  const bool leaves_room = fill <= (occupancy.two_fit ? 1 : 0.5);
  const bool whole_tile = is_thin(gemm.weights.form(), tiling.tokens) && !gemm.grouped() &&
                          gemm.input.rows <= 4 && !occupancy.two_fit && occupancy.rounds == 1 &&
                          tiling.splits == 1 && stages_of_block(gemm, tiling) <= tiling.stages;
  return overlapped(work + finish * costs.finish_after_work,
                    memory + finish * (leaves_room ? costs.finish_after_memory : 1)) +
         (leaves_room ? 0 : costs.late_start) + (gemm.optional && !occupancy.two_fit ? kNoRoomBeside : 0) -
         (whole_tile ? kWholeTileGain : 0) + idle_rounds(machine, gemm, tiling) * costs.block_start;
}

Tiling TilingChooser::choose(const Gemm& gemm) {
  const PackedMatrices& weights = gemm.weights;
  const std::array<int32_t, 11> key = {
      gemm.grouped() ? gemm.grouping.total_rows : gemm.input.rows,
      gemm.grouped() ? gemm.grouping.count : -gemm.products(),
      gemm.input.columns,
      gemm.rarity,
      weights.slabs * weights.row_bytes(),
      weights.rows,
      weights.equal_scale_rows,
      (weights.gated ? 1 : 0) + (gemm.optional ? 2 : 0) + (gemm.mostly_empty ? 4 : 0),
      static_cast<int32_t>(weights.form()),
      static_cast<int32_t>(gemm.out.type),
      static_cast<int32_t>(gemm.activation)};
  Tiling& best = chosen_[key];
  if (best.tokens > 0) return best;
  double least = INFINITY;
  for (const Tiling& tiling : possible_tilings(machine_, gemm)) {
    // A thin tile divides K among its warps.
    if (repeatable_ && (tiling.splits > 1 || is_thin(weights.form(), tiling.tokens))) continue;
    if (const double cost = estimated_microseconds({}, machine_, gemm, tiling); cost < least) {
      least = cost;
      best = tiling;
    }
  }
  KATYDID_CHECK(best.tokens > 0);
  return best;
}

}  // namespace katydid::cuda::hopper
