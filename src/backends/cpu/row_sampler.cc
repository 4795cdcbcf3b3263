#include "backends/cpu/row_sampler.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cfloat>
#include <cmath>
#include <numbers>
#include <numeric>

#include "ops/sampling_math.h"

namespace katydid {
namespace {

// A token whose scaled logit trails by more than this cannot win, and a million such weigh nothing in FP32.
constexpr float kHopeless = kMaxGumbelNoise + 9;

// Larger numbers have smaller keys, and both zeros have the same.
uint32_t descending_key(float value) {
  const auto bits = std::bit_cast<uint32_t>(value + 0.0F);
  return (bits >> 31) != 0 ? bits : bits ^ 0x7FFFFFFF;
}

// A bound on gumbel_noise that needs no logarithm: the noise is below -log(uniform), and the uniform has as
// many leading zeros as its random bits.
float noise_bound(uint64_t key, int32_t token) {
  const int zeros = std::countl_zero(random_bits(key, static_cast<uint64_t>(token)) | 1);
  return (static_cast<float>(zeros) + 1.01F) * std::numbers::ln2_v<float>;
}

}  // namespace

size_t RowSampler::scratch_bytes(int32_t vocabulary) { return 5 * sizeof(float) * vocabulary; }

RowSampler::RowSampler(const Kernels& kernels, int32_t vocabulary, void* scratch)
    : kernels_(kernels),
      vocabulary_(vocabulary),
      adjusted_(static_cast<float*>(scratch)),
      values_(adjusted_ + vocabulary),
      masses_(values_ + vocabulary),
      tokens_(reinterpret_cast<int32_t*>(masses_ + vocabulary)),
      undecided_(tokens_ + vocabulary) {}

// Keeps the tokens that reach `floor` and, unless top_k is 0, have fewer than top_k above them.
void RowSampler::select_candidates(const float* logits, float floor, int32_t top_k) {
  // Cut the row into k stretches: k tokens reach the least of their maxima, and usually few others do.
  if (const int32_t stretch = top_k > 0 ? vocabulary_ / top_k : 0; stretch >= 16) {
    float least = INFINITY;
    for (int64_t i = 0; i < top_k; ++i)
      least = std::min(least, kernels_.largest(logits + i * stretch, stretch));
    floor = std::max(floor, least);
  }
  candidates_ = kernels_.select_at_least(logits, vocabulary_, floor, tokens_);
  for (int32_t i = 0; i < candidates_; ++i) values_[i] = logits[tokens_[i]];
  if (top_k == 0 || candidates_ <= top_k) return;
  std::fill_n(masses_, candidates_, 1.0F);
  keep_heaviest(top_k);
}

// Keeps each candidate for which those with a larger logit weigh less than `mass`. The last logit to stay is
// found a few bits at a time, by histograms of mass.
void RowSampler::keep_heaviest(double mass) {
  constexpr int kDigitBits = 11;
  constexpr uint32_t kDigits = 1U << kDigitBits;
  int32_t undecided = candidates_;
  std::iota(undecided_, undecided_ + undecided, 0);
  for (const int shift : {32 - kDigitBits, 32 - 2 * kDigitBits, 0}) {
    const auto digit_of = [&](int32_t candidate) {
      return (descending_key(values_[candidate]) >> shift) % kDigits;
    };
    std::array<double, kDigits> histogram{};
    for (int32_t i = 0; i < undecided; ++i) histogram[digit_of(undecided_[i])] += masses_[undecided_[i]];
    // Rounding may leave the total short of `mass`; the last digit that occurs is then the boundary.
    uint32_t boundary = 0;
    double above = 0;
    double running = 0;
    for (uint32_t digit = 0; digit < kDigits && (running == 0 || running < mass); ++digit) {
      if (histogram[digit] == 0) continue;
      boundary = digit;
      above = running;
      running += histogram[digit];
    }
    mass -= above;
    int32_t left = 0;
    for (int32_t i = 0; i < undecided; ++i) {
      undecided_[left] = undecided_[i];
      left += digit_of(undecided_[i]) == boundary ? 1 : 0;
    }
    undecided = left;
  }

  const float floor = values_[undecided_[0]];
  int32_t kept = 0;
  for (int32_t i = 0; i < candidates_; ++i) {
    tokens_[kept] = tokens_[i];
    values_[kept] = values_[i];
    kept += values_[i] >= floor ? 1 : 0;
  }
  candidates_ = kept;
}

int32_t RowSampler::draw(const SamplingRow& row, const float* logits, float largest) {
  // An extreme penalty can overflow a logit, which then outweighs everything.
  if (row.temperature == 0 || largest == INFINITY) {
    select_candidates(logits, largest, 0);
    return tokens_[0];
  }
  select_candidates(logits, std::max(largest - kHopeless * row.temperature, -FLT_MAX), row.top_k);
  if (row.top_p < 1) {
    keep_heaviest(row.top_p * kernels_.exponentiate(values_, candidates_, largest, row.temperature, masses_));
  }

  const double least = std::log(std::min<double>(row.min_p, 1));
  const uint64_t key = draw_key(row);
  int32_t winner = -1;
  float winning_score = -INFINITY;
  for (int32_t i = 0; i < candidates_; ++i) {
    const float scaled = (values_[i] - largest) / row.temperature;
    if (scaled + noise_bound(key, tokens_[i]) < winning_score || scaled < least) continue;
    const float score = scaled + gumbel_noise(key, tokens_[i]);
    if (score <= winning_score) continue;
    winner = tokens_[i];
    winning_score = score;
  }
  return winner;
}

ScoredToken RowSampler::sample(const SamplingRow& row, const SamplerSlot& slot, const RowContext& context,
                               const float* logits, std::vector<ScoredToken>& top) {
  constexpr ScoredToken kNothing = {.token = -1};
  const float largest = kernels_.largest(logits, vocabulary_);
  if (!std::isfinite(largest)) return kNothing;

  int32_t chosen = row.scored_token;
  if (chosen < 0 && row.changes_logits()) {
    std::copy_n(logits, vocabulary_, adjusted_);
    slot.adjust(row, context, {adjusted_, static_cast<size_t>(vocabulary_)});
    const float adjusted_largest = kernels_.largest(adjusted_, vocabulary_);
    if (adjusted_largest > -INFINITY) chosen = draw(row, adjusted_, adjusted_largest);
  } else if (chosen < 0) {
    chosen = draw(row, logits, largest);
  }
  if (chosen < 0) return kNothing;
  if (row.top_logprobs < 0 && row.scored_token < 0) return {.token = chosen};

  const double normaliser = std::log(kernels_.exponentiate(logits, vocabulary_, largest, 1, masses_));
  const auto scored = [&](int32_t token) {
    return ScoredToken{token, static_cast<float>(double{logits[token]} - largest - normaliser)};
  };
  if (row.top_logprobs > 0) {
    select_candidates(logits, -INFINITY, row.top_logprobs);
    const int32_t count = std::min(candidates_, row.top_logprobs);
    std::partial_sort(tokens_, tokens_ + count, tokens_ + candidates_, [&](int32_t left, int32_t right) {
      return logits[left] != logits[right] ? logits[left] > logits[right] : left < right;
    });
    for (int32_t rank = 0; rank < count; ++rank) top.push_back(scored(tokens_[rank]));
  }
  return scored(chosen);
}

}  // namespace katydid
