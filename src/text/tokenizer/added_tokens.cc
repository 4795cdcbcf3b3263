#include "text/tokenizer/added_tokens.h"

#include <algorithm>

#include "text/tokenizer/pattern.h"
#include "text/unicode.h"

namespace katydid {
namespace {

bool touches_word(std::string_view text, size_t begin, size_t end) {
  static const Pattern word_character = Pattern::regex(R"([\w\u200C\u200D])");
  const size_t before = begin > 0 ? unicode::character_before(text, begin).size : 0;
  const size_t after = end < text.size() ? unicode::character_at(text, end).size : 0;
  return word_character.occurs_in(text.substr(begin - before, before)) ||
         word_character.occurs_in(text.substr(end, after));
}

}  // namespace

AddedToken::AddedToken(const Setting& setting, bool always_special)
    : content(setting.is_text() ? setting.text() : setting["content"].text()),
      spelling(content),
      special(always_special) {
  if (setting.is_text()) return;
  special = special || setting["special"].flag(false);
  normalized = setting["normalized"].flag(!special);
  single_word = setting["single_word"].flag(false);
  strips_left = setting["lstrip"].flag(false);
  strips_right = setting["rstrip"].flag(false);
}

void AddedTokenFinder::add(const AddedToken& token, bool as_text) {
  if (token.spelling.empty()) return;
  size_t node = 0;
  for (const char byte : token.spelling) {
    node = trie_[node].children.try_emplace(byte, trie_.size()).first->second;
    if (node == trie_.size()) trie_.emplace_back();
  }
  if (trie_[node].entry >= 0) return;
  trie_[node].entry = static_cast<int>(entries_.size());
  entries_.push_back({token, as_text});
  first_bytes_[static_cast<unsigned char>(token.spelling.front())] = true;
}

const AddedTokenFinder::Entry* AddedTokenFinder::longest_prefix(std::string_view text) const {
  const Entry* found = nullptr;
  const Node* node = trie_.data();
  for (const char byte : text) {
    const auto child = node->children.find(byte);
    if (child == node->children.end()) break;
    node = &trie_[child->second];
    if (node->entry >= 0) found = &entries_[node->entry];
  }
  return found;
}

void AddedTokenFinder::split(TextPiece piece, std::vector<int32_t>& ids,
                             const PreTokenizer::Sink& between) const {
  const std::string_view text = piece.text;
  size_t done = 0;
  size_t space_end = 0;  // remembered, or a run of white-space tokens that strip would take quadratic time
  for (size_t offset = 0; offset < text.size();) {
    const bool may_match = first_bytes_[static_cast<unsigned char>(text[offset])];
    const Entry* entry = may_match ? longest_prefix(text.substr(offset)) : nullptr;
    if (entry == nullptr) {
      ++offset;
      continue;
    }
    const AddedToken& token = entry->token;
    size_t begin = offset;
    size_t end = offset += token.spelling.size();
    if (entry->as_text || (token.single_word && touches_word(text, begin, end))) continue;
    if (token.strips_left) {
      begin = std::max(begin, done);
      begin -= unicode::trailing_space(text.substr(done, begin - done));
    }
    if (token.strips_right) {
      if (space_end < end) space_end = end + unicode::leading_space(text.substr(end));
      end = space_end;
    }
    if (done < begin) between(piece.slice(done, begin));
    if (begin < end) ids.push_back(token.id);
    done = end;
  }
  if (done < text.size()) between(piece.slice(done, text.size()));
}

}  // namespace katydid
