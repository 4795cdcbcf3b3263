#pragma once

#include "backends/cuda/portable/attention.h"

namespace katydid::cuda::hopper {

inline constexpr int32_t kAttentionWarps = kPrefillTileRows / 16;

// The channels of the kernel that serves a head.
constexpr int32_t padded_head_size(int32_t head_size) {
  return head_size <= 64 ? 64 : head_size <= 128 ? 128 : 256;
}

// What one key head of one split leaves in the workspace. The key head also has kAttentionWarps counters.
constexpr int32_t partial_floats(int32_t head_size) {
  return kAttentionWarps * 32 * (padded_head_size(head_size) / 2 + 4);
}

// The copy engine's boxes start every 8 rows, and one token's heads must fit in a warpgroup's rows.
inline bool can_attend(const AttentionShape& shape, const StepPlan& plan) {
  return plan.page_shift >= 3 && shape.query_heads / shape.key_value_heads <= 64;
}

// As portable::attend_tiles, but it follows the list's splits. A token's result depends on nothing else about
// the list. `tickets` is a counter that is zero between launches.
void attend_tiles(const Device& device, const Attention& op, const PagedCache& cache, const StepPlan& plan,
                  const WorkList& list, portable::AttentionWorkspace workspace, uint32_t* tickets);

}  // namespace katydid::cuda::hopper
