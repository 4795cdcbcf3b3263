#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "text/tokenizer/decoder.h"
#include "text/tokenizer/tokenizer.h"

namespace katydid {

// Turns one sequence's tokens into text as they arrive, at a constant cost for each. Every piece is valid
// UTF-8, and the pieces join to what Tokenizer::decode gives.
class Detokenizer {
 public:
  // The text continues `prompt`: a leading space that the tokenizer would drop from the start of a text is
  // kept, and a character that the prompt leaves unfinished can be completed.
  Detokenizer(Tokenizer tokenizer, bool skip_special_tokens, std::span<const int32_t> prompt = {});

  // The text that `id` completes, which is empty in the middle of a character.
  // With `keep`, a special token is not skipped.
  std::string push(int32_t id, bool keep = false);

  // Ends the text. A character that was cut short becomes U+FFFD.
  std::string finish();

 private:
  Tokenizer tokenizer_;
  bool skip_special_tokens_;
  TokenDecoder::State state_;
};

}  // namespace katydid
