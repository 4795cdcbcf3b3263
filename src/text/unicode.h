#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace katydid::unicode {

inline constexpr std::string_view kReplacementCharacter = "\xEF\xBF\xBD";

enum class Form : uint8_t { kNfc, kNfd, kNfkc, kNfkd };

// How bytes that may be anything begin.
struct Prefix {
  enum class Kind : uint8_t { kCharacter, kUnfinished, kInvalid };
  Kind kind;
  size_t size;  // of the character, or of the longest part that could have begun one; at least 1
};
Prefix scan_prefix(std::string_view bytes);

// The offset of the first byte that belongs to no character, or npos.
size_t find_invalid(std::string_view bytes);

inline bool is_continuation(char byte) { return (byte & 0xC0) == 0x80; }

// Everything below takes valid UTF-8.

struct Character {
  char32_t code;
  size_t size;
};

inline Character character_at(std::string_view text, size_t offset) {
  const auto lead = static_cast<unsigned char>(text[offset]);
  if (lead < 0x80) return {lead, 1};
  const size_t size = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
  char32_t code = lead & (0x7FU >> size);
  for (size_t index = 1; index < size; ++index) code = code << 6 | (text[offset + index] & 0x3F);
  return {code, size};
}

inline Character character_before(std::string_view text, size_t offset) {
  do {
    --offset;
  } while (is_continuation(text[offset]));
  return character_at(text, offset);
}

void append(std::string& text, char32_t code);

// Sizes in bytes of the White_Space at either end.
size_t leading_space(std::string_view text);
size_t trailing_space(std::string_view text);

std::string normalized(std::string_view text, Form form);

// Character by character, so a final sigma gets no special form.
std::string lowercase(std::string_view text);

}  // namespace katydid::unicode
