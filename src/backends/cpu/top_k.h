#pragma once

#include <cstdint>
#include <span>

namespace katydid {

// Fills `positions` with where the best scores are, in rising order. A tie goes to the lower position, and a
// NaN ranks lowest. Takes four passes over the scores, however they cluster.
void select_best(std::span<const float> scores, std::span<int32_t> positions);

}  // namespace katydid
