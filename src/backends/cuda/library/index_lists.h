#pragma once

// Kernels that do the work of IndexPlanner, for lengths that the host may not read. What follows one never
// overlaps it. A score_tile is a token's row.

#include <cstdint>

#include "backends/cuda/device.h"
#include "backends/cuda/index_plan.h"
#include "backends/cuda/library/sequences.h"

namespace katydid::cuda::library {

struct SpanLists {
  Sequences sequences;
  int32_t group_tokens = 1;
  int32_t blocks = 0;
  ScoreSpan* spans = nullptr;  // [blocks + runs]
};

void make_lists(const Device& device, const SpanLists& lists);

// A token with no more than top_k keys gets a row without any. Its selection is made here, and padded with
// -1.
struct RowLists {
  Sequences sequences;
  int32_t top_k = 0;
  const int32_t* pages = nullptr;  // optional: without them a slot is a position
  int32_t page_shift = 0;
  int32_t* selection = nullptr;
  IndexRow* rows = nullptr;
  uint32_t* counters = nullptr;  // which are cleared
  int32_t counter_count = 0;
  int32_t* only_page = nullptr;  // gets a zero
};

void make_lists(const Device& device, const RowLists& lists);

}  // namespace katydid::cuda::library
