#include "engine/speculation/draft_planner.h"

#include <algorithm>

namespace katydid {
namespace {

// Beyond this even drafts that are all right gain next to nothing, so the drafter is not asked.
constexpr double kHopelessCost = 0.9;

// Shortens the longest until they fit, and returns the longest left.
int32_t fit(std::vector<Proposal>& proposals, int32_t rows) {
  int32_t total = 0;
  int32_t longest = 0;
  for (const Proposal& proposal : proposals) {
    total += proposal.wanted;
    longest = std::max(longest, proposal.wanted);
  }
  while (total > rows) {
    for (auto last = proposals.rbegin(); last != proposals.rend() && total > rows; ++last) {
      if (last->wanted < longest) continue;
      --last->wanted;
      --total;
    }
    if (total > rows) --longest;
  }
  std::erase_if(proposals, [](const Proposal& proposal) { return proposal.wanted == 0; });
  return longest;
}

}  // namespace

std::vector<Proposal> DraftPlanner::plan(std::span<Sequence* const> decoding, int32_t spare_rows) {
  const auto count = static_cast<double>(decoding.size());
  const double row_cost = 1 / (costs_.fixed_rows + count);
  // Each sequence chooses as if all the others did the same.
  const double draft_cost = count * row_cost + costs_.round;
  if (spare_rows <= 0 || draft_cost >= kHopelessCost) return {};

  std::vector<Proposal> proposals;
  double gain = 0;
  double rows = 0;
  for (Sequence* sequence : decoding) {
    const int32_t most = std::min(static_cast<int32_t>(chances_.size()), sequence->room_for_drafts());
    if (most <= 0) continue;
    drafter_.estimate(*sequence, std::span(chances_).first(most));
    int32_t wanted = 0;
    double tokens = 1;
    for (double reached = 1; wanted < most; ++wanted) {
      reached *= chances_[wanted];
      if (reached * (1 + wanted * draft_cost) <= tokens * draft_cost) break;
      tokens += reached;
    }
    if (wanted == 0) continue;
    proposals.push_back({sequence, wanted});
    gain += (tokens - 1) / count;
    rows += wanted;
  }
  // The rounds and the pause delay every sequence, however few gain.
  const int32_t rounds = fit(proposals, spare_rows);
  if (gain <= rows * row_cost + rounds * costs_.round + costs_.pause) proposals.clear();
  return proposals;
}

}  // namespace katydid
