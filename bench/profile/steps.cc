#include "bench/profile/steps.h"

#include <algorithm>
#include <numeric>
#include <span>
#include <utility>

#include "base/error.h"
#include "base/random.h"
#include "ops/group_batch.h"

namespace katydid::bench {
namespace {

// Enough that the copies do not dominate, and few enough for a CPU.
constexpr int32_t kComputedTokens = 256;

void add_random_tokens(Batch& batch, int32_t count, int32_t vocabulary) {
  for (int32_t index = 0; index < count; ++index) {
    batch.tokens.push_back(static_cast<int32_t>(random_bits(1, batch.tokens.size()) % vocabulary));
  }
}

void check_room(const char* what, int64_t needed, const char* flag, int64_t limit) {
  if (needed > limit) fail("it needs {} {}, and {} is {}", needed, what, flag, limit);
}

// Gives each of a group's sequences its pages, its own state, and window pages for what it can see.
void add_memory(Batch& batch, int32_t group, const MemoryPlan& plan) {
  const CacheLayout& cache = plan.cache;
  const int32_t page_size = plan.capacity.page_size;
  const auto pages_of = [&](const BatchSequence& sequence) {
    return sequence.group == group ? divide_up(sequence.past_tokens + sequence.new_tokens, page_size) : 0;
  };
  const int64_t start = std::ssize(batch.pages);
  int64_t pages = 0;
  for (BatchSequence& sequence : batch.sequences) {
    if (sequence.group == group) sequence.first_page = static_cast<int32_t>(start + pages);
    pages += pages_of(sequence);
  }
  check_room("tokens of KV cache", pages * page_size, "--max-total-tokens", plan.cache_tokens());
  batch.pages.resize(start + pages);
  const std::span own = std::span(batch.pages).last(pages);
  std::iota(own.begin(), own.end(), 0);
  for (int64_t i = 1; i < pages; ++i) std::swap(own[i], own[random_bits(2, i) % (i + 1)]);

  int32_t states = 0;
  int32_t window_pages = 0;
  for (BatchSequence& sequence : batch.sequences) {
    if (sequence.group != group) continue;
    if (cache.states > 0) sequence.source_state = sequence.target_state = states++;
    if (cache.window_pages == 0) continue;
    sequence.window_pages = static_cast<int32_t>(batch.pages.size());
    const int32_t first = cache.first_visible(sequence.past_tokens);
    for (int32_t page = 0; page < pages_of(sequence); ++page)
      batch.pages.push_back(page < first ? kFreedPage : window_pages++);
  }
  check_room("recurrent states", states, "--max-mamba-cache-size", cache.states);
  check_room("pages for windows", window_pages, "what --swa-full-tokens-ratio gives", cache.window_pages);
}

}  // namespace

std::string StepCase::name() const {
  std::string decodes = formatted("decode {} at context {}", batch, context);
  if (prefill_tokens == 0) return decodes;
  return formatted("{}prefill {}{}", batch > 0 ? decodes + " + " : "", prefill_tokens,
                   prompt_tokens < prefill_tokens ? formatted(" in prompts of {}", prompt_tokens) : "");
}

Batch make_batch(const StepCase& step, const MemoryPlan& plan, int32_t ranks) {
  const Capacity& capacity = plan.capacity;
  // With speculation, a sequence that decodes verifies as many drafts as it can have.
  const int32_t drafts = capacity.draft_tokens;
  check_room("tokens in a step", int64_t{step.batch} * (1 + drafts) + step.prefill_tokens,
             "the limit from --chunked-prefill-size", capacity.tokens);
  Batch batch;
  batch.sequences.assign(step.batch,
                         {.past_tokens = step.context, .new_tokens = 1 + drafts, .tentative_tokens = drafts});
  for (int32_t left = step.prefill_tokens; left > 0; left -= step.prompt_tokens) {
    batch.sequences.push_back({0, std::min(left, step.prompt_tokens)});
  }
  check_room("sequences", std::ssize(batch.sequences), "--max-running-requests", capacity.slots);

  for (BatchSequence& sequence : batch.sequences) {
    const auto slot = static_cast<int32_t>(&sequence - batch.sequences.data());
    const int64_t length = int64_t{sequence.past_tokens} + sequence.new_tokens;
    check_room("tokens in a sequence", length, "--context-length", capacity.context);
    sequence.group = slot % capacity.attention_groups;
    add_random_tokens(batch, sequence.new_tokens, capacity.vocabulary / ranks);
    for (int32_t later = sequence.tentative_tokens; later >= 0; --later) {
      batch.sampling.push_back({.token_row = static_cast<int32_t>(batch.tokens.size()) - 1 - later,
                                .slot = slot,
                                .position = static_cast<int32_t>(length) - later,
                                .tentative = sequence.tentative_tokens > 0});
    }
  }
  check_room("rows of logits", std::ssize(batch.sampling), "the engine's limit", capacity.logit_rows);
  for (int32_t group = 0; group < capacity.attention_groups; ++group) add_memory(batch, group, plan);
  return batch;
}

Batch attended_part(const Batch& batch, const MemoryPlan& plan) {
  GroupBatch group;
  group.take_from(batch, plan.capacity.attention_group, plan.capacity.page_size);
  return std::move(group.batch);
}

void fill_cache(const ModelFacts& facts, const ModelRunner& runner, Backend& backend, const MemoryPlan& plan,
                int32_t pages) {
  const Capacity& capacity = plan.capacity;
  pages = std::min(pages, plan.cache.pages);
  const int32_t window_pages = capacity.window_pages ? std::min(pages, plan.cache.window_pages) : pages;
  const int32_t computed_pages =
      std::clamp(std::min(kComputedTokens, capacity.context) / capacity.page_size, 1, window_pages);
  const int32_t length = std::min(computed_pages * capacity.page_size, capacity.context);
  for (int32_t past = 0; past < length; past += capacity.tokens) {
    Batch batch{.sequences = {{past, std::min(capacity.tokens, length - past)}}};
    add_random_tokens(batch, batch.sequences.front().new_tokens,
                      capacity.vocabulary / facts.placement.layout.ranks);
    if (capacity.window_pages) batch.sequences.front().window_pages = 0;
    batch.pages.resize(computed_pages);
    std::iota(batch.pages.begin(), batch.pages.end(), 0);
    backend.launch(batch, [&](const StepShape& shape) { runner.forward(shape); });
    backend.collect();
  }
  for (size_t state = 0; state < facts.states.size(); ++state) {
    auto* start = static_cast<std::byte*>(runner.state(state));
    const StateKind kind = facts.states[state].kind;
    const bool recurrent = kind == StateKind::kRecurrent;
    const size_t bytes = recurrent ? facts.delta_shape->state_bytes(capacity.draft_tokens)
                                   : facts.states[state].bytes_per_token * capacity.page_size;
    const int32_t count = recurrent                           ? std::min(pages, plan.cache.states)
                          : kind == StateKind::kSlidingWindow ? window_pages
                                                              : pages;
    for (int64_t done = recurrent ? 1 : computed_pages; done < count; done *= 2) {
      // Every backend also takes its own memory as the source.
      backend.upload(start + done * bytes, start, std::min(done, count - done) * bytes);
    }
  }
}

}  // namespace katydid::bench
