#pragma once

#include "backends/cuda/portable/routing.h"
#include "backends/cuda/primitives.cuh"

namespace katydid::cuda::portable {

// One warp's reading of Routing for one token. Lane l holds experts l, l + 32 and so on. Merits are compared
// as ordered keys, with 0 for one that is out of the running, so that even NaN logits choose distinct
// experts.
template <int kPerLane>
class ExpertChooser {
 public:
  __device__ ExpertChooser(const Routing& routing, const float* logits, int experts) : routing_(routing) {
    float largest = -INFINITY;
#pragma unroll
    for (int index = 0; index < kPerLane; ++index) {
      scores_[index] = expert_of(index) < experts ? logits[expert_of(index)] : -INFINITY;
      largest = fmaxf(largest, scores_[index]);
    }
    if (routing.score == RouterScore::kSoftmax) {
      largest = from_ordered_key(__reduce_max_sync(kWholeWarp, ordered_key(largest)));
      float sum = 0;
#pragma unroll
      for (float& score : scores_) sum += score = expf(score - largest);
      sum = 1.0F / warp_reduce(sum, Sum{});
#pragma unroll
      for (float& score : scores_) score *= sum;
    } else {
#pragma unroll
      for (float& score : scores_) score = __frcp_rn(1.0F + expf(-score));
    }
#pragma unroll
    for (int index = 0; index < kPerLane; ++index) {
      const bool exists = expert_of(index) < experts;
      const float bias =
          exists && routing.selection_bias != nullptr ? routing.selection_bias[expert_of(index)] : 0.0F;
      merits_[index] = exists ? max(ordered_key(scores_[index] + bias), 1U) : 0;
    }
    if (routing.kept_groups < routing.groups) drop_groups(experts / routing.groups);
  }

  // Lane i gets the i-th best expert, with its weight.
  __device__ Choice choose() {
    Choice own;
    for (int rank = 0; rank < routing_.experts_per_token; ++rank) {
      uint32_t merit = 0;
      int expert = 0;
      float score = 0;
#pragma unroll
      for (int index = 0; index < kPerLane; ++index) {
        if (merits_[index] <= merit) continue;
        merit = merits_[index];
        expert = expert_of(index);
        score = scores_[index];
      }
      expert =
          __reduce_min_sync(kWholeWarp, merit == __reduce_max_sync(kWholeWarp, merit) ? expert : INT32_MAX);
      score = __shfl_sync(kWholeWarp, score, expert % 32);
      if (lane_index() == rank) own = {.expert = expert, .weight = score};
#pragma unroll
      for (int index = 0; index < kPerLane; ++index)
        merits_[index] = expert_of(index) == expert ? 0 : merits_[index];
    }
    if (routing_.normalize) own.weight /= warp_reduce(own.weight, Sum{}) + 1e-20F;
    own.weight *= routing_.scale;
    return own;
  }

 private:
  __device__ static int expert_of(int index) { return index * 32 + lane_index(); }

  __device__ void drop_groups(int group_size) {
    uint32_t own_merit = 0;  // of group `lane`
    for (int group = 0; group < routing_.groups; ++group) {
      uint32_t best = 0;
      uint32_t second = 0;
#pragma unroll
      for (int index = 0; index < kPerLane; ++index) {
        const bool member = static_cast<uint32_t>(expert_of(index) - group * group_size) < group_size;
        const uint32_t merit = member ? merits_[index] : 0;
        second = max(second, min(best, merit));
        best = max(best, merit);
      }
      const uint32_t first = __reduce_max_sync(kWholeWarp, best);
      const bool holds_first =
          lane_index() == __ffs(static_cast<int>(__ballot_sync(kWholeWarp, best == first))) - 1;
      second = __reduce_max_sync(kWholeWarp, holds_first ? second : best);
      const bool by_two = routing_.score == RouterScore::kSigmoid && group_size > 1;
      const uint32_t merit = by_two ? ordered_key(from_ordered_key(first) + from_ordered_key(second)) : first;
      if (lane_index() == group) own_merit = merit;
    }
    int better = 0;
    for (int group = 0; group < routing_.groups; ++group) {
      const uint32_t other = __shfl_sync(kWholeWarp, own_merit, group);
      better += other > own_merit || (other == own_merit && group < lane_index());
    }
    const uint32_t kept =
        __ballot_sync(kWholeWarp, lane_index() < routing_.groups && better < routing_.kept_groups);
#pragma unroll
    for (int index = 0; index < kPerLane; ++index) {
      if ((kept >> (expert_of(index) / group_size % 32) & 1) == 0) merits_[index] = 0;
    }
  }

  const Routing& routing_;
  float scores_[kPerLane];
  uint32_t merits_[kPerLane];
};

}  // namespace katydid::cuda::portable
