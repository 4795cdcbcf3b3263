#include "text/tokenizer/byte_level.h"

#include <array>
#include <cstdint>

#include "text/unicode.h"

namespace katydid {
namespace {

// Visible Latin-1 characters stand for themselves, and the other 68 bytes take the codes from U+0100 on.
struct Alphabet {
  std::array<char16_t, 256> code_of{};
  std::array<int16_t, 256 + 68> byte_of{};

  constexpr Alphabet() {
    byte_of.fill(-1);
    char16_t spare = 256;
    for (char16_t byte = 0; byte < 256; ++byte) {
      const bool visible = (byte > ' ' && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
      code_of[byte] = visible ? byte : spare++;
      byte_of[code_of[byte]] = static_cast<int16_t>(byte);
    }
  }
};

constexpr Alphabet kAlphabet;

}  // namespace

void append_byte_level(std::string& spelling, std::string_view bytes) {
  for (const unsigned char byte : bytes) {
    const char16_t code = kAlphabet.code_of[byte];
    if (code < 0x80) {
      spelling += static_cast<char>(code);
    } else {
      spelling += static_cast<char>(0xC0 | code >> 6);
      spelling += static_cast<char>(0x80 | (code & 0x3F));
    }
  }
}

std::string from_byte_level(std::string_view spelling) {
  std::string bytes;
  for (size_t offset = 0; offset < spelling.size();) {
    const auto [code, size] = unicode::character_at(spelling, offset);
    if (code >= kAlphabet.byte_of.size() || kAlphabet.byte_of[code] < 0) return std::string(spelling);
    bytes += static_cast<char>(kAlphabet.byte_of[code]);
    offset += size;
  }
  return bytes;
}

}  // namespace katydid
