#pragma once
// TEMPORARY
#include <cstdlib>
namespace katydid::cuda {
inline int knob(const char* name, int otherwise = 0) {
  const char* v = std::getenv(name);
  return v ? std::atoi(v) : otherwise;
}
}  // namespace katydid::cuda
