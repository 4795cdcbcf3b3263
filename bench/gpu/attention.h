#pragma once

#include <cstdint>
#include <string>

#include "bench/gpu/test_bench.h"

namespace katydid::bench {

// Grouped-query attention for equal sequences, on shuffled pages.
struct AttentionCase {
  int32_t batch = 0;
  int32_t context = 0;
  int32_t queries = 0;  // of each sequence: its last tokens
  AttentionShape shape;
  bool deterministic = false;
};

// A decode includes storing its key, which the same kernel does. Fails if a sample of the output is wrong.
double time_attention(TestBench& bench, const AttentionCase& test, const std::string& name);

}  // namespace katydid::bench
