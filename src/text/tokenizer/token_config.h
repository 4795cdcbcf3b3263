#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "text/tokenizer/added_tokens.h"
#include "text/tokenizer/tokenizer_file.h"

namespace katydid {

// The added and special tokens that a folder's files declare between them, combined as transformers does.
// Like transformers, it disregards add_bos_token and add_eos_token, since tokenizer.json's post-processor
// decides that, and clean_up_tokenization_spaces, which is not for BPE.
class TokenConfig {
 public:
  TokenConfig(const std::filesystem::path& folder, const TokenizerFile& file);

  const std::vector<AddedToken>& added_tokens() const { return added_; }
  std::optional<int32_t> find(std::string_view content) const;

  std::optional<int32_t> bos_id() const { return bos_id_; }
  std::optional<int32_t> eos_id() const { return eos_id_; }

  // Whether special tokens spelled out in a text are left as text.
  bool splits_special_tokens() const { return splits_special_tokens_; }

 private:
  void add(AddedToken token);
  std::optional<int32_t> add_special(const Setting& token);

  const Vocabulary& vocabulary_;
  std::vector<AddedToken> added_;
  std::map<std::string, size_t, std::less<>> index_of_;
  int32_t next_id_;
  std::optional<int32_t> bos_id_;
  std::optional<int32_t> eos_id_;
  bool splits_special_tokens_ = false;
};

}  // namespace katydid
