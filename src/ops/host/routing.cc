#include "ops/host/routing.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <span>

namespace katydid {
namespace {

float sigmoid(float logit) { return 1 / (1 + std::exp(-logit)); }

void score_experts(RouterScore kind, std::span<const float> logits, float* scores) {
  if (kind == RouterScore::kSigmoid) {
    std::ranges::transform(logits, scores, sigmoid);
    return;
  }
  const float largest = std::ranges::max(logits);
  double total = 0;
  for (size_t i = 0; i < logits.size(); ++i) total += scores[i] = std::exp(logits[i] - largest);
  for (size_t i = 0; i < logits.size(); ++i) scores[i] = static_cast<float>(scores[i] / total);
}

// Moves the `count` candidates of most merit to the front, best first.
void rank(std::span<int32_t> candidates, int32_t count, const float* merits) {
  std::partial_sort(
      candidates.begin(), candidates.begin() + count, candidates.end(),
      [&](int32_t a, int32_t b) { return merits[a] != merits[b] ? merits[a] > merits[b] : a < b; });
}

// NaN comes first, so that it reaches the output and is reported.
float ordered(float merit) { return std::isnan(merit) ? INFINITY : merit; }

}  // namespace

void route_token(const MixtureOfExperts& op, int32_t row, ExpertChoice* choices) {
  const Routing& routing = op.routing;
  const int32_t experts = op.router_logits.columns;
  std::array<float, kMaxExperts> scores;
  std::array<float, kMaxExperts> merits;
  score_experts(routing.score, std::span(op.router_logits.as<float>() + int64_t{row} * experts, experts),
                scores.data());
  for (int32_t i = 0; i < experts; ++i) {
    merits[i] = ordered(scores[i] + (routing.selection_bias != nullptr ? routing.selection_bias[i] : 0));
  }

  const int64_t group_size = experts / routing.groups;
  std::array<float, kMaxExpertGroups> group_merits;
  std::array<int32_t, kMaxExpertGroups> groups;
  for (int32_t group = 0; group < routing.groups; ++group) {
    float best = -INFINITY;
    float second = -INFINITY;
    for (const float merit : std::span(merits).subspan(group * group_size, group_size)) {
      second = std::max(second, std::min(best, merit));
      best = std::max(best, merit);
    }
    group_merits[group] = routing.score == RouterScore::kSigmoid && group_size > 1 ? best + second : best;
    groups[group] = group;
  }
  rank(std::span(groups).first(routing.groups), routing.kept_groups, group_merits.data());

  std::array<int32_t, kMaxExperts> candidates;
  for (int32_t i = 0; i < routing.kept_groups; ++i) {
    std::iota(candidates.begin() + i * group_size, candidates.begin() + (i + 1) * group_size,
              static_cast<int32_t>(groups[i] * group_size));
  }
  rank(std::span(candidates).first(routing.kept_groups * group_size), routing.experts_per_token,
       merits.data());

  double total = 1e-20;  // sigmoids can all be zero
  for (int32_t i = 0; i < routing.experts_per_token; ++i) total += scores[candidates[i]];
  const double factor = routing.normalize ? routing.scale / total : routing.scale;
  for (int32_t i = 0; i < routing.experts_per_token; ++i) {
    choices[i] = {candidates[i], static_cast<float>(scores[candidates[i]] * factor)};
  }
}

float shared_weight(const MixtureOfExperts& op, int32_t row) {
  return op.shared_gate.present() ? sigmoid(op.shared_gate.as<float>()[row]) : 1;
}

}  // namespace katydid
