#pragma once

#include <cstddef>

namespace katydid {

// The file, if any, that some memory is a mapping of.
struct Mapping {
  const std::byte* start = nullptr;  // where the file's first byte is mapped
  int descriptor = -1;

  // Copies from the memory. Where there is a file it reads that instead, which takes no page faults and
  // leaves no page resident. Safe on any thread.
  void copy(void* destination, const void* source, size_t bytes) const;
};

}  // namespace katydid
