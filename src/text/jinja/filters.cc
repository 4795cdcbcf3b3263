// Filters on texts and numbers. Those on sequences are in sequence_filters.cc.

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "text/jinja/budget.h"
#include "text/jinja/builtins.h"
#include "text/jinja/formatting.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"

namespace katydid::jinja {
namespace {

// A filter's result is safe as HTML when its input was.
Value like(const Value& source, const Value& text) {
  return text.marked(source.is(Kind::kString) && source.is_marked());
}

template <std::string (*kChange)(std::string_view)>
Value changed(Subject value, Given) {
  return like(value, kChange(to_text(value)));
}

Value trim(Subject value, Given arguments) {
  const Value text = as_string(value);
  const std::string_view kept = strip(text.string(), Side::kBoth, arguments.optional_string(0));
  return kept.size() == text.string().size() ? text : like(value, kept);
}

Value or_default(Subject value, Given arguments) {
  const bool missing = value.is(Kind::kUndefined) || (arguments.flag(1) && !value.truthy());
  return missing ? arguments.get(0, "") : value;
}

// transformers' own filter, which unlike Jinja's keeps key order and escapes nothing for HTML.
Value tojson(Subject value, Given arguments) {
  JsonStyle style{.ensure_ascii = arguments.flag(0), .sort_keys = arguments.flag(3)};
  if (const Value indent = arguments.get(1); !indent.is(Kind::kNone)) {
    style.indent = indent.is(Kind::kString) ? indent.string() : repeated(" ", indent.index());
    style.item_separator = ",";
  }
  if (!arguments.get(2).is(Kind::kNone)) {
    const Value separators = arguments[2].elements();
    if (separators.length() != 2) fail("tojson needs two separators");
    style.item_separator = separators.list()[0].string();
    style.key_separator = separators.list()[1].string();
  }
  return to_json(value, style);
}

Value replace(Subject value, Given arguments) {
  const Value limit = arguments.get(2);
  return replaced(to_text(value), to_text(arguments[0]), to_text(arguments[1]),
                  limit.is(Kind::kNone) ? -1 : limit.index());
}

Value indent(Subject value, Given arguments) {
  const Value width = arguments.get(0, 4);
  const std::string margin = width.is(Kind::kString) ? width.string() : repeated(" ", width.index());
  const std::string text = value.string() + "\n";
  std::string result = arguments.flag(1) ? margin : "";
  bool first = true;
  for (const std::string_view line : split_lines(text)) {
    if (!std::exchange(first, false))
      result.append("\n").append(!line.empty() || arguments.flag(2) ? margin : "");
    result += line;
    Budget::check_text_size(result.size());
  }
  return like(value, std::move(result));
}

// Unlike str.title(), this starts a word only after a space, a hyphen or an opening bracket.
Value title(Subject value, Given) {
  const std::string text = to_text(value);
  std::string result;
  size_t start = 0;
  for (size_t offset = 0; offset < text.size();) {
    const char32_t letter = next_code_point(text, offset);
    if (offset < text.size() && !is_space(letter) &&
        std::u32string_view(U"-({[<").find(letter) == std::string::npos) {
      continue;
    }
    const std::string_view word = std::string_view(text).substr(start, offset - start);
    const size_t initial = byte_offset(word, 1);
    result += upper_case(word.substr(0, initial)) + lower_case(word.substr(initial));
    start = offset;
  }
  return result;
}

Value truncate(Subject value, Given arguments) {
  const int64_t length = arguments.get(0, 255).index();
  const Value end = arguments.get(2, "...");
  const int64_t leeway = arguments.get(3).is(Kind::kNone) ? 5 : arguments[3].index();
  const int64_t room = length - static_cast<int64_t>(end.length());
  if (room < 0 || leeway < 0) fail("truncate has no room for its ending");
  if (static_cast<int64_t>(value.length()) <= length + leeway) return value;
  const std::string kept = value.string().substr(0, byte_offset(value.string(), room));
  return (arguments.flag(1) ? kept : kept.substr(0, kept.rfind(' '))) + end.string();
}

Value count_words(Subject value, Given) {
  size_t count = 0;
  bool in_word = false;
  for (const char32_t letter : code_points(to_text(value))) {
    const bool was_in_word = std::exchange(in_word, is_alphanumeric(letter) || letter == '_');
    if (in_word && !was_in_word) ++count;
  }
  return count;
}

Value format(Subject value, Given arguments) {
  if (arguments.keywords.empty()) return percent_format(to_text(value), {Kind::kTuple, arguments.positional});
  if (!arguments.positional.empty()) fail("format takes positional or keyword arguments, not both");
  return percent_format(to_text(value), Value(arguments.keywords));
}

std::optional<double> real_of(Subject value) {
  value.require_defined();
  if (value.is_number()) return value.real();
  return value.is(Kind::kString) ? parse_float(value.string()) : std::nullopt;
}

Value to_float(Subject value, Given arguments) {
  const std::optional<double> real = real_of(value);
  return real ? Value(*real) : arguments.get(0, 0.0);
}

Value to_integer(Subject value, Given arguments) {
  if (value.is_integral()) return value.integer();
  std::optional<Integer> whole;
  if (value.is(Kind::kString))
    whole = parse_integer(value.string(), static_cast<int>(arguments.get(1, 10).index()));
  if (const std::optional<double> real = real_of(value); !whole && real && std::isfinite(*real)) {
    whole = truncated(*real);
  }
  return whole ? Value(*whole) : arguments.get(0, 0);
}

Value round(Subject value, Given arguments) {
  const int digits = static_cast<int>(std::clamp<int64_t>(arguments.get(0, 0).index(), -300, 300));
  const std::string_view method = arguments.optional_string(1).value_or("common");
  const double scale = std::pow(10.0, digits);
  // Python's ceil and floor give integers, which have no negative zero.
  if (method == "ceil") return (std::ceil(value.real() * scale) + 0.0) / scale;
  if (method == "floor") return (std::floor(value.real() * scale) + 0.0) / scale;
  if (method != "common") fail("round's method must be common, ceil or floor");
  if (digits >= 0) {
    // Printing rounds the exact binary value, as Python does; scaling first would round twice.
    return value.is_integral()
               ? Value(value.integer())
               : parse_float(formatted("{:.{}f}", value.real(), digits)).value_or(value.real());
  }
  const double unit = std::pow(10.0, -digits);
  const double rounded = std::nearbyint(value.real() / unit) * unit;
  return value.is_integral() ? Value(truncated(rounded).value_or(0)) : Value(rounded);
}

Value absolute(Subject value, Given) {
  if (value.is_integral()) return std::max(value.integer(), -value.integer());
  return std::abs(value.real());
}

constexpr Builtin kFilters[] = {
    {"default d", "default_value boolean", or_default},
    {"tojson", "ensure_ascii indent separators sort_keys", tojson},
    {"string", "", [](Subject value, Given) { return as_string(value); }},
    {"safe", "", [](Subject value, Given) { return as_string(value).marked(); }},
    {"escape e", "", [](Subject value, Given) { return as_markup(value); }},
    {"forceescape", "", [](Subject value, Given) { return as_markup(to_text(value)); }},
    {"trim", "chars", trim},
    {"lower", "", changed<lower_case>},
    {"upper", "", changed<upper_case>},
    {"capitalize", "", changed<capitalized>},
    {"title", "", title},
    {"replace", "old new count", replace},
    {"indent", "width first blank", indent},
    {"center", "width",
     [](Subject value, Given arguments) {
       return like(value, padded(to_text(value), arguments.get(0, 80).index(), Side::kBoth));
     }},
    {"truncate", "length killwords end leeway", truncate},
    {"wordcount", "", count_words},
    {"format", "*", format},
    {"int", "default base", to_integer},
    {"float", "default", to_float},
    {"round", "precision method", round},
    {"abs", "", absolute},
    {"attr", "name",
     [](Subject value, Given arguments) {
       value.require_defined();
       return find_attribute(value, arguments[0]).value_or(Value::undefined(arguments[0]));
     }},
};

}  // namespace

const Builtin* find_filter(std::string_view name) {
  const Builtin* filter = find_builtin(kFilters, name);
  return filter != nullptr ? filter : find_sequence_filter(name);
}

}  // namespace katydid::jinja
