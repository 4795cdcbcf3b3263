#pragma once

#include <cstdint>
#include <string>

#include "bench/gpu/test_bench.h"

namespace katydid::bench {

// One decoding token for each of `batch` sequences, which sees `context` keys in shuffled pages of 64.
struct IndexCase {
  int32_t batch = 0;
  int32_t context = 0;  // more than the 2,048 that are selected
  int32_t heads = 0;
};

// Each returns the microseconds of one call, and fails under `name` if the timed output is wrong.
double time_index_scores(TestBench& bench, const IndexCase& shape,
                         const std::string& name);                                           // indexer_logits
double time_index_top_k(TestBench& bench, const IndexCase& shape, const std::string& name);  // indexer_topk

}  // namespace katydid::bench
