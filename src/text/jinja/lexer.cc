#include "text/jinja/lexer.h"

#include <algorithm>

#include "base/error.h"
#include "text/jinja/builtins.h"
#include "text/jinja/formatting.h"
#include "text/jinja/strings.h"
#include "text/unicode.h"

namespace katydid::jinja {
namespace {

constexpr size_t kNowhere = std::string_view::npos;
constexpr std::string_view kDigits = "0123456789_";

using Type = Token::Type;

bool starts_with_digit(std::string_view text) { return !text.empty() && text[0] >= '0' && text[0] <= '9'; }

size_t span_of(std::string_view text, size_t start, std::string_view characters) {
  return std::min(text.find_first_not_of(characters, start), text.size());
}

class Lexer {
 public:
  explicit Lexer(std::string_view source) : source_(source), rest_(source) {}

  std::vector<Token> run() {
    try {
      if (const size_t valid = unicode::find_invalid(rest_); valid < rest_.size()) {
        skip(valid);
        fail("the text is not UTF-8; save it as UTF-8");
      }
      while (!rest_.empty()) read_text_and_tag();
    } catch (const Error& error) {
      throw SyntaxError(line_, error.what());
    }
    add(Type::kEnd);
    return std::move(tokens_);
  }

 private:
  void add(Type type, std::string_view spelling = "", Value value = {}) {
    tokens_.push_back({type, line_, std::string(spelling), std::move(value)});
  }

  std::string_view skip(size_t size) {
    const std::string_view skipped = rest_.substr(0, size);
    line_ += static_cast<int>(std::count(skipped.begin(), skipped.end(), '\n'));
    rest_.remove_prefix(skipped.size());
    return skipped;
  }

  bool accept(std::string_view text) {
    if (!rest_.starts_with(text)) return false;
    skip(text.size());
    return true;
  }

  void skip_space() { skip(rest_.size() - strip(rest_, Side::kLeft).size()); }

  void read_text_and_tag() {
    size_t tag = rest_.find('{');
    while (tag != kNowhere && !has_word("{{ {% {#", rest_.substr(tag, 2))) tag = rest_.find('{', tag + 1);
    read_text(tag);
    if (rest_.empty()) return;
    if (const size_t size = bare_tag_size(rest_, "raw")) return read_raw(size);
    const std::string_view opener = skip(2);
    if (!accept("-")) accept("+");
    if (opener == "{#") return read_comment();
    add(Type::kSymbol, opener);
    read_code(opener == "{{" ? "}}" : "%}");
  }

  // Reads up to the tag that starts at `tag`, less the white space that the tag takes away.
  void read_text(size_t tag) {
    std::string_view text = rest_.substr(0, tag);
    const std::string_view opener = tag == kNowhere ? "" : rest_.substr(tag, 3);
    if (opener.ends_with('-')) {
      text = strip(text, Side::kRight);
    } else if (!opener.empty() && !opener.ends_with('+') && !opener.starts_with("{{")) {
      const size_t line_start = text.rfind('\n') + 1;
      const bool starts_line = line_start > 0 || rest_.data() == source_.data() || rest_.data()[-1] == '\n';
      if (starts_line && strip(text.substr(line_start), Side::kLeft).empty())
        text = text.substr(0, line_start);
    }
    if (!text.empty()) add(Type::kText, "", text);
    skip(tag);
  }

  // Reads `closer`, if it is next, with the white space that it takes away.
  bool accept_closer(const std::string& closer) {
    if (accept("-" + closer)) {
      skip_space();
      return true;
    }
    if (closer == "}}") return accept(closer);
    if (accept("+" + closer)) return true;
    if (!accept(closer)) return false;
    accept("\n");
    return true;
  }

  // The size of "{% name ", when `text` starts with a tag that holds only that name; otherwise 0.
  static size_t bare_tag_size(std::string_view text, std::string_view name) {
    if (!text.starts_with("{%")) return 0;
    std::string_view rest = strip(text.substr(text.find_first_of("+-", 2) == 2 ? 3 : 2), Side::kLeft);
    if (!rest.starts_with(name)) return 0;
    rest = strip(rest.substr(name.size()), Side::kLeft);
    const bool closes = rest.starts_with("%}") || rest.starts_with("-%}") || rest.starts_with("+%}");
    return closes ? text.size() - rest.size() : 0;
  }

  void read_raw(size_t opener_size) {
    skip(opener_size);
    if (!accept("%}")) accept_closer("%}");
    for (size_t tag = rest_.find("{%"); tag != kNowhere; tag = rest_.find("{%", tag + 1)) {
      if (const size_t size = bare_tag_size(rest_.substr(tag), "endraw")) {
        read_text(tag);
        skip(size);
        accept_closer("%}");
        return;
      }
    }
    fail("'raw' has no 'endraw'");
  }

  void read_comment() {
    const size_t end = rest_.find("#}");
    if (end == kNowhere) fail("a comment is never closed");
    skip(end > 0 && (rest_[end - 1] == '-' || rest_[end - 1] == '+') ? end - 1 : end);
    accept_closer("#}");
  }

  void read_code(const std::string& closer) {
    // Within brackets "}}" is two braces, as in {{ {'a': {}} }}.
    int open_brackets = 0;
    while (true) {
      skip_space();
      // Noted first, because a closer takes the line breaks that follow it.
      const int line = line_;
      if (open_brackets == 0 && accept_closer(closer))
        return tokens_.push_back({Type::kSymbol, line, closer});
      if (rest_.empty()) fail("a tag is never closed with '{}'", closer);
      if (starts_with_digit(rest_)) {
        read_number();
      } else if (rest_[0] == '"' || rest_[0] == '\'') {
        read_string();
      } else if (const size_t size = name_size()) {
        add(Type::kName, skip(size));
      } else {
        const std::string_view symbol = read_symbol();
        if (has_word("( [ {", symbol)) ++open_brackets;
        if (has_word(") ] }", symbol) && --open_brackets < 0) fail("unexpected '{}'", symbol);
      }
    }
  }

  size_t name_size() const {
    size_t size = 0;
    for (size_t offset = 0; offset < rest_.size(); size = offset) {
      const char32_t letter = next_code_point(rest_, offset);
      if (letter != '_' && !is_alphanumeric(letter)) break;
    }
    return size;
  }

  std::string_view read_symbol() {
    const bool is_pair = has_word("// ** == != <= >=", rest_.substr(0, 2));
    const std::string_view symbol = skip(is_pair ? 2 : byte_offset(rest_, 1));
    if (!is_pair && !has_word("+ - * / % ~ [ ] ( ) { } < > = . : | ,", symbol))
      fail("unexpected '{}'", symbol);
    add(Type::kSymbol, symbol);
    return symbol;
  }

  void read_number() {
    const std::string prefix = lower_case(rest_.substr(0, byte_offset(rest_, 2)));
    const int base = prefix == "0x" ? 16 : prefix == "0o" ? 8 : prefix == "0b" ? 2 : 10;
    const size_t whole = base == 10 ? span_of(rest_, 0, kDigits) : name_size();
    size_t size = whole;
    // After a dot a number is an index, as in pairs.0.1.
    if (base == 10 && rest_.data()[-1] != '.') {
      if (rest_.substr(size).starts_with('.') && starts_with_digit(rest_.substr(size + 1))) {
        size = span_of(rest_, size + 1, kDigits);
      }
      if (rest_.find_first_of("eE", size) == size) {
        const size_t exponent = size + (rest_.find_first_of("+-", size) == size + 1 ? 2 : 1);
        if (starts_with_digit(rest_.substr(exponent))) size = span_of(rest_, exponent, kDigits);
      }
    }
    const std::string_view text = skip(size);
    if (size == whole) {
      if (const auto number = parse_integer(text, base)) return add(Type::kLiteral, "", *number);
    } else if (const auto number = parse_float(text)) {
      return add(Type::kLiteral, "", *number);
    }
    fail("'{}' is not a number", text);
  }

  void read_string() {
    size_t end = 1;
    while (end < rest_.size() && rest_[end] != rest_[0]) end += rest_[end] == '\\' ? 2 : 1;
    if (end >= rest_.size()) fail("a string is never closed");
    add(Type::kLiteral, "", unescaped(rest_.substr(1, end - 1)));
    skip(end + 1);
  }

  static std::string unescaped(std::string_view text) {
    constexpr std::string_view kEscapes = "\\'\"abfnrtv";
    constexpr std::string_view kEscaped = "\\'\"\a\b\f\n\r\t\v";
    std::string result;
    for (size_t index = 0; index < text.size(); ++index) {
      if (text[index] != '\\') {
        result += text[index];
        continue;
      }
      const char code = text[++index];
      const std::string_view octal =
          text.substr(index, std::min<size_t>(span_of(text, index, "01234567") - index, 3));
      if (const size_t found = kEscapes.find(code); found != kNowhere) {
        result += kEscaped[found];
      } else if (!octal.empty()) {
        append_code_point(result, static_cast<char32_t>(parse_integer(octal, 8).value_or(0)));
        index += octal.size() - 1;
      } else if (const size_t size = code == 'x' ? 2 : code == 'u' ? 4 : code == 'U' ? 8 : 0) {
        if (span_of(text, index + 1, "0123456789abcdefABCDEF") <= index + size)
          fail("a \\{} escape is cut short", code);
        append_code_point(result,
                          static_cast<char32_t>(parse_integer(text.substr(index + 1, size), 16).value_or(0)));
        index += size;
      } else if (code == 'N') {
        fail("\\N escapes are not supported");
      } else if (code != '\n') {
        result += {'\\', code};
      }
    }
    return result;
  }

  std::string_view source_;
  std::string_view rest_;
  int line_ = 1;
  std::vector<Token> tokens_;
};

}  // namespace

std::vector<Token> tokenize(std::string_view source) {
  std::string text = replaced(replaced(source, "\r\n", "\n"), "\r", "\n");
  if (text.ends_with('\n')) text.pop_back();
  return Lexer(text).run();
}

}  // namespace katydid::jinja
