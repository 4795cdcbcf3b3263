#pragma once

#include <cstdint>

#include "base/tensor.h"

// The ops that ranks issue together. The conventions of ops/ops.h apply, and every rank is left with the same
// bits. A backend that has joined no others leaves their parts out, so that one rank's share can be timed.

namespace katydid {

// Each element becomes its sum over the ranks, added in rank order and then rounded. Only NCCL, which
// deterministic inference does without, may add in another order.
struct AllReduce {
  Tensor rows;  // [rows, at most Capacity::reduced_size], a multiple of 8 wide
};

// Rank r supplies out's columns from r * share on: `share` of them, or for the last rank all that are left.
struct AllGather {
  Tensor input;  // [rows, this rank's columns], FP32
  int32_t share = 0;
  Tensor scratch;  // [ranks * rows, share], FP32, with arbitrary contents
  Tensor out;      // [rows, more than (ranks - 1) * share and at most ranks * share], FP32
};

}  // namespace katydid
