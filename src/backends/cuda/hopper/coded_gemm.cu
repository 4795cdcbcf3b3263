// Tiles for coded weights, which are widened in registers and so always take wgmma's 64-row side. One
// warpgroup widens while another multiplies.

#include <algorithm>

#include "backends/cuda/code_pieces.cuh"
#include "backends/cuda/hopper/gemm_kernel.cuh"

namespace katydid::cuda::hopper {
namespace {

template <WeightForm kTileForm, int kTileTokens, int kTileRows>
class CodedTile {
 public:
  static constexpr WeightForm kForm = kTileForm;
  static constexpr int kTokens = kTileTokens;
  static constexpr int kRows = kTileRows;
  static constexpr bool kWide = kTokens == kWideTokens;
  static constexpr int kWarpGroups = kRows == 64 ? 1 : 2;
  static constexpr int kThreads = 128 * kWarpGroups + (kWide ? 128 : 64);
  static constexpr int kBlocksPerMultiprocessor =
      kWide ? 1 : narrow_blocks_per_multiprocessor(kTokens, kRows);

  __device__ __forceinline__ CodedTile(const GemmArguments& arguments, const GemmTile& /*tile*/)
      : offsets_(arguments.gemm.weights.pieces), row_bytes_(arguments.gemm.weights.pieces.row_bytes()) {}

  // An expert's last tile is often nearly empty, and a product takes time by its tokens.
  __device__ __forceinline__ void multiply(Ring<kForm, kTokens, kRows>& ring, int slabs,
                                           const GemmTile& tile) {
    if constexpr (kWide) {
      if (tile.tokens <= 32) return multiply_tokens<32>(ring, slabs);
      if (tile.tokens <= 64) return multiply_tokens<64>(ring, slabs);
      if (tile.tokens <= 96) return multiply_tokens<96>(ring, slabs);
    }
    multiply_tokens<kTokens>(ring, slabs);
  }

  __device__ __forceinline__ void spill(float* destination, int tokens) const {
    constexpr int kPitch = sums_pitch(kTokens, kRows);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      float* corner = destination + lane_index() % 4 * 2 * kPitch + own_row(pass);
#pragma unroll
      for (int index = 0; index < kSums / 2; ++index) {
        if (index / 2 * 8 >= tokens) continue;
        const Floats<2> pair = pair_at(pass, index);
        *reinterpret_cast<Floats<2>*>(corner + (index / 2 * 8 + index % 2) * kPitch) = pair;
      }
    }
  }

  // A gated tile has two passes, so a lane holds both the gate and the up of its outputs.
  __device__ __forceinline__ void store_directly(const GemmArguments& arguments, std::byte* /*shared*/,
                                                 const GemmTile& tile) {
    const Gemm& gemm = arguments.gemm;
    Floats<2> scales[kPasses];
    Floats<2> biases[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const WeightRow source = weight_row<kRows>(gemm, tile, own_row(pass));
      const int offset = source.matrix * gemm.weights.rows + source.row;
      const int valid = gemm.weights.rows - source.row;
      scales[pass] = load_floats<2>(gemm.weights.channel_scales + offset, valid);
      biases[pass] = load_floats<2>(gemm.bias + offset, gemm.bias != nullptr ? valid : 0);
    }
    const auto adjusted = [&](int pass, int index) {
      Floats<2> pair = pair_at(pass, index);
#pragma unroll
      for (int side = 0; side < 2; ++side)
        pair[side] = fmaf(pair[side], scales[pass][side], biases[pass][side]);
      return pair;
    };
    const auto store = [&](int pass, auto output_at) {
      const int column = tile.first_output + own_row(pass);
      const int first_token = lane_index() % 4 * 2;
      const int tokens = column < gemm.weights.rows ? tile.tokens - first_token : 0;
      BFloat16* corner =
          gemm.out.as<BFloat16>() + int64_t{tile.first_token + first_token} * gemm.out.columns + column;
#pragma unroll
      for (int index = 0; index < kSums / 2; ++index) {
        const int token = index / 2 * 8 + index % 2;
        const Floats<2> pair = output_at(index);
        if (token < tokens)
          *reinterpret_cast<uint32_t*>(corner + token * gemm.out.columns) = pack_bfloat16(pair[0], pair[1]);
      }
    };
    const auto store_gated = [&](Activation activation) {
      store(0, [&](int index) {
        Floats<2> gates = adjusted(0, index);
        apply_gates(activation, gates, adjusted(kPasses - 1, index));
        return gates;
      });
    };
    if (!gemm.weights.gated) {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass)
        store(pass, [&](int index) { return adjusted(pass, index); });
    } else if constexpr (kPasses == 2) {
      if (gemm.activation == Activation::kSilu) return store_gated(Activation::kSilu);
      store_gated(Activation::kClampedSwish);
    }
  }

 private:
  static constexpr int kPasses = kRows / 64 / kWarpGroups;
  static constexpr int kSums = kTokens / 2;
  // A thin slab's product takes less time than the wait for it, so slabs share a wait, as far as registers
  // allow.
  static constexpr int kSlabsAtOnce = kWide ? 1 : std::max(1, (kWarpGroups == 1 ? 4 : 2) / kPasses);

  __device__ __forceinline__ int own_row(int pass) const {
    return pass * 128 + warp_ * 16 + lane_index() / 4 * 2;
  }

  // Both of this lane's rows for one of its tokens.
  __device__ __forceinline__ Floats<2> pair_at(int pass, int index) const {
    const int first = index / 2 * 4 + index % 2;
    return {sums_[pass][first], sums_[pass][first + 2]};
  }

  template <int kUsedTokens>
  __device__ __forceinline__ void multiply_tokens(Ring<kForm, kTokens, kRows>& ring, int slabs) {
    if constexpr (kSlabsAtOnce > 1) {
#pragma unroll 1
      for (; slabs >= kSlabsAtOnce && ring.stages() >= 2 * kSlabsAtOnce; slabs -= kSlabsAtOnce)
        add_slabs<kUsedTokens, kSlabsAtOnce>(ring);
    }
#pragma unroll 1
    for (; slabs > 0; --slabs) add_slabs<kUsedTokens, 1>(ring);
  }

  template <int kUsedTokens, int kSlabs>
  __device__ __forceinline__ void add_slabs(Ring<kForm, kTokens, kRows>& ring) {
    const auto used_sums = [&](int pass) -> auto& {
      return reinterpret_cast<float (&)[kUsedTokens / 2]>(sums_[pass]);
    };
    typename Ring<kForm, kTokens, kRows>::Stage stages[kSlabs];
    uint32_t weights[kSlabs * kPasses][4][4];
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) stages[slab] = ring.next_full();
#pragma unroll
    for (int part = 0; part < kSlabs * kPasses; ++part) {
      const int pass = part % kPasses;
      const auto& stage = stages[part / kPasses];
      const CodePiece<kForm> piece(
          at_shared<std::byte>(stage.weights + (pass * 128 + warp_ * 16) * row_bytes_), offsets_);
#pragma unroll
      for (int step = 0; step < 4; ++step) piece.widen(step, weights[part][step]);
      begin_products();
#pragma unroll
      for (int step = 0; step < 4; ++step)
        wgmma<DType::kBFloat16>(used_sums(pass), weights[part][step],
                                (stage.own_tokens + 32 * step).descriptor());
      commit_products();
    }
    wait_for_products<0>();
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) pin(used_sums(pass));
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) ring.release(stages[slab].empty());
  }

  PieceOffsets offsets_;
  int row_bytes_;
  float sums_[kPasses][kSums] = {};
  int warp_ = warp_index();
};

template <WeightForm kForm, int kTokens>
GemmKernel find(int rows) {
  if constexpr (kTokens == 32) {
    if (rows == 64) return kernel_of<CodedTile<kForm, kTokens, 64>>();
  }
  if (rows == 128) return kernel_of<CodedTile<kForm, kTokens, 128>>();
  return rows == 256 ? kernel_of<CodedTile<kForm, kTokens, 256>>() : GemmKernel{};
}

}  // namespace

GemmKernel coded_kernel(WeightForm form, int32_t tokens, int32_t rows) {
  return with_coded_form(form, [&](auto constant) {
    constexpr WeightForm kForm = decltype(constant)::value;
    if (tokens == 32) return find<kForm, 32>(rows);
    return tokens == 64 ? find<kForm, 64>(rows) : find<kForm, kWideTokens>(rows);
  });
}

}  // namespace katydid::cuda::hopper
