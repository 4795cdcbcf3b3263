// Tiles for a few tokens, where the time goes into reading weights. Blocks are small enough for two to share
// a multiprocessor, so that the next GEMM's weights stream in while this one ends.

#include <algorithm>
#include <utility>

#include "backends/cuda/hopper/gemm_kernel.cuh"
#include "backends/cuda/hopper/wgmma.cuh"

namespace katydid::cuda::hopper {
namespace {

template <bool kIsFloat8, int kTileTokens, int kTileRows>
class NarrowTile {
 public:
  static constexpr bool kFloat8 = kIsFloat8;
  static constexpr WeightForm kForm = kFloat8 ? WeightForm::kBlockScaled : WeightForm::kPlain;
  static constexpr int kTokens = kTileTokens;
  static constexpr int kRows = kTileRows;
  static constexpr int kWarpGroups = kRows == 64 ? 1 : 2;
  static constexpr int kThreads = 128 * kWarpGroups + 64;
  static constexpr int kBlocksPerMultiprocessor = narrow_blocks_per_multiprocessor(kTokens, kRows);

  __device__ __forceinline__ void multiply(Ring<kForm, kTokens, kRows>& ring, int slabs,
                                           const GemmTile& /*tile*/) {
#pragma unroll 1
    for (int done = 0; done < slabs;) {
      // Between the ring's first lap and its last, holding a stage for the next one would delay a load.
      const bool unhurried = done + kSlabsAtOnce <= ring.stages() || (slabs - done <= ring.stages());
      if (kSlabsAtOnce > 1 && unhurried && slabs - done >= kSlabsAtOnce) {
        add_slabs<kSlabsAtOnce>(ring);
        done += kSlabsAtOnce;
      } else {
        add_slabs<1>(ring);
        ++done;
      }
    }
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
  // A thin slab's product takes less time than the wait for it, so slabs share a wait, as
  // far as registers allow.
  static constexpr int kSlabsAtOnce = std::clamp((kFloat8 && kRows > 64 ? 32 : 64) / (kSums * kPasses), 1, 4);
  // Whether registers allow a set of unscaled sums for each pass.
  static constexpr bool kPassesAtOnce = kPasses == 1 || kTokens != 32;

  // Of this warp's 16.
  __device__ __forceinline__ int first_row(int pass) const { return pass * 128 + warp_ * 16; }

  template <typename Stage>
  __device__ __forceinline__ void start(float (&sums)[kSums], const Stage& stage, int pass) const {
    multiply_slabs<kFloat8>(sums, stage.own_weights + pass * 128 * kSlabBytes, stage.own_tokens, !kFloat8);
  }

  // One for each of this lane's tokens.
  template <typename Stage>
  __device__ __forceinline__ void load_scales(float (&scales)[kSums / 2], const Stage& stage,
                                              int pass) const {
    const float weight_scale = at_shared<float>(stage.weight_scales())[first_row(pass) / kScaleRows];
#pragma unroll
    for (int block = 0; block < kTokens / 8; ++block) {
      const float2 token_scales = at_shared<float2>(stage.token_scales())[block * 4 + lane_index() % 4];
      scales[2 * block] = token_scales.x * weight_scale;
      scales[2 * block + 1] = token_scales.y * weight_scale;
    }
  }

  // FP8 tensor cores keep too few bits for a long sum, and each slab has scales of its own.
  __device__ __forceinline__ void promote(float (&unscaled)[kSums], const float (&scales)[kSums / 2],
                                          int pass) {
    pin(unscaled);
#pragma unroll
    for (int index = 0; index < kSums; ++index)
      sums_[pass][index] = fmaf(scales[index / 4 * 2 + index % 2], unscaled[index], sums_[pass][index]);
  }

  // A step is one pass over one slab.
  template <int kSlabs>
  __device__ __forceinline__ void add_slabs(Ring<kForm, kTokens, kRows>& ring) {
    constexpr int kSteps = kSlabs * kPasses;
    constexpr int kStepsAtOnce = kFloat8 && !kPassesAtOnce ? 1 : kSteps;
    typename Ring<kForm, kTokens, kRows>::Stage stages[kSlabs];
#pragma unroll
    for (int first = 0; first < kSteps; first += kStepsAtOnce) {
      float unscaled[kStepsAtOnce][kSums];
      float scales[kStepsAtOnce][kSums / 2];
#pragma unroll
      for (int step = first; step < first + kStepsAtOnce; ++step) {
        if (step % kPasses == 0) stages[step / kPasses] = ring.next_full(step == 0 && next_is_full_);
      }
#pragma unroll
      for (int step = first; step < first + kStepsAtOnce; ++step)
        start(kFloat8 ? unscaled[step - first] : sums_[step % kPasses], stages[step / kPasses],
              step % kPasses);
#pragma unroll
      for (int step = first; step < first + kStepsAtOnce; ++step) {
        if constexpr (kFloat8) load_scales(scales[step - first], stages[step / kPasses], step % kPasses);
      }
      const bool last = first + kStepsAtOnce == kSteps;
      if (last) next_is_full_ = ring.next_is_full();
      wait_for_products<0>();
#pragma unroll
      for (int slab = 0; slab < (last ? kSlabs : 0); ++slab) ring.release(stages[slab].empty());
#pragma unroll
      for (int step = first; step < first + kStepsAtOnce; ++step) {
        if constexpr (kFloat8) promote(unscaled[step - first], scales[step - first], step % kPasses);
        pin(sums_[step % kPasses]);
      }
    }
  }

  float sums_[kPasses][kSums] = {};
  int warp_ = warp_index();
  bool next_is_full_ = false;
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
