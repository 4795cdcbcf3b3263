#pragma once

#include <cstdint>
#include <string>

#include "engine/memory_plan.h"
#include "ops/batch.h"

namespace katydid::bench {

// A step to profile: sequences that decode, and new prompts beside them.
struct StepCase {
  int32_t batch = 0;
  int32_t context = 0;  // the cached tokens of each that decodes
  int32_t prefill_tokens = 0;
  int32_t prompt_tokens = 0;  // in each prompt but perhaps the last

  std::string name() const;
};

// Random tokens on scattered pages from 0 up, each sequence ending in a greedy draw. Sequences go to the
// attention groups in turn. Tokens are among those that the first of `ranks` embeds: by itself it sees zeros
// for the others, which would all choose the same experts. Fails, naming the flag to raise, if the plan has
// no room for it.
Batch make_batch(const StepCase& step, const MemoryPlan& plan, int32_t ranks = 1);

// The sequences whose cache the planned rank keeps.
Batch attended_part(const Batch& batch, const MemoryPlan& plan);

// On the first rank, gives the first `pages` pages of the cache real keys and values, since zeros draw less
// power and NaN routes oddly. Computing them all would take minutes, so most are copies.
void fill_cache(const ModelFacts& facts, const ModelRunner& runner, Backend& backend, const MemoryPlan& plan,
                int32_t pages);

}  // namespace katydid::bench
