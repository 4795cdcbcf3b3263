#include "backends/cuda/hopper/latent_plan.h"

#include <algorithm>
#include <span>

namespace katydid::cuda::hopper {
namespace {

// Fills one lane after another up to `budget`, calling place(lane, token, first block, end block). Returns
// the lanes that this takes, or stops at some number above `most_lanes`.
template <typename Place>
int32_t deal(std::span<const LatentWork> tokens, int64_t budget, int32_t most_lanes, Place place) {
  int32_t lane = 0;
  int64_t left = budget;
  for (const LatentWork& token : tokens) {
    const int32_t blocks = divide_up(token.end_key, kBlockKeys);
    for (int32_t first = 0; first < blocks;) {
      const bool whole = first == 0 && kStartCost + blocks <= left;
      left -= kStartCost + (whole ? 0 : kMergeCost);
      const auto taken = static_cast<int32_t>(std::clamp<int64_t>(left, 0, blocks - first));
      if (taken > 0) place(lane, token, first, first + taken);
      first += taken;
      left -= taken;
      if (first == blocks) break;
      if (++lane == most_lanes) return lane + 1;
      left = budget;
    }
  }
  return lane + 1;
}

int64_t least_budget(std::span<const LatentWork> tokens, int32_t lanes) {
  int64_t total = 0;
  for (const LatentWork& token : tokens) total += kStartCost + divide_up(token.end_key, kBlockKeys);
  // A lane loses no more than the cost of a split at either end, so this is a short search.
  int64_t budget = divide_up(total, lanes);
  while (deal(tokens, budget, lanes, [](auto&&... /*placed*/) {}) > lanes) ++budget;
  return budget;
}

}  // namespace

void LatentPlanner::plan(const Batch& batch, int32_t top_k, int32_t lanes) {
  work_.clear();
  for (const BatchSequence& sequence : batch.sequences) {
    for (int32_t token = 0; token < sequence.new_tokens; ++token) {
      const int32_t position = sequence.past_tokens + token;
      work_.push_back({.token_row = static_cast<int32_t>(work_.size()),
                       .position = position,
                       .end_key = top_k > 0 ? std::min(position + 1, top_k) : position + 1,
                       .first_page = sequence.first_page});
    }
  }
  // Neighbouring tokens read much the same keys, so they should run at the same time, while L2 holds them.
  tokens_.clear();
  for (int32_t lane = 0; lane < lanes; ++lane) {
    for (size_t token = lane; token < work_.size(); token += lanes) tokens_.push_back(work_[token]);
  }

  work_.clear();
  lane_starts_.assign(1, 0);
  deal(tokens_, least_budget(tokens_, lanes), lanes,
       [&](int32_t lane, LatentWork work, int32_t first, int32_t end) {
         lane_starts_.resize(lane + 1, static_cast<int32_t>(work_.size()));
         work.first_key = first * kBlockKeys;
         work.end_key = std::min(work.end_key, end * kBlockKeys);
         work.split = first == 0 ? 0 : work_.back().split + 1;
         work_.push_back(work);
       });
  lane_starts_.resize(lanes + 1, static_cast<int32_t>(work_.size()));

  int32_t partials = 0;
  for (auto last = work_.rbegin(); last != work_.rend();) {
    const int32_t splits = last->split + 1;
    for (const auto end = last + splits; last != end; ++last) {
      last->splits = splits;
      last->first_partial = partials;
    }
    if (splits > 1) partials += splits;
  }
}

}  // namespace katydid::cuda::hopper
