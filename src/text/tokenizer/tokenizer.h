#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace katydid {

class TokenDecoder;

// Text to token ids and back, as a checkpoint's tokenizer.json defines it. Immutable, so safe on any number
// of threads. Copies are cheap and share their tables.
class Tokenizer {
 public:
  // Reads tokenizer.json, and tokenizer_config.json and special_tokens_map.json where they exist. A step
  // that is not implemented is refused by name. The steps are always those in tokenizer.json, with which the
  // model was published, even where transformers would put those of its tokenizer_class in their place.
  explicit Tokenizer(const std::filesystem::path& folder);

  // `add_special_tokens` puts the tokenizer's frame, such as BOS, around the text: true for a plain prompt,
  // false for one that a chat template wrote. Special tokens spelled out in the text are recognised either
  // way. Throws Error if the text is not valid UTF-8.
  std::vector<int32_t> encode(std::string_view text, bool add_special_tokens) const;

  // With special tokens, and with the end of the text cut off to keep all within `limit`.
  std::vector<int32_t> encode_within(std::string_view text, size_t limit) const;

  struct Pair {
    std::vector<int32_t> ids;
    std::optional<int32_t> second_type_from;  // the tokens before this have type 0, and the rest type 1
  };
  // Likewise for two texts, of which the longer is cut first.
  Pair encode_pair(std::string_view first, std::string_view second, size_t limit) const;

  // Always valid UTF-8: bytes that form no character become U+FFFD. Ids outside the vocabulary, which models
  // that pad their embeddings can produce, decode to nothing.
  std::string decode(std::span<const int32_t> ids, bool skip_special_tokens) const;

  // What a token adds in the middle of a text, which may be part of a character. Empty outside the
  // vocabulary.
  std::string_view token_bytes(int32_t id) const;

  // Finds a token as tokenizer.json spells it, such as "<|im_end|>" or "Ġthe".
  std::optional<int32_t> find_token(std::string_view spelling) const;

  bool is_special(int32_t id) const;

  // One more than the largest id, added tokens included.
  int32_t vocabulary_size() const;

  std::optional<int32_t> bos_id() const;
  std::optional<int32_t> eos_id() const;

  // For Detokenizer.
  const TokenDecoder& decoder() const;

 private:
  struct Pipeline;
  std::shared_ptr<const Pipeline> pipeline_;
};

}  // namespace katydid
