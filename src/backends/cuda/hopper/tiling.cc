#include "backends/cuda/hopper/tiling.h"

#include <algorithm>
#include <numeric>

#include "base/format.h"

namespace katydid::cuda::hopper {
namespace {

constexpr int32_t kMostStages = 24;

// Collects the tilings of one GEMM.
class Candidates {
 public:
  Candidates(const Machine& machine, const Gemm& gemm) : machine_(machine), gemm_(gemm) {}

  void add_narrow(int32_t tokens, int32_t rows) {
    if (!can_run(tokens, rows)) return;
    const int32_t tiles = most_items(gemm_, {tokens, rows});
    const int32_t most_residents = narrow_blocks_per_multiprocessor(tokens, rows);
    for (int32_t residents = 1; residents <= most_residents; ++residents) {
      const uint32_t shared_bytes = residents == 2 ? kSharedBytesForTwo : kMostSharedBytes;
      const int32_t places = machine_.multiprocessors() * residents;
      add_splits(tokens, rows, places, shared_bytes);
      if (tiles <= places || residents == most_residents) add({tokens, rows}, shared_bytes);
      // The fewest blocks that get through the tiles in as few rounds as all of them would.
      const int32_t blocks = divide_up(tiles, divide_up(tiles, places));
      if (tiles > places) add({.tokens = tokens, .rows = rows, .persistent_blocks = blocks}, shared_bytes);
    }
  }

  void add_wide(int32_t rows) {
    if (!can_run(kWideTokens, rows)) return;
    add_splits(kWideTokens, rows, machine_.multiprocessors(), kMostSharedBytes);
    for (const Sharing sharing : {Sharing::kNothing, Sharing::kWeights, Sharing::kTokens}) {
      if (sharing == Sharing::kWeights && (gemm_.typical_group_rows() <= kWideTokens || gemm_.weights.float4))
        continue;
      Tiling tiling{kWideTokens, rows, 1, sharing};
      if (sharing == Sharing::kTokens && gemm_.column_tiles(rows) == 1) continue;
      if (machine_.resident_blocks[tiling.cluster()] == 0) continue;
      if (stores_directly(gemm_, tiling)) {
        tiling.persistent_blocks = std::min(most_items(gemm_, tiling) * tiling.cluster(),
                                            machine_.resident_blocks[tiling.cluster()]);
      }
      add(tiling, kMostSharedBytes);
    }
  }

  const std::vector<Tiling>& tilings() const { return tilings_; }

 private:
  bool can_run(int32_t tokens, int32_t rows) const {
    if (gemm_.weights.float4 && tokens == kWideTokens && rows % 128 != 0) return false;
    if (gemm_.out.type == DType::kFloat8 && gemm_.tile_outputs(rows) != kScaleBlock) return false;
    return gemm_.weights.type != DType::kFloat8 ||
           std::gcd(gemm_.weights.equal_scale_rows, gemm_.tile_outputs(rows)) % scale_run(tokens, rows) == 0;
  }

  void add_splits(int32_t tokens, int32_t rows, int32_t places, uint32_t shared_bytes) {
    const int32_t most =
        std::min({kMostSplits, gemm_.weights.slabs / 2, places / most_items(gemm_, {tokens, rows})});
    for (int32_t splits = 2; splits <= most; ++splits) {
      if (machine_.resident_blocks[splits] > 0) add({tokens, rows, splits}, shared_bytes);
    }
  }

  // Gives the tiling as many stages as fit and are of use. With fewer than two, loads would wait for
  // arithmetic.
  void add(Tiling tiling, uint32_t shared_bytes) {
    const int32_t useful =
        tiling.persistent_blocks > 0 ? kMostStages : divide_up(gemm_.weights.slabs, tiling.splits);
    for (tiling.stages = std::min(kMostStages, useful); tiling.stages >= std::min(useful, 2);
         --tiling.stages) {
      if (shared_layout(gemm_, tiling).bytes > shared_bytes) continue;
      if (std::find(tilings_.begin(), tilings_.end(), tiling) == tilings_.end()) tilings_.push_back(tiling);
      return;
    }
  }

  const Machine& machine_;
  const Gemm& gemm_;
  std::vector<Tiling> tilings_;
};

}  // namespace

std::string Tiling::name() const {
  constexpr std::array kSharingNames = {"nothing", "weights", "tokens"};
  return formatted("tile={}x{} splits={} shares={} stages={} blocks={}", tokens, rows, splits,
                   kSharingNames[static_cast<size_t>(sharing)], stages, persistent_blocks);
}

bool stores_directly(const Gemm& gemm, const Tiling& tiling) {
  const bool silu = gemm.activation == Activation::kSilu;
  const bool gates_fit = gemm.weights.float4
                             ? (silu || gemm.activation == Activation::kClampedSwish) && tiling.rows == 256
                             : silu && tiling.rows % 64 == 0;
  const bool activation_fits = gemm.weights.gated ? gates_fit : gemm.activation == Activation::kNone;
  return tiling.wide() && tiling.splits == 1 && activation_fits && gemm.out.type != DType::kFloat32 &&
         row_bytes(gemm.out) % 16 == 0 && (!gemm.per_head() || gemm.weights.rows % tiling.rows == 0);
}

SharedLayout shared_layout(const Gemm& gemm, const Tiling& tiling) {
  const uint32_t ring = tiling.stages * stage_bytes(gemm.weights.form(), tiling.tokens, tiling.rows);
  const uint32_t sums = tiling.tokens * sums_pitch(tiling.tokens, tiling.rows) * sizeof(float);
  SharedLayout layout;
  if (stores_directly(gemm, tiling)) {
    layout = {.outputs = ring, .controls = ring + (gemm.weights.float4 ? 0 : 8 * kDirectBufferBytes)};
  } else if (tiling.persistent_blocks > 0) {
    layout = {.outputs = ring, .controls = ring + sums};
  } else {
    layout = {.outputs = 0, .controls = std::max(ring, sums)};
  }
  layout.bytes = layout.controls + tiling.stages * stage_control_bytes(gemm.weights.form(), tiling.tokens);
  return layout;
}

int32_t most_items(const Gemm& gemm, const Tiling& tiling) {
  return gemm.most_token_tiles(tiling.token_span()) *
         divide_up(gemm.column_tiles(tiling.rows), tiling.column_tiles());
}

bool streams_weights(const Gemm& gemm, const Tiling& tiling) {
  return gemm.typical_group_rows() <= std::max(tiling.token_span(), gemm.grouped() ? 0 : 2 * kWideTokens);
}

std::vector<Tiling> possible_tilings(const Machine& machine, const Gemm& gemm) {
  Candidates candidates(machine, gemm);
  const int32_t typical = gemm.typical_group_rows();
  if (typical > kNarrowTokens[1]) {
    for (const int32_t rows : kWideRows) candidates.add_wide(rows);
  }
  for (const int32_t tokens : kNarrowTokens) {
    // Tiles far too small or too large for the rows are not worth weighing, unless nothing else can run.
    const bool too_small =
        typical > 4 * tokens && !(tokens == kNarrowTokens.back() && candidates.tilings().empty());
    if (too_small || (tokens > kNarrowTokens.front() && tokens >= 4 * typical)) continue;
    for (const int32_t rows : kNarrowRows) candidates.add_narrow(tokens, rows);
  }
  return candidates.tilings();
}

}  // namespace katydid::cuda::hopper
