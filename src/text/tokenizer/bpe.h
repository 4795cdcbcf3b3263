#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "text/tokenizer/setting.h"
#include "text/tokenizer/vocabulary.h"

namespace katydid {

// Byte-pair encoding: cuts one word into tokens, in time O(n log n).
class Bpe {
 public:
  // Keeps a reference to the vocabulary.
  Bpe(const Setting& model, const Vocabulary& vocabulary, const StringList& merges);

  void encode(std::string_view word, std::vector<int32_t>& ids) const;

 private:
  static constexpr int32_t kNone = -1;
  static constexpr uint64_t kNoPair = UINT64_MAX;

  struct Merge {
    uint64_t pair = kNoPair;
    uint32_t rank = 0;
    int32_t result = kNone;
  };

  size_t slot_for(int32_t left, int32_t right) const;
  void spell(std::string_view word, std::vector<int32_t>& ids) const;
  bool spell_as_bytes(std::string_view character, std::vector<int32_t>& ids) const;
  int32_t unknown_id() const;
  void merge(std::vector<int32_t>& ids, size_t first) const;

  const Vocabulary& vocabulary_;
  bool ignore_merges_;
  bool fuse_unknown_;
  std::optional<std::string> unknown_;
  std::vector<Merge> merges_;              // open addressing by pair
  std::array<int32_t, 256> byte_ids_{};    // for byte fallback
  std::array<int32_t, 384> letter_ids_{};  // by code point; covers the byte-level alphabet
  // Set once a token's own spelling has been seen to merge into it, which spares most words the merging.
  mutable std::vector<std::atomic<bool>> merges_into_itself_;
};

}  // namespace katydid
