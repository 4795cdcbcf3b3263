#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

namespace katydid {

// Ends a stream of text at a stop string, holding back only a tail that may begin one. The stop that is
// complete first wins, and the longest of those that end together, so the result does not depend on how the
// stream is cut into pieces. Valid UTF-8 in gives valid UTF-8 out.
class StopMatcher {
 public:
  // Empty stops are ignored. With `keep_stop` the text ends after the stop instead of before it, and nothing
  // is held back.
  explicit StopMatcher(std::vector<std::string> stops, bool keep_stop = false);

  // The text that is now safe to send. Nothing more comes once a stop has matched. While `may_stop` is
  // false, as it is below min_tokens, a stop that ends within `piece` is ordinary text.
  std::string push(std::string_view piece, bool may_stop = true);

  // Releases the held tail, for a stream that ends without a match.
  std::string finish();

  bool stopped() const { return matched_ < stops_.size(); }

  // The stop that matched. Only when stopped().
  const std::string& matched_stop() const { return stops_[matched_].text; }

 private:
  // Knuth-Morris-Pratt, so that a byte costs the same however long the stop is.
  struct Stop {
    std::string text;
    std::vector<size_t> fallback;  // [i]: the longest proper prefix of text that ends text[0..i]
    size_t progress = 0;           // how much of text the stream now ends with
  };

  std::vector<Stop> stops_;
  bool keep_stop_;
  size_t matched_ = std::string::npos;
  std::string held_;
};

}  // namespace katydid
