#include "ops/reference/reference_sampling.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "ops/sampling_math.h"

namespace katydid {
namespace {

// The first `count` tokens, from the largest logit down, ties by lower id.
std::vector<int32_t> ranked(std::span<const float> logits, size_t count) {
  std::vector<int32_t> tokens(logits.size());
  std::iota(tokens.begin(), tokens.end(), 0);
  const auto before = [&](int32_t left, int32_t right) {
    return logits[left] != logits[right] ? logits[left] > logits[right] : left < right;
  };
  if (count < tokens.size()) {
    std::nth_element(tokens.begin(), tokens.begin() + static_cast<ptrdiff_t>(count), tokens.end(), before);
    tokens.resize(count);
  }
  std::sort(tokens.begin(), tokens.end(), before);
  return tokens;
}

int32_t draw(const SamplingRow& row, std::span<const float> logits) {
  const int32_t best = ranked(logits, 1).front();
  const float largest = logits[best];
  if (largest == -INFINITY) return -1;
  // An extreme penalty can overflow a logit, which then outweighs everything.
  if (row.temperature == 0 || largest == INFINITY) return best;
  const auto scaled = [&](int32_t token) { return (logits[token] - largest) / row.temperature; };
  const auto mass = [&](int32_t token) { return std::exp(static_cast<double>(scaled(token))); };

  std::vector<int32_t> kept = ranked(logits, logits.size());
  // Drops the tokens from `count` on, but never the first, nor any that ties with one that stays.
  const auto keep = [&](size_t count) {
    count = std::clamp<size_t>(count, 1, kept.size());
    while (count < kept.size() && logits[kept[count]] == logits[kept[count - 1]]) ++count;
    kept.resize(count);
  };
  if (row.top_k > 0) keep(row.top_k);
  if (row.top_p < 1) {
    double total = 0;
    for (const int32_t token : kept) total += mass(token);
    size_t count = 0;
    for (double above = 0; count < kept.size() && above < row.top_p * total; ++count)
      above += mass(kept[count]);
    keep(count);
  }
  keep(std::ranges::count_if(kept, [&](int32_t token) { return mass(token) >= row.min_p; }));

  const uint64_t key = draw_key(row);
  int32_t winner = -1;
  float winning_score = -INFINITY;
  for (const int32_t token : kept) {
    const float score = scaled(token) + gumbel_noise(key, token);
    if (score > winning_score || (score == winning_score && token < winner)) {
      winner = token;
      winning_score = score;
    }
  }
  return winner;
}

}  // namespace

ScoredToken reference_sample(const SamplingRow& row, const SamplerSlot& slot, const RowContext& context,
                             std::span<float> logits, std::vector<ScoredToken>& top) {
  constexpr ScoredToken kNothing = {.token = -1};
  if (!std::ranges::all_of(logits, [](float logit) { return logit < INFINITY; })) return kNothing;
  const double largest = std::ranges::max(logits);
  if (largest == -INFINITY) return kNothing;

  const std::vector<float> given(logits.begin(), logits.end());
  double total = 0;
  for (const float logit : given) total += std::exp(logit - largest);
  const auto scored = [&](int32_t token) {
    return ScoredToken{token, static_cast<float>(given[token] - largest - std::log(total))};
  };

  int32_t chosen = row.scored_token;
  if (chosen < 0) {
    slot.adjust(row, context, logits);
    chosen = draw(row, logits);
    if (chosen < 0) return kNothing;
  }
  if (row.top_logprobs > 0) {
    for (const int32_t token : ranked(given, row.top_logprobs)) top.push_back(scored(token));
  }
  return scored(chosen);
}

}  // namespace katydid
