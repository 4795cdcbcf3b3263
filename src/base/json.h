#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

#include "base/json_fwd.h"

namespace katydid {

// Parses JSON text, with or without a byte-order mark. Errors start with `source`, the name of the file or
// flag that the text came from. Nesting deeper than 128 levels is refused, so that recursing over the result
// is safe.
Json parse_json(std::string_view text, std::string_view source);

Json read_json_file(const std::filesystem::path& path);

// Compact JSON text. Bytes that are not valid UTF-8 become U+FFFD.
std::string json_text(const Json& value);

}  // namespace katydid
