#pragma once

#include <cstdint>

#include "backends/cuda/library/library.h"
#include "base/arithmetic.h"

namespace katydid::cuda::library {

// A batch whose lengths only the device knows. A sequence's new tokens are its last.
struct Sequences {
  const int32_t* lengths = nullptr;
  const int32_t* starts = nullptr;  // [count + 1] token rows; without them all have `each`
  int32_t count = 0;
  int32_t tokens = 0;
  int32_t each = 0;
  int32_t longest = 0;  // lengths are cut to this
  int32_t table_stride = 0;

  // How many places it takes to list runs of up to so many tokens of one sequence. Some may stay empty.
  KATYDID_SHARED int32_t runs(int32_t run_tokens) const {
    if (starts == nullptr) return count * divide_up(each, run_tokens);
    return tokens / run_tokens + (run_tokens > 1 ? count : 0);
  }
};

// Checks the batch against the tensor that has these rows.
Sequences sequences_of(const PagedBatch& batch, const TokenRows& rows, int32_t page_shift);

// Log2 of the tokens in a page of a cache whose second dimension they are.
int32_t page_shift_of(const Argument& cache);

}  // namespace katydid::cuda::library
