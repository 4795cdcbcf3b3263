#include "text/jinja/strings.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>

#include "base/error.h"
#include "text/jinja/budget.h"
#include "text/unicode.h"

namespace katydid::jinja {
namespace {

using unicode::is_continuation;

constexpr size_t kNowhere = std::string_view::npos;
constexpr char32_t kReplacement = 0xFFFD;

utf8proc_category_t category(char32_t code_point) {
  return utf8proc_category(static_cast<utf8proc_int32_t>(code_point));
}

bool is_cased(char32_t code_point) {
  return category(code_point) >= UTF8PROC_CATEGORY_LU && category(code_point) <= UTF8PROC_CATEGORY_LT;
}

// Whether the text has cased letters, all of one category.
bool has_only_case(std::string_view text, utf8proc_category_t wanted) {
  std::u32string letters = code_points(text);
  std::erase_if(letters, [](char32_t letter) { return !is_cased(letter); });
  return !letters.empty() && std::all_of(letters.begin(), letters.end(),
                                         [&](char32_t letter) { return category(letter) == wanted; });
}

enum class Case : uint8_t { kLower, kUpper, kTitle };

void append_lower(std::string& result, const std::u32string& text, size_t index) {
  const char32_t letter = text[index];
  if (letter == U'İ') {
    result += "i\u0307";
  } else if (letter == U'Σ' && index > 0 && is_cased(text[index - 1]) && !is_cased(text[index + 1])) {
    result += "ς";
  } else {
    append_code_point(result, utf8proc_tolower(static_cast<utf8proc_int32_t>(letter)));
  }
}

void append_raised(std::string& result, char32_t letter, Case wanted) {
  // utf8proc maps one letter to one, but those that grow when raised (ß, ﬁ) grow the same way when folded.
  std::array<utf8proc_int32_t, 4> parts{static_cast<utf8proc_int32_t>(letter)};
  utf8proc_ssize_t count = 1;
  if (category(letter) == UTF8PROC_CATEGORY_LL) {
    count = utf8proc_decompose_char(parts[0], parts.data(), parts.size(), UTF8PROC_CASEFOLD, nullptr);
    if (count == 1) parts[0] = static_cast<utf8proc_int32_t>(letter);
  }
  for (utf8proc_ssize_t index = 0; index < count; ++index) {
    const utf8proc_int32_t part = parts.at(index);
    append_code_point(result, wanted == Case::kUpper ? utf8proc_toupper(part)
                              : index == 0           ? utf8proc_totitle(part)
                                                     : part);
  }
}

std::string recased(std::string_view text, Case (*choose)(const std::u32string& letters, size_t index)) {
  const std::u32string letters = code_points(text);
  std::string result;
  for (size_t index = 0; index < letters.size(); ++index) {
    const Case wanted = choose(letters, index);
    if (wanted == Case::kLower) {
      append_lower(result, letters, index);
    } else {
      append_raised(result, letters[index], wanted);
    }
  }
  return result;
}

// The bytes of the code point at one end of a text that is not empty.
std::string_view outermost(std::string_view text, Side side) {
  size_t offset = 0;
  if (side == Side::kLeft) {
    next_code_point(text, offset);
    return text.substr(0, offset);
  }
  offset = text.size() - 1;
  while (offset > 0 && is_continuation(text[offset])) --offset;
  return text.substr(offset);
}

template <typename Predicate>
std::string_view drop_while(std::string_view text, Side side, const Predicate& predicate) {
  while (!text.empty()) {
    Budget::spend(1);
    const std::string_view letter = outermost(text, side);
    if (!predicate(letter)) break;
    text = text.substr(side == Side::kLeft ? letter.size() : 0, text.size() - letter.size());
  }
  return text;
}

bool starts_with_space(std::string_view text) {
  size_t offset = 0;
  return is_space(next_code_point(text, offset));
}

std::vector<std::string_view> split_at_spaces(std::string_view text, int64_t limit, Side from) {
  std::vector<std::string_view> pieces;
  for (text = strip(text, from); !text.empty(); text = strip(text, from)) {
    const std::string_view rest =
        limit-- == 0
            ? std::string_view()
            : drop_while(text, from, [](std::string_view letter) { return !starts_with_space(letter); });
    pieces.push_back(text.substr(from == Side::kLeft ? 0 : rest.size(), text.size() - rest.size()));
    text = rest;
  }
  return pieces;
}

std::vector<std::string_view> split_at(std::string_view text, std::string_view separator, int64_t limit,
                                       Side from) {
  if (separator.empty()) fail("the separator is empty");
  std::vector<std::string_view> pieces;
  for (; limit != 0; --limit) {
    Budget::spend(1);
    const size_t found = from == Side::kLeft ? text.find(separator) : text.rfind(separator);
    if (found == kNowhere) break;
    const std::string_view before = text.substr(0, found);
    const std::string_view after = text.substr(found + separator.size());
    pieces.push_back(from == Side::kLeft ? before : after);
    text = from == Side::kLeft ? after : before;
  }
  pieces.push_back(text);
  return pieces;
}

}  // namespace

char32_t next_code_point(std::string_view text, size_t& offset) {
  const size_t start = offset;
  const unicode::Prefix prefix = unicode::scan_prefix(text.substr(start));
  const bool valid = prefix.kind == unicode::Prefix::Kind::kCharacter;
  offset += valid ? prefix.size : 1;
  return valid ? unicode::character_at(text, start).code : kReplacement;
}

void append_code_point(std::string& text, char32_t code_point) {
  if (!utf8proc_codepoint_valid(static_cast<utf8proc_int32_t>(code_point)))
    fail("U+{:X} is not a character", static_cast<uint32_t>(code_point));
  unicode::append(text, code_point);
}

std::u32string code_points(std::string_view text) {
  Budget::spend(text.size() / 4);
  std::u32string result;
  for (size_t offset = 0; offset < text.size();) result += next_code_point(text, offset);
  return result;
}

size_t count_code_points(std::string_view text) {
  Budget::spend_on_text(text.size());
  return text.size() - std::count_if(text.begin(), text.end(), is_continuation);
}

size_t byte_offset(std::string_view text, size_t position) {
  size_t offset = 0;
  for (; offset < text.size(); ++offset) {
    if (!is_continuation(text[offset]) && position-- == 0) break;
  }
  Budget::spend_on_text(offset);
  return offset;
}

bool is_space(char32_t code_point) {
  if (code_point < 0x80)
    return (code_point >= '\t' && code_point <= '\r') || (code_point >= 0x1C && code_point <= ' ');
  return code_point == 0x85 ||
         (category(code_point) >= UTF8PROC_CATEGORY_ZS && category(code_point) <= UTF8PROC_CATEGORY_ZP);
}

bool is_letter(char32_t code_point) {
  return category(code_point) >= UTF8PROC_CATEGORY_LU && category(code_point) <= UTF8PROC_CATEGORY_LO;
}

bool is_digit(char32_t code_point) { return category(code_point) == UTF8PROC_CATEGORY_ND; }

bool is_alphanumeric(char32_t code_point) {
  return is_letter(code_point) ||
         (category(code_point) >= UTF8PROC_CATEGORY_ND && category(code_point) <= UTF8PROC_CATEGORY_NO);
}

bool is_printable(char32_t code_point) {
  // The separators and the control, format, surrogate and private categories close the enumeration.
  return code_point == ' ' ||
         (category(code_point) != UTF8PROC_CATEGORY_CN && category(code_point) < UTF8PROC_CATEGORY_ZS);
}

bool is_lower_case(std::string_view text) { return has_only_case(text, UTF8PROC_CATEGORY_LL); }

bool is_upper_case(std::string_view text) { return has_only_case(text, UTF8PROC_CATEGORY_LU); }

std::string lower_case(std::string_view text) {
  return recased(text, [](const std::u32string&, size_t) { return Case::kLower; });
}

std::string upper_case(std::string_view text) {
  return recased(text, [](const std::u32string&, size_t) { return Case::kUpper; });
}

std::string title_case(std::string_view text) {
  return recased(text, [](const std::u32string& letters, size_t index) {
    return index > 0 && is_cased(letters[index - 1]) ? Case::kLower : Case::kTitle;
  });
}

std::string capitalized(std::string_view text) {
  return recased(text,
                 [](const std::u32string&, size_t index) { return index > 0 ? Case::kLower : Case::kTitle; });
}

std::string_view strip(std::string_view text, Side side, std::optional<std::string_view> characters) {
  const auto unwanted = [&](std::string_view letter) {
    return characters ? characters->find(letter) != kNowhere : starts_with_space(letter);
  };
  if (side != Side::kRight) text = drop_while(text, Side::kLeft, unwanted);
  if (side != Side::kLeft) text = drop_while(text, Side::kRight, unwanted);
  return text;
}

std::string padded(std::string_view text, int64_t width, Side side, std::string_view fill) {
  const auto size = static_cast<int64_t>(count_code_points(text));
  const int64_t room = std::max(width, size) - size;
  const int64_t left = side == Side::kLeft ? room : side == Side::kRight ? 0 : room / 2 + (room & width & 1);
  return repeated(fill, left).append(text).append(repeated(fill, room - left));
}

std::string repeated(std::string_view text, int64_t count) {
  std::string result;
  if (text.empty() || count <= 0) return result;
  // The count alone first, so that the product cannot overflow.
  Budget::check_text_size(count);
  const size_t size = count * text.size();
  Budget::check_text_size(size);
  result.reserve(size);
  result = text;
  while (result.size() < size) result.append(result, 0, size - result.size());
  return result;
}

std::string replaced(std::string_view text, std::string_view from, std::string_view to, int64_t limit) {
  std::string result;
  for (size_t earliest = 0; limit != 0; --limit) {
    const size_t found = text.find(from, earliest);
    if (found == kNowhere) break;
    Budget::spend(1);
    result.append(text.substr(0, found)).append(to);
    Budget::check_text_size(result.size());
    text.remove_prefix(found + from.size());
    // An empty pattern matches once before each code point and once at the end.
    if (from.empty()) earliest = text.empty() ? 1 : outermost(text, Side::kLeft).size();
  }
  return result.append(text);
}

std::vector<std::string_view> split(std::string_view text, std::optional<std::string_view> separator,
                                    int64_t limit, Side from) {
  limit = std::max<int64_t>(limit, -1);
  auto pieces = separator ? split_at(text, *separator, limit, from) : split_at_spaces(text, limit, from);
  if (from == Side::kRight) std::reverse(pieces.begin(), pieces.end());
  return pieces;
}

std::vector<std::string_view> split_lines(std::string_view text, bool keep_ends) {
  constexpr std::u32string_view kBreaks = U"\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029";
  std::vector<std::string_view> lines;
  size_t start = 0;
  for (size_t offset = 0; offset < text.size();) {
    const size_t end = offset;
    const char32_t letter = next_code_point(text, offset);
    if (kBreaks.find(letter) == kNowhere) continue;
    Budget::spend(1);
    if (letter == '\r' && text.substr(offset).starts_with('\n')) ++offset;
    lines.push_back(text.substr(start, (keep_ends ? offset : end) - start));
    start = offset;
  }
  if (start < text.size()) lines.push_back(text.substr(start));
  return lines;
}

std::string html_escaped(std::string_view text) {
  constexpr std::string_view kSpecial = "&<>'\"";
  constexpr std::array<std::string_view, 5> kEntities = {"&amp;", "&lt;", "&gt;", "&#39;", "&#34;"};
  std::string result;
  for (const char& letter : text) {
    const size_t found = kSpecial.find(letter);
    result += found == kNowhere ? std::string_view(&letter, 1) : kEntities[found];
  }
  return result;
}

}  // namespace katydid::jinja
