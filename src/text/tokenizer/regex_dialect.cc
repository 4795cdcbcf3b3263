#include "text/tokenizer/regex_dialect.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <cctype>

#include "base/error.h"

namespace katydid {
namespace {

struct Category {
  std::string_view name;
  std::string_view ranges;
};

// What Unicode 15 and 16 added to each general category. The `tokenizers` library knows these characters and
// the PCRE2 of older distributions does not, so ids would otherwise depend on where Katydid was built.
constexpr Category kRecentCharacters[] = {
    {"Lu", "1C89 A7CB-A7CC A7DA A7DC 10D50-10D65"},
    {"Ll", "1C8A A7CD A7DB 10D70-10D85 1DF25-1DF2A"},
    {"Lm", "10D4E 10D6F 16D40-16D42 16D6B-16D6C 1E030-1E06D 1E4EB"},
    {"Lo",
     "105C0-105F3 10D4A-10D4D 10D4F 10EC2-10EC4 1123F-11240 11380-11389 1138B 1138E 11390-113B5 113B7 "
     "113D1 113D3 11BC0-11BE0 11F02 11F04-11F10 11F12-11F33 1342F 13441-13446 13460-143FA 16100-1611D "
     "16D43-16D6A 18CFF 1B132 1B155 1E4D0-1E4EA 1E5D0-1E5ED 1E5F0 2B739 2EBF0-2EE5D 31350-323AF"},
    {"Mn",
     "897 ECE 10D69-10D6D 10EFC-10EFF 11241 113BB-113C0 113CE 113D0 113D2 113E1-113E2 11F00-11F01 "
     "11F36-11F3A 11F40 11F42 11F5A 13440 13447-13455 1611E-16129 1612D-1612F 1E08F 1E4EC-1E4EF "
     "1E5EE-1E5EF"},
    {"Mc",
     "CF3 113B8-113BA 113C2 113C5 113C7-113CA 113CC-113CD 113CF 11F03 11F34-11F35 11F3E-11F3F 11F41 "
     "1612A-1612C"},
    {"Nd",
     "10D40-10D49 116D0-116E3 11BF0-11BF9 11F50-11F59 16130-16139 16D70-16D79 1CCF0-1CCF9 1E4F0-1E4F9 "
     "1E5F1-1E5FA"},
    {"No", "1D2C0-1D2D3"},
    {"Pd", "10D6E"},
    {"Po", "1B4E-1B4F 1B7F 113D4-113D5 113D7-113D8 11B00-11B09 11BE1 11F43-11F4F 16D6D-16D6F 1E5FF"},
    {"Sm", "10D8E-10D8F"},
    {"So",
     "2427-2429 2FFC-2FFF 31E4-31E5 31EF 1CC00-1CCEF 1CD00-1CEB3 1F6DC 1F774-1F776 1F77B-1F77F 1F7D9 "
     "1F8B2-1F8BB 1F8C0-1F8C1 1FA75-1FA77 1FA87-1FA89 1FA8F 1FAAD-1FAAF 1FABB-1FABF 1FAC6 1FACE-1FACF "
     "1FADA-1FADC 1FADF 1FAE8-1FAE9 1FAF7-1FAF8 1FBCB-1FBEF"},
};

// Spelled out, because PCRE2's \s also takes U+180E and its \w takes no marks.
constexpr std::string_view kSpace = "9-D 20 85 A0 1680 2000-200A 2028-2029 202F 205F 3000";
constexpr std::string_view kNotSpace =
    "0-8 E-1F 21-84 86-9F A1-167F 1681-1FFF 200B-2027 202A-202E 2030-205E 2060-2FFF 3001-10FFFF";
constexpr std::string_view kAlphabeticSymbols = "24B6-24E9 1F130-1F149 1F150-1F169 1F170-1F189";
constexpr std::string_view kHexadecimal = "0123456789ABCDEFabcdef";

// Turns "41-5A 5F" into the members of a character class.
std::string range_members(std::string_view ranges) {
  std::string members = "\\x{";
  for (const char letter : ranges) {
    members += letter == ' ' ? "}\\x{" : letter == '-' ? "}-\\x{" : std::string(1, letter);
  }
  return members + "}";
}

std::string property_members(std::string_view name) {
  std::string members = formatted("\\p{{{}}}", name);
  for (const Category& category : kRecentCharacters) {
    if (category.name.starts_with(name)) members += range_members(category.ranges);
  }
  return members;
}

std::string word_members(bool in_class) {
  std::string members = range_members(kAlphabeticSymbols);
  for (const char* name : {"L", "M", "Nd", "Nl", "Pc"}) members += property_members(name);
  // Outside a class, Oniguruma consults a Latin-1 table that counts superscripts and fractions.
  return in_class ? members : members + range_members("B2-B3 B9 BC-BE");
}

class Translator {
 public:
  explicit Translator(std::string_view expression) : rest_(expression) {}

  std::string run() {
    while (!rest_.empty()) {
      if (take("\\")) {
        escape(false);
      } else if (take("[")) {
        result_ += take("^") ? "[^" : "[";
        class_members();
        result_ += ']';
      } else if (take("(?")) {
        group_options();
      } else if (take("{")) {
        interval();
      } else {
        result_ += next();
      }
    }
    return result_;
  }

 private:
  bool take(std::string_view text) {
    if (!rest_.starts_with(text)) return false;
    rest_.remove_prefix(text.size());
    return true;
  }

  std::string_view take_any_of(std::string_view letters) {
    const std::string_view taken = rest_.substr(0, rest_.find_first_not_of(letters));
    rest_.remove_prefix(taken.size());
    return taken;
  }

  char next() {
    if (rest_.empty()) fail("it ends inside a class or an escape");
    const char letter = rest_.front();
    rest_.remove_prefix(1);
    return letter;
  }

  // Classes nest in Oniguruma; their union is written as one.
  void class_members() {
    if (take("]")) result_ += "\\]";
    for (int depth = 1; depth > 0;) {
      for (const char* construct : {"&&", "[^", "[:"}) {
        if (take(construct)) fail("it has {} inside a character class", construct);
      }
      if (take("[")) {
        ++depth;
      } else if (take("]")) {
        --depth;
      } else if (take("\\")) {
        escape(true);
      } else if (take("-]")) {
        result_ += "\\-";
        --depth;
      } else if (take("^")) {
        result_ += "\\^";
      } else {
        result_ += next();
      }
    }
  }

  void group_options() {
    std::string options(take_any_of("im-"));
    // Oniguruma's m lets a dot match a newline.
    std::replace(options.begin(), options.end(), 'm', 's');
    if (!rest_.empty() && std::isalpha(static_cast<unsigned char>(rest_.front())) != 0) {
      fail("it has the option (?{})", rest_.front());
    }
    result_ += "(?" + options;
  }

  void interval() {
    const std::string_view bounds = take_any_of("0123456789,");
    if (bounds.empty() || bounds == "," || !take("}")) {
      result_.append("\\{").append(bounds);
      return;
    }
    // These repeat the repetition, where PCRE2 would read them as possessive or lazy.
    if (take("+")) fail("it has {{{}}}+", bounds);
    if (bounds.find(',') == std::string_view::npos && take("?")) fail("it has {{{}}}?", bounds);
    result_ += formatted("{{{}{}}}", bounds.front() == ',' ? "0" : "", bounds);
  }

  void set(const std::string& members, bool negated, bool in_class, char letter) {
    if (in_class && negated) fail("it has \\{} inside a character class", letter);
    result_ += in_class ? members : formatted("[{}{}]", negated ? "^" : "", members);
  }

  void property(char letter, bool in_class) {
    const size_t close = rest_.find('}');
    if (close == std::string_view::npos || !rest_.starts_with('{'))
      fail("it has \\{} without braces", letter);
    std::string_view name = rest_.substr(1, close - 1);
    rest_.remove_prefix(close + 1);
    if (name.find('\\') != std::string_view::npos) fail("it has an escape inside \\{}{{}}", letter);
    const bool caret = name.starts_with('^');
    if (caret) name.remove_prefix(1);
    const bool negated = caret != (letter == 'P');
    // Since 10.40 PCRE2 reads a script's name as including the characters that it shares with others.
    const bool is_script = name.size() > 2;
    const bool shares = PCRE2_MAJOR > 10 || PCRE2_MINOR >= 40;
    const std::string exact = formatted("{}{}", is_script && shares ? "sc:" : "", name);
    if (in_class && negated) {
      result_ += formatted("\\P{{{}}}", exact);
    } else {
      set(property_members(exact), negated, in_class, letter);
    }
  }

  void escape(bool in_class) {
    const char letter = next();
    const bool negated = letter >= 'A' && letter <= 'Z';
    if (letter == 's' || letter == 'S') {
      set(range_members(negated ? kNotSpace : kSpace), false, in_class, letter);
    } else if (letter == 'w' || letter == 'W') {
      set(word_members(in_class), negated, in_class, letter);
    } else if (letter == 'd' || letter == 'D') {
      set(property_members("Nd"), negated, in_class, letter);
    } else if (letter == 'h' || letter == 'H') {
      set("0-9A-Fa-f", negated, in_class, letter);
    } else if (letter == 'p' || letter == 'P') {
      property(letter, in_class);
    } else if ((letter == 'b' || letter == 'B') && !in_class) {
      result_ += formatted("(?(?<=[{0}])(?{1}[{0}])|(?{2}[{0}]))", word_members(false), negated ? '=' : '!',
                           negated ? '!' : '=');
    } else if (letter == 'u') {
      if (std::min(rest_.find_first_not_of(kHexadecimal), rest_.size()) < 4)
        fail("it has \\u without four digits");
      result_ += formatted("\\x{{{}}}", rest_.substr(0, 4));
      rest_.remove_prefix(4);
    } else if (letter == 'x' && take("{")) {
      result_.append("\\x{").append(take_any_of(kHexadecimal));
    } else if (letter == 'v') {
      result_ += "\\x0B";
    } else if (std::isalpha(static_cast<unsigned char>(letter)) != 0 &&
               std::string_view("aefnrtxAzZR").find(letter) == std::string_view::npos) {
      fail("it has the escape \\{}", letter);
    } else {
      result_ += {'\\', letter};
    }
  }

  std::string_view rest_;
  std::string result_ = "(*LF)";
};

}  // namespace

std::string oniguruma_to_pcre2(std::string_view expression) { return Translator(expression).run(); }

}  // namespace katydid
