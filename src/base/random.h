#pragma once

#include <cstdint>

#include "base/arithmetic.h"

namespace katydid {

// Counter-based random numbers: a draw depends on its key and counter alone, so any thread of any device can
// make any draw, in any order. This is the counter-th output of SplitMix64 seeded with `key`.
KATYDID_SHARED constexpr uint64_t random_bits(uint64_t key, uint64_t counter) {
  uint64_t bits = key + (counter + 1) * 0x9E3779B97F4A7C15ULL;
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9ULL;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBULL;
  return bits ^ (bits >> 31);
}

// Uniform in [-1, 1), in steps of 2^-23.
KATYDID_SHARED constexpr float random_signed(uint64_t key, uint64_t counter) {
  return static_cast<float>(random_bits(key, counter) >> 40) * 0x1p-23F - 1.0F;
}

}  // namespace katydid
