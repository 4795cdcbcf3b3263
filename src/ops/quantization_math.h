#pragma once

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

}  // namespace katydid
