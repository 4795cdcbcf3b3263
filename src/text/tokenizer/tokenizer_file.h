#pragma once

#include <filesystem>

#include "text/tokenizer/setting.h"
#include "text/tokenizer/vocabulary.h"

namespace katydid {

// tokenizer.json, with its two huge parts kept out of the JSON tree.
struct TokenizerFile {
  Setting root;  // model.vocab and model.merges are empty in here
  Vocabulary vocabulary;
  StringList merges;  // left, right, left, right, ... by rank
};

TokenizerFile read_tokenizer_file(const std::filesystem::path& folder);

}  // namespace katydid
