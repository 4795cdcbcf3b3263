#include "text/grammar/patterns.h"

#include <algorithm>
#include <cctype>
#include <vector>

#include "base/error.h"
#include "text/unicode.h"

namespace katydid {
namespace {

constexpr std::string_view kSyntax = R"(^$.*+?()[]{}|\-)";
// Each character of a bounded repetition adds to the time that compiling takes.
constexpr int64_t kLongestTail = 120;

// xgrammar's own patterns for formats allow the 31st of February, and characters that break a JSON string.
struct Format {
  std::vector<std::string_view> names;
  std::string head;
  int64_t shortest = 0;
  int64_t longest_head = 0;
  std::string_view tail;  // any number of these follow the head
};

const std::vector<Format>& formats() {
  static const std::vector<Format> all = [] {
    const std::string date =
        "([1-9][0-9]{3}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
        "|"
        "([1-9][0-9](0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00)-02-29)";
    const std::string clock = "([01][0-9]|2[0-3]):[0-5][0-9]";
    const std::string time = clock + ":[0-5][0-9](\\.[0-9]{1,6})?(Z|[+-]" + clock + ")";
    const std::string count = "[0-9]{1,6}";
    const std::string span = formatted("T({0}H({0}M({0}S)?)?|{0}M({0}S)?|{0}S)", count);
    const std::string octet = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])";
    const std::string group = "[0-9a-f]{1,4}";
    const std::string groups = formatted("({0}(:{0}){{0,2}})?", group);
    const std::string host = "([a-z0-9]([a-z0-9-]{0,22}[a-z0-9])?\\.){1,3}[a-z]{2,10}";
    const std::string_view path = "[A-Za-z0-9._~!$&'()*+,;=:@/?-]";
    const std::string_view pointer = "[A-Za-z0-9_ ./-]";
    return std::vector<Format>{
        {{"date"}, date, 10, 10},
        {{"time"}, time, 9, 21},
        {{"date-time"}, date + "T" + time, 20, 32},
        {{"duration"},
         formatted("P(({0}Y({0}M({0}D)?)?|{0}M({0}D)?|{0}D)({1})?|{1}|{0}W)", count, span),
         3,
         44},
        {{"ipv4"}, formatted("({0}\\.){{3}}{0}", octet), 7, 15},
        {{"ipv6"}, formatted("({0}(:{0}){{7}}|{1}::{1})", group, groups), 2, 39},
        {{"uuid"}, "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", 36, 36},
        {{"hostname", "idn-hostname"}, host, 4, 85},
        {{"email", "idn-email"}, "[A-Za-z0-9_+-]{1,24}(\\.[A-Za-z0-9_+-]{1,24})?@" + host, 6, 135},
        {{"uri", "iri"}, "[a-z]{2,8}://" + host + "(:[1-9][0-9]{0,3})?", 9, 101, path},
        {{"uri-reference", "iri-reference"}, "([a-z]{2,8}://" + host + ")?", 0, 96, path},
        {{"json-pointer"}, "", 0, 0, pointer},
        {{"relative-json-pointer"}, "[0-9]", 1, 1, pointer},
    };
  }();
  return all;
}

// xgrammar's automaton for an optional group can be entered or left half way: (a[0-9]+)? matches 7. A choice
// between the group and nothing has no such fault. `plain` ends with a group that begins at `start`, and
// `rest` follows it. Returns how much of `rest` has been dealt with.
size_t restate_optional_group(std::string& plain, size_t start, std::string_view rest) {
  size_t length = 1;
  if (rest.starts_with("{0,") && !rest.starts_with("{0,0}") && rest.find('}') != std::string_view::npos) {
    length = rest.find('}') + 1;
    plain.append("{1").append(rest.substr(2, length - 2));
  } else if (!rest.starts_with('?')) {
    return 0;
  }
  plain.insert(start, "(").append("|)");
  return length + (rest.substr(length).starts_with('?') ? 1 : 0);
}

}  // namespace

std::string plain_regex(std::string_view regex) {
  std::string plain;
  std::vector<size_t> groups;  // where each open one begins
  bool in_class = false;
  bool at_start = false;  // of one of the outermost alternatives after the first
  for (size_t at = 0; at < regex.size();) {
    const bool escaped = regex[at] == '\\' && at + 1 < regex.size();
    at += escaped ? 1 : 0;
    const auto [character, size] = unicode::character_at(regex, at);
    at += size;
    const bool is_syntax = !escaped && !in_class;
    const bool at_end = groups.empty() && regex.substr(at).starts_with('|');
    if (character > 0xFFFF) {
      plain += formatted("\\u{{{:x}}}", static_cast<uint32_t>(character));
    } else if (character < ' ' || character > '~' ||
               (escaped && std::isalnum(static_cast<int>(character)) == 0 &&
                kSyntax.find(static_cast<char>(character)) == kSyntax.npos)) {
      plain += formatted("\\u{:04x}", static_cast<uint32_t>(character));
    } else if (is_syntax && character == '.') {
      plain += "[^\\n\\r]";
    } else if (!(is_syntax && ((character == '^' && at_start) || (character == '$' && at_end)))) {
      if (escaped) plain += '\\';
      plain += static_cast<char>(character);
    }
    if (!escaped) in_class = in_class ? character != ']' : character == '[';
    if (is_syntax && character == '(') groups.push_back(plain.size() - 1);
    if (is_syntax && character == ')' && !groups.empty()) {
      at += restate_optional_group(plain, groups.back(), regex.substr(at));
      groups.pop_back();
    }
    at_start = is_syntax && groups.empty() && character == '|';
  }
  return plain;
}

std::string narrowed(std::string_view plain, std::string_view unwanted) {
  std::string narrow;
  while (!plain.empty()) {
    const std::string_view piece = take_piece(plain);
    if (piece == "\\S" || piece == "\\W" || piece == "\\D") {
      narrow += formatted("[^{}\\{}]", unwanted, static_cast<char>(std::tolower(piece[1])));
    } else if (piece.starts_with("[^")) {
      // A hyphen that came first would now make a range.
      narrow += formatted("[^{}{}{}", unwanted, piece.starts_with("[^-") ? "\\" : "", piece.substr(2));
    } else {
      narrow += piece;
    }
  }
  return narrow;
}

std::string_view take_piece(std::string_view& plain) {
  size_t length = 1;
  if (plain.front() == '[') {
    while (length < plain.size() && plain[length] != ']') length += plain[length] == '\\' ? 2 : 1;
    ++length;
  } else if (plain.front() == '{' || plain.starts_with("\\u{")) {
    length = std::min(plain.find('}'), plain.size()) + 1;
  } else if (plain.front() == '\\') {
    length = 2;
    if (plain.starts_with("\\u")) length = 6;
    if (plain.starts_with("\\x")) length = 4;
    if (plain.starts_with("\\c")) length = 3;
  }
  const std::string_view piece = plain.substr(0, length);
  plain.remove_prefix(piece.size());
  return piece;
}

std::optional<std::string> format_pattern(std::string_view name, int64_t shortest,
                                          std::optional<int64_t> longest) {
  if (name == "regex" || name == "uri-template") fail("the format {} cannot be enforced", name);
  for (const Format& format : formats()) {
    if (std::find(format.names.begin(), format.names.end(), name) == format.names.end()) continue;
    // A tail begins with a slash.
    const int64_t fixed = format.longest_head + (format.tail.empty() ? 0 : 1);
    if (shortest > format.shortest || longest.value_or(fixed) < fixed) {
      fail("the format {} can be enforced only with a minLength of at most {} and a maxLength of at least {}",
           name, format.shortest, fixed);
    }
    if (format.tail.empty()) return format.head;
    const std::string count = longest ? formatted("{{0,{}}}", std::min(*longest - fixed, kLongestTail)) : "*";
    return formatted("{}(/{}{})?", format.head, format.tail, count);
  }
  return std::nullopt;
}

}  // namespace katydid
