#pragma once

#include <cstdint>
#include <vector>

#include "text/tokenizer/setting.h"

namespace katydid {

// What tokenizer.json's post-processor puts around the tokens of a single text.
struct PostProcessor {
  PostProcessor(const Setting& setting, int32_t vocabulary_size);

  std::vector<int32_t> before;
  std::vector<int32_t> after;
};

}  // namespace katydid
