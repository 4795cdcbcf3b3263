#pragma once

#include <cstdint>
#include <string>

#include "bench/gpu/test_bench.h"

namespace katydid::bench {

// The last `queries` tokens of each of `batch` sequences, which are `context` long, in shuffled pages of 64.
struct HeadsCase {
  int32_t batch = 1;
  int32_t queries = 1;
  int32_t context = 0;
  int32_t heads = 0;
  int32_t top_k = 0;  // each query sees this many tokens at random; 0 is all
  bool float8_cache = false;
};

// The microseconds of one call of latent attention proper, with the merging of its splits. Fails under `name`
// if the timed output is wrong.
double time_latent_heads(TestBench& bench, const HeadsCase& shape, const std::string& name);

}  // namespace katydid::bench
