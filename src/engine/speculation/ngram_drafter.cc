#include "engine/speculation/ngram_drafter.h"

#include <algorithm>
#include <array>
#include <bit>
#include <optional>
#include <utility>

#include "base/random.h"

namespace katydid {
namespace {

constexpr int32_t kShortestMatch = 2;
constexpr int32_t kLongestMatch = 32;  // that is told from a longer one
constexpr int32_t kMostCandidates = 16;

// How often a match goes on for another token, by its length: 2, 3, 4 to 7, 8 to 15, 16 to 31, and more.
// These stand for a few observations, which each reply's own soon outweigh.
constexpr std::array kUsualChances{0.2F, 0.35F, 0.55F, 0.8F, 0.9F, 0.95F};
constexpr float kUsualWeight = 6;
constexpr float kMemory = 0.98F;

size_t class_of(int32_t length) {
  const auto known = static_cast<uint32_t>(std::min(length, kLongestMatch));
  return known == kShortestMatch ? 0 : std::bit_width(known) - 1;
}

// Follows one sequence. It checks its guess at every token, proposed or not, and so learns at no cost.
class Echo {
 public:
  explicit Echo(SequenceId id) : id_(id) {}

  SequenceId id() const { return id_; }

  void catch_up(std::span<const int32_t> tokens) {
    if (seen_ == 0) search(tokens);
    while (seen_ < std::ssize(tokens)) {
      if (length_ > 0) check_guess(tokens[source_] == tokens[seen_]);
      if (length_ < kLongestMatch) {
        search(tokens.first(seen_ + 1));
      } else {
        ++seen_;
      }
    }
  }

  // That the guess holds for one more token, once it has for `ahead`.
  float chance(int32_t ahead) const {
    if (length_ == 0) return 0;
    const size_t index = class_of(length_ + ahead);
    return (records_[index].hits + kUsualWeight * kUsualChances[index]) /
           (records_[index].guesses + kUsualWeight);
  }

  // A match that runs into the sequence's end goes round again.
  int32_t guess(std::span<const int32_t> tokens, int32_t ahead) const {
    return tokens[source_ + ahead % (seen_ - source_)];
  }

 private:
  struct Record {
    float hits = 0;
    float guesses = 0;
  };

  void check_guess(bool right) {
    Record& record = records_[class_of(length_)];
    record = {record.hits * kMemory + (right ? 1.F : 0.F), record.guesses * kMemory + 1};
    length_ = right ? length_ + 1 : 0;
    ++source_;
  }

  // The latest position that follows the two tokens before `position`, or others of the same hash.
  int32_t& latest(std::span<const int32_t> tokens, int32_t position) {
    return latest_[random_bits(tokens[position - 2], tokens[position - 1]) & (latest_.size() - 1)];
  }

  void index(std::span<const int32_t> tokens) {
    if (latest_.size() < tokens.size()) {
      latest_.assign(std::bit_ceil(2 * tokens.size()), 0);
      earlier_.assign(kShortestMatch, 0);
    }
    for (auto position = static_cast<int32_t>(earlier_.size()); position < std::ssize(tokens); ++position) {
      earlier_.push_back(std::exchange(latest(tokens, position), position));
    }
  }

  // Keeps the present match unless there is a longer one.
  void search(std::span<const int32_t> tokens) {
    seen_ = static_cast<int32_t>(tokens.size());
    if (seen_ <= kShortestMatch) return;
    index(tokens);
    int32_t candidate = latest(tokens, seen_);
    for (int32_t tried = 0; candidate > 0 && tried < kMostCandidates; ++tried) {
      int32_t length = 0;
      while (length < std::min(candidate, kLongestMatch) &&
             tokens[candidate - 1 - length] == tokens[seen_ - 1 - length]) {
        ++length;
      }
      if (length >= kShortestMatch && length > length_) {
        length_ = length;
        source_ = candidate;
      }
      candidate = earlier_[candidate];
    }
  }

  SequenceId id_;
  int32_t seen_ = 0;
  // The `length_` tokens before `source_` are the same as the last ones seen.
  int32_t source_ = 0;
  int32_t length_ = 0;
  std::vector<int32_t> latest_;   // by hash; 0 is none
  std::vector<int32_t> earlier_;  // by position, the one before it with the same hash
  std::array<Record, kUsualChances.size()> records_;
};

class NgramDrafter final : public Drafter {
 public:
  explicit NgramDrafter(int32_t slots) : echoes_(slots) {}

  void estimate(const Sequence& sequence, std::span<float> chances) override {
    std::optional<Echo>& echo = echoes_[sequence.slot()];
    if (!echo || echo->id() != sequence.id()) echo.emplace(sequence.id());
    echo->catch_up(sequence.tokens());
    for (int32_t ahead = 0; ahead < std::ssize(chances); ++ahead) chances[ahead] = echo->chance(ahead);
  }

  void propose(std::span<Proposal> proposals) override {
    for (auto& [sequence, wanted, tokens] : proposals) {
      for (int32_t ahead = 0; ahead < wanted; ++ahead) {
        tokens.push_back(echoes_[sequence->slot()]->guess(sequence->tokens(), ahead));
      }
    }
  }

 private:
  std::vector<std::optional<Echo>> echoes_;  // by slot
};

}  // namespace

std::unique_ptr<Drafter> make_ngram_drafter(int32_t slots) { return std::make_unique<NgramDrafter>(slots); }

}  // namespace katydid
