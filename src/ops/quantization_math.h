#pragma once

#include <cstdint>
#include <cstring>

#include "base/arithmetic.h"

namespace katydid {

// How a block of values is brought to FP8, shared by all backends: each is stored as value * multiplier,
// rounded to nearest, and stands for that times `scale`.
struct BlockScale {
  float scale;
  float multiplier;

  KATYDID_SHARED explicit BlockScale(float largest_magnitude)
      // The floor keeps the multiplier of an all-zero block finite.
      : scale((largest_magnitude < 1e-10F ? 1e-10F : largest_magnitude) * (1.0F / 448.0F)),
        multiplier(1.0F / scale) {}
};

// The same for an index key or query, whose scale is rounded up to a power of two. A NaN becomes the scale.
struct IndexScale {
  float scale;
  float multiplier;

  KATYDID_SHARED explicit IndexScale(float largest_magnitude) {
    const float least = (largest_magnitude < 1e-4F ? 1e-4F : largest_magnitude) * (1.0F / 448.0F);
    uint32_t bits = 0;
    memcpy(&bits, &least, sizeof(bits));
    if (least < 1e38F) bits = (bits + 0x7FFFFF) & 0xFF800000;
    memcpy(&scale, &bits, sizeof(bits));
    multiplier = 1.0F / scale;
  }
};

}  // namespace katydid
