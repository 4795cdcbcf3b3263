#pragma once

#include <cstdint>
#include <span>
#include <unordered_map>
#include <vector>

#include "ops/batch.h"

namespace katydid {

// What the sampler remembers about one running request.
class SamplerSlot {
 public:
  void set_up(const SamplerSetup& setup);

  // For the slot's next masked row. The words are not copied.
  void set_mask(const uint32_t* mask) { mask_ = mask; }

  // Applies the row's penalties, then its edits, then its mask.
  void adjust(const SamplingRow& row, std::span<float> logits) const;

  // Takes the token that was drawn, or -1 if none could be.
  void remember(const SamplingRow& row, int32_t token);

  int32_t last_token() const { return last_token_; }

 private:
  int32_t last_token_ = 0;
  const uint32_t* mask_ = nullptr;
  std::vector<LogitEdit> edits_;
  std::unordered_map<int32_t, uint32_t> records_;  // by token, in the form that penalised_logit takes
};

}  // namespace katydid
