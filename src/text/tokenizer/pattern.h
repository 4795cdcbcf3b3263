#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "text/tokenizer/setting.h"

struct pcre2_real_code_8;

namespace katydid {

// Something to search valid UTF-8 for: a fixed string or a regular expression.
class Pattern {
 public:
  // Reads {"String": ...} or {"Regex": ...}.
  explicit Pattern(const Setting& setting);

  static Pattern literal(std::string text);

  // `expression` is in the dialect of Oniguruma, as in tokenizer.json.
  static Pattern regex(std::string_view expression);

  // Visits the matches from left to right. They do not overlap, and may be empty.
  void for_each_match(std::string_view text,
                      const std::function<void(size_t begin, size_t end)>& visit) const;

  bool occurs_in(std::string_view text) const;

  std::string replace(std::string_view text, std::string_view replacement) const;

 private:
  Pattern() = default;

  std::string literal_;
  std::shared_ptr<const pcre2_real_code_8> code_;
};

}  // namespace katydid
