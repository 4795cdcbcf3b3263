#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

namespace katydid {

// What is set aside for LoRA adapters at start.
struct AdapterRoom {
  int32_t slots = 0;
  int32_t max_rank = 0;
  std::vector<std::string> target_modules;  // as --lora-target-modules has them; empty for all
};

// An adapter in host memory, undivided among ranks, and in the backend's activation type.
struct AdapterWeights {
  // From `offset` on, `values` holds A, and then the transpose of B times the adapter's scale.
  struct Module {
    int64_t rank = 0;  // 0 for one that it leaves alone
    size_t offset = 0;
  };

  std::vector<Module> modules;  // as AdapterSlots::modules
  std::vector<std::byte> values;
};

}  // namespace katydid
