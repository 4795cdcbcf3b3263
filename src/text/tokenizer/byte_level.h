#pragma once

#include <string>
#include <string_view>

namespace katydid {

// Byte-level vocabularies write each of the 256 bytes as one visible character.
void append_byte_level(std::string& spelling, std::string_view bytes);

// The inverse. A spelling with any other character, as an added token may have, stands for itself.
std::string from_byte_level(std::string_view spelling);

}  // namespace katydid
