#include "ops/host/sampler_slot.h"

#include "base/error.h"
#include "ops/sampling_math.h"

namespace katydid {

void SamplerSlot::set_up(const SamplerSetup& setup) {
  edits_ = setup.edits;
  records_.clear();
  if (!setup.penalised) return;
  for (const int32_t token : setup.prompt_tokens) records_[token] |= kSeenInPrompt;
  for (const int32_t token : setup.output_tokens) ++records_[token];
}

void SamplerSlot::adjust(const SamplingRow& row, std::span<float> logits) const {
  if (row.penalised()) {
    for (const auto& [token, record] : records_) logits[token] = penalised_logit(logits[token], record, row);
  }
  if (row.edit_count > 0) {
    KATYDID_CHECK(row.edit_count == std::ssize(edits_));
    for (const LogitEdit& edit : edits_) logits[edit.token] = edited_logit(logits[edit.token], edit, row);
  }
  if (row.mask < 0) return;
  for (int32_t token = 0; token < std::ssize(logits); ++token) {
    if (!mask_allows(mask_, token)) logits[token] = -INFINITY;
  }
}

void SamplerSlot::remember(const SamplingRow& row, int32_t token) {
  last_token_ = token < 0 ? 0 : token;
  if (token >= 0 && row.penalised()) ++records_[token];
}

}  // namespace katydid
