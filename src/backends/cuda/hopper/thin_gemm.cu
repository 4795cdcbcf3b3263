// Tiles for a handful of tokens and coded weights, whose slabs are too small to pay for a stage each. A stage
// holds several, and each warp multiplies two pieces of one with mma.sync, which unlike wgmma
// keeps no warp waiting for another.

#include "backends/cuda/code_pieces.cuh"
#include "backends/cuda/hopper/gemm_kernel.cuh"

namespace katydid::cuda::hopper {
namespace {

template <WeightForm kTileForm, int kTileTokens, int kTileRows>
class ThinTile {
 public:
  static constexpr WeightForm kForm = kTileForm;
  static constexpr int kTokens = kTileTokens;
  static constexpr int kRows = kTileRows;
  static constexpr int kWarpGroups = 2;
  static constexpr int kThreads = 128 * kWarpGroups + 64;
  static constexpr int kBlocksPerMultiprocessor = 2;

  __device__ __forceinline__ ThinTile(const GemmArguments& arguments, const GemmTile& tile)
      : arguments_(arguments) {
    // They come from far memory, and would hold up the end of the tile.
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      const WeightRow source = weight_row<kRows>(arguments.gemm, tile, own_row(piece));
      const int rows = arguments.gemm.weights.rows;
      channel_scales_[piece] = load_floats<2>(
          arguments.thin_channel_scales + source.matrix * rows + source.row, rows - source.row);
    }
  }

  __device__ __forceinline__ void multiply(Ring<kForm, kTokens, kRows>& ring, int slabs,
                                           const GemmTile& /*tile*/) {
    if constexpr (!kBare) {
      walk(ring, slabs, [&](const Pieces& pieces, const Tokens& tokens) { add_widened(pieces, tokens); });
    } else if (arguments_.gemm.weights.pieces.groups == 1) {
      walk(ring, slabs, [&](const Pieces& pieces, const Tokens& tokens) { add_integers<1>(pieces, tokens); });
    } else {
      walk(ring, slabs, [&](const Pieces& pieces, const Tokens& tokens) { add_integers<2>(pieces, tokens); });
    }
  }

  // The warps of each slab write sums of their own, which are then added to the first's.
  __device__ __forceinline__ void spill(float* destination, int tokens) const {
    constexpr int kPitch = sums_pitch(kTokens, kRows);
    const int slab_stride = arguments_.token_box_rows * kPitch;
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
#pragma unroll
      for (int index = 0; index < 2 * kTokenBlocks; ++index) {
        const int token = index / 2 * 8 + lane_index() % 4 * 2 + index % 2;
        const float* sums = sums_[piece][index / 2] + index % 2;
        if (token >= tokens) continue;
        *reinterpret_cast<Floats<2>*>(destination + own_slab() * slab_stride + token * kPitch +
                                      own_row(piece)) = {
            sums[0] * (1 / kTokenGain) * channel_scales_[piece][0],
            sums[2] * (1 / kTokenGain) * channel_scales_[piece][1]};
      }
    }
    synchronize_first<128 * kWarpGroups>();
#pragma unroll 1
    for (int index = threadIdx.x; index < tokens * kRows; index += 128 * kWarpGroups) {
      float* place = destination + index / kRows * kPitch + index % kRows;
      float total = *place;
#pragma unroll
      for (int slab = 1; slab < kDepth; ++slab) total += place[slab * slab_stride];
      *place = total;
    }
    __syncwarp();
  }

 private:
  static constexpr int kDepth = stage_slabs(kForm, kTokens, kRows);
  static constexpr int kPieces = 2;
  static constexpr int kWarpRows = kPieces * kPieceRows;
  static constexpr int kTokenBlocks = kTokens / 8;
  static_assert(kDepth * kRows == 4 * kWarpGroups * kWarpRows);

  // See add_integers, which with more tokens is the slower way.
  static constexpr bool kBare = kForm != WeightForm::kFloat4 && kTokens == 8;
  // Products with bare integers would otherwise be too small for FP32.
  static constexpr float kTokenGain = kBare ? 0x1p48F : 1;

  using Pieces = CodePiece<kForm>[kPieces];
  using Tokens = uint32_t[kTokenBlocks][2][4];  // two registers for each step

  template <typename Add>
  __device__ __forceinline__ void walk(Ring<kForm, kTokens, kRows>& ring, int slabs, Add add) {
    const PieceOffsets offsets(arguments_.gemm.weights.pieces);
    const int box_rows = arguments_.token_box_rows;
    const int row_bytes = arguments_.gemm.weights.pieces.row_bytes();
    const uint32_t own_weights = warp_ * kWarpRows * row_bytes;
    const bool releases = lane_index() == 0;
    uint32_t own_tokens[kTokenBlocks];
#pragma unroll
    for (int block = 0; block < kTokenBlocks; ++block) {
      const int row = own_slab() * box_rows + min(block * 8 + lane_index() % 8, box_rows - 1);
      own_tokens[block] = arguments_.layout.stage_tokens + swizzled<kSlabBytes>(row, lane_index() / 8);
    }
#pragma unroll 1
    for (; slabs > own_slab(); slabs -= kDepth) {
      const auto stage = ring.next_full();
      const Pieces pieces = {
          {at_shared<std::byte>(stage.weights + own_weights), offsets},
          {at_shared<std::byte>(stage.weights + own_weights + kPieceRows * row_bytes), offsets}};
      Tokens tokens;
#pragma unroll
      for (int block = 0; block < kTokenBlocks; ++block) {
        load_matrices(tokens[block][0], stage.weights + own_tokens[block]);
        load_matrices(tokens[block][1], stage.weights + (own_tokens[block] ^ 64));
      }
      add(pieces, tokens);
      stage.empty().arrive_if(releases);
    }
    // The last stage may have no slab for this warp.
    if (slabs > 0) ring.release(ring.next_full().empty());
  }

  __device__ __forceinline__ void add_widened(const Pieces& pieces, const Tokens& tokens) {
#pragma unroll
    for (int step = 0; step < 4; ++step) {
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) {
        uint32_t weights[4];
        pieces[piece].widen(step, weights);
#pragma unroll
        for (int block = 0; block < kTokenBlocks; ++block) {
          const uint32_t* right = tokens[block][step / 2] + step % 2 * 2;
          multiply_bfloat16(sums_[piece][block], weights, right[0], right[1]);
        }
      }
    }
  }

  // Widening every weight would take longer than an H200 takes to read it. So the bare codes are multiplied,
  // and each group's sums, which are far fewer, get its zero point and scale.
  template <int kGroups>
  __device__ __forceinline__ void add_integers(const Pieces& pieces, const Tokens& tokens) {
    // Two of -2^16: the sum of the inputs times that, and then a tiny zero point, has the size of the
    // products.
    constexpr uint32_t kSummer = 0xC780C780;
    const auto amplified = [](uint32_t pair) {
      const __nv_bfloat162 product =
          __hmul2(*reinterpret_cast<const __nv_bfloat162*>(&pair), __float2bfloat162_rn(kTokenGain));
      return *reinterpret_cast<const uint32_t*>(&product);
    };
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
#pragma unroll
      for (int block = 0; block < kTokenBlocks; ++block) {
        float inputs[4] = {};
        float products[kPieces][4] = {};
#pragma unroll
        for (int step = group * 4 / kGroups; step < (group + 1) * 4 / kGroups; ++step) {
          const uint32_t low = amplified(tokens[block][step / 2][step % 2 * 2]);
          const uint32_t high = amplified(tokens[block][step / 2][step % 2 * 2 + 1]);
          multiply_bfloat16(inputs, {kSummer, kSummer, kSummer, kSummer}, low, high);
#pragma unroll
          for (int piece = 0; piece < kPieces; ++piece) {
            const CodePiece<kForm>& own = pieces[piece];
            multiply_bfloat16(
                products[piece],
                {own.integers(step, 0), own.integers(step, 1), own.integers(step, 2), own.integers(step, 3)},
                low, high);
          }
        }
#pragma unroll
        for (int index = 0; index < 4 * kPieces; ++index) {
          const CodePiece<kForm>& own = pieces[index / 4];
          const int side = index / 2 % 2;
          float& sum = sums_[index / 4][block][index % 4];
          sum = fmaf(
              own.scale(group, side),
              fmaf(own.tiny_zero_point(group, side), inputs[index % 4], products[index / 4][index % 4]), sum);
        }
      }
    }
  }

  __device__ __forceinline__ int own_slab() const { return warp_ / (kRows / kWarpRows); }
  __device__ __forceinline__ int own_row(int piece) const {
    return warp_ % (kRows / kWarpRows) * kWarpRows + piece * kPieceRows + lane_index() / 4 * 2;
  }

  const GemmArguments& arguments_;
  int warp_ = warp_index();
  Floats<2> channel_scales_[kPieces];
  float sums_[kPieces][kTokenBlocks][4] = {};
};

template <WeightForm kForm, int kTokens>
GemmKernel find(int rows) {
  return rows == 64 ? kernel_of<ThinTile<kForm, kTokens, 64>>() : kernel_of<ThinTile<kForm, kTokens, 128>>();
}

}  // namespace

GemmKernel thin_kernel(WeightForm form, int32_t tokens, int32_t rows) {
  return with_coded_form(form, [&](auto constant) {
    constexpr WeightForm kForm = decltype(constant)::value;
    return tokens == 8 ? find<kForm, 8>(rows) : find<kForm, 16>(rows);
  });
}

}  // namespace katydid::cuda::hopper
