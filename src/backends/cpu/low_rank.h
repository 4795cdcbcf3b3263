#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "backends/cpu/kernels.h"
#include "base/thread_pool.h"
#include "ops/adapter_ops.h"

namespace katydid {

size_t low_rank_scratch_bytes(const AddLowRank& op);

// `slots` has each row's adapter slot.
void run_low_rank(const AddLowRank& op, std::span<const int32_t> slots, const Kernels& kernels,
                  ThreadPool& pool);

}  // namespace katydid
