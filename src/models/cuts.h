#pragma once

#include <cstdint>

#include "models/parameters.h"

namespace katydid {

// FP8 parts that are stacked into one weight start on multiples of this.
inline constexpr int32_t kFloat8StackingRows = 16;

// Throws a LayoutError, the same on every rank, if any rank's part of the matrix could not keep the form that
// the config gives it.
void check_cuts(const Matrix& matrix, const Quantization& quantization);

// Likewise unless ranks can sum rows of this hidden size.
void check_summed_width(int32_t hidden);

}  // namespace katydid
