#pragma once

// Kernels that do the host's planning of attention, for lengths that the host may not read. What follows one
// never overlaps it, since attention reads its plan before it waits.

#include <cstdint>

#include "backends/cuda/attention_plan.h"
#include "backends/cuda/device.h"
#include "backends/cuda/hopper/latent_plan.h"
#include "backends/cuda/library/sequences.h"

namespace katydid::cuda::library {

// As AttentionPlanner. Tokens that see no key get no work, and zeros in `out`.
struct AttentionLists {
  Sequences sequences;
  Tensor out;
  int32_t tile_tokens = 1;
  int32_t window = 0;
  int32_t key_bytes = 0;  // of one head's key and value
  // Keys are cut into at most so many shares beyond one for each tile, and so many leave partial results.
  int32_t shares = 0;
  int32_t fewest_keys = 0;
  int32_t most_splits = 0;
  AttentionWork* works = nullptr;  // [room()]
  WorkSummary* summary = nullptr;
  uint32_t* counters = nullptr;  // which are cleared
  int32_t counter_count = 0;
  // For an FP8 cache, the queries become FP16 rows of out's size.
  Tensor queries;
  void* narrow_queries = nullptr;

  KATYDID_SHARED int32_t room() const { return sequences.runs(tile_tokens) + shares; }
};

void make_lists(const Device& device, const AttentionLists& lists);

// As hopper::LatentPlanner, and likewise with zeros. Every work has position 0.
struct LatentLists {
  Sequences sequences;
  Tensor out;
  int32_t lanes = 0;
  hopper::LatentWork* work = nullptr;  // [tokens + lanes]
  int32_t* lane_starts = nullptr;
  float* rotary_table = nullptr;  // gets one position, which turns nothing
  uint32_t* counters = nullptr;
  int32_t counter_count = 0;
};

void make_lists(const Device& device, const LatentLists& lists);

// Turns each token's indices into a sequence of its own with pages of one key, without those that are no
// slot.
struct SlotLists {
  const int32_t* indices = nullptr;
  int32_t index_stride = 0;
  int32_t tokens = 0;
  int32_t top_k = 0;
  int32_t slot_count = 0;
  int32_t* slots = nullptr;  // [tokens][top_k]
  int32_t* lengths = nullptr;
};

void make_lists(const Device& device, const SlotLists& lists);

}  // namespace katydid::cuda::library
