#pragma once

#include <string>
#include <string_view>

#include "text/tokenizer/setting.h"

namespace katydid {

// Takes and gives valid UTF-8.
class BertNormalizer {
 public:
  explicit BertNormalizer(const Setting& step);

  std::string apply(std::string_view text) const;

 private:
  bool cleans_;
  bool spaces_ideographs_;
  bool lowers_;
  bool strips_accents_;
};

// Whether BERT's pre-tokenizer makes a word of this character alone.
bool is_bert_punctuation(char32_t code);

}  // namespace katydid
