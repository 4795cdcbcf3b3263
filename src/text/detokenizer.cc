#include "text/detokenizer.h"

#include <utility>

namespace katydid {

Detokenizer::Detokenizer(Tokenizer tokenizer, bool skip_special_tokens, std::span<const int32_t> prompt)
    : tokenizer_(std::move(tokenizer)), skip_special_tokens_(skip_special_tokens) {
  for (const int32_t id : prompt) push(id);
}

std::string Detokenizer::push(int32_t id, bool keep) {
  std::string text;
  tokenizer_.decoder().push(id, skip_special_tokens_ && !keep, state_, text);
  return text;
}

std::string Detokenizer::finish() {
  std::string text;
  tokenizer_.decoder().finish(state_, text);
  return text;
}

}  // namespace katydid
