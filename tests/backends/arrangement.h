#pragma once

#include <cstdint>
#include <vector>

namespace katydid::testing {

// A way of taking one sequence through the CPU backend. None may change a bit of its results.
struct Arrangement {
  const char* name;
  int32_t threads = 1;
  int32_t page_size = 16;
  std::vector<int32_t> chunks;  // sizes, used in turn
  int32_t batch_mates = 0;
};

}  // namespace katydid::testing
