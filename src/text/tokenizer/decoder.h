#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "text/tokenizer/vocabulary.h"

namespace katydid {

class Setting;

// Tokens to text, one at a time. tokenizer.json's decoder steps are worked out at load into the bytes of each
// token, so what remains is to assemble characters and to strip the start of the text.
//
// It departs from the `tokenizers` library in one case. Where a run of byte-fallback tokens is not valid
// UTF-8, that library replaces the whole run, and so could stream none of it; here only the bad bytes go.
class TokenDecoder {
 public:
  // Of one text.
  struct State {
    bool started = false;
    size_t stripped = 0;
    std::string unfinished;  // the first bytes of a character
  };

  // Both lists are indexed by id. An empty spelling marks an unused id.
  TokenDecoder(const Setting& setting, std::span<const std::string_view> spellings,
               std::vector<bool> special);

  // Each appends valid UTF-8 to `text`.
  void push(int32_t id, bool skip_special_tokens, State& state, std::string& text) const;
  void finish(State& state, std::string& text) const;

  int32_t size() const { return static_cast<int32_t>(used_.size()); }
  bool is_special(int32_t id) const { return is_used(id) && special_[id]; }
  std::string_view bytes(int32_t id) const { return is_used(id) ? bytes_[id] : ""; }

 private:
  bool is_used(int32_t id) const { return id >= 0 && id < size() && used_[id]; }
  void emit(std::string_view character, State& state, std::string& text) const;
  void emit_invalid(size_t byte_count, State& state, std::string& text) const;

  std::vector<bool> used_;
  std::vector<bool> special_;
  StringList bytes_;
  StringList opening_bytes_;  // of a token that opens the text; left empty if that makes no difference
  bool byte_fallback_ = false;
  std::string strip_character_;
  size_t strip_count_ = 0;
};

}  // namespace katydid
