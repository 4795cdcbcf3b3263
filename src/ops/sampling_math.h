#pragma once

#include <cmath>
#include <cstdint>

#include "base/random.h"
#include "ops/batch.h"

// The per-token arithmetic of Sample, shared by all backends so that a seed means the same on each.

namespace katydid {

// A slot's record of one token: this bit says that it is in the prompt, and the others count it in the
// output.
inline constexpr uint32_t kSeenInPrompt = 1U << 31;

KATYDID_SHARED inline float penalised_logit(float logit, uint32_t record, const SamplingRow& row) {
  if (record == 0) return logit;
  logit = logit > 0 ? logit / row.repetition_penalty : logit * row.repetition_penalty;
  const uint32_t count = record & ~kSeenInPrompt;
  return count == 0 ? logit
                    : logit - (static_cast<float>(count) * row.frequency_penalty + row.presence_penalty);
}

KATYDID_SHARED inline float edited_logit(float logit, const LogitEdit& edit, const SamplingRow& row) {
  return row.position < edit.banned_before ? -INFINITY : logit + edit.bias;
}

// The key of one draw. The seed is scrambled first so that neighbouring seeds share no stream.
KATYDID_SHARED inline uint64_t draw_key(const SamplingRow& row) {
  return random_bits(random_bits(row.seed, 0), static_cast<uint64_t>(row.position));
}

// No noise exceeds this, so a token that trails the best so far by more needs no draw.
inline constexpr float kMaxGumbelNoise = 23.0F;

// In (0, 1). Winners come from the low end, where a float is at its finest.
KATYDID_SHARED inline float uniform_draw(uint64_t key, int32_t token) {
  const auto bits = static_cast<uint32_t>(random_bits(key, static_cast<uint64_t>(token)) >> 32);
  return fminf((static_cast<float>(bits) + 0.5F) * 0x1p-32F, 1.0F - 0x1p-24F);
}

// Adding this to each scaled logit and taking the largest draws from their softmax, with no sum or sort. It
// never exceeds -log(uniform_draw).
KATYDID_SHARED inline float gumbel_noise(uint64_t key, int32_t token) {
  return -logf(-log1pf(-uniform_draw(key, token)));
}

}  // namespace katydid
