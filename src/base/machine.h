#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

// What this process may use of its machine. `root` stands for "/", under which proc and sys are read.

namespace katydid {

// The cores in the affinity mask, or the control group's quota if that is less. At least one.
int32_t usable_cores(const std::string& root = "");

struct HostMemory {
  size_t total_bytes = 0;
  size_t available_bytes = 0;  // file pages that the kernel can drop count as available
};

// The machine's memory, or the control group's limit if that is less.
HostMemory host_memory(const std::string& root = "");

}  // namespace katydid
