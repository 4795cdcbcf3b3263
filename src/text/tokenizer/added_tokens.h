#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "text/tokenizer/pre_tokenizer.h"
#include "text/tokenizer/setting.h"

namespace katydid {

// A token that is recognised in the text as a whole, ahead of splitting and merging.
struct AddedToken {
  // Reads an object with "content" and flags, or a bare string.
  AddedToken(const Setting& setting, bool always_special);
  AddedToken(std::string text, bool is_special)
      : content(std::move(text)), spelling(content), special(is_special), normalized(!is_special) {}

  std::string content;
  std::string spelling;  // what the text holds: the content, normalized if the token is
  int32_t id = 0;
  bool special;
  bool normalized = false;   // looked for after normalizing, not before
  bool single_word = false;  // not recognised next to a letter or digit
  bool strips_left = false;  // takes the white space on that side with it
  bool strips_right = false;
};

// Finds added tokens: the leftmost, and the longest of those.
class AddedTokenFinder {
 public:
  // With `as_text`, the token is left as ordinary text, and hides those inside it.
  void add(const AddedToken& token, bool as_text);

  // Goes through `piece` in order, appending each token to `ids` and giving `between` the text around them.
  void split(TextPiece piece, std::vector<int32_t>& ids, const PreTokenizer::Sink& between) const;

 private:
  struct Entry {
    AddedToken token;
    bool as_text;
  };
  struct Node {
    std::map<char, size_t> children;
    int entry = -1;
  };

  const Entry* longest_prefix(std::string_view text) const;

  std::vector<Entry> entries_;
  std::vector<Node> trie_ = {Node()};
  std::array<bool, 256> first_bytes_{};
};

}  // namespace katydid
