#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "text/tokenizer/setting.h"

namespace katydid {

// A stretch of normalized text.
struct TextPiece {
  std::string_view text;
  bool at_start;  // of the whole input

  TextPiece slice(size_t begin, size_t end) const {
    return {text.substr(begin, end - begin), at_start && begin == 0};
  }
};

// The settings that the Metaspace pre-tokenizer and decoder share.
struct Metaspace {
  enum class Prepend : uint8_t { kAlways, kFirst, kNever };

  explicit Metaspace(const Setting& step);

  std::string marker;
  Prepend prepend = Prepend::kAlways;
};

// Cuts text into words, which no token spans.
class PreTokenizer {
 public:
  using Sink = std::function<void(TextPiece)>;
  using Step = std::function<void(TextPiece, const Sink&)>;

  explicit PreTokenizer(const Setting& setting);

  // Gives `sink` each word in order, none empty. A word's text lasts only for that call.
  void split(TextPiece piece, const Sink& sink) const;

 private:
  void split_from(size_t step, TextPiece piece, const Sink& sink) const;

  std::vector<Step> steps_;
};

}  // namespace katydid
