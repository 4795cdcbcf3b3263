// GEMM on mma.sync, for every GPU from sm_80. Weight rows take the instruction's 16-row side and tokens its
// 8-column side, so one kernel serves both a few tokens at memory speed and many at tensor-core speed.

#include <algorithm>

#include "backends/cuda/code_pieces.cuh"
#include "backends/cuda/gemm_tiles.cuh"
#include "backends/cuda/portable/gemm.h"
#include "backends/cuda/portable/instructions.cuh"

namespace katydid::cuda::portable {
namespace {

// The least that any supported GPU gives a block.
constexpr int kSharedBytes = 99 * 1024;
constexpr int kMaxSplitTiles = 1024;

struct Arguments {
  Gemm gemm;
  int splits;
  uint32_t* arrivals;  // [tile]
  float* partials;     // [tile][split][token][row]
};

template <WeightForm kTileForm, int kTileTokens, int kTileRows, int kTokenWarps, int kRowWarps>
struct Shape {
  static constexpr WeightForm kForm = kTileForm;
  static constexpr bool kFloat8 = kForm == WeightForm::kBlockScaled;
  static constexpr bool kCoded = is_coded(kForm);
  static constexpr int kTokens = kTileTokens;
  static constexpr int kRows = kTileRows;
  static constexpr int kThreads = 32 * kTokenWarps * kRowWarps;
  static constexpr int kWarpTokens = kTokens / kTokenWarps;
  static constexpr int kWarpRows = kRows / kRowWarps;
  static constexpr int kScaleOffset = (kTokens + kRows) * kSlabBytes;
  static constexpr int kStageBytes =
      kScaleOffset + (kFloat8 ? round_up(4 * (kTokens + kRows / kScaleRows), 128) : 0);
  static constexpr int kStages = std::min(6, kSharedBytes / kStageBytes);
  static constexpr int kPitch =
      kRows + 4;  // of the sums in shared memory; spreads a warp's stores over the banks
  static_assert(kStages >= 2 && kWarpTokens % 16 == 0 && kWarpRows % 16 == 0);
  static_assert(kTokens * kPitch * 4 <= kStages * kStageBytes);
};

template <typename Shape>
__device__ __forceinline__ void load_weights(const Gemm& gemm, const GemmTile& tile, int slab,
                                             uint32_t stage) {
  const PackedMatrices& weights = gemm.weights;
  if constexpr (Shape::kCoded) {
    const int piece_chunks = kPieceRows * weights.pieces.row_bytes() / 16;
    for (int chunk = threadIdx.x; chunk < Shape::kRows / kPieceRows * piece_chunks;
         chunk += Shape::kThreads) {
      const WeightRow source = weight_row<Shape::kRows>(gemm, tile, chunk / piece_chunks * kPieceRows);
      const bool exists = source.row < weights.rows;
      copy_async(stage + chunk * 16,
                 weights.slab_row(source.matrix, slab, exists ? source.row : 0) + chunk % piece_chunks * 16,
                 exists);
    }
    return;
  }
  const int chunk = threadIdx.x % 8;
#pragma unroll
  for (int pass = 0; pass < Shape::kRows * 8 / Shape::kThreads; ++pass) {
    const int row = threadIdx.x / 8 + pass * (Shape::kThreads / 8);
    const WeightRow source = weight_row<Shape::kRows>(gemm, tile, row);
    // Rows past the edge repeat the last one; their sums are never stored.
    copy_async(stage + swizzled<kSlabBytes>(row, chunk),
               weights.slab_row(source.matrix, slab, min(source.row, weights.rows - 1)) + chunk * 16, true);
  }
  if (Shape::kFloat8 && threadIdx.x < Shape::kRows / kScaleRows) {
    const WeightRow source = weight_row<Shape::kRows>(gemm, tile, threadIdx.x * kScaleRows);
    copy_float_async(stage + Shape::kScaleOffset + 4 * (Shape::kTokens + threadIdx.x),
                     weights.scales_of_row(source.matrix, min(source.row, weights.rows - 1)) + slab);
  }
}

template <typename Shape>
__device__ __forceinline__ void load_tokens(const Gemm& gemm, const GemmTile& tile, int slab,
                                            std::byte* stage) {
  const Tensor& input = gemm.input;
  const int row_bytes = input.columns * (Shape::kFloat8 ? 1 : 2);
  const std::byte* first = input.as<std::byte>() + int64_t{tile.first_token} * row_bytes;
  std::byte* tokens = stage + Shape::kRows * kSlabBytes;
  if (row_bytes % 16 == 0) {
    const int chunk = threadIdx.x % 8;
    const int byte = gemm.first_input_byte(tile.matrix) + slab * kSlabBytes + chunk * 16;
#pragma unroll
    for (int pass = 0; pass < divide_up(Shape::kTokens * 8, Shape::kThreads); ++pass) {
      const int token = threadIdx.x / 8 + pass * (Shape::kThreads / 8);
      if (Shape::kTokens * 8 % Shape::kThreads != 0 && token >= Shape::kTokens) break;
      const bool valid = token < tile.tokens && byte < row_bytes;
      copy_async(shared_address(tokens) + swizzled<kSlabBytes>(token, chunk),
                 first + (valid ? token * row_bytes + byte : 0), valid);
    }
  } else {
    // Rows of such a width are not aligned for wide copies.
#pragma unroll 1
    for (int index = threadIdx.x; index < Shape::kTokens * kSlabBytes; index += Shape::kThreads) {
      const int token = index / kSlabBytes;
      const int byte = slab * kSlabBytes + index % kSlabBytes;
      tokens[swizzled<kSlabBytes>(token, index % kSlabBytes / 16) + index % 16] =
          token < tile.tokens && byte < row_bytes ? first[token * row_bytes + byte] : std::byte{0};
    }
  }
  if (Shape::kFloat8 && threadIdx.x < Shape::kTokens) {
    const int token = tile.first_token + min(static_cast<int>(threadIdx.x), tile.tokens - 1);
    copy_float_async(shared_address(stage) + Shape::kScaleOffset + 4 * threadIdx.x,
                     gemm.input_scales(tile.matrix) + slab * gemm.input_scale_stride() + token);
  }
}

template <typename Shape>
struct WarpSums {
  static constexpr int kRowBlocks = Shape::kWarpRows / 16;
  static constexpr int kTokenBlocks = Shape::kWarpTokens / 8;

  PieceOffsets offsets;  // these two are for coded weights
  int row_bytes;
  float sums[kRowBlocks][kTokenBlocks][4] = {};
  int first_row = warp_index() % (Shape::kRows / Shape::kWarpRows) * Shape::kWarpRows;
  int first_token = warp_index() / (Shape::kRows / Shape::kWarpRows) * Shape::kWarpTokens;

  __device__ __forceinline__ void multiply(uint32_t stage, float (&into)[kRowBlocks][kTokenBlocks][4]) const {
    const int lane = lane_index();
#pragma unroll
    for (int step = 0; step < kSlabBytes / 32; ++step) {
      uint32_t weights[kRowBlocks][4];
#pragma unroll
      for (int block = 0; block < kRowBlocks; ++block) {
        const int row = first_row + block * 16;
        if constexpr (Shape::kCoded) {
          CodePiece<Shape::kForm>(static_cast<std::byte*>(__cvta_shared_to_generic(stage + row * row_bytes)),
                                  offsets)
              .widen(step, weights[block]);
        } else {
          load_matrices(weights[block], stage + swizzled<kSlabBytes>(row + lane % 16, step * 2 + lane / 16));
        }
      }
#pragma unroll
      for (int pair = 0; pair < kTokenBlocks / 2; ++pair) {
        uint32_t tokens[4];
        const int token = first_token + pair * 16 + lane / 16 * 8 + lane % 8;
        load_matrices(tokens, stage + swizzled<kSlabBytes>(Shape::kRows + token, step * 2 + lane / 8 % 2));
#pragma unroll
        for (int block = 0; block < kRowBlocks; ++block) {
#pragma unroll
          for (int side = 0; side < 2; ++side) {
            multiply_fragment(into[block][pair * 2 + side], weights[block], tokens[2 * side],
                              tokens[2 * side + 1]);
          }
        }
      }
    }
  }

  __device__ __forceinline__ static void multiply_fragment(float (&into)[4], const uint32_t (&weights)[4],
                                                           uint32_t low, uint32_t high) {
    if constexpr (Shape::kFloat8) {
#pragma unroll
      for (int pair = 0; pair < 2; ++pair) {
        const uint32_t wide[4] = {widen_alternate(weights[0], pair), widen_alternate(weights[1], pair),
                                  widen_alternate(weights[2], pair), widen_alternate(weights[3], pair)};
        multiply_float16(into, wide, widen_alternate(low, pair), widen_alternate(high, pair));
      }
    } else {
      multiply_bfloat16(into, weights, low, high);
    }
  }

  __device__ __forceinline__ void add_slab(const std::byte* stage) {
    if constexpr (Shape::kFloat8) {
      float unscaled[kRowBlocks][kTokenBlocks][4] = {};
      multiply(shared_address(stage), unscaled);
      const auto* scales = reinterpret_cast<const float*>(stage + Shape::kScaleOffset);
#pragma unroll
      for (int block = 0; block < kRowBlocks; ++block) {
        const float weight_scale = scales[Shape::kTokens + first_row / kScaleRows + block] * 0x1p16F;
#pragma unroll
        for (int index = 0; index < kTokenBlocks * 4; ++index) {
          const float scale = weight_scale * scales[token_of(index)];
          sums[block][index / 4][index % 4] += scale * unscaled[block][index / 4][index % 4];
        }
      }
    } else {
      multiply(shared_address(stage), sums);
    }
  }

  __device__ __forceinline__ int token_of(int index) const {
    return first_token + index / 4 * 8 + lane_index() % 4 * 2 + index % 2;
  }

  __device__ __forceinline__ void spill(float* destination, int pitch, int tokens) const {
#pragma unroll
    for (int block = 0; block < kRowBlocks; ++block) {
#pragma unroll
      for (int index = 0; index < kTokenBlocks * 4; ++index) {
        const int side = index / 2 % 2;
        const int row = first_row + block * 16 +
                        (Shape::kCoded ? lane_index() / 4 * 2 + side : lane_index() / 4 + side * 8);
        if (token_of(index) < tokens)
          destination[token_of(index) * pitch + row] = sums[block][index / 4][index % 4];
      }
    }
  }
};

template <typename Shape>
__global__ __launch_bounds__(Shape::kThreads) void gemm_kernel(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(128) std::byte shared[];
  const Gemm& gemm = arguments.gemm;
  const int item = blockIdx.x / arguments.splits;
  const int split = blockIdx.x % arguments.splits;
  const int first_slab = gemm.weights.slabs * split / arguments.splits;
  const int slabs = gemm.weights.slabs * (split + 1) / arguments.splits - first_slab;

  wait_for_predecessor();
  release_successor();
  GemmTile tile;
  if (!TileWalker<Shape::kTokens, Shape::kRows>(gemm).find(item, tile)) return;

  const auto stage_of = [&](int slab) { return shared + slab % Shape::kStages * Shape::kStageBytes; };
  WarpSums<Shape> warp{PieceOffsets(gemm.weights.pieces), gemm.weights.row_bytes()};
#pragma unroll 1
  for (int slab = 1 - Shape::kStages; slab < slabs; ++slab) {
    wait_for_copies<Shape::kStages - 2>();
    __syncthreads();
    if (const int ahead = slab + Shape::kStages - 1; ahead < slabs) {
      load_weights<Shape>(gemm, tile, first_slab + ahead, shared_address(stage_of(ahead)));
      load_tokens<Shape>(gemm, tile, first_slab + ahead, stage_of(ahead));
    }
    commit_copies();
    if (slab >= 0) warp.add_slab(stage_of(slab));
  }
  __syncthreads();

  auto* sums = reinterpret_cast<float*>(shared);
  if (arguments.splits == 1) {
    warp.spill(sums, Shape::kPitch, Shape::kTokens);
  } else {
    constexpr int kSplitStride = Shape::kTokens * Shape::kRows;
    float* partials = arguments.partials + item * arguments.splits * kSplitStride;
    warp.spill(partials + split * kSplitStride, Shape::kRows, tile.tokens);
    if (!arrives_last(arguments.arrivals + item, arguments.splits)) return;
    for (int index = threadIdx.x * 4; index < tile.tokens * Shape::kRows; index += Shape::kThreads * 4) {
      *reinterpret_cast<Floats<4>*>(sums + index / Shape::kRows * Shape::kPitch + index % Shape::kRows) =
          sum_of_splits(arguments.splits, [&](int part) {
            return *reinterpret_cast<const Floats<4>*>(partials + part * kSplitStride + index);
          });
    }
  }
  __syncthreads();
  finish_tile<Shape::kRows, Shape::kThreads>(gemm, tile, {sums, Shape::kPitch, 0, tile.tokens});
}

template <typename Shape>
void launch_shape(const Device& device, const Gemm& gemm, void* workspace) {
  const int tiles = gemm.most_token_tiles(Shape::kTokens) * gemm.column_tiles(Shape::kRows);
  require(gemm.mostly_empty || tiles < kMostTiles,
          "a step has too many tokens for one GEMM: lower --chunked-prefill-size");
  Arguments arguments{gemm, 1};
  if (workspace != nullptr && tiles <= kMaxSplitTiles) {
    arguments.arrivals = static_cast<uint32_t*>(workspace);
    arguments.partials = static_cast<float*>(workspace) + kMaxSplitTiles;
    const int room = (kGemmWorkspaceBytes / 4 - kMaxSplitTiles) / (tiles * Shape::kTokens * Shape::kRows);
    // Two blocks on every multiprocessor, as long as each has enough slabs to pay for its share of the sum.
    const int wanted = std::min(2 * device.multiprocessors() / tiles, gemm.weights.slabs / 8);
    arguments.splits = std::max(1, std::min({wanted, room, kMostSplits}));
  }
  launch(device, gemm_kernel<Shape>,
         {dim3(tiles * arguments.splits), Shape::kThreads, Shape::kStages * Shape::kStageBytes}, arguments);
}

}  // namespace

void run_gemm(const Device& device, const Gemm& gemm, void* workspace) {
  const int tokens = gemm.typical_group_rows();
  constexpr WeightForm kPlain = WeightForm::kPlain;
  constexpr WeightForm kBlockScaled = WeightForm::kBlockScaled;
  if (gemm.weights.coded()) {
    return with_coded_form(gemm.weights.form(), [&](auto constant) {
      constexpr WeightForm kForm = decltype(constant)::value;
      if (tokens > 16) return launch_shape<Shape<kForm, 64, 128, 1, 4>>(device, gemm, workspace);
      return launch_shape<Shape<kForm, 16, 64, 1, 4>>(device, gemm, workspace);
    });
  }
  if (gemm.weights.type == DType::kFloat8) {
    if (tokens > 32) return launch_shape<Shape<kBlockScaled, 64, 256, 1, 8>>(device, gemm, workspace);
    if (gemm.out.type == DType::kFloat8)
      return launch_shape<Shape<kBlockScaled, 16, 256, 1, 8>>(device, gemm, workspace);
    return launch_shape<Shape<kBlockScaled, 16, 64, 1, 4>>(device, gemm, workspace);
  }
  if (tokens <= 16 && gemm.out.type != DType::kFloat8)
    return launch_shape<Shape<kPlain, 16, 64, 1, 4>>(device, gemm, workspace);
  if (tokens <= 64) return launch_shape<Shape<kPlain, 64, 128, 1, 4>>(device, gemm, workspace);
  return launch_shape<Shape<kPlain, 128, 128, 2, 2>>(device, gemm, workspace);
}

}  // namespace katydid::cuda::portable
