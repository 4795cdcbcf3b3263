#pragma once

#include <functional>
#include <string>
#include <vector>

#include "text/tokenizer/setting.h"

namespace katydid {

// Rewrites text before it is split.
class Normalizer {
 public:
  struct Text {
    std::string text;
    bool at_start;  // whether it still begins with what the whole input began with
  };

  explicit Normalizer(const Setting& setting);

  void apply(Text& text) const;

 private:
  std::vector<std::function<void(Text&)>> steps_;
};

}  // namespace katydid
