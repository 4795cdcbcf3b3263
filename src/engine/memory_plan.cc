#include "engine/memory_plan.h"

#include <algorithm>
#include <bit>

#include "base/error.h"
#include "engine/cache_shares.h"
#include "engine/ranks/layout.h"
#include "engine/speculation/settings.h"

namespace katydid {
namespace {

constexpr size_t kMebibyte = size_t{1} << 20;
constexpr size_t kGibibyte = size_t{1} << 30;

struct DeviceDefaults {
  int32_t page_size;
  int32_t least_page_size;  // smaller pages would miss a GPU's fast kernels, and their tables take gigabytes
  int32_t prefill_tokens;
  int32_t row_multiple;
  int32_t slots;
  int32_t logit_rows;  // at least, so that prompts are scored at a fair pace
  size_t spare_bytes;  // left for the driver and the allocator's rounding, or for the rest of the process
};
// On a GPU the tokens and the slots are the most that any model gets; more would gain no throughput.
constexpr DeviceDefaults kGpuDefaults{64, 8, 8192, 256, 2048, 256, 512 * kMebibyte};
constexpr DeviceDefaults kCpuDefaults{16, 1, 256, 1, 64, 64, 64 * kMebibyte};
constexpr int32_t kEncoderPageSize = 16;  // its prompts are short

// Running replies wait for a whole step, so a costly model gets smaller ones. Below the least, reading the
// weights would take too large a part of each.
constexpr double kGpuStepSeconds = 0.125;
constexpr int32_t kLeastGpuStepTokens = 2048;
// Slots are of use only as far as the cache can hold a short request for each.
constexpr int32_t kTokensPerSlot = 256;
constexpr int32_t kLeastGpuSlots = 64;
// Each takes rows as long as the vocabulary, and together they may take one part in this many of the room.
constexpr int32_t kRoomPerSlotMemory = 16;
// Of a GPU's memory, left to whatever else uses it unless the options say otherwise.
constexpr double kCourtesyShare = 0.01;

// A CPU's memory is shared with everything else on the machine, and the prefix cache fills whatever it is
// given. So it gets one full context, within these bounds and half of what is free.
constexpr size_t kLeastCpuCacheBytes = 128 * kMebibyte;
constexpr size_t kMostCpuCacheBytes = 4 * kGibibyte;

// The host keeps books on every cached token, and a tiny model on a large GPU would have billions.
constexpr int64_t kMostCacheTokens = int64_t{1} << 26;
// A cache that the memory limits to less than this is of no use.
constexpr int64_t kLeastCacheTokens = 256;
constexpr int32_t kLeastDefaultPrefillTokens = 64;

size_t remainder(size_t whole, size_t part) { return whole > part ? whole - part : 0; }

template <typename Integer>
void check_range(const char* flag, std::optional<Integer> value, int64_t least, int64_t most) {
  if (value && (*value < least || *value > most)) {
    fail("{} must be from {} to {}, but is {}", flag, least, most, *value);
  }
}

// What an explicit --mem-fraction-static leaves for the cache.
size_t cache_share(const EngineOptions& options, const MemorySituation& situation) {
  if (!options.mem_fraction) return SIZE_MAX;
  return remainder(static_cast<size_t>(*options.mem_fraction * static_cast<double>(situation.total_bytes)),
                   situation.weight_bytes);
}

DeviceDefaults gpu_defaults(const EngineOptions& options, const MemorySituation& situation, size_t room,
                            size_t token_bytes, int32_t groups) {
  DeviceDefaults defaults = kGpuDefaults;
  if (situation.token_seconds > 0) {
    const double tokens = std::clamp<double>(kGpuStepSeconds / situation.token_seconds, kLeastGpuStepTokens,
                                             defaults.prefill_tokens);
    defaults.prefill_tokens = static_cast<int32_t>(std::bit_floor(static_cast<uint32_t>(tokens)));
  }
  const int64_t cache_tokens = options.max_total_tokens.value_or(
      static_cast<int64_t>(std::min(room, cache_share(options, situation)) / token_bytes));
  // Decoding leaves at least half of a step to prompts.
  const int32_t most = std::min(defaults.slots, defaults.prefill_tokens / 2);
  defaults.slots = static_cast<int32_t>(std::clamp<int64_t>(
      groups * cache_tokens / kTokensPerSlot / kLeastGpuSlots * kLeastGpuSlots, kLeastGpuSlots, most));
  return defaults;
}

// All but the sizes of a step.
Capacity outline_capacity(const EngineOptions& options, const ModelFacts& facts,
                          const DeviceDefaults& defaults) {
  return {.context = choose_context_length(options, facts),
          .page_size = std::max(
              defaults.least_page_size,
              options.page_size.value_or(facts.bidirectional ? kEncoderPageSize : defaults.page_size)),
          .vocabulary = facts.vocabulary,
          .attention_shapes = facts.attention_shapes,
          .latent_shape = facts.latent_shape,
          .delivered_size = facts.pooled_size,
          .delta_shape = facts.delta_shape,
          .draft_tokens = choose_draft_tokens(options),
          .programs = facts.draft ? kDraftProgram + 1 : 1,
          .reduced_size = facts.placement.layout.ranks > 1 ? facts.hidden : 0,
          .attention_groups = facts.placement.layout.attention_groups,
          .attention_group = facts.placement.attention_group(),
          .adapter_slots = facts.adapter_slots};
}

// Sizes the steps. Limits that were left open shrink until their memory leaves most of `room` to the cache.
MemoryPlan plan_steps(const EngineOptions& options, const ModelFacts& facts, const MemorySituation& situation,
                      const Capacity& outline, DeviceDefaults defaults, size_t room) {
  MemoryPlan plan{
      .capacity = outline, .row_multiple = defaults.row_multiple, .weight_bytes = situation.weight_bytes};
  // Returns the memory that such steps take.
  const auto resize = [&](int32_t slots, int32_t divisor) {
    Capacity& capacity = plan.capacity;
    plan.prefill_tokens = options.chunked_prefill_size.value_or(defaults.prefill_tokens / divisor);
    if (facts.bidirectional) plan.prefill_tokens = std::max(plan.prefill_tokens, capacity.context);
    capacity.slots = options.max_running_requests.value_or(std::max(slots / divisor, 1));
    // Beyond so many rows, drafts cost as much as the steps that they save.
    const int32_t verified =
        capacity.draft_tokens == 0
            ? 0
            : std::min(capacity.slots * (1 + capacity.draft_tokens), 2 * defaults.logit_rows / divisor);
    capacity.tokens = std::max({plan.prefill_tokens, capacity.slots, verified});
    capacity.logit_rows =
        std::clamp(std::max(defaults.logit_rows / divisor, verified), capacity.slots, capacity.tokens);
    plan.activation_bytes = situation.activation_bytes(capacity);
    plan.scratch_bytes = situation.scratch_bytes(capacity);
    return plan.activation_bytes + plan.scratch_bytes;
  };

  if (defaults.slots > kLeastGpuSlots) {
    const size_t most_bytes = resize(kLeastGpuSlots, 1) + room / kRoomPerSlotMemory;
    while (defaults.slots > kLeastGpuSlots && resize(defaults.slots, 1) > most_bytes) {
      defaults.slots = std::max(defaults.slots / 2, kLeastGpuSlots);
    }
  }
  int32_t divisor = 1;
  while (resize(defaults.slots, divisor) > room / 4 &&
         defaults.prefill_tokens / divisor > kLeastDefaultPrefillTokens) {
    divisor *= 2;
  }
  return plan;
}

// The size of a cache that the options leave open, before it is cut to what fits.
int64_t wanted_cache_tokens(const EngineOptions& options, const Capacity& capacity, size_t token_bytes,
                            bool on_gpu, size_t free_bytes) {
  const int64_t context = round_up(int64_t{capacity.context}, capacity.page_size);
  const auto tokens_in = [&](size_t bytes) { return static_cast<int64_t>(bytes / token_bytes); };
  // Enough for every slot at full length, and as much again for prefixes.
  const int64_t ample =
      std::min(kMostCacheTokens, 2 * context * std::max(capacity.slots, kCpuDefaults.slots));
  if (on_gpu || options.mem_fraction) return ample;
  const int64_t most = std::max(kLeastCacheTokens, tokens_in(std::min(kMostCpuCacheBytes, free_bytes / 2)));
  const int64_t modest = std::min({ample, most, std::max(context, tokens_in(kLeastCpuCacheBytes))});
  return options.context_length ? std::max(modest, context) : modest;
}

}  // namespace

void check_options(const EngineOptions& options) {
  if (options.model.empty()) fail("no model was given: name a Hugging Face repository or a folder");
  check_range("--threads", options.threads, 1, 4096);
  check_range("--context-length", options.context_length, 1, kMostCacheTokens);
  check_range("--max-total-tokens", options.max_total_tokens, 1, kMostCacheTokens);
  check_range("--max-running-requests", options.max_running_requests, 1, 1 << 15);
  check_range("--chunked-prefill-size", options.chunked_prefill_size, 1, 1 << 20);
  check_range("--cuda-graph-max-bs", options.max_graph_batch, 0, 1 << 15);
  check_range("--max-mamba-cache-size", options.recurrent_states, 2, 1 << 20);
  if (options.window_cache_ratio && !(*options.window_cache_ratio > 0 && *options.window_cache_ratio <= 1)) {
    fail("--swa-full-tokens-ratio must be above 0 and at most 1, but is {}", *options.window_cache_ratio);
  }
  check_speculation(options);
  check_layout(options);
  check_range("--page-size", options.page_size, 1, 4096);
  if (options.page_size && !std::has_single_bit(static_cast<uint32_t>(*options.page_size))) {
    fail("--page-size must be a power of two, but is {}", *options.page_size);
  }
  if (options.mem_fraction && !(*options.mem_fraction > 0 && *options.mem_fraction <= 1)) {
    fail("--mem-fraction-static must be above 0 and at most 1, but is {}", *options.mem_fraction);
  }
  if (!(options.stall_seconds > 0))
    fail("--watchdog-timeout must be above 0, but is {}", options.stall_seconds);
  if (options.skip_tokenizer && !(options.chat_template.empty() && options.tokenizer_path.empty())) {
    fail("--skip-tokenizer-init cannot be combined with --chat-template or --tokenizer-path");
  }
}

int32_t choose_context_length(const EngineOptions& options, const ModelFacts& facts) {
  const int32_t length = options.context_length.value_or(std::min(
      facts.default_context.value_or(facts.context_limit), facts.pooling.max_length.value_or(INT32_MAX)));
  if (length > facts.context_limit) {
    fail("--context-length is {}, but the model was made for at most {} tokens{}", length,
         facts.context_limit,
         facts.context_is_fixed ? ""
                                : "; to go beyond that, set rope_scaling or max_position_embeddings with "
                                  "--json-model-override-args");
  }
  return length;
}

MemoryPlan plan_memory(const EngineOptions& options, const ModelFacts& facts,
                       const MemorySituation& situation) {
  DeviceDefaults defaults = situation.on_gpu ? kGpuDefaults : kCpuDefaults;
  const size_t room = remainder(situation.usable_bytes, situation.weight_bytes + defaults.spare_bytes);
  if (room == 0) {
    fail(
        "too little memory: the weights need {} with {} to spare, and only {} is free on the {}; free some, "
        "or choose another --device or a smaller --model-path",
        formatted_bytes(situation.weight_bytes), formatted_bytes(defaults.spare_bytes),
        formatted_bytes(situation.usable_bytes), situation.on_gpu ? "GPU" : "CPU");
  }
  Capacity outline = outline_capacity(options, facts, defaults);
  const size_t left_by_fraction = cache_share(options, situation);
  CacheShares shares(options, facts, outline, situation.on_gpu);
  // Steps take up to a quarter of the room.
  shares.favour_context(std::min({room / 4 * 3, left_by_fraction,
                                  situation.on_gpu || options.mem_fraction ? SIZE_MAX : kMostCpuCacheBytes}),
                        outline.context);
  outline.window_pages = shares.has_window_pages();
  const size_t token_bytes = shares.token_bytes();
  // The slots are of all attention groups, and the cache is of each.
  const int32_t groups = outline.attention_groups;
  if (situation.on_gpu) defaults = gpu_defaults(options, situation, room, token_bytes, groups);
  defaults.slots = static_cast<int32_t>(std::min<int64_t>(
      defaults.slots, int64_t{groups} * shares.most_slots(std::min(room, left_by_fraction))));
  MemoryPlan plan = plan_steps(options, facts, situation, outline, defaults, room);
  const int32_t page_size = plan.capacity.page_size;
  const size_t step_bytes = plan.activation_bytes + plan.scratch_bytes;

  const auto total_bytes = static_cast<double>(situation.total_bytes);
  size_t left_by_steps = remainder(room, step_bytes);
  if (situation.on_gpu && !options.mem_fraction && !options.max_total_tokens) {
    left_by_steps -= std::min(static_cast<size_t>(kCourtesyShare * total_bytes), left_by_steps / 2);
  }
  const size_t left = std::min(left_by_fraction, left_by_steps);
  const int32_t states = shares.states(left, divide_up(plan.capacity.slots, groups));
  plan.state_bytes = states * shares.state_bytes();
  if (states > 0 && plan.state_bytes >= left) {
    fail(
        "too little memory: {} recurrent states (--max-mamba-cache-size) need {}, and {} is left for the "
        "cache",
        states, formatted_bytes(plan.state_bytes), formatted_bytes(left));
  }
  const int64_t fitting_pages = shares.fitting_pages(left - plan.state_bytes, plan.prefill_tokens);

  const int64_t least = std::min<int64_t>(
      {kLeastCacheTokens, plan.capacity.context, options.max_total_tokens.value_or(kLeastCacheTokens)});
  if (fitting_pages * page_size < least) {
    if (options.mem_fraction && left_by_fraction < left_by_steps) {
      fail(
          "too little memory: --mem-fraction-static {} allows {} of {}, and the weights' {} leave too little "
          "of that for a KV cache; raise it",
          *options.mem_fraction, formatted_bytes(static_cast<size_t>(*options.mem_fraction * total_bytes)),
          formatted_bytes(situation.total_bytes), formatted_bytes(situation.weight_bytes));
    }
    fail(
        "too little memory: the weights leave {}, and steps need {}, which leaves too little for a KV cache; "
        "lower --chunked-prefill-size ({}) or --max-running-requests ({})",
        formatted_bytes(room), formatted_bytes(step_bytes), plan.prefill_tokens, plan.capacity.slots);
  }

  const auto lay_out = [&](int64_t pages) {
    plan.cache = shares.layout(static_cast<int32_t>(pages), states, plan.prefill_tokens);
    plan.cache_bytes = shares.bytes(plan.cache);
  };
  if (options.max_total_tokens) {
    lay_out(divide_up(*options.max_total_tokens, page_size));
    if (plan.cache.pages > fitting_pages) {
      fail("too little memory: --max-total-tokens {} needs {}, and there is room for {} tokens{}",
           *options.max_total_tokens, formatted_bytes(plan.cache_bytes), fitting_pages * page_size,
           left_by_fraction < left_by_steps ? " under --mem-fraction-static" : "");
    }
  } else {
    // An encoder keeps nothing beyond the two steps that may be in flight.
    const int64_t wanted =
        facts.bidirectional
            ? 2 * (plan.capacity.tokens + int64_t{plan.capacity.slots} * page_size)
            : wanted_cache_tokens(options, plan.capacity, token_bytes, situation.on_gpu, left_by_steps);
    lay_out(std::min(fitting_pages, divide_up(wanted, page_size)));
  }
  return plan;
}

std::string MemoryPlan::summary() const {
  const std::string windows =
      cache.window_pages > 0
          ? formatted(", {} for sliding windows", int64_t{cache.window_pages} * cache.page_size)
          : "";
  const std::string states =
      cache.states > 0 ? formatted(", {} recurrent states {}", cache.states, formatted_bytes(state_bytes))
                       : "";
  return formatted("weights {}, KV cache {} ({} tokens in pages of {}{}){}, activations {}, scratch {}",
                   formatted_bytes(weight_bytes), formatted_bytes(cache_bytes), cache_tokens(),
                   capacity.page_size, windows, states, formatted_bytes(activation_bytes),
                   formatted_bytes(scratch_bytes));
}

}  // namespace katydid
