#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "engine/speculation/drafter.h"

namespace katydid {

// What drafts cost. As it stands, they are free.
struct DraftCosts {
  // A step takes as long as its own rows and this many more, which stand for reading the weights.
  double fixed_rows = 1e12;
  // As shares of a step without drafts: one round of the drafter, and not launching ahead.
  double round = 0;
  double pause = 0;
};

// Chooses the lengths of drafts that promise the most tokens for a step's time. So they shorten as fewer are
// accepted, and as more sequences share the step.
class DraftPlanner {
 public:
  DraftPlanner(Drafter& drafter, int32_t most_tokens, const DraftCosts& costs)
      : drafter_(drafter), costs_(costs), chances_(most_tokens) {}

  // For the sequences that decode in a step, which has room for this many more rows. Leaves out those that
  // should have no drafts, which may be all.
  std::vector<Proposal> plan(std::span<Sequence* const> decoding, int32_t spare_rows);

 private:
  Drafter& drafter_;
  DraftCosts costs_;
  std::vector<float> chances_;
};

}  // namespace katydid
