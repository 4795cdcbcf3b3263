#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

namespace katydid {

// How far one reply has come in a grammar.
class GrammarState {
 public:
  virtual ~GrammarState() = default;

  // Sets in `mask` the bit of each token whose text may follow `reply`, clears the others, and returns
  // whether the reply may end instead. A call costs as much as its reply differs from the last's. Throws
  // Error if the reply breaks the grammar or is too costly to follow.
  virtual bool allow_next(std::span<const int32_t> reply, std::span<uint32_t> mask) = 0;
};

// A constraint, compiled for one vocabulary. Immutable, so safe on any number of threads.
class Grammar {
 public:
  virtual ~Grammar() = default;

  // The state must not outlive the grammar.
  virtual std::unique_ptr<GrammarState> start() const = 0;
  // The special tokens that the constraint names. It allows no others, and these belong in the reply's text.
  virtual std::span<const int32_t> special_tokens() const = 0;
};

}  // namespace katydid
