#include "bench/profile/steps.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/error.h"
#include "base/random.h"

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

}  // namespace

std::string StepCase::name() const {
  std::string decodes = formatted("decode {} at context {}", batch, context);
  if (prefill_tokens == 0) return decodes;
  return formatted("{}prefill {}{}", batch > 0 ? decodes + " + " : "", prefill_tokens,
                   prompt_tokens < prefill_tokens ? formatted(" in prompts of {}", prompt_tokens) : "");
}

Batch make_batch(const StepCase& step, const MemoryPlan& plan) {
  const Capacity& capacity = plan.capacity;
  check_room("tokens in a step", int64_t{step.batch} + step.prefill_tokens, "--chunked-prefill-size",
             capacity.tokens);
  Batch batch;
  batch.sequences.assign(step.batch, {step.context, 1});
  for (int32_t left = step.prefill_tokens; left > 0; left -= step.prompt_tokens) {
    batch.sequences.push_back({0, std::min(left, step.prompt_tokens)});
  }
  check_room("sequences", std::ssize(batch.sequences), "--max-running-requests", capacity.slots);

  int64_t pages = 0;
  for (BatchSequence& sequence : batch.sequences) {
    const int64_t length = int64_t{sequence.past_tokens} + sequence.new_tokens;
    check_room("tokens in a sequence", length, "--context-length", capacity.context);
    sequence.first_page = static_cast<int32_t>(pages);
    pages += divide_up(length, capacity.page_size);
    add_random_tokens(batch, sequence.new_tokens, capacity.vocabulary);
    batch.sampling.push_back({.token_row = static_cast<int32_t>(batch.tokens.size()) - 1,
                              .slot = static_cast<int32_t>(batch.sampling.size()),
                              .position = static_cast<int32_t>(length)});
  }
  check_room("tokens of KV cache", pages * capacity.page_size, "--max-total-tokens", plan.cache_tokens());
  batch.pages.resize(pages);
  std::iota(batch.pages.begin(), batch.pages.end(), 0);
  for (int64_t i = 1; i < pages; ++i) std::swap(batch.pages[i], batch.pages[random_bits(2, i) % (i + 1)]);
  return batch;
}

void fill_cache(const ModelFacts& facts, const ModelRunner& runner, Backend& backend, const MemoryPlan& plan,
                int32_t pages) {
  const Capacity& capacity = plan.capacity;
  const int32_t computed_pages =
      std::clamp(std::min(kComputedTokens, capacity.context) / capacity.page_size, 1, pages);
  const int32_t length = std::min(computed_pages * capacity.page_size, capacity.context);
  for (int32_t past = 0; past < length; past += capacity.tokens) {
    Batch batch{.sequences = {{past, std::min(capacity.tokens, length - past)}}};
    add_random_tokens(batch, batch.sequences.front().new_tokens, capacity.vocabulary);
    batch.pages.resize(computed_pages);
    std::iota(batch.pages.begin(), batch.pages.end(), 0);
    backend.launch(batch, [&](const StepShape& shape) { runner.forward(shape); });
    backend.collect();
  }
  for (size_t state = 0; state < facts.states.size(); ++state) {
    auto* start = static_cast<std::byte*>(runner.state(state));
    const size_t page_bytes = facts.states[state].bytes_per_token * capacity.page_size;
    for (int64_t done = computed_pages; done < pages; done *= 2) {
      // Every backend also takes its own memory as the source.
      backend.upload(start + done * page_bytes, start, std::min(done, pages - done) * page_bytes);
    }
  }
}

}  // namespace katydid::bench
