#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "text/tokenizer/setting.h"

namespace katydid {

// What tokenizer.json's post-processor puts around the tokens of a single text, and of a pair.
struct PostProcessor {
  PostProcessor(const Setting& setting, int32_t vocabulary_size);

  std::vector<int32_t> before;
  std::vector<int32_t> after;

  struct PairFrame {
    std::vector<int32_t> before;
    std::vector<int32_t> between;
    std::vector<int32_t> after;
    // Tokens have type 1 from so many before the second text on. Unset if all have type 0.
    std::optional<int32_t> second_type_lead;
  };
  // Unset if the file's frame is of another form than that.
  std::optional<PairFrame> pair = PairFrame{.second_type_lead = 0};
};

}  // namespace katydid
