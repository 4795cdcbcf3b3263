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
        pages_(options.cache.pages),
        window_(options.cache.window),
        caches_(capacity_.attention_groups,
                {.places = std::vector<Place>(size_t{1} * pages_ * capacity_.page_size),
                 .window_places =
                     std::vector<uint64_t>(size_t{1} * options.cache.window_pages * capacity_.page_size),
                 .states = std::vector<State>(options.cache.states)}),
        slots_(capacity_.slots) {}

  // Calls `supply_masks` between the forward pass and the sampling of a batch that has masks.
  StepResult run(const Batch& batch, const std::function<std::vector<uint32_t>()>& supply_masks) {
    for (int32_t group = 0; group < capacity_.attention_groups; ++group) {
      capacity_.attention_group = group;
      check_batch(batch, capacity_);
    }
    check_no_page_is_shared_while_written(batch, &BatchSequence::first_page);
    if (capacity_.window_pages) check_no_page_is_shared_while_written(batch, &BatchSequence::window_pages);
    for (const SamplerSetup& setup : batch.sampler_setups) {
      if (setup.extends) {
        slots_[setup.slot].penalties = chain(slots_[setup.slot].penalties, setup.output_tokens);
        continue;
      }
      slots_[setup.slot].penalties = chain(chain(0, setup.prompt_tokens), setup.output_tokens);
      slots_[setup.slot].bias = setup.edits.empty() ? 0 : setup.edits.front().bias;
    }
    std::vector<Place> rows;
    for (const BatchSequence& sequence : batch.sequences) {
      attend(batch, sequence, rows);
      if (capacity_.window_pages) attend_in_window(batch, sequence);
      if (capacity_.delta_shape) recur(batch, sequence);
    }
    if (batch.masks > 0) masks_ = supply_masks();
    StepResult result;
    for (const SamplingRow& row : batch.sampling) result.chosen.push_back(sample(row, rows));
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

  // Everything that a recurrent state can stand for: without its tentative tokens, and with each of them.
  using State = std::vector<uint64_t>;

  struct Cache {
    std::vector<Place> places;
    std::vector<uint64_t> window_places;
    std::vector<State> states;
  };

  void check_no_page_is_shared_while_written(const Batch& batch, int32_t BatchSequence::* table) const {
    std::vector users(caches_.size(), std::vector<int32_t>(pages_));
    const auto pages_of = [&](const BatchSequence& sequence) {
      return std::span(batch.pages)
          .subspan(sequence.*table,
                   divide_up(sequence.past_tokens + sequence.new_tokens, capacity_.page_size));
    };
    for (const BatchSequence& sequence : batch.sequences) {
      for (const int32_t page : pages_of(sequence)) {
        if (page != kFreedPage) ++users[sequence.group].at(page);
      }
    }
    for (const BatchSequence& sequence : batch.sequences) {
      for (const int32_t page : pages_of(sequence).subspan(sequence.past_tokens / capacity_.page_size))
        KATYDID_CHECK(users[sequence.group].at(page) == 1);
    }
  }

  size_t place_of(const Batch& batch, int32_t table, int32_t position) const {
    const int32_t page_size = capacity_.page_size;
    return size_t{1} * batch.pages[table + position / page_size] * page_size + position % page_size;
  }

  uint64_t hash_at(const Batch& batch, const BatchSequence& sequence, int32_t position) const {
    return caches_[sequence.group].places[place_of(batch, sequence.first_page, position)].hash;
  }

  // These two must agree with what `attend` has found sound.
  void attend_in_window(const Batch& batch, const BatchSequence& sequence) {
    const int32_t first = std::max(sequence.past_tokens + 1 - window_, 0);
    for (int32_t page = 0; page < first / capacity_.page_size; ++page)
      KATYDID_CHECK(batch.pages[sequence.window_pages + page] == kFreedPage);
    for (int32_t position = first; position < sequence.past_tokens + sequence.new_tokens; ++position) {
      uint64_t& place =
          caches_[sequence.group].window_places.at(place_of(batch, sequence.window_pages, position));
      if (position >= sequence.past_tokens) place = hash_at(batch, sequence, position);
      KATYDID_CHECK(place == hash_at(batch, sequence, position));
    }
  }

  void recur(const Batch& batch, const BatchSequence& sequence) {
    std::vector<State>& states = caches_[sequence.group].states;
    KATYDID_CHECK(sequence.past_tokens == 0 || states.at(sequence.source_state).at(sequence.kept_tokens) ==
                                                   hash_at(batch, sequence, sequence.past_tokens - 1));
    State& target = states.at(sequence.target_state) = {};
    const int32_t end = sequence.past_tokens + sequence.new_tokens;
    for (int32_t position = end - 1 - sequence.tentative_tokens; position < end; ++position)
      target.push_back(hash_at(batch, sequence, position));
  }

  void attend(const Batch& batch, const BatchSequence& sequence, std::vector<Place>& rows) {
    uint64_t hash = 0;
    for (int32_t position = 0; position < sequence.past_tokens + sequence.new_tokens; ++position) {
      Place& place = caches_[sequence.group].places[place_of(batch, sequence.first_page, position)];
      if (position >= sequence.past_tokens) {
        int32_t token = batch.tokens[rows.size()];
        if (token < 0) token = slots_[slot_named_by(token)].last_token;
        place = rows.emplace_back(Place{token, position, chain(hash, token)});
      }
      hash = chain(hash, place.token);
      KATYDID_CHECK(place.hash == hash);
    }
  }

  ScoredToken sample(const SamplingRow& row, std::span<const Place> rows) {
    const Place& input = rows[row.token_row];
    KATYDID_CHECK(row.position == input.position + 1);
    if (row.scored_token >= 0) return {row.scored_token, logprob(input.hash, row.scored_token)};
    Slot copy = slots_[row.slot];
    for (const Place& draft : rows.first(row.token_row + 1).last(row.drafts))
      copy.penalties = chain(copy.penalties, draft.token);
    Slot& slot = row.tentative ? copy : slots_[row.slot];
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
  int32_t pages_;
  int32_t window_;
  std::vector<Cache> caches_;  // by attention group
  std::vector<Slot> slots_;
  std::vector<uint32_t> masks_;
};

}  // namespace katydid::testing
