#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "backends/cpu/kernels.h"
#include "base/thread_pool.h"
#include "ops/host/host_backend.h"

// How each op is cut into tasks. No cut changes a result.

namespace katydid {

// Calls body(row) for rows of about `width` elements, on as many threads as the work repays.
template <typename Body>
void for_each_row(ThreadPool& pool, int32_t rows, int64_t width, const Body& body) {
  constexpr int64_t kTaskElements = 16384;
  const int64_t task_rows = divide_up(kTaskElements, width);
  pool.run(divide_up(int64_t{rows}, task_rows), [&](int64_t task, int32_t /*thread*/) {
    const int64_t end = std::min<int64_t>(rows, (task + 1) * task_rows);
    for (int64_t row = task * task_rows; row < end; ++row) body(static_cast<int32_t>(row));
  });
}

// What a multiplication runs on.
struct Multiplier {
  const Kernels& kernels;
  ThreadPool& pool;
  // Must hold at least one padded input row, and have kTileOverreadBytes after it. Inputs too big for it go
  // through in slabs.
  std::span<float> tiles;
};

// Groups may start on any row. Given `sources`, output row r is made from input row sources[r].
void run_linear(const Multiplier& multiplier, const Linear& op, std::span<const RowGroup> groups,
                const int32_t* sources = nullptr);

void run_attention(const Attention& op, const Batch& batch, std::span<const TokenRow> rows, int32_t page_size,
                   const Kernels& kernels, ThreadPool& pool);

void run_delta(const GatedDelta& op, std::span<const DeltaSequence> sequences, const Kernels& kernels,
               ThreadPool& pool);

}  // namespace katydid
