#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "engine/sequence.h"
#include "ops/batch.h"

namespace katydid {

struct Proposal {
  Sequence* sequence = nullptr;
  int32_t wanted = 0;           // its tables have room for this many tokens beyond its last
  std::vector<int32_t> tokens;  // no more than that
};

// Guesses how running sequences go on. A wrong guess costs time, and changes no reply.
class Drafter {
 public:
  virtual ~Drafter() = default;

  // For each token that it would propose after the known ones, the chance that the model draws it, given that
  // it drew those before.
  virtual void estimate(const Sequence& sequence, std::span<float> chances) = 0;
  // For sequences just estimated, which have only their last token left to compute. No step is in flight, so
  // it may use the device, and with it the tokens that those sequences' slots remember.
  virtual void propose(std::span<Proposal> proposals) = 0;
  // Adds what it needs to a step of the model, whose sequences these are.
  virtual void accompany(Batch& /*batch*/, std::span<Sequence* const> /*sequences*/) {}
};

}  // namespace katydid
