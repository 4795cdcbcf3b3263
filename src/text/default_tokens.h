#pragma once

#include <string_view>
#include <vector>

namespace katydid {

struct DefaultToken {
  std::string_view role;  // such as bos_token
  std::string_view content;
};

// The special tokens that transformers' tokenizer classes assume when no file names them. `family` is the
// tokenizer_class, or else the model_type.
inline std::vector<DefaultToken> default_tokens(std::string_view family) {
  constexpr std::string_view kEnd = "<|endoftext|>";
  if (family.starts_with("GPT2") || family == "gpt2")
    return {{"bos_token", kEnd}, {"eos_token", kEnd}, {"unk_token", kEnd}};
  if (family.starts_with("Qwen") || family.starts_with("qwen"))
    return {{"eos_token", kEnd}, {"unk_token", kEnd}, {"pad_token", kEnd}};
  if (family.starts_with("LlamaTokenizer"))
    return {{"bos_token", "<s>"}, {"eos_token", "</s>"}, {"unk_token", "<unk>"}};
  if (family.starts_with("RobertaTokenizer") || family == "roberta")
    return {{"bos_token", "<s>"}, {"eos_token", "</s>"}, {"unk_token", "<unk>"}, {"pad_token", "<pad>"}};
  return {};
}

}  // namespace katydid
