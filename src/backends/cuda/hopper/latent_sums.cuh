#pragma once

// A summing warpgroup's share of the weighted sum of latents. Both forms have:
//   multiply_by(factors)   multiplies each head's sums by its factor
//   add(stage, ..., f)    adds the stage's keys by its weights, and calls f while the tensor cores work
//   spill(stage)           writes the sums over the stage's keys in BF16, a head to a row

#include "backends/cuda/hopper/latent_stage.cuh"

namespace katydid::cuda::hopper::latent {

// Rows past the last step hold anything, NaN included, so their weights of zero are given the first step's
// instead.
__device__ __forceinline__ int key_offset(int step, int steps) {
  return step < steps ? step * kKeyStep * 128 : 0;
}

// For 64 heads, which take wgmma's 64-row side.
class WideSums {
 public:
  __device__ __forceinline__ void multiply_by(const float* factors) {
    const float own[2] = {factors[warp_ % 4 * 16 + lane_index() / 4],
                          factors[warp_ % 4 * 16 + lane_index() / 4 + 8]};
    if (__all_sync(kWholeWarp, own[0] == 1 && own[1] == 1)) return;
#pragma unroll
    for (int index = 0; index < 128; ++index) sums_[index] *= own[index / 2 % 2];
  }

  template <typename Meanwhile>
  __device__ __forceinline__ void add(Stage stage, int steps, bool keep, Meanwhile meanwhile) {
    const Operand weights = Operand::at(stage.weights());
    const Operand keys = Operand::at(stage.slab(warp_ / 4 * kOwnSlabs)).with_slab_stride(kSlabStride);
    pin(sums_);
    begin_products();
#pragma unroll
    for (int step = 0; step < kBlockKeys / kKeyStep; ++step)
      wgmma<DType::kBFloat16, Transposed::kRight>(sums_, (weights + step * 32).descriptor(),
                                                  (keys + key_offset(step, steps)).descriptor(),
                                                  keep || step > 0);
    commit_products();
    meanwhile();
    wait_for_products<0>();
    pin(sums_);
  }

  __device__ __forceinline__ void spill(Stage stage) const {
#pragma unroll
    for (int step = 0; step < 16; ++step) {
      store_matrices(stage.slab(warp_ / 4 * kOwnSlabs + step / 4) +
                         swizzled<128>(warp_ % 4 * 16 + lane_index() % 16, step % 4 * 2 + lane_index() / 16),
                     sums_ + step * 8);
    }
  }

 private:
  static constexpr int kOwnSlabs = kLatentSlabs / kSummingGroups<kMostTileHeads>;

  float sums_[128] = {};
  uint32_t warp_ = warp_index() - kScoringThreads / 32;
};

// For fewer heads. A slab's channels take the 64-row side, so no head is padded.
template <int kHeads>
class NarrowSums {
 public:
  __device__ __forceinline__ void multiply_by(const float* factors) {
#pragma unroll
    for (int block = 0; block < kHeads / 8; ++block) {
      const float2 own = reinterpret_cast<const float2*>(factors)[block * 4 + lane_index() % 4];
#pragma unroll
      for (int index = 0; index < 4 * kOwnSlabs; ++index)
        sums_[index / 4][block * 4 + index % 4] *= index % 2 == 0 ? own.x : own.y;
    }
  }

  template <typename Meanwhile>
  __device__ __forceinline__ void add(Stage stage, int steps, bool keep, Meanwhile meanwhile) {
    const Operand weights = Operand::at(stage.weights());
    const Operand keys = Operand::at(stage.slab(warp_ / 4 * kOwnSlabs));
#pragma unroll
    for (auto& slab : sums_) pin(slab);
    begin_products();
#pragma unroll
    for (int step = 0; step < kBlockKeys / kKeyStep; ++step) {
#pragma unroll
      for (int slab = 0; slab < kOwnSlabs; ++slab) {
        wgmma<DType::kBFloat16, Transposed::kLeft>(
            sums_[slab], (keys + (slab * kSlabStride + key_offset(step, steps))).descriptor(),
            (weights + step * 32).descriptor(), keep || step > 0);
      }
    }
    commit_products();
    meanwhile();
    wait_for_products<0>();
#pragma unroll
    for (auto& slab : sums_) pin(slab);
  }

  __device__ __forceinline__ void spill(Stage stage) const {
#pragma unroll
    for (int block = 0; block < kHeads / 8; ++block) {
#pragma unroll
      for (int slab = 0; slab < kOwnSlabs; slab += 2) {
        const float* first = sums_[slab] + block * 4;
        const float* second = sums_[slab + 1] + block * 4;
        store_matrices_transposed(
            stage.slab(warp_ / 4 * kOwnSlabs + slab + lane_index() / 16) +
                swizzled<128>(block * 8 + lane_index() % 8, warp_ % 4 * 2 + lane_index() / 8 % 2),
            {pack_bfloat16(first[0], first[1]), pack_bfloat16(first[2], first[3]),
             pack_bfloat16(second[0], second[1]), pack_bfloat16(second[2], second[3])});
      }
    }
  }

 private:
  static constexpr int kOwnSlabs = kLatentSlabs / kSummingGroups<kHeads>;

  float sums_[kOwnSlabs][kHeads / 2] = {};
  uint32_t warp_ = warp_index() - kScoringThreads / 32;
};

}  // namespace katydid::cuda::hopper::latent
