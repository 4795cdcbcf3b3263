#include "text/jinja/formatting.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "base/error.h"
#include "text/jinja/budget.h"
#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"

namespace katydid::jinja {
namespace {

constexpr size_t kNowhere = std::string_view::npos;
constexpr int64_t kMaxPrecision = 1000;

// What both of Python's format languages can ask of one field.
struct Field {
  std::string_view fill = " ";
  char align = 0;
  char sign = 0;
  char grouping = 0;
  char type = 0;
  bool alternate = false;
  int64_t width = 0;
  int64_t precision = -1;
};

// Takes the first character off if it is one of `choices`.
char take_one_of(std::string_view& text, std::string_view choices) {
  if (text.empty() || choices.find(text.front()) == kNowhere) return 0;
  const char taken = text.front();
  text.remove_prefix(1);
  return taken;
}

int64_t take_number(std::string_view& text) {
  int64_t number = 0;
  while (const char digit = take_one_of(text, "0123456789")) {
    number = std::min<int64_t>(number * 10 + (digit - '0'), INT32_MAX);
  }
  return number;
}

std::string_view take_until(std::string_view& text, std::string_view stops) {
  const std::string_view taken = text.substr(0, text.find_first_of(stops));
  text.remove_prefix(taken.size());
  return taken;
}

std::string aligned(const std::string& text, const Field& field, char default_align) {
  const char align = field.align != 0 ? field.align : default_align;
  if (align != '^') return padded(text, field.width, align == '<' ? Side::kRight : Side::kLeft, field.fill);
  const int64_t left = (field.width - static_cast<int64_t>(count_code_points(text))) / 2;
  return padded(repeated(field.fill, left) + text, field.width, Side::kRight, field.fill);
}

std::string text_field(const std::string& text, const Field& field) {
  return aligned(field.precision < 0 ? text : text.substr(0, byte_offset(text, field.precision)), field, '<');
}

// The digits of a number that is not negative.
std::string magnitude_text(const Value& number, const Field& field) {
  if (field.precision > kMaxPrecision) fail("a format asks for more than {} digits", kMaxPrecision);
  const int precision = field.precision < 0 ? 6 : static_cast<int>(field.precision);
  if (field.type == 0 && field.precision < 0)
    return to_text(number.is_integral() ? number.integer() : number);
  if (field.type == '%') return formatted("{:.{}f}%", number.real() * 100, precision);
  const std::string pattern = formatted("{{:{}}}", field.type);
  if (std::string_view("dxXob").find(field.type) != kNowhere) {
    const Integer whole = number.integer();
    return padded(format_arguments(pattern, fmt::make_format_args(whole)), field.precision, Side::kLeft, "0");
  }
  if (std::string_view("eEfFgG").find(field.type) == kNowhere) fail("a number's format is not supported");
  const double real = number.real();
  return format_arguments(formatted("{{:.{}{}}}", precision, field.type), fmt::make_format_args(real));
}

std::string number_field(const Value& number, const Field& field) {
  const bool negative = std::signbit(number.real());
  std::string digits = magnitude_text(negative ? negate(number) : number, field);
  if (field.grouping != 0) {
    for (size_t end = std::min(digits.find_first_not_of("0123456789"), digits.size()); end > 3; end -= 3) {
      digits.insert(end - 3, 1, field.grouping);
    }
  }
  std::string prefix = negative ? "-" : field.sign == '+' ? "+" : field.sign == ' ' ? " " : "";
  if (field.alternate && std::string_view("xXob").find(field.type) != kNowhere) prefix += {'0', field.type};
  if (field.align != '=') return aligned(prefix + digits, field, '>');
  return prefix + padded(digits, field.width - static_cast<int64_t>(prefix.size()), Side::kLeft, field.fill);
}

std::string percent_field(std::string_view& pattern, const Value& value) {
  Field field{.align = '>'};
  bool zeros = false;
  while (const char flag = take_one_of(pattern, "-+ #0")) {
    if (flag == '-') field.align = '<';
    if (flag == '+' || (flag == ' ' && field.sign == 0)) field.sign = flag;
    field.alternate |= flag == '#';
    zeros |= flag == '0';
  }
  field.width = take_number(pattern);
  if (take_one_of(pattern, ".") != 0) field.precision = take_number(pattern);
  field.type = take_one_of(pattern, "srdixXoeEfFgG");
  if (field.type == 0) fail("a % format is not supported");
  if (field.type == 's') return text_field(to_text(value), field);
  if (field.type == 'r') return text_field(to_repr(value), field);
  if (zeros && field.align == '>') {
    field.align = '=';
    field.fill = "0";
  }
  if (field.type == 'i') field.type = 'd';
  const auto whole = field.type == 'd' && value.is(Kind::kFloat) ? truncated(value.real()) : std::nullopt;
  return number_field(whole ? Value(*whole) : value, field);
}

std::string brace_field(std::string_view specification, const Value& value) {
  if (specification.empty()) return to_text(value);
  Field field;
  const size_t fill_size = byte_offset(specification, 1);
  const bool has_fill = specification.find_first_of("<>^=", fill_size) == fill_size;
  if (has_fill) {
    field.fill = specification.substr(0, fill_size);
    specification.remove_prefix(fill_size);
  }
  field.align = take_one_of(specification, "<>^=");
  field.sign = take_one_of(specification, "+- ");
  field.alternate = take_one_of(specification, "#") != 0;
  if (take_one_of(specification, "0") != 0) {
    if (!has_fill) field.fill = "0";
    if (field.align == 0 && value.is_number()) field.align = '=';
  }
  field.width = take_number(specification);
  field.grouping = take_one_of(specification, ",_");
  if (take_one_of(specification, ".") != 0) field.precision = take_number(specification);
  field.type = take_one_of(specification, value.is_number() ? "dxXobeEfFgG%" : "s");
  if (!specification.empty()) fail("the format '{}' does not suit a {}", specification, value.type_name());
  return value.is_number() ? number_field(value, field) : text_field(value.string(), field);
}

Value index_or_name(std::string_view text) {
  const std::optional<Integer> number = parse_integer(text, 10);
  return number ? Value(*number) : Value(text);
}

// The value that a field such as "0", "name.part" or "[key]" stands for.
Value resolve_field(std::string_view path, const Arguments& arguments, size_t& next_position) {
  const std::string_view head = take_until(path, ".[");
  const Value key = head.empty() ? Value(next_position++) : index_or_name(head);
  const Value* found = key.is_integral() ? arguments.find(key.index()) : find_member(arguments.keywords, key);
  if (found == nullptr) fail("format() has no argument {}", to_repr(key));
  Value value = *found;
  while (const char opener = take_one_of(path, ".[")) {
    value = opener == '.' ? get_attribute(value, take_until(path, ".["))
                          : get_item(value, index_or_name(take_until(path, "]")));
    take_one_of(path, "]");
  }
  return value;
}

// The text of a number without its padding, sign and underscores.
std::string bare_number(std::string_view text, bool& negative) {
  text = strip(text, Side::kBoth);
  negative = take_one_of(text, "+-") == '-';
  if (text.starts_with('_') || text.ends_with('_') || text.starts_with('-')) return "";
  return text.find("__") == kNowhere ? replaced(text, "_", "") : "";
}

}  // namespace

std::string percent_format(std::string_view pattern, const Value& values) {
  const List positional = values.is(Kind::kTuple) ? values.list() : List{values};
  size_t used = 0;
  std::string result;
  while (!pattern.empty()) {
    result += take_until(pattern, "%");
    if (take_one_of(pattern, "%") == 0) break;
    if (take_one_of(pattern, "%") != 0) {
      result += '%';
    } else if (take_one_of(pattern, "(") != 0) {
      const Value key = take_until(pattern, ")");
      take_one_of(pattern, ")");
      const Value* value = find_member(values.dict(), key);
      if (value == nullptr) fail("the % format has no value named {}", to_repr(key));
      result += percent_field(pattern, *value);
    } else {
      if (used == positional.size()) fail("the % format has too few values");
      result += percent_field(pattern, positional[used++]);
    }
    Budget::check_text_size(result.size());
  }
  // Python lets anything that can be subscripted go unused, taking it for a mapping.
  const bool may_go_unused = values.is(Kind::kDict) || values.is(Kind::kList) || values.is(Kind::kUndefined);
  if (used < positional.size() && !may_go_unused) fail("the % format has too many values");
  return result;
}

std::string brace_format(std::string_view pattern, const Arguments& arguments) {
  size_t next_position = 0;
  std::string result;
  while (!pattern.empty()) {
    result += take_until(pattern, "{}");
    const char brace = take_one_of(pattern, "{}");
    if (brace == 0) break;
    if (take_one_of(pattern, {&brace, 1}) != 0) {
      result += brace;
      continue;
    }
    std::string_view field = take_until(pattern, "}");
    if (brace == '}' || take_one_of(pattern, "}") == 0) fail("a brace in a format has no partner");
    Value value = resolve_field(take_until(field, "!:"), arguments, next_position);
    if (take_one_of(field, "!") != 0)
      value = take_one_of(field, "rs") == 'r' ? to_repr(value) : to_text(value);
    if (take_one_of(field, ":") == 0 && !field.empty()) fail("the conversion '{}' is not supported", field);
    result += brace_field(field, value);
    Budget::check_text_size(result.size());
  }
  return result;
}

std::optional<Integer> truncated(double number) {
  if (std::isnan(number)) return std::nullopt;
  if (std::abs(number) > 1e36) fail("an integer grows too large");
  return static_cast<Integer>(number);
}

std::optional<Integer> parse_integer(std::string_view text, int base) {
  bool negative = false;
  std::string digits = lower_case(bare_number(text, negative));
  if (digits.starts_with(base == 16 ? "0x" : base == 8 ? "0o" : base == 2 ? "0b" : " ")) digits.erase(0, 2);
  if (digits.empty() || base < 2 || base > 36) return std::nullopt;
  Integer number = 0;
  for (const char letter : digits) {
    const size_t digit = std::string_view("0123456789abcdefghijklmnopqrstuvwxyz", base).find(letter);
    if (digit == kNowhere) return std::nullopt;
    if (number > Integer{1} << 114) fail("an integer grows too large");
    number = number * base + digit;
  }
  return negative ? -number : number;
}

std::optional<double> parse_float(std::string_view text) {
  bool negative = false;
  const std::string digits = bare_number(text, negative);
  double number = 0;
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), number);
  if (error != std::errc() || end != digits.data() + digits.size()) return std::nullopt;
  return negative ? -number : number;
}

}  // namespace katydid::jinja
