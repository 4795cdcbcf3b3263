#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

// Where a sequence goes when there are several caches: one for each replica, or for each attention group.

namespace katydid {

struct Destination {
  int64_t cached_tokens = 0;  // of this sequence
  int64_t sequences = 0;      // that are there already
  int64_t prompt_tokens = 0;  // of theirs, which would be computed first
  int64_t kept_tokens = 0;    // in its cache, running or idle
  bool full = false;          // the sequence would have to wait for a slot or for pages
};

// Their indices, best first. A cached prefix is worth some imbalance, and the more the longer it is.
std::vector<int32_t> order_of_preference(std::span<const Destination> destinations);

// Guesses what another thread's cache holds, from the prompts that were sent to it.
class PrefixGuess {
 public:
  PrefixGuess(int64_t cache_tokens, int32_t page_size);

  // One for each whole block of a prompt, which stands for all of the prompt so far.
  std::vector<uint64_t> keys_of(std::string_view space, std::span<const int32_t> prompt) const;
  int64_t cached_tokens(std::span<const uint64_t> keys) const;
  void note(std::span<const uint64_t> keys);
  void clear() { clock_ += capacity_; }

 private:
  struct Entry {
    uint64_t key = 0;
    int64_t noted_at = 0;
  };

  bool holds(uint64_t key) const;

  size_t block_tokens_;
  int64_t capacity_;            // in blocks
  int64_t clock_ = 0;           // counts new blocks, each of which pushes the oldest out
  std::vector<Entry> entries_;  // a key has one place, and takes it from any other
};

}  // namespace katydid
