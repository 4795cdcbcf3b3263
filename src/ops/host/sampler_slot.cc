#include "ops/host/sampler_slot.h"

#include <algorithm>

#include "base/error.h"
#include "ops/sampling_math.h"

namespace katydid {

void SamplerSlot::set_up(const SamplerSetup& setup) {
  if (!setup.extends) {
    edits_ = setup.edits;
    records_.clear();
    if (!setup.penalised) return;
    for (const int32_t token : setup.prompt_tokens) records_[token] |= kSeenInPrompt;
  }
  for (const int32_t token : setup.output_tokens) ++records_[token];
}

void SamplerSlot::adjust(const SamplingRow& row, const RowContext& context, std::span<float> logits) const {
  if (row.penalised()) {
    const std::span<const int32_t> drafts = context.drafts;
    const auto penalise = [&](int32_t token, uint32_t record) {
      const auto drafted = static_cast<uint32_t>(std::ranges::count(drafts, token));
      logits[token] = penalised_logit(logits[token], record + drafted, row);
    };
    for (const auto& [token, record] : records_) penalise(token, record);
    for (auto draft = drafts.begin(); draft != drafts.end(); ++draft) {
      if (!records_.contains(*draft) && std::find(drafts.begin(), draft, *draft) == draft)
        penalise(*draft, 0);
    }
  }
  if (row.edit_count > 0) {
    KATYDID_CHECK(row.edit_count == std::ssize(edits_));
    for (const LogitEdit& edit : edits_) logits[edit.token] = edited_logit(logits[edit.token], edit, row);
  }
  if (row.mask < 0) return;
  for (int32_t token = 0; token < std::ssize(logits); ++token) {
    if (!mask_allows(context.mask, token)) logits[token] = -INFINITY;
  }
}

void SamplerSlot::remember(const SamplingRow& row, int32_t token) {
  last_token_ = token < 0 ? 0 : token;
  if (token >= 0 && row.penalised()) ++records_[token];
}

}  // namespace katydid
