#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

// What Python's str does, on UTF-8. Counts and positions are in code points unless they say bytes.
namespace katydid::jinja {

// Reads the code point at byte `offset` and moves past it. A stray byte reads as U+FFFD.
char32_t next_code_point(std::string_view text, size_t& offset);
void append_code_point(std::string& text, char32_t code_point);
std::u32string code_points(std::string_view text);
size_t count_code_points(std::string_view text);
// The byte at which code point `position` starts, or the size of the text.
size_t byte_offset(std::string_view text, size_t position);

bool is_space(char32_t code_point);
bool is_letter(char32_t code_point);
bool is_digit(char32_t code_point);
bool is_alphanumeric(char32_t code_point);
bool is_printable(char32_t code_point);
bool is_lower_case(std::string_view text);
bool is_upper_case(std::string_view text);

std::string lower_case(std::string_view text);
std::string upper_case(std::string_view text);
std::string title_case(std::string_view text);
std::string capitalized(std::string_view text);

enum class Side : uint8_t { kLeft, kRight, kBoth };

// Removes any of `characters`, or white space when there are none.
std::string_view strip(std::string_view text, Side side, std::optional<std::string_view> characters = {});
std::string padded(std::string_view text, int64_t width, Side side, std::string_view fill = " ");
std::string repeated(std::string_view text, int64_t count);
// A negative `limit` means none, here and in split.
std::string replaced(std::string_view text, std::string_view from, std::string_view to, int64_t limit = -1);
// Cuts at `separator`, or at runs of white space, counting the cuts from side `from`.
std::vector<std::string_view> split(std::string_view text, std::optional<std::string_view> separator,
                                    int64_t limit = -1, Side from = Side::kLeft);
std::vector<std::string_view> split_lines(std::string_view text, bool keep_ends = false);
std::string html_escaped(std::string_view text);

}  // namespace katydid::jinja
