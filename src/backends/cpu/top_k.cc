#include "backends/cpu/top_k.h"

#include <array>
#include <bit>
#include <cmath>

namespace katydid {
namespace {

constexpr int32_t kDigitBits = 11;

// Rises with the score, and is the same for both zeros.
uint32_t order_of(float score) {
  if (std::isnan(score)) return 0;
  const auto bits = std::bit_cast<uint32_t>(std::fabs(score));
  return score < 0 ? 0x80000000 - bits : 0x80000000 + bits;
}

}  // namespace

void select_best(std::span<const float> scores, std::span<int32_t> positions) {
  // Finds the order of the worst score kept, a digit at a time from the top.
  uint64_t cut = 0;
  int64_t wanted = std::ssize(positions);  // among the scores that begin with the digits found so far
  for (int32_t shift = 2 * kDigitBits; shift >= 0; shift -= kDigitBits) {
    std::array<int32_t, 1 << kDigitBits> counts{};
    for (const float score : scores) {
      const uint32_t leading = order_of(score) >> shift;
      if (leading >> kDigitBits == cut) ++counts[leading % counts.size()];
    }
    size_t digit = counts.size() - 1;
    while (counts[digit] < wanted) wanted -= counts[digit--];
    cut = cut << kDigitBits | digit;
  }
  auto next = positions.begin();
  for (int32_t position = 0; next != positions.end(); ++position) {
    const uint32_t order = order_of(scores[position]);
    if (order > cut || (order == cut && wanted-- > 0)) *next++ = position;
  }
}

}  // namespace katydid
