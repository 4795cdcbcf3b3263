#include "text/tokenizer/word_piece.h"

#include <algorithm>

#include "text/unicode.h"

namespace katydid {

WordPiece::WordPiece(const Setting& model, const Vocabulary& vocabulary)
    : vocabulary_(vocabulary),
      prefix_(model["continuing_subword_prefix"].text()),
      most_characters_(model["max_input_chars_per_word"].count()) {
  const std::optional<int32_t> unknown = vocabulary.find(model["unk_token"].text());
  if (!unknown) model["unk_token"].refuse("is not in the vocabulary");
  unknown_id_ = *unknown;
  for (const std::string_view token : vocabulary.spellings())
    longest_token_ = std::max(longest_token_, token.size());
}

void WordPiece::encode(std::string_view word, std::vector<int32_t>& ids) const {
  if (std::ssize(word) - std::ranges::count_if(word, unicode::is_continuation) > most_characters_) {
    return ids.push_back(unknown_id_);
  }
  const size_t first = ids.size();
  std::string piece;
  for (size_t begin = 0; begin < word.size();) {
    piece.assign(begin == 0 ? "" : prefix_);
    const size_t marked = piece.size();
    piece.append(word.substr(begin, longest_token_));
    // Tokens are valid UTF-8, so a piece that ends inside a character finds none.
    std::optional<int32_t> id = vocabulary_.find(piece);
    while (!id && piece.size() > marked + 1) {
      piece.pop_back();
      id = vocabulary_.find(piece);
    }
    if (!id || piece.size() == marked) {
      ids.resize(first);
      return ids.push_back(unknown_id_);
    }
    ids.push_back(*id);
    begin += piece.size() - marked;
  }
}

}  // namespace katydid
