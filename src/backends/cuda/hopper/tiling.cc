#include "backends/cuda/hopper/tiling.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "base/format.h"

namespace katydid::cuda::hopper {
namespace {

constexpr int32_t kMostStages = 24;
// A dense model's step is 3% faster if its thin blocks take this much, and not all the room that they could.
constexpr uint32_t kThinSharedBytes = 75 * 1024;

// Collects the tilings of one GEMM.
class Candidates {
 public:
  Candidates(const Machine& machine, const Gemm& gemm) : machine_(machine), gemm_(gemm) {}

  void add_narrow(int32_t tokens, int32_t rows) {
    if (!can_run(tokens, rows)) return;
    const int32_t tiles = most_items(gemm_, {tokens, rows});
    const int32_t most_residents = narrow_blocks_per_multiprocessor(tokens, rows);
    const bool dense_thin = is_thin(gemm_.weights.form(), tokens) && !gemm_.grouped();
    const uint32_t bytes_for_two = dense_thin ? kThinSharedBytes : kSharedBytesForTwo;
    for (int32_t residents = 1; residents <= most_residents; ++residents) {
      const uint32_t shared_bytes = residents == 2 ? bytes_for_two : kMostSharedBytes;
      const int32_t places = machine_.multiprocessors() * residents;
      if (residents == 2 || !dense_thin) add_splits(tokens, rows, places, shared_bytes);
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
      if (sharing == Sharing::kWeights &&
          (gemm_.typical_group_rows() <= kWideTokens || gemm_.weights.coded()))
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
    if (is_thin(gemm_.weights.form(), tokens)) return row_bytes(gemm_.input) % kSlabBytes == 0;
    if (gemm_.weights.coded() && tokens > 32 && rows % 128 != 0) return false;
    if (gemm_.out.type == DType::kFloat8 && gemm_.tile_outputs(rows) != kScaleBlock) return false;
    return gemm_.weights.type != DType::kFloat8 ||
           std::gcd(gemm_.weights.equal_scale_rows, gemm_.tile_outputs(rows)) % scale_run(tokens, rows) == 0;
  }

  void add_splits(int32_t tokens, int32_t rows, int32_t places, uint32_t shared_bytes) {
    const int32_t most = std::min({kMostSplits, stages_of_block(gemm_, {tokens, rows}) / 2,
                                   places / most_items(gemm_, {tokens, rows})});
    for (int32_t splits = 2; splits <= most; ++splits) {
      if (machine_.resident_blocks[splits] > 0) add({tokens, rows, splits}, shared_bytes);
    }
  }

  // Gives the tiling as many stages as fit and are of use. With fewer than two, loads would wait for
  // arithmetic.
  void add(Tiling tiling, uint32_t shared_bytes) {
    const int32_t useful = tiling.persistent_blocks > 0 ? kMostStages : stages_of_block(gemm_, tiling);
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
  const bool gates_fit = gemm.weights.coded()
                             ? (silu || gemm.activation == Activation::kClampedSwish) && tiling.rows == 256
                             : silu && tiling.rows % 64 == 0;
  const bool activation_fits = gemm.weights.gated ? gates_fit : gemm.activation == Activation::kNone;
  return tiling.wide() && tiling.splits == 1 && activation_fits && gemm.out.type != DType::kFloat32 &&
         row_bytes(gemm.out) % 16 == 0 && (!gemm.per_head() || gemm.weights.rows % tiling.rows == 0);
}

int32_t token_box_rows(const Gemm& gemm, const Tiling& tiling) {
  const int32_t typical = gemm.typical_group_rows();
  if (!gemm.grouped() && typical <= tiling.tokens && tiling.sharing != Sharing::kTokens) return typical;
  if (is_thin(gemm.weights.form(), tiling.tokens)) return tiling.tokens;
  const auto whole =
      std::min(tiling.tokens, static_cast<int32_t>(std::bit_ceil(static_cast<uint32_t>(typical))));
  // A box starts where the swizzle's pattern does, every 8 rows.
  return std::max(8, tiling.sharing == Sharing::kTokens ? whole / 2 : whole);
}

SharedLayout shared_layout(const Gemm& gemm, const Tiling& tiling) {
  const WeightForm form = gemm.weights.form();
  SharedLayout layout{.stage_bytes = stage_bytes(form, tiling.tokens, tiling.rows)};
  int32_t summed_rows = tiling.tokens;
  if (is_thin(form, tiling.tokens)) {
    const int32_t slabs = stage_slabs(form, tiling.tokens, tiling.rows);
    summed_rows = slabs * token_box_rows(gemm, tiling);
    layout.stage_tokens = round_up(slabs * tiling.rows * gemm.weights.row_bytes(), 1024);
    layout.stage_bytes = layout.stage_tokens + round_up(summed_rows * kSlabBytes, 1024);
  }
  const uint32_t ring = tiling.stages * layout.stage_bytes;
  const uint32_t sums = summed_rows * sums_pitch(tiling.tokens, tiling.rows) * sizeof(float);
  if (stores_directly(gemm, tiling)) {
    layout.outputs = ring;
    layout.controls = ring + (gemm.weights.coded() ? 0 : 8 * kDirectBufferBytes);
  } else if (tiling.persistent_blocks > 0) {
    layout.outputs = ring;
    layout.controls = ring + sums;
  } else {
    layout.controls = std::max(ring, sums);
  }
  layout.bytes = layout.controls + tiling.stages * stage_control_bytes(form, tiling.tokens);
  return layout;
}

int32_t stages_of_block(const Gemm& gemm, const Tiling& tiling) {
  return divide_up(gemm.weights.slabs,
                   tiling.splits * stage_slabs(gemm.weights.form(), tiling.tokens, tiling.rows));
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
  const bool coded = gemm.weights.coded();
  for (const int32_t tokens : kThinTokens) {
    if (!coded || typical > 2 * tokens || (tokens > kThinTokens.front() && tokens >= 4 * typical)) continue;
    for (const int32_t rows : kThinRows) candidates.add_narrow(tokens, rows);
  }
  const int32_t narrowest = kNarrowTokens[coded ? 1 : 0];
  for (const int32_t tokens : kNarrowTokens) {
    // Tiles far too small or too large for the rows are not worth weighing, unless nothing else can run.
    const bool too_small =
        typical > 4 * tokens && !(tokens == kNarrowTokens.back() && candidates.tilings().empty());
    if (too_small || tokens < narrowest || (tokens > narrowest && tokens >= 4 * typical)) continue;
    for (const int32_t rows : kNarrowRows) candidates.add_narrow(tokens, rows);
  }
  return candidates.tilings();
}

}  // namespace katydid::cuda::hopper
