#pragma once

#include <cmath>
#include <vector>

namespace katydid::testing {

// The length of the difference, over that of `expected`.
inline double relative_error(const std::vector<float>& actual, const std::vector<float>& expected) {
  double errors = 0;
  double squares = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    errors += std::pow(actual.at(i) - expected[i], 2);
    squares += std::pow(expected[i], 2);
  }
  return std::sqrt(errors / squares);
}

}  // namespace katydid::testing
