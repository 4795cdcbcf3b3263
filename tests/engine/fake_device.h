#pragma once

#include <algorithm>
#include <functional>
#include <span>
#include <vector>

#include "base/error.h"
#include "base/random.h"
#include "engine/scheduler.h"
#include "ops/batch_check.h"

namespace katydid::testing {

// A device whose "keys and values" for a token are a hash of all the tokens up to it. It throws when a
// sequence reads anything but an unbroken chain, and its answers depend on everything that a real device's
// would.
class FakeDevice {
 public:
  static constexpr int32_t kVocabulary = 50;
  // Drawing after this token gives logits that are not finite.
  static constexpr int32_t kPoison = kVocabulary - 1;

  static uint64_t chain(uint64_t hash, int32_t token) { return random_bits(hash, token); }
  static uint64_t chain(uint64_t hash, std::span<const int32_t> tokens) {
    for (const int32_t token : tokens) hash = chain(hash, token);
    return hash;
  }
  static float logprob(uint64_t context, int32_t token) { return random_signed(context, token); }
  // `penalties` is the chain that the sampler has been told of, or 0; `bias` is the slot's first, or 0.
  static int32_t draw(uint64_t context, uint64_t seed, int32_t position, uint64_t penalties, float bias) {
    const uint64_t key = context + seed + 3 * penalties + static_cast<uint64_t>(bias);
    return static_cast<int32_t>(random_bits(key, position) % kPoison);
  }

  // The first token from the drawn one on that the mask allows, or -1.
  static int32_t within(const uint32_t* mask, int32_t drawn) {
    for (int32_t offset = 0; offset < kPoison; ++offset) {
      if (mask_allows(mask, (drawn + offset) % kPoison)) return (drawn + offset) % kPoison;
    }
    return -1;
  }

  explicit FakeDevice(const SchedulerOptions& options)
      : capacity_(options.capacity),
        places_(static_cast<size_t>(options.pages) * capacity_.page_size),
        slots_(capacity_.slots) {}

  // Calls `supply_masks` between the forward pass and the sampling of a batch that has masks.
  StepResult run(const Batch& batch, const std::function<std::vector<uint32_t>()>& supply_masks) {
    check_batch(batch, capacity_);
    check_no_page_is_shared_while_written(batch);
    for (const SamplerSetup& setup : batch.sampler_setups) {
      slots_[setup.slot].penalties = chain(chain(0, setup.prompt_tokens), setup.output_tokens);
      slots_[setup.slot].bias = setup.edits.empty() ? 0 : setup.edits.front().bias;
    }
    std::vector<Place> rows;
    for (const BatchSequence& sequence : batch.sequences) attend(batch, sequence, rows);
    if (batch.masks > 0) masks_ = supply_masks();
    StepResult result;
    for (const SamplingRow& row : batch.sampling) result.chosen.push_back(sample(row, rows[row.token_row]));
    result.top.resize(result.chosen.size());
    return result;
  }

 private:
  struct Place {
    int32_t token = 0;
    int32_t position = 0;
    uint64_t hash = 0;
  };
  struct Slot {
    int32_t last_token = 0;
    uint64_t penalties = 0;
    float bias = 0;
  };

  void check_no_page_is_shared_while_written(const Batch& batch) const {
    std::vector<int32_t> users(places_.size() / capacity_.page_size);
    for (const int32_t page : batch.pages) ++users.at(page);
    for (const BatchSequence& sequence : batch.sequences) {
      const int32_t end = divide_up(sequence.past_tokens + sequence.new_tokens, capacity_.page_size);
      for (int32_t index = sequence.past_tokens / capacity_.page_size; index < end; ++index) {
        KATYDID_CHECK(users[batch.pages[sequence.first_page + index]] == 1);
      }
    }
  }

  void attend(const Batch& batch, const BatchSequence& sequence, std::vector<Place>& rows) {
    const int32_t page_size = capacity_.page_size;
    uint64_t hash = 0;
    for (int32_t position = 0; position < sequence.past_tokens + sequence.new_tokens; ++position) {
      const int32_t page = batch.pages[sequence.first_page + position / page_size];
      Place& place = places_[page * page_size + position % page_size];
      if (position >= sequence.past_tokens) {
        int32_t token = batch.tokens[rows.size()];
        if (token < 0) token = slots_[slot_named_by(token)].last_token;
        place = rows.emplace_back(Place{token, position, chain(hash, token)});
      }
      hash = chain(hash, place.token);
      KATYDID_CHECK(place.hash == hash);
    }
  }

  ScoredToken sample(const SamplingRow& row, const Place& input) {
    KATYDID_CHECK(row.position == input.position + 1);
    if (row.scored_token >= 0) return {row.scored_token, logprob(input.hash, row.scored_token)};
    Slot& slot = slots_[row.slot];
    if (input.token == kPoison) {
      slot.last_token = 0;
      return {-1, 0};
    }
    slot.last_token = draw(input.hash, row.seed, row.position, row.penalised() ? slot.penalties : 0,
                           row.edit_count > 0 ? slot.bias : 0);
    if (row.mask >= 0) {
      const int32_t token =
          within(&masks_.at(size_t{1} * row.mask * mask_words(kVocabulary)), slot.last_token);
      slot.last_token = std::max(token, 0);
      if (token < 0) return {-1, 0};
    }
    if (row.penalised()) slot.penalties = chain(slot.penalties, slot.last_token);
    return {slot.last_token, logprob(input.hash, slot.last_token)};
  }

  Capacity capacity_;
  std::vector<Place> places_;
  std::vector<Slot> slots_;
  std::vector<uint32_t> masks_;
};

}  // namespace katydid::testing
