// Tiles for a few tokens, where the time goes into reading weights. Blocks are small enough for two to share
// a multiprocessor, so that the next GEMM's weights stream in while this one ends.

#include <utility>

#include "backends/cuda/hopper/gemm_kernel.cuh"
#include "backends/cuda/hopper/wgmma.cuh"

namespace katydid::cuda::hopper {
namespace {

template <bool kIsFloat8, int kTileTokens, int kTileRows>
class NarrowTile {
 public:
  static constexpr bool kFloat8 = kIsFloat8;
  static constexpr int kTokens = kTileTokens;
  static constexpr int kRows = kTileRows;
  static constexpr int kWarpGroups = kRows == 64 ? 1 : 2;
  static constexpr int kThreads = 128 * kWarpGroups + 64;
  static constexpr int kBlocksPerMultiprocessor = narrow_blocks_per_multiprocessor(kTokens, kRows);

  __device__ __forceinline__ void multiply(Ring<kTokens, kRows>& ring, int slabs, const GemmTile& /*tile*/) {
    if constexpr (kSlabsAtOnce > 1) {
      for (; slabs >= kSlabsAtOnce; slabs -= kSlabsAtOnce) add_slabs<kSlabsAtOnce>(ring);
    }
#pragma unroll 1
    for (; slabs > 0; --slabs) add_slabs<1>(ring);
  }

  __device__ __forceinline__ void spill(float* destination, int tokens) const {
    constexpr int kPitch = sums_pitch(kTokens, kRows);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      float* corner = destination + lane_index() % 4 * 2 * kPitch + first_row(pass) + lane_index() / 4;
#pragma unroll
      for (int index = 0; index < kSums; ++index) {
        if (index / 4 * 8 < tokens)
          corner[(index / 4 * 8 + index % 2) * kPitch + index / 2 % 2 * 8] = sums_[pass][index];
      }
    }
  }

 private:
  static constexpr int kPasses = kRows / 64 / kWarpGroups;
  static constexpr int kSums = kTokens / 2;
  // One thin slab's product takes little longer than the wait for it, so two share a wait.
  static constexpr int kSlabsAtOnce = kRows == 64 ? 2 : 1;
  // Whether registers allow a set of unscaled sums for each pass.
  static constexpr bool kPassesAtOnce = kPasses == 1 || kTokens != 32;

  // Of this warp's 16.
  __device__ __forceinline__ int first_row(int pass) const { return pass * 128 + warp_ * 16; }

  template <typename Stage>
  __device__ __forceinline__ void start(float (&sums)[kSums], const Stage& stage, int pass) const {
    multiply_slabs<kFloat8>(sums, stage.weights + (pass * 128 + warp_ / 4 * 64) * kSlabBytes, stage.tokens,
                            !kFloat8);
  }

  // FP8 tensor cores keep too few bits for a long sum, and each slab has scales of its own.
  template <typename Stage>
  __device__ __forceinline__ void promote(float (&unscaled)[kSums], const Stage& stage, int pass) {
    pin(unscaled);
    const float weight_scale = stage.weight_scales[first_row(pass) / kScaleRows];
#pragma unroll
    for (int block = 0; block < kTokens / 8; ++block) {
      const float2 token_scales =
          reinterpret_cast<const float2*>(stage.token_scales)[block * 4 + lane_index() % 4];
      const float scales[2] = {token_scales.x * weight_scale, token_scales.y * weight_scale};
#pragma unroll
      for (int index = block * 4; index < block * 4 + 4; ++index) {
        sums_[pass][index] = fmaf(scales[index % 2], unscaled[index], sums_[pass][index]);
      }
    }
  }

  template <int kSlabs>
  __device__ __forceinline__ void add_slabs(Ring<kTokens, kRows>& ring) {
    typename Ring<kTokens, kRows>::Stage stages[kSlabs];
    float unscaled[kSlabs][kPasses][kSums];
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) stages[slab] = ring.next_full();
#pragma unroll
    for (int step = 0; step < kSlabs * kPasses; ++step) {
      const int slab = step / kPasses;
      const int pass = step % kPasses;
      start(kFloat8 ? unscaled[slab][pass] : sums_[pass], stages[slab], pass);
      if constexpr (kFloat8 && !kPassesAtOnce) {
        wait_for_products<0>();
        promote(unscaled[slab][pass], stages[slab], pass);
      }
    }
    if constexpr (!kFloat8 || kPassesAtOnce) {
      wait_for_products<0>();
#pragma unroll
      for (int step = 0; step < kSlabs * kPasses; ++step) {
        if constexpr (kFloat8)
          promote(unscaled[step / kPasses][step % kPasses], stages[step / kPasses], step % kPasses);
        pin(sums_[step % kPasses]);
      }
    }
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) ring.release(stages[slab].empty);
  }

  float sums_[kPasses][kSums] = {};
  int warp_ = warp_index();
};

template <bool kFloat8, size_t... kIndices>
GemmKernel find(int tokens, int rows, std::index_sequence<kIndices...>) {
  constexpr size_t kWidths = kNarrowRows.size();
  GemmKernel kernel;
  ((tokens == kNarrowTokens[kIndices / kWidths] && rows == kNarrowRows[kIndices % kWidths]
        ? kernel = kernel_of<
              NarrowTile<kFloat8, kNarrowTokens[kIndices / kWidths], kNarrowRows[kIndices % kWidths]>>()
        : kernel),
   ...);
  return kernel;
}

}  // namespace

GemmKernel narrow_kernel(bool float8, int32_t tokens, int32_t rows) {
  const auto shapes = std::make_index_sequence<kNarrowTokens.size() * kNarrowRows.size()>();
  return float8 ? find<true>(tokens, rows, shapes) : find<false>(tokens, rows, shapes);
}

}  // namespace katydid::cuda::hopper
