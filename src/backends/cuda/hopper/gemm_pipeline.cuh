#pragma once

// The ring of stages between a GEMM block's two loading warps and its multiplying warps.

#include "backends/cuda/gemm_tiles.cuh"
#include "backends/cuda/hopper/gemm_launch.h"
#include "backends/cuda/hopper/instructions.cuh"
#include "backends/cuda/hopper/wgmma.cuh"

namespace katydid::cuda::hopper {

// Where a rank's share starts when the splits of a cluster divide `count` things.
__device__ __forceinline__ int share_start(const GemmArguments& arguments, int count, int rank) {
  return static_cast<int>(__umulhi(count * rank, arguments.split_reciprocal));
}

// Whether the two blocks of a cluster load an operand once for both.
template <int kTokens>
__device__ __forceinline__ bool is_paired(const GemmArguments& arguments) {
  return kTokens == kWideTokens && arguments.tiling.sharing != Sharing::kNothing;
}

// One warp's place in the ring. A stage holds a slab of weights, then one of tokens. Its `full` barrier opens
// when both loaders' bytes have landed, and its `empty` one when every multiplying warp that reads it is
// done.
// Addresses are carried from stage to stage: worked out afresh, they would leave the tensor cores waiting.
template <WeightForm kForm, int kTokens, int kRows>
class Ring {
 public:
  struct Stage {
    uint32_t weights;
    // What this warpgroup multiplies. They divide whichever operand takes wgmma's 64-row side.
    Operand own_weights;
    Operand own_tokens;
    uint32_t control;

    __device__ uint32_t tokens() const { return weights + stage_weight_bytes(kForm, kRows); }
    __device__ Barrier full() const { return {control}; }
    __device__ Barrier empty() const { return {control + 8}; }
    __device__ uint32_t token_scales() const { return control + 16; }
    // One for each scale_run of rows.
    __device__ uint32_t weight_scales() const { return token_scales() + kTokens * sizeof(float); }
  };

  __device__ Ring(const GemmArguments& arguments, std::byte* shared)
      : stages_(arguments.tiling.stages),
        thin_stage_bytes_(arguments.layout.stage_bytes),
        paired_(is_paired<kTokens>(arguments)) {
    constexpr bool kDividesTokens = kTokens == kWideTokens && !is_coded(kForm);
    const int own_bytes = warp_index() / 4 * 64 * kSlabBytes;
    stage_.weights = shared_address(shared);
    stage_.own_weights = Operand::at(stage_.weights) + (kDividesTokens ? 0 : own_bytes);
    stage_.own_tokens = Operand::at(stage_.tokens()) + (kDividesTokens ? own_bytes : 0);
    stage_.control = stage_.weights + arguments.layout.controls;
  }

  __device__ __forceinline__ void initialize(int multiplying_warps) {
    const int index = lane_index();
    if (index >= stages_) return;
    move(index);
    stage_.full().initialize(2);
    stage_.empty().initialize(multiplying_warps * (paired_ ? 2 : 1));
    Barrier::publish_initialization();
  }

  // For a loader. A new barrier counts as having ended a phase of odd parity, so the first lap passes.
  __device__ __forceinline__ Stage next_empty() {
    stage_.empty().wait(parity_ ^ 1);
    return advance();
  }

  __device__ __forceinline__ Stage next_full() {
    stage_.full().wait(parity_);
    return advance();
  }

  // The vote lets the compiler keep a branch on the answer uniform.
  __device__ __forceinline__ bool next_is_full() const {
    return __all_sync(kWholeWarp, stage_.full().has_ended(parity_));
  }

  __device__ __forceinline__ int stages() const { return stages_; }

  // An earlier answer of next_is_full, asked while there was nothing else to do, saves the barrier's latency.
  __device__ __forceinline__ Stage next_full(bool known) {
    if (__builtin_expect(!known, 0)) stage_.full().wait(parity_);
    return advance();
  }

  // The whole warp calls it. A block that shares loads writes into its partner's stages, so both must hear.
  __device__ __forceinline__ void release(Barrier empty) const {
    __syncwarp();
    empty.arrive_in_block(paired_ ? lane_index() % 2 : __clusterRelativeBlockRank(), lane_index() <= paired_);
  }

 private:
  __device__ __forceinline__ void move(int stages) {
    constexpr int kBytes = stage_bytes(kForm, kTokens, kRows);
    stage_.weights += stages * (is_thin(kForm, kTokens) ? thin_stage_bytes_ : kBytes);
    stage_.own_weights.field += stages * (kBytes / 16);
    stage_.own_tokens.field += stages * (kBytes / 16);
    stage_.control += stages * stage_control_bytes(kForm, kTokens);
  }

  __device__ __forceinline__ Stage advance() {
    const Stage present = stage_;
    const bool wraps = ++index_ == stages_;
    move(wraps ? 1 - stages_ : 1);
    parity_ ^= wraps;
    index_ = wraps ? 0 : index_;
    return present;
  }

  int stages_;
  int thin_stage_bytes_;
  bool paired_;
  Stage stage_;
  int index_ = 0;
  uint32_t parity_ = 0;
};

// A block's share of the work. Each of its warps works this out for itself.
template <int kTokens, int kRows>
struct BlockWork {
  __device__ explicit BlockWork(const GemmArguments& arguments)
      : clusters(arguments.clusters),
        sharing(is_paired<kTokens>(arguments) ? arguments.tiling.sharing : Sharing::kNothing),
        walker(
            arguments.gemm,
            {.tokens = sharing == Sharing::kWeights ? 2 : 1, .columns = sharing == Sharing::kTokens ? 2 : 1},
            rank) {
    if (arguments.gemm.grouped() && !arguments.gemm.groups_settled) wait_for_predecessor();
    const int splits = arguments.tiling.splits;
    end_slab = arguments.gemm.weights.slabs;
    if (splits > 1) {
      first_slab = share_start(arguments, end_slab, rank);
      end_slab = share_start(arguments, end_slab, rank + 1);
    }
  }

  __device__ __forceinline__ bool next(GemmTile& tile) {
    const int found = item;
    item += clusters;
    return walker.find(found, tile);
  }

  int rank = static_cast<int>(__clusterRelativeBlockRank());
  int item = static_cast<int>(__clusterIdx().x);
  int first_slab = 0;
  int end_slab = 0;
  int clusters;
  Sharing sharing;
  TileWalker<kTokens, kRows> walker;
};

// Weights depend on no earlier kernel, so unless groups must be read first, this warp fills the ring while
// the predecessor is still running.
template <WeightForm kForm, int kTokens, int kRows>
__device__ __forceinline__ void load_weights(const GemmArguments& arguments, std::byte* shared) {
  constexpr bool kFloat8 = kForm == WeightForm::kBlockScaled;
  const Gemm& gemm = arguments.gemm;
  Ring<kForm, kTokens, kRows> ring(arguments, shared);
  BlockWork<kTokens, kRows> work(arguments);
  const uint64_t policy = cache_policy(arguments.streams_weights ? Reuse::kOnce : Reuse::kAgain);
  constexpr int kRun = scale_run(kTokens, kRows);
  constexpr uint32_t kHalfBytes = kRows / 2 * kSlabBytes;
  for (GemmTile tile; work.next(tile);) {
    const WeightRow second = weight_row<kRows>(gemm, tile, kRows / 2);
    const bool loads_scale = kFloat8 && lane_index() < kRows / kRun;
    const WeightRow scaled = weight_row<kRows>(gemm, tile, loads_scale ? lane_index() * kRun : 0);
    const float* scales = gemm.weights.scales_of_row(scaled.matrix, min(scaled.row, gemm.weights.rows - 1));
#pragma unroll 1
    for (int slab = work.first_slab; slab < work.end_slab; ++slab) {
      const auto stage = ring.next_empty();
      if (loads_scale) {
        copy_float_async(stage.weight_scales() + lane_index() * sizeof(float), scales + slab);
        stage.full().await_copies();
      }
      __syncwarp();
      if (!elect_one()) continue;
      stage.full().arrive_expecting(2 * kHalfBytes);
      const int byte = slab * arguments.slab_bytes;
      const int plane = slab * arguments.slab_planes;
      const int3 first_half = {byte, tile.first_output, tile.matrix * arguments.matrix_planes + plane};
      const int3 second_half = {byte, second.row, second.matrix * arguments.matrix_planes + plane};
      if (work.sharing == Sharing::kWeights) {
        load_box_for_pair(stage.weights + work.rank * kHalfBytes, arguments.weights,
                          work.rank == 0 ? first_half : second_half, stage.full(), policy);
      } else {
        load_box(stage.weights, arguments.weights, first_half, stage.full(), policy);
        if (gemm.weights.gated)
          load_box(stage.weights + kHalfBytes, arguments.weights, second_half, stage.full(), policy);
      }
    }
  }
  if constexpr (kFloat8) asm volatile("cp.async.wait_all;" ::: "memory");
}

// Codes are stored as they are used, so they are copied plainly. Rows past the edge keep whatever the stage
// held.
template <WeightForm kForm, int kTokens, int kRows>
__device__ __forceinline__ void load_coded_weights(const GemmArguments& arguments, std::byte* shared) {
  constexpr int kDepth = stage_slabs(kForm, kTokens, kRows);
  const PackedMatrices& weights = arguments.gemm.weights;
  Ring<kForm, kTokens, kRows> ring(arguments, shared);
  BlockWork<kTokens, kRows> work(arguments);
  const uint64_t policy = cache_policy(arguments.streams_weights ? Reuse::kOnce : Reuse::kAgain);
  const int row_bytes = weights.pieces.row_bytes();
  const int64_t slab_bytes = int64_t{weights.stored_rows()} * row_bytes;
  const int64_t matrix_bytes = weights.slabs * slab_bytes;
  for (GemmTile tile; work.next(tile);) {
    const int rows =
        max(0, min(arguments.gemm.tile_outputs(kRows), weights.stored_rows() - tile.first_output));
    const uint32_t bytes = rows * row_bytes;
    const std::byte* source = weights.slab_row(tile.matrix, work.first_slab, tile.first_output);
#pragma unroll 1
    for (int first = work.first_slab; first < work.end_slab; first += kDepth, source += kDepth * slab_bytes) {
      const auto stage = ring.next_empty();
      if (!elect_one()) continue;
      const int slabs = kDepth == 1 ? 1 : min(kDepth, work.end_slab - first);
      stage.full().arrive_expecting(slabs * (weights.gated ? 2 * bytes : bytes));
      if (rows == 0) continue;
#pragma unroll
      for (int slab = 0; slab < kDepth; ++slab) {
        if (slab >= slabs) break;
        const uint32_t destination = stage.weights + slab * kRows * row_bytes;
        load_bytes(destination, source + slab * slab_bytes, bytes, stage.full(), policy);
        if (weights.gated) {
          load_bytes(destination + kRows / 2 * row_bytes, source + slab * slab_bytes + matrix_bytes, bytes,
                     stage.full(), policy);
        }
      }
    }
  }
}

// In a short GEMM everything waits for this warp, so it works out all that it can before the predecessor
// ends.
template <WeightForm kForm, int kTokens, int kRows>
__device__ __forceinline__ void load_tokens(const GemmArguments& arguments, std::byte* shared) {
  constexpr bool kFloat8 = kForm == WeightForm::kBlockScaled;
  constexpr int kStageColumnBytes = stage_slabs(kForm, kTokens, kRows) * kSlabBytes;
  Ring<kForm, kTokens, kRows> ring(arguments, shared);
  BlockWork<kTokens, kRows> work(arguments);
  const uint64_t policy = cache_policy(Reuse::kAgain);

  const bool sharing = work.sharing == Sharing::kTokens;
  const int box_rows = arguments.token_box_rows;
  const int first_row = sharing ? work.rank * box_rows : 0;
  const int row_step = sharing ? 2 * box_rows : box_rows;
  GemmTile tile;
  GemmTile following;
  for (bool found = work.next(tile); found; tile = following) {
    found = work.next(following);
    // Rows past the tile's tokens keep whatever the stage held, which reaches only sums that are never
    // stored.
    int rows = 0;
    while (rows < tile.tokens) rows += box_rows;
    const uint32_t scale_bytes = kFloat8 ? round_up(max(tile.tokens, 0), 4) * sizeof(float) : 0;
    const uint32_t bytes = rows * kStageColumnBytes + scale_bytes;
    const int scale_stride = arguments.gemm.input_scale_stride();
    const float* scales =
        arguments.gemm.input_scales(tile.matrix) + work.first_slab * scale_stride + tile.first_token;
    const int first_byte = arguments.gemm.first_input_byte(tile.matrix);
    const int end_byte = first_byte + work.end_slab * kSlabBytes;
    // The successor takes a while to start, and its first weights should arrive as this kernel's last ones
    // end.
    const int release_byte = found ? end_byte : end_byte - arguments.release_lead * kSlabBytes;

    const auto load = [&](auto load_boxes) {
      wait_for_predecessor();
#pragma unroll 1
      for (int byte = first_byte + work.first_slab * kSlabBytes; byte < end_byte;
           byte += kStageColumnBytes, scales += scale_stride) {
        if (byte >= release_byte) release_successor();
        const auto stage = ring.next_empty();
        if (!elect_one()) continue;
        stage.full().arrive_expecting(bytes);
        load_boxes(stage, byte);
      }
    };
    const auto load_scales = [&](const auto& stage) {
      if constexpr (kFloat8) load_bytes(stage.token_scales(), scales, scale_bytes, stage.full());
    };
    if constexpr (is_thin(kForm, kTokens)) {
      load([&](const auto& stage, int byte) {
        load_box(stage.weights + arguments.layout.stage_tokens, arguments.tokens,
                 {0, tile.first_token, byte / kSlabBytes}, stage.full(), policy);
      });
      continue;
    }
    if (rows == box_rows && !sharing) {
      load([&](const auto& stage, int byte) {
        load_box(stage.tokens(), arguments.tokens, {byte, tile.first_token, 0}, stage.full(), policy);
        load_scales(stage);
      });
      continue;
    }
    load([&](const auto& stage, int byte) {
#pragma unroll 1
      for (int row = first_row; row < rows; row += row_step) {
        const int3 corner = {byte, tile.first_token + row, 0};
        if (sharing) {
          load_box_for_pair(stage.tokens() + row * kSlabBytes, arguments.tokens, corner, stage.full(),
                            policy);
        } else {
          load_box(stage.tokens() + row * kSlabBytes, arguments.tokens, corner, stage.full(), policy);
        }
      }
      if (rows > 0) load_scales(stage);
    });
  }
  wait_for_predecessor();
  release_successor();
}

}  // namespace katydid::cuda::hopper
