#pragma once

// The warpgroup of latent attention that turns keys into softmax weights. It keeps the queries in registers,
// which leaves shared memory room for a third stage and halves what each product reads from it.
//
// A warp has 16 heads. With 64 the warps multiply together on wgmma; with fewer they divide the keys instead,
// on mma.sync. Either way a lane holds scores of head l / 4 and the one 8 later, as wgmma.cuh describes.

#include "backends/cuda/hopper/latent_stage.cuh"

namespace katydid::cuda::hopper::latent {

template <int kHeads, bool kFloat8>
class Scorer {
 public:
  __device__ Scorer(const LatentArguments& arguments, const BlockShare<kHeads>& share, uint32_t shared)
      : arguments_(arguments), share_(share), stage_{shared} {}

  __device__ __forceinline__ void run() {
#pragma unroll 1
    for (int index = share_.first_work; index < share_.end_work; ++index) {
      const int4 fields = __ldg(reinterpret_cast<const int4*>(arguments_.work + index));
      take_queries(fields.y);
      largest_[0] = largest_[1] = -INFINITY;
      totals_[0] = totals_[1] = 0;
      uint32_t role = kKeys | kFirstKeys;
      Barrier held_back{0};
#pragma unroll 1
      for (int keys = uniform(fields.w - fields.z); keys > 0; keys -= kBlockKeys, role = kKeys) {
        float scores[kScores];
        stage_.full().wait(stage_.parity);
        multiply(scores, held_back);
        float rescale[2];
        exponentiate(scores, keys, rescale);
        if (keys <= kBlockKeys) {
          finish(arguments_.work[index], scores, rescale);
          role |= kLastKeys | (index + 1 == share_.end_work ? kLastOfAll : 0);
        }
        write_weights(scores, rescale);
        if (threadIdx.x == 0)
          stage_.control().role = role | divide_up(min(keys, kBlockKeys), kKeyStep) << kStepsShift;
        fence_for_async_access();
        // If the sums start only as the next scores end, the tensor cores have work during the next softmax.
        const Stage next = stage_.next();
        const bool hold = kTogether && !kFloat8 && keys > kBlockKeys &&
                          __all_sync(kWholeWarp, next.full().has_ended(next.parity));
        held_back = {hold ? stage_.scored().address : 0};
        signal(stage_.scored(), !hold);
        stage_ = next;
      }
    }
  }

 private:
  static constexpr bool kTogether = kHeads == kMostTileHeads;
  static constexpr int kKeyWarps = kTogether ? 1 : kHeads == 32 ? 2 : 4;  // that share 16 heads
  static constexpr int kWarpKeys = kBlockKeys / kKeyWarps;
  static constexpr int kScores = kWarpKeys / 2;
  static constexpr int kLatentSteps = kRank / 16;
  // The reference of the exponents moves only when a score passes it by this much, so most blocks rescale
  // nothing.
  static constexpr float kSlack = 8;

  __device__ __forceinline__ int first_head() const { return warp_ / kKeyWarps * 16; }
  __device__ __forceinline__ int first_key() const { return warp_ % kKeyWarps * kWarpKeys; }
  __device__ __forceinline__ int own_head(int side) const {
    return first_head() + side * 8 + lane_index() / 4;
  }
  __device__ __forceinline__ uint32_t own_slab() const { return stage_.shared + kScorerSlabOffset; }

  // Where this lane points ldmatrix or stmatrix, for the warp's heads by 16 columns of a slab.
  __device__ __forceinline__ uint32_t head_fragment(int step) const {
    return swizzled<128>(first_head() + lane_index() % 16, step * 2 + lane_index() / 16);
  }

  __device__ __forceinline__ static void signal(Barrier barrier, bool wanted) {
    __syncwarp();
    barrier.arrive_in_block(__clusterRelativeBlockRank(), wanted && lane_index() == 0);
  }

  __device__ __forceinline__ static float2 turned(float first, float second, float2 angle) {
    return {first * angle.x - second * angle.y, first * angle.y + second * angle.x};
  }

  __device__ __forceinline__ void take_queries(int position) {
    // A lane holds channels 8 * run + 2 * (l % 4) and the next, for each run of 8.
    const bool halves = arguments_.heads.pairs == RotaryPairs::kHalves;
    const auto* table =
        reinterpret_cast<const float2*>(arguments_.heads.rotary_table) + int64_t{position} * 32;
    float2 angles[8];
#pragma unroll
    for (int run = 0; run < 8; ++run)
      angles[run] =
          __ldg(table + (halves ? run % 4 * 8 + lane_index() % 4 * 2 + run / 4 : run * 4 + lane_index() % 4));

    stage_.full().wait(stage_.parity);
#pragma unroll
    for (int step = 0; step < 4; ++step)
      load_matrices(rotary_[step], stage_.slab(kLatentSlabs) + head_fragment(step));
#pragma unroll
    for (int index = 0; index < 8; ++index) {
      const int run = index / 2;
      uint32_t& low_pair = rotary_[index / 4][index % 4];
      uint32_t& high_pair = rotary_[index / 4 + 2][index % 4];
      const float2 low = unpack_bfloat16(low_pair);
      const float2 high = unpack_bfloat16(high_pair);
      const float2 first = turned(low.x, halves ? high.x : low.y, angles[run]);
      const float2 second = turned(halves ? low.y : high.x, high.y, angles[run + 4]);
      low_pair = pack_bfloat16(first.x, halves ? second.x : first.y);
      high_pair = pack_bfloat16(halves ? first.y : second.x, second.y);
    }
    load_matrices(latent_[0], stage_.slab(0) + head_fragment(0));
    if constexpr (kTogether) {
      // The summers need the registers that these five steps would take.
#pragma unroll
      for (int step = 0; step < 4; ++step) store_matrices(own_slab() + head_fragment(step), rotary_[step]);
      const int row = first_head() + lane_index() % 16;
      store_matrices(own_slab() + kSlabStride + row * 32 + (lane_index() / 16 ^ row / 4 % 2) * 16,
                     latent_[0]);
      fence_for_async_access();
    }
#pragma unroll
    for (int step = 1; step < kLatentSteps; ++step)
      load_matrices(latent_[step], stage_.slab(step / 4) + head_fragment(step % 4));
    if (threadIdx.x == 0) stage_.control().role = 0;
    if constexpr (kTogether) synchronize_scorers();
    signal(stage_.scored(), true);
    stage_ = stage_.next();
  }

  __device__ __forceinline__ void multiply(float (&scores)[kScores], Barrier held_back) {
    if constexpr (kTogether) {
      fence_for_async_access();
      const Operand keys = Operand::at(stage_.slab(0));
      begin_products();
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        wgmma<DType::kBFloat16>(scores, (Operand::at(own_slab()) + step * 32).descriptor(),
                                (keys + (kLatentSlabs * kSlabStride + step * 32)).descriptor(), step > 0);
      }
      wgmma<DType::kBFloat16>(scores, Operand::at(own_slab() + kSlabStride).descriptor<32>(),
                              keys.descriptor(), true);
#pragma unroll
      for (int step = 1; step < kLatentSteps; ++step)
        wgmma<DType::kBFloat16>(scores, latent_[step],
                                (keys + (step / 4 * kSlabStride + step % 4 * 32)).descriptor());
      commit_products();
      if constexpr (!kFloat8) signal(held_back, held_back.address != 0);
      wait_for_products<0>();
      pin(scores);
    } else {
      // Odd and even steps add up apart, so that a product need not wait for the one before.
      float sums[2][kWarpKeys / 8][4] = {};
#pragma unroll
      for (int step = 0; step < kLatentSteps + 4; ++step) {
        const uint32_t (&queries)[4] = step < kLatentSteps ? latent_[step % kLatentSteps] : rotary_[step % 4];
#pragma unroll
        for (int pair = 0; pair < kWarpKeys / 16; ++pair) {
          uint32_t keys[4];
          const int key = first_key() + pair * 16 + lane_index() / 16 * 8 + lane_index() % 8;
          load_matrices(keys,
                        stage_.slab(step / 4) + swizzled<128>(key, step % 4 * 2 + lane_index() / 8 % 2));
          multiply_bfloat16(sums[step % 2][2 * pair], queries, keys[0], keys[1]);
          multiply_bfloat16(sums[step % 2][2 * pair + 1], queries, keys[2], keys[3]);
        }
      }
#pragma unroll
      for (int index = 0; index < kScores; ++index)
        scores[index] = sums[0][index / 4][index % 4] + sums[1][index / 4][index % 4];
    }
  }

  // Combines each of this lane's two heads' values over all the keys. Every scorer has then ended its
  // products.
  template <typename Combine>
  __device__ __forceinline__ void reduce(float (&values)[2], Combine combine) {
#pragma unroll
    for (float& value : values) value = warp_reduce(value, combine, 4);
    if constexpr (kTogether) {
      synchronize_scorers();
    } else {
      // Two tables take turns, as a slow warp may still be reading the last.
      table_ ^= 1;
      auto* table = at_shared<Floats<kKeyWarps>>(own_slab()) + table_ * 32;
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        if (lane_index() % 4 == 0) table[own_head(side)][warp_ % kKeyWarps] = values[side];
      }
      synchronize_scorers();
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        const Floats<kKeyWarps> parts = table[own_head(side)];
        values[side] = parts[0];
#pragma unroll
        for (int part = 1; part < kKeyWarps; ++part) values[side] = combine(values[side], parts[part]);
      }
    }
  }

  __device__ __forceinline__ bool speaks_for_heads() const {
    return lane_index() % 4 == 0 && warp_ % kKeyWarps == 0;
  }

  __device__ __forceinline__ void exponentiate(float (&scores)[kScores], int keys, float (&rescale)[2]) {
    if (keys < kBlockKeys) {
#pragma unroll
      for (int index = 0; index < kScores; ++index) {
        if (index / 4 * 8 + index % 2 >= keys - first_key() - lane_index() % 4 * 2) scores[index] = -INFINITY;
      }
    }
    float peaks[2] = {scores[0], scores[2]};
#pragma unroll
    for (int index = 0; index < kScores; ++index)
      peaks[index / 2 % 2] = fmaxf(peaks[index / 2 % 2], scores[index]);
    reduce(peaks, Largest{});
    const float scale = arguments_.heads.scale * kLog2E;
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const float peak = peaks[side] * scale;
      const bool moves = peak > largest_[side] + kSlack;
      rescale[side] = moves ? power_of_two(largest_[side] - peak) : 1;
      if (moves) largest_[side] = peak;
      totals_[side] *= rescale[side];
    }
#pragma unroll
    for (int index = 0; index < kScores; ++index) {
      scores[index] = power_of_two(fmaf(scores[index], scale, -largest_[index / 2 % 2]));
      totals_[index / 2 % 2] += scores[index];
    }
  }

  __device__ __forceinline__ void write_weights(const float (&weights)[kScores],
                                                const float (&rescale)[2]) const {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      if (speaks_for_heads()) stage_.control().rescale[own_head(side)] = rescale[side];
    }
#pragma unroll
    for (int step = 0; step < kScores / 8; ++step)
      store_matrices(stage_.weights() + head_fragment(first_key() / 16 + step), weights + step * 8);
  }

  // Divides the last weights and the sums so far by the total, and says where the result goes.
  __device__ __forceinline__ void finish(const LatentWork& work, float (&weights)[kScores],
                                         float (&rescale)[2]) {
    reduce(totals_, Sum{});
    const bool split = __ldg(&work.splits) > 1;
    const int partial_head = share_.partial_head(arguments_, __ldg(&work.first_partial) + __ldg(&work.split));
    const int64_t out_head =
        int64_t{__ldg(&work.token_row)} * arguments_.heads.shape.heads + share_.first_head;
    if (threadIdx.x == 0) {
      stage_.control().destination = split ? arguments_.partials.sums + partial_head * kRank
                                           : arguments_.heads.out.as<uint16_t>() + out_head * kRank;
    }
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const float inverse = __fdividef(1, totals_[side]);
      rescale[side] *= inverse;
#pragma unroll
      for (int index = 0; index < kScores / 2; ++index)
        weights[index / 2 * 4 + side * 2 + index % 2] *= inverse;
      if (split && speaks_for_heads() && own_head(side) < kHeads)
        arguments_.partials.log_sums[partial_head + own_head(side)] = largest_[side] + __log2f(totals_[side]);
    }
  }

  const LatentArguments& arguments_;
  const BlockShare<kHeads>& share_;
  Stage stage_;
  int warp_ = warp_index();
  int table_ = 0;
  uint32_t latent_[kLatentSteps][4];
  uint32_t rotary_[4][4];
  float largest_[2];  // scaled, in base 2
  float totals_[2];   // of this lane's weights
};

}  // namespace katydid::cuda::hopper::latent
