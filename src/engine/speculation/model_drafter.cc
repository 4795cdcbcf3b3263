#include "engine/speculation/model_drafter.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <utility>

namespace katydid {
namespace {

// What is assumed of a sequence at first, and again once it has gone without drafts for long enough to be
// worth another try.
constexpr float kUsualChance = 0.75F;
constexpr float kUsualWeight = 3;
constexpr float kMemoryPerToken = 0.98F;

// How one sequence's drafts have fared.
struct Record {
  SequenceId id = 0;
  DraftCounts counted;
  int32_t length = 0;  // when last looked at
  float hits = 0;
  float tries = 0;  // the drafts that were reached
};

class ModelDrafter final : public Drafter {
 public:
  ModelDrafter(const DraftFacts& facts, const Capacity& capacity, StepRunner& runner)
      : facts_(facts),
        rows_(capacity),
        page_size_(capacity.page_size),
        runner_(runner),
        records_(capacity.slots) {}

  void estimate(const Sequence& sequence, std::span<float> chances) override {
    Record& record = records_[sequence.slot()];
    if (record.id != sequence.id()) record = {.id = sequence.id()};
    const DraftCounts& counts = sequence.draft_counts();
    const auto hits = static_cast<float>(counts.accepted - record.counted.accepted);
    const auto misses = static_cast<float>(counts.rejections - record.counted.rejections);
    const float memory = std::pow(kMemoryPerToken, static_cast<float>(sequence.length() - record.length));
    record = {sequence.id(), counts, sequence.length(), record.hits * memory + hits,
              record.tries * memory + hits + misses};
    std::ranges::fill(chances, (record.hits + kUsualWeight * kUsualChance) / (record.tries + kUsualWeight));
  }

  void propose(std::span<Proposal> proposals) override {
    // Only the host can tell which token a draw from a smaller vocabulary stands for.
    const size_t ahead = facts_.tokens.empty() ? 1 : 0;
    std::deque<std::vector<Proposal*>> in_flight;
    const auto collect_all_but = [&](size_t left) {
      for (; in_flight.size() > left; in_flight.pop_front()) read(runner_.collect(), in_flight.front());
    };
    for (int32_t round = 0;; ++round) {
      std::vector<Proposal*> members;
      for (Proposal& proposal : proposals) {
        if (round < proposal.wanted) members.push_back(&proposal);
      }
      if (members.empty()) break;
      batch_ = {.program = kDraftProgram};
      for (const Proposal* proposal : members) add_round(*proposal, round);
      runner_.launch(batch_);
      in_flight.push_back(std::move(members));
      collect_all_but(ahead);
    }
    collect_all_but(0);
  }

  void accompany(Batch& batch, std::span<Sequence* const> sequences) override {
    if (facts_.carried_size == 0) return;
    for (size_t index = 0; index < sequences.size(); ++index) {
      const Sequence& sequence = *sequences[index];
      const BatchSequence& part = batch.sequences[index];
      const int32_t end = part.past_tokens + part.new_tokens;
      for (int32_t position = part.past_tokens; position < end; ++position) {
        const auto row = static_cast<int32_t>(batch.gathered_rows.size());
        batch.gathered_rows.push_back(position > part.past_tokens ? row - 1 : source_of(sequence, position));
        const bool may_be_last = position + 1 + part.tentative_tokens >= end;
        batch.scattered_rows.push_back(may_be_last || ends_page(position) ? kept_row(sequence, position)
                                                                          : -1);
      }
    }
  }

 private:
  bool ends_page(int32_t position) const { return (position + 1) % page_size_ == 0; }

  // Where the model's hidden state at a position waits for the next step.
  int32_t kept_row(const Sequence& sequence, int32_t position) const {
    return ends_page(position)
               ? rows_.of_page(sequence.table().pages[position / page_size_], sequence.group())
               : rows_.of_slot(sequence.slot(), position);
  }

  int32_t source_of(const Sequence& sequence, int32_t position) const {
    return position == 0 ? -1 : rows_.first_kept() + kept_row(sequence, position - 1);
  }

  void add_round(const Proposal& proposal, int32_t round) {
    const Sequence& sequence = *proposal.sequence;
    const int32_t position = sequence.computed() + round;
    const bool mapped = !facts_.tokens.empty();
    sequence.add_tables(position, 1, page_size_, batch_);
    batch_.tokens.push_back(round == 0 ? sequence.tokens().back()
                            : mapped   ? proposal.tokens.back()
                                       : last_token_of(sequence.slot()));
    // With the model's own noise, it draws the same token about as often as the two distributions allow. That
    // noise goes by the token's id, so a network with other ids does best to take its likeliest.
    const SamplingRow& sampling = sequence.job().sampling;
    batch_.sampling.push_back({.seed = sequence.seed(),
                               .token_row = static_cast<int32_t>(batch_.sampling.size()),
                               .slot = sequence.slot(),
                               .position = position + 1,
                               .temperature = mapped ? 0 : sampling.temperature,
                               .top_k = mapped ? 0 : sampling.top_k,
                               .top_p = sampling.top_p,
                               .min_p = sampling.min_p});
    if (facts_.carried_size == 0) return;
    const int32_t own = rows_.of_draft(sequence.slot());
    batch_.gathered_rows.push_back(round == 0 ? source_of(sequence, position) : rows_.first_kept() + own);
    batch_.scattered_rows.push_back(own);
  }

  void read(const StepResult& result, std::span<Proposal* const> members) const {
    for (size_t row = 0; row < members.size(); ++row) {
      const int32_t drawn = std::max(result.chosen[row].token, 0);  // a failed draw is just a poor guess
      members[row]->tokens.push_back(facts_.tokens.empty() ? drawn : facts_.tokens[drawn]);
    }
  }

  const DraftFacts& facts_;
  HiddenRows rows_;
  int32_t page_size_;
  StepRunner& runner_;
  std::vector<Record> records_;  // by slot
  Batch batch_;
};

}  // namespace

std::unique_ptr<Drafter> make_model_drafter(const DraftFacts& facts, const Capacity& capacity,
                                            StepRunner& runner) {
  return std::make_unique<ModelDrafter>(facts, capacity, runner);
}

}  // namespace katydid
