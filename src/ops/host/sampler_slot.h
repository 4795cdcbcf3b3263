#pragma once

#include <cstdint>
#include <span>
#include <unordered_map>
#include <vector>

#include "ops/batch.h"

namespace katydid {

// What a row's logits depend on that is neither in its SamplingRow nor in its slot.
struct RowContext {
  const uint32_t* mask = nullptr;
  std::span<const int32_t> drafts;
};

// What the sampler remembers about one running request.
class SamplerSlot {
 public:
  void set_up(const SamplerSetup& setup);

  // Applies the row's penalties, then its edits, then its mask.
  void adjust(const SamplingRow& row, const RowContext& context, std::span<float> logits) const;

  // Takes the token that was drawn, or -1 if none could be.
  void remember(const SamplingRow& row, int32_t token);

  int32_t last_token() const { return last_token_; }

 private:
  int32_t last_token_ = 0;
  std::vector<LogitEdit> edits_;
  std::unordered_map<int32_t, uint32_t> records_;  // by token, in the form that penalised_logit takes
};

}  // namespace katydid
