#pragma once

#include <cstddef>
#include <span>
#include <string_view>

namespace katydid {

constexpr std::string_view kOutputWhitespace = " \t\r\n";

std::string_view trim_whitespace(std::string_view text);

// Reads through text that may be unfinished. Once an answer hangs on text that has not come, the reader is
// `waiting` and stays so, and everything that it reports should be thrown away.
class MarkerReader {
 public:
  // `complete` says that no more text will come.
  MarkerReader(std::string_view text, bool complete) : text_(text), complete_(complete) {}

  // Steps over a marker if it comes next. In it, ~ is a short run of whitespace or none, and * is a short
  // text of any kind: up to the rest of the marker, which is then literal, or if there is no rest to the very
  // end.
  bool take(std::string_view marker);
  bool take_any(std::span<const std::string_view> markers);
  // Steps over the name of a function. Empty if none comes next.
  std::string_view take_name();
  // Steps up to the next marker, or as far as it is certain that none begins, and returns what it passed.
  std::string_view take_until(std::span<const std::string_view> markers);

  void skip(size_t bytes) { position_ += bytes; }

  // Like `take_any`, without moving.
  bool sees(std::span<const std::string_view> markers);

  bool waiting() const { return waiting_; }
  size_t position() const { return position_; }

 private:
  bool take_through(size_t start, std::string_view ending);

  std::string_view text_;
  bool complete_;
  size_t position_ = 0;
  bool waiting_ = false;
};

}  // namespace katydid
