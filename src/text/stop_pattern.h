#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

struct pcre2_real_code_8;

namespace katydid {

// A regular expression that ends a reply, and how far its search of that reply has come. Copies share the
// compiled form.
class StopPattern {
 public:
  struct Match {
    size_t begin = 0;
    size_t end = 0;
  };

  // `source` is in PCRE2's dialect. Throws an Error that says what is wrong with it.
  explicit StopPattern(std::string source);

  const std::string& source() const { return source_; }
  // A repeated group is compiled once for each repeat, so a short source can take 64 KiB.
  size_t compiled_bytes() const;

  // The leftmost match in `text`, which is valid UTF-8 and begins with the text of the call before. A match
  // is found once. Takes the work that it does from `credit`, and throws an Error if that runs out.
  std::optional<Match> search(std::string_view text, int64_t& credit);

  // No later match can begin before this.
  size_t earliest_start() const { return from_; }

 private:
  std::string source_;
  std::shared_ptr<const pcre2_real_code_8> code_;
  bool has_back_references_ = false;
  size_t from_ = 0;
  size_t last_match_end_ = std::string::npos;
};

}  // namespace katydid
