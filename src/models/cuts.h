#pragma once

#include <cstdint>

#include "models/parameters.h"

namespace katydid {

// FP8 parts that are stacked into one weight start on multiples of this.
inline constexpr int32_t kFloat8StackingRows = 16;

// Whether ranks divide the inputs of a matrix whose groups are scattered over all of them (act-order).
bool cuts_scattered_groups(const Matrix& matrix, const Quantization& quantization);
// An MLP's second matrix is then sorted before the cut, and the first gives its outputs in that order. Any
// other is widened, since heads cannot be sorted. This tells which, of the next matrix that `parameters`
// gets.
bool is_widened_for_cut(const Matrix& matrix, const Parameters& parameters);

// Throws a LayoutError, the same on every rank, if any rank's part of the matrix could not keep the form that
// the config gives it.
void check_cuts(const Matrix& matrix, const Quantization& quantization);

// Likewise unless ranks can sum rows of this hidden size.
void check_summed_width(int32_t hidden);

}  // namespace katydid
