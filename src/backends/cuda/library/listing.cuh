#pragma once

// What the kernels that list work have in common. Each block has kListThreads threads.

#include "backends/cuda/library/sequences.h"
#include "backends/cuda/primitives.cuh"

namespace katydid::cuda::library {

inline constexpr int kListThreads = 1024;

// Consecutive tokens of one sequence.
struct TokenRun {
  int token_row = 0;
  int tokens = 0;
  int position = 0;  // of the first
  int length = 0;    // of the sequence
  int first_page = 0;

  // That its last token sees.
  __device__ int keys() const { return position + tokens; }
};

// The run in one of Sequences::runs' places, without the tokens that come before their sequence's start. With
// runs of one token the place is its row.
__device__ inline TokenRun run_at(const Sequences& sequences, int place, int run_tokens) {
  if (place < 0 || place >= sequences.runs(run_tokens)) return {};
  int sequence = 0;
  int first_place = 0;
  int first_row = 0;
  int end_row = 0;
  if (sequences.starts == nullptr) {
    const int places = divide_up(sequences.each, run_tokens);
    sequence = place / places;
    first_place = sequence * places;
    first_row = sequence * sequences.each;
    end_row = first_row + sequences.each;
  } else {
    // A spare place for each sequence lets its first one be known without adding up those before it.
    const auto first_place_of = [&](int index) {
      return sequences.starts[index] / run_tokens + (run_tokens > 1 ? index : 0);
    };
    for (int end = sequences.count; end - sequence > 1;) {
      const int middle = (sequence + end) / 2;
      (first_place_of(middle) <= place ? sequence : end) = middle;
    }
    first_place = first_place_of(sequence);
    first_row = sequences.starts[sequence];
    end_row = min(sequences.starts[sequence + 1], sequences.tokens);
    if (first_row < 0 || first_place > place) return {};
  }
  const int length = max(0, min(sequences.lengths[sequence], sequences.longest));
  const int start = first_row + (place - first_place) * run_tokens;
  const int row = max(start, end_row - length);
  const int tokens = min(start + run_tokens, end_row) - row;
  if (tokens <= 0) return {};
  return {row, tokens, length - (end_row - row), length, sequence * sequences.table_stride};
}

// Hands out consecutive numbers to the threads of a block, in their order.
class Numbering {
 public:
  // Every thread calls it, and gets the first of its own.
  __device__ int take(int count) {
    __shared__ int warp_totals[kListThreads / 32];
    const int warp = warp_index();
    const int through = warp_running_sum(count);
    __syncthreads();
    if (lane_index() == 31) warp_totals[warp] = through;
    __syncthreads();
    const int total = warp_totals[lane_index()];
    const int first =
        taken_ + through - count + __reduce_add_sync(kWholeWarp, lane_index() < warp ? total : 0);
    taken_ += __reduce_add_sync(kWholeWarp, total);
    return first;
  }

  __device__ int taken() const { return taken_; }

 private:
  int taken_ = 0;
};

// Calls visit(index) equally often in every thread, so some indices are `count` or more.
template <typename Visit>
__device__ void for_each_in_step(int count, Visit visit) {
  for (int first = 0; first < count; first += kListThreads) visit(first + static_cast<int>(threadIdx.x));
}

template <typename Value>
__device__ void fill(Value* values, int count, Value value = {}) {
  for (int index = threadIdx.x; index < count; index += kListThreads) values[index] = value;
}

}  // namespace katydid::cuda::library
