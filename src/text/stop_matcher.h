#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "text/stop_pattern.h"

namespace katydid {

// Ends a stream of text at a stop string, holding back only a tail that may begin one. The stop that is
// complete first wins, and the longest of those that end together, so the result does not depend on how the
// stream is cut into pieces. Valid UTF-8 in gives valid UTF-8 out.
//
// Patterns are searched for after each piece, in the text up to any stop string. Of the matches that there
// are by then, the one that begins first wins.
class StopMatcher {
 public:
  // Empty stops are ignored. With `keep_stop` the text ends after the stop instead of before it, and nothing
  // is held back.
  explicit StopMatcher(std::vector<std::string> stops, bool keep_stop = false,
                       std::vector<StopPattern> patterns = {});

  // The text that is now safe to send. Nothing more comes once a stop has matched. While `may_stop` is
  // false, as it is below min_tokens, a stop that ends within `piece` is ordinary text. Throws an Error
  // if the patterns need too much work.
  std::string push(std::string_view piece, bool may_stop = true);

  // Releases the held tail, for a stream that ends without a match.
  std::string finish();

  bool stopped() const { return match_.has_value(); }

  // The stop that matched. Only when stopped().
  const std::string& matched_stop() const { return matched_stop_; }

 private:
  // Knuth-Morris-Pratt, so that a byte costs the same however long the stop is.
  struct Stop {
    std::string text;
    std::vector<size_t> fallback;  // [i]: the longest proper prefix of text that ends text[0..i]
    size_t progress = 0;           // how much of text the stream now ends with
  };

  // Adds the piece to the text, as far as the end of the first stop string.
  void match_strings(std::string_view piece, bool may_stop);
  void match_patterns(bool may_stop);
  void consider(StopPattern::Match match, const std::string& stop);
  std::string release_up_to(size_t end);

  std::vector<Stop> stops_;
  std::vector<StopPattern> patterns_;
  bool keep_stop_;
  int64_t credit_;  // the work that the patterns may yet do
  // What is held back. With patterns, which can look behind, the text that has been sent comes before it.
  std::string text_;
  size_t sent_ = 0;
  std::optional<StopPattern::Match> match_;
  std::string matched_stop_;
};

}  // namespace katydid
