#include <algorithm>

#include "base/error.h"
#include "text/jinja/budget.h"
#include "text/jinja/builtins.h"
#include "text/jinja/formatting.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"

namespace katydid::jinja {
namespace {

constexpr size_t kNowhere = std::string_view::npos;

Value string_list(const std::vector<std::string_view>& pieces) {
  return {Kind::kList, List(pieces.begin(), pieces.end())};
}

template <std::string (*kChange)(std::string_view)>
Value changed(Subject text, Given) {
  return kChange(text.string());
}

template <bool (*kPredicate)(char32_t)>
Value consists_of(Subject text, Given) {
  const std::u32string letters = code_points(text.string());
  return !letters.empty() && std::all_of(letters.begin(), letters.end(), kPredicate);
}

template <Side kSide>
Value stripped(Subject text, Given arguments) {
  return strip(text.string(), kSide, arguments.optional_string(0));
}

template <Side kSide>
Value justified(Subject text, Given arguments) {
  const Value fill = arguments.get(1, " ");
  if (fill.length() != 1) fail("the fill must be one character");
  return padded(text.string(), arguments[0].index(), kSide, fill.string());
}

template <Side kFrom>
Value pieces(Subject text, Given arguments) {
  return string_list(split(text.string(), arguments.optional_string(0), arguments.get(1, -1).index(), kFrom));
}

template <Side kFrom>
Value partition(Subject text, Given arguments) {
  const auto parts = split(text.string(), arguments[0].string(), 1, kFrom);
  if (parts.size() == 2) return {Kind::kTuple, List{parts[0], arguments[0], parts[1]}};
  return {Kind::kTuple, kFrom == Side::kLeft ? List{text, "", ""} : List{"", "", text}};
}

// The part of the text that the optional `start` and `end` of a search leave.
Value window(Subject text, Given arguments) {
  return arguments.find(1) == nullptr ? text : get_slice(text, arguments[1], arguments.get(2), nullptr);
}

template <Side kSide>
Value has_affix(Subject text, Given arguments) {
  const Value part = window(text, arguments);
  for (const Value& affix : arguments[0].is(Kind::kTuple) ? arguments[0].list() : List{arguments[0]}) {
    const std::string& wanted = affix.string();
    if (kSide == Side::kLeft ? part.string().starts_with(wanted) : part.string().ends_with(wanted))
      return true;
  }
  return false;
}

template <Side kSide>
Value without_affix(Subject text, Given arguments) {
  const size_t size = arguments[0].string().size();
  if (!has_affix<kSide>(text, arguments).truthy()) return text;
  return text.string().substr(kSide == Side::kLeft ? size : 0, text.string().size() - size);
}

template <Side kFrom, bool kRequired>
Value position_of(Subject text, Given arguments) {
  const Value part = window(text, arguments);
  const std::string_view bytes = part.string();
  Budget::spend_on_text(bytes.size());
  const size_t found =
      kFrom == Side::kLeft ? bytes.find(arguments[0].string()) : bytes.rfind(arguments[0].string());
  if (found == kNowhere && kRequired) fail("the substring is not there");
  if (found == kNowhere) return -1;
  const size_t skipped = arguments.flag(1) ? get_slice(text, nullptr, arguments[1], nullptr).length() : 0;
  return skipped + count_code_points(bytes.substr(0, found));
}

Value count_substrings(Subject text, Given arguments) {
  const Value part = window(text, arguments);
  Budget::spend_on_text(part.string().size());
  if (arguments[0].string().empty()) return part.length() + 1;
  return split(part.string(), arguments[0].string()).size() - 1;
}

Value join(Subject separator, Given arguments) {
  std::string result;
  bool first = true;
  for (const Value& item : arguments[0].elements()) {
    Budget::spend(1);
    if (!std::exchange(first, false)) result += separator.string();
    result += item.string();
    Budget::check_text_size(result.size());
  }
  return result;
}

Value replace(Subject text, Given arguments) {
  return replaced(text.string(), arguments[0].string(), arguments[1].string(), arguments.get(2, -1).index());
}

Value zero_filled(Subject text, Given arguments) {
  const std::string& digits = text.string();
  const int sign = digits.starts_with('-') || digits.starts_with('+') ? 1 : 0;
  return digits.substr(0, sign) + padded(digits.substr(sign), arguments[0].index() - sign, Side::kLeft, "0");
}

constexpr Builtin kStringMethods[] = {
    {"strip", "chars", stripped<Side::kBoth>},
    {"lstrip", "chars", stripped<Side::kLeft>},
    {"rstrip", "chars", stripped<Side::kRight>},
    {"split", "sep maxsplit", pieces<Side::kLeft>},
    {"rsplit", "sep maxsplit", pieces<Side::kRight>},
    {"startswith", "prefix start end", has_affix<Side::kLeft>},
    {"endswith", "suffix start end", has_affix<Side::kRight>},
    {"removeprefix", "prefix", without_affix<Side::kLeft>},
    {"removesuffix", "suffix", without_affix<Side::kRight>},
    {"partition", "sep", partition<Side::kLeft>},
    {"rpartition", "sep", partition<Side::kRight>},
    {"splitlines", "keepends",
     [](Subject text, Given arguments) {
       return string_list(split_lines(text.string(), arguments.flag(0)));
     }},
    {"replace", "old new count", replace},
    {"join", "iterable", join},
    {"format", "*",
     [](Subject text, Given arguments) -> Value { return brace_format(text.string(), arguments); }},
    {"find", "sub start end", position_of<Side::kLeft, false>},
    {"rfind", "sub start end", position_of<Side::kRight, false>},
    {"index", "sub start end", position_of<Side::kLeft, true>},
    {"rindex", "sub start end", position_of<Side::kRight, true>},
    {"count", "sub start end", count_substrings},
    {"lower", "", changed<lower_case>},
    {"upper", "", changed<upper_case>},
    {"title", "", changed<title_case>},
    {"capitalize", "", changed<capitalized>},
    {"ljust", "width fillchar", justified<Side::kRight>},
    {"rjust", "width fillchar", justified<Side::kLeft>},
    {"center", "width fillchar", justified<Side::kBoth>},
    {"zfill", "width", zero_filled},
    {"isspace", "", consists_of<is_space>},
    {"isalpha", "", consists_of<is_letter>},
    {"isalnum", "", consists_of<is_alphanumeric>},
    {"isdigit isdecimal", "", consists_of<is_digit>},
    {"islower", "", [](Subject text, Given) -> Value { return is_lower_case(text.string()); }},
    {"isupper", "", [](Subject text, Given) -> Value { return is_upper_case(text.string()); }},
};

Value copy(Subject value, Given) { return value; }

Value member_values(Subject mapping, Given) {
  List values;
  for (const auto& member : mapping.dict()) values.push_back(member.second);
  return {Kind::kValues, std::move(values)};
}

constexpr Builtin kDictMethods[] = {
    {"get", "key default",
     [](Subject mapping, Given arguments) {
       const Value* found = find_member(mapping.dict(), arguments[0]);
       return found != nullptr ? *found : arguments.get(1);
     }},
    {"items", "", [](Subject mapping, Given) { return Value(Kind::kItems, member_pairs(mapping)); }},
    {"keys", "", [](Subject mapping, Given) { return Value(Kind::kKeys, mapping.elements().list()); }},
    {"values", "", member_values},
    {"copy", "", copy},
};

constexpr Builtin kListMethods[] = {
    {"index", "value",
     [](Subject items, Given arguments) -> Value {
       Budget::spend(items.length());
       for (size_t index = 0; index < items.length(); ++index) {
         if (equal(items.list()[index], arguments[0])) return index;
       }
       fail("the item is not in the list");
     }},
    {"count", "value",
     [](Subject items, Given arguments) -> Value {
       Budget::spend(items.length());
       return Integer{std::count_if(items.begin(), items.end(),
                                    [&](Subject item) { return equal(item, arguments[0]); })};
     }},
    {"copy", "", copy},
};

constexpr Builtin kLoopMethods[] = {
    {"cycle", "choice *",
     [](Subject loop, Given arguments) {
       return arguments[loop.loop().index % std::max<size_t>(arguments.positional.size(), 1)];
     }},
    {"changed", "*",
     [](Subject loop, Given arguments) -> Value {
       // Kept as text, so that a loop can never come to own itself.
       const std::string seen = to_repr({Kind::kList, arguments.positional});
       return std::exchange(loop.loop().last_seen_by_changed, seen) != seen;
     }},
};

std::optional<Value> bound_method(std::span<const Builtin> table, const Value& value, std::string_view name) {
  const Builtin* method = find_builtin(table, name);
  if (method == nullptr) return std::nullopt;
  return Value::function(
      [method, value](Arguments& arguments) {
        const Value result = method->call(value, arguments);
        return value.is_marked() && value.is(Kind::kString) && result.is(Kind::kString) ? result.marked()
                                                                                        : result;
      },
      value);
}

std::optional<Value> loop_attribute(const Value& value, const Value& key) {
  Loop& loop = value.loop();
  const std::string_view name = key.string();
  if (name == "index0") return loop.index;
  if (name == "index") return loop.index + 1;
  if (name == "first") return loop.index == 0;
  if (name == "last") return !loop.has(loop.index + 1);
  if (name == "length") return loop.length();
  if (name == "revindex") return loop.length() - loop.index;
  if (name == "revindex0") return loop.length() - loop.index - 1;
  if (name == "depth") return loop.depth + 1;
  if (name == "depth0") return loop.depth;
  if (name == "previtem" && loop.index > 0) return loop.items[loop.index - 1];
  if (name == "nextitem" && loop.has(loop.index + 1)) return loop.items[loop.index + 1];
  return bound_method(kLoopMethods, value, name);
}

// As in the sandbox that transformers uses, methods that would change their value are there but undefined.
Value forbidden_method(const Value& value, std::string_view name) {
  return Value::undefined(formatted("{0}.{1} (a template may not change a {0})", value.type_name(), name));
}

}  // namespace

std::optional<Value> find_attribute(const Value& value, const Value& name) {
  const std::string& word = name.string();
  switch (value.kind()) {
    case Kind::kString:
      return bound_method(kStringMethods, value, word);
    case Kind::kDict:
      if (has_word("clear pop popitem setdefault update", word)) return forbidden_method(value, word);
      return bound_method(kDictMethods, value, word);
    case Kind::kList:
      if (has_word("append clear extend insert pop remove reverse sort", word))
        return forbidden_method(value, word);
      return bound_method(kListMethods, value, word);
    case Kind::kTuple:
      if (value.is_marked() && has_word("grouper list", word)) return value.list()[word == "list" ? 1 : 0];
      return bound_method(kListMethods, value, word);
    case Kind::kLoop:
      return loop_attribute(value, name);
    case Kind::kNamespace: {
      // The sandbox hides every attribute that starts with an underscore.
      const Value* member = word.starts_with('_') ? nullptr : find_member(value.as_namespace().members, name);
      return member != nullptr ? std::optional(*member) : std::nullopt;
    }
    default:
      return std::nullopt;
  }
}

}  // namespace katydid::jinja
