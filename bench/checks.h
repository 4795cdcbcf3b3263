#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "base/tensor.h"

namespace katydid::bench {

// Tolerances: twice the most that rounding an output can change it by.
inline constexpr double kRoundedToBFloat16 = 0x1p-7;
inline constexpr double kRoundedToFloat8 = 0x1p-4;

// Copies from a backend's memory, and waits.
using Download = std::function<void(void* destination, const void* source, size_t bytes)>;

// What one row's elements stand for.
std::vector<float> read_row(const Download& download, const Tensor& tensor, int32_t row);

// Fails unless `actual` is within `tolerance` of `expected`, relative to its norm.
void require_close(std::span<const float> actual, std::span<const float> expected, double tolerance,
                   const std::string& name);

}  // namespace katydid::bench
