#pragma once

#include <cstdint>
#include <vector>

#include "base/tensor.h"
#include "ops/batch.h"
#include "ops/ops.h"

// The op of LoRA adapters. The conventions of ops/ops.h apply.

namespace katydid {

inline constexpr int32_t kMaxAdapterRank = 512;
inline constexpr int32_t kMaxAdaptedParts = 4;

// Which of a step's rows a tensor has.
enum class RowSet : uint8_t {
  kTokens,
  kGroup,   // only with several attention groups
  kLogits,  // as GatherLogitRows leaves them, with Pooling::kLast
};

// The columns of `sums` fall into parts, such as q, k and v. Each adapter slot has two matrices for each
// part, A of [rank, inputs] and B of [the part's columns, rank]. For each row, with the slot of its sequence,
// y = sums + B * (A * input), where A * input may be rounded to the activation type. A row without a slot has
// y = sums. Then out = activation(y), or if gated out = activation(y's first half) * y's second half.
//
// A row's bits depend on no other row, and not on the number of its slot.
struct AddLowRank {
  Tensor input;  // [rows, inputs]
  Tensor sums;   // [rows, outputs], of the activation type or FP32: a Linear's; may be overwritten
  RowSet row_set = RowSet::kTokens;
  int32_t parts = 1;
  int32_t part_ends[kMaxAdaptedParts] = {};  // rising, and the last is sums.columns
  int32_t max_rank = 0;
  // [Capacity::adapter_slots, kMaxAdaptedParts]: each part's rank, from 0 to max_rank.
  const int32_t* ranks = nullptr;
  // [Capacity::adapter_slots, max_rank, factor_columns()], of the activation type. Row j holds row j of each
  // part's A in turn, and then column j of each part's B. Whatever is beyond a part's rank is arbitrary.
  const void* factors = nullptr;
  Activation activation = Activation::kNone;
  bool gated = false;
  Tensor out;               // of sums' type. It is `sums` itself, unless the op is gated.
  void* scratch = nullptr;  // see Backend::scratch_bytes

  KATYDID_SHARED int32_t part_start(int32_t part) const { return part > 0 ? part_ends[part - 1] : 0; }
  KATYDID_SHARED int64_t factor_columns() const { return int64_t{parts} * input.columns + sums.columns; }
  // Where a slot's first row of an A starts among `factors`, and where its first columns of the Bs do.
  KATYDID_SHARED int64_t first_of_a(int32_t slot, int32_t part) const {
    return int64_t{slot} * max_rank * factor_columns() + int64_t{part} * input.columns;
  }
  KATYDID_SHARED int64_t first_of_b(int32_t slot) const { return first_of_a(slot, parts); }
  // Whether it changes rows that have no slot.
  KATYDID_SHARED bool activates() const { return gated || activation != Activation::kNone; }
};

// Sets `slots` to BatchSequence::adapter for each of the rows. `group` matters only to RowSet::kGroup.
void list_adapter_slots(const Batch& batch, RowSet rows, int32_t group, std::vector<int32_t>& slots);

}  // namespace katydid
