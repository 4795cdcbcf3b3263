#include "text/output/markers.h"

#include <algorithm>

namespace katydid {
namespace {

// These bound how much text is read again with each piece, while a marker or a name is unfinished.
constexpr size_t kLongestGap = 64;
constexpr size_t kLongestName = 256;
constexpr size_t kLongestWildcard = kLongestName + kLongestGap;

}  // namespace

std::string_view trim_whitespace(std::string_view text) {
  const size_t first = text.find_first_not_of(kOutputWhitespace);
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(kOutputWhitespace) + 1 - first);
}

bool MarkerReader::take(std::string_view marker) {
  if (waiting_) return false;
  size_t end = position_;
  for (size_t index = 0; index < marker.size(); ++index) {
    const char wanted = marker[index];
    if (wanted == '*') return take_through(end, marker.substr(index + 1));
    if (wanted == '~') {
      const std::string_view gap = text_.substr(end, kLongestGap);
      end += std::min(gap.find_first_not_of(kOutputWhitespace), gap.size());
    }
    if (end == text_.size() && (wanted != '~' || !complete_)) {
      waiting_ = !complete_;
      return false;
    }
    if (wanted != '~' && text_[end++] != wanted) return false;
  }
  position_ = end;
  return true;
}

bool MarkerReader::take_through(size_t start, std::string_view ending) {
  const std::string_view reach = text_.substr(start, kLongestWildcard);
  const bool all_there_is = reach.size() < kLongestWildcard;
  size_t found = reach.find(ending);
  if (ending.empty()) found = all_there_is && complete_ ? reach.size() : std::string_view::npos;
  if (found == std::string_view::npos) {
    waiting_ = all_there_is && !complete_;
    return false;
  }
  position_ = start + found + ending.size();
  return true;
}

bool MarkerReader::take_any(std::span<const std::string_view> markers) {
  return std::any_of(markers.begin(), markers.end(),
                     [this](std::string_view marker) { return take(marker); });
}

bool MarkerReader::sees(std::span<const std::string_view> markers) {
  const size_t start = position_;
  const bool seen = take_any(markers);
  position_ = start;
  return seen;
}

std::string_view MarkerReader::take_name() {
  const std::string_view rest = text_.substr(position_, kLongestName + 1);
  const size_t length = rest.find_first_of(" \t\r\n<>[]{}\"\\`");
  if (length == std::string_view::npos) {
    waiting_ = waiting_ || (!complete_ && rest.size() <= kLongestName);
    return {};
  }
  position_ += length;
  return rest.substr(0, length);
}

std::string_view MarkerReader::take_until(std::span<const std::string_view> markers) {
  const size_t start = position_;
  while (position_ < text_.size() && !sees(markers) && !waiting_) ++position_;
  // What was passed stands, whatever follows it.
  if (position_ > start) waiting_ = false;
  return text_.substr(start, position_ - start);
}

}  // namespace katydid
