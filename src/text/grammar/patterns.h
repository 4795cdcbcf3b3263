#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace katydid {

// The same regular expression, which must be valid UTF-8, in a spelling that xgrammar reads as other engines
// do: in ASCII, with no anchors between its alternatives, and with a dot that matches no line break.
std::string plain_regex(std::string_view regex);

// Takes the first class, escape, count or other character off a plain regular expression.
std::string_view take_piece(std::string_view& plain);

// Adds `unwanted`, spelled as inside a class, to each negated class of a plain regular expression.
std::string narrowed(std::string_view plain, std::string_view unwanted);

// A pattern for strings of one of JSON Schema's formats and of a length between the bounds, or nothing if the
// format is not one of the standard's. It need not match every such string. Throws Error if it cannot be
// made.
std::optional<std::string> format_pattern(std::string_view format, int64_t shortest,
                                          std::optional<int64_t> longest);

}  // namespace katydid
