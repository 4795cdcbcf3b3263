#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "text/tokenizer/setting.h"
#include "text/tokenizer/vocabulary.h"

namespace katydid {

// Cuts one word into the longest tokens that match, from the left. A word that cannot be cut is unknown.
class WordPiece {
 public:
  // Keeps a reference to the vocabulary.
  WordPiece(const Setting& model, const Vocabulary& vocabulary);

  void encode(std::string_view word, std::vector<int32_t>& ids) const;

 private:
  const Vocabulary& vocabulary_;
  std::string prefix_;  // of the tokens that continue a word
  int32_t most_characters_;
  int32_t unknown_id_ = 0;
  size_t longest_token_ = 0;  // in bytes
};

}  // namespace katydid
