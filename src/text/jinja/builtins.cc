#include "text/jinja/builtins.h"

#include <chrono>
#include <ctime>

#include "base/error.h"
#include "text/jinja/budget.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"

namespace katydid::jinja {
namespace {

// The same bound as Jinja's sandbox has.
constexpr size_t kMaxRange = 100'000;

std::string_view take_word(std::string_view& words) {
  const std::string_view word = words.substr(0, words.find(' '));
  words.remove_prefix(std::min(word.size() + 1, words.size()));
  return word;
}

std::string_view word_at(std::string_view words, size_t position) {
  for (; position > 0 && !words.empty(); --position) take_word(words);
  return take_word(words);
}

Value make_range(Subject, Given arguments) {
  const bool has_start = arguments.find(1) != nullptr;
  const Integer stop = arguments[has_start ? 1 : 0].integer();
  const Integer step = arguments.get(2, 1).integer();
  if (step == 0) fail("the step of a range is zero");
  List items;
  for (Integer item = has_start ? arguments[0].integer() : 0; step > 0 ? item < stop : item > stop;
       item += step) {
    if (items.size() == kMaxRange) fail("a range has more than {} items", kMaxRange);
    items.emplace_back(item);
  }
  return {Kind::kRange, std::move(items)};
}

Dict collect_members(Given arguments) {
  Dict members;
  if (arguments.positional.size() > 1) fail("a dict is made from at most one other value");
  for (const Value& source : arguments.positional) {
    source.require_defined();
    for (const Value& entry :
         source.is(Kind::kDict) ? member_pairs(source) : List(source.elements().list())) {
      const Value pair = entry.elements();
      if (pair.length() != 2) fail("a dict is made from pairs");
      set_member(members, pair.list()[0], pair.list()[1]);
    }
  }
  for (const auto& [key, value] : arguments.keywords) set_member(members, key, value);
  return members;
}

Value make_joiner(Subject, Given arguments) {
  const Value separator = arguments.get(0, ", ");
  return Value::function(
      [separator, used = false](Arguments&) mutable {
        return std::exchange(used, true) ? separator : Value("");
      },
      separator);
}

Value strftime_now(Subject, Given arguments) {
  const auto since_epoch = std::chrono::system_clock::now().time_since_epoch();
  const auto microseconds = std::chrono::duration_cast<std::chrono::microseconds>(since_epoch).count();
  const std::time_t seconds = microseconds / 1'000'000;
  std::tm local{};
  localtime_r(&seconds, &local);

  // Python fills in these three itself; its datetime.now() has no zone.
  const std::string& given = arguments[0].string();
  std::string pattern;
  for (size_t index = 0; index < given.size(); ++index) {
    const std::string piece = given.substr(index, given[index] == '%' ? 2 : 1);
    index += piece.size() - 1;
    pattern += piece == "%f"              ? formatted("{:06}", microseconds % 1'000'000)
               : has_word("%z %Z", piece) ? ""
                                          : piece;
  }
  std::string text = repeated(" ", static_cast<int64_t>(16 * pattern.size() + 64));
  text.resize(std::strftime(text.data(), text.size(), pattern.c_str(), &local));
  return text;
}

constexpr Builtin kFunctions[] = {
    {"range", "start stop step", make_range},
    {"dict", "*", [](Subject, Given arguments) { return Value(collect_members(arguments)); }},
    {"namespace", "*",
     [](Subject, Given arguments) { return Value::new_namespace(collect_members(arguments)); }},
    {"joiner", "sep", make_joiner},
    {"strftime_now", "format", strftime_now},
    {"raise_exception", "message",
     [](Subject, Given arguments) -> Value { throw Raised(to_text(arguments[0])); }},
};

template <Kind kKind>
Value is_kind(Subject value, Given) {
  return value.is(kKind);
}

Value is_iterable(Subject value, Given) {
  return value.is(Kind::kUndefined) || value.is(Kind::kString) || value.holds_list() ||
         value.is(Kind::kDict) || value.is(Kind::kLoop);
}

Value is_sequence(Subject value, Given) {
  return value.is(Kind::kUndefined) || value.is_indexable() || value.is(Kind::kDict);
}

Value is_callable(Subject value, Given) {
  return value.is(Kind::kUndefined) || value.is(Kind::kLoop) || value.is(Kind::kCallable);
}

Value compare(std::string_view spelling, Subject value, Given arguments) {
  return find_operator(spelling)(value, arguments[0]);
}

constexpr Builtin kTests[] = {
    {"defined", "", [](Subject value, Given) -> Value { return !value.is(Kind::kUndefined); }},
    {"undefined", "", is_kind<Kind::kUndefined>},
    {"none", "", is_kind<Kind::kNone>},
    {"string", "", is_kind<Kind::kString>},
    {"mapping", "", is_kind<Kind::kDict>},
    {"boolean", "", is_kind<Kind::kBoolean>},
    {"integer", "", is_kind<Kind::kInteger>},
    {"float", "", is_kind<Kind::kFloat>},
    {"number", "", [](Subject value, Given) -> Value { return value.is_number(); }},
    {"true", "", [](Subject value, Given) -> Value { return value.is_same_object(true); }},
    {"false", "", [](Subject value, Given) -> Value { return value.is_same_object(false); }},
    {"iterable", "", is_iterable},
    {"sequence", "", is_sequence},
    {"callable", "", is_callable},
    {"== eq equalto", "other", [](Subject value, Given given) -> Value { return equal(value, given[0]); }},
    {"!= ne", "other", [](Subject value, Given given) -> Value { return !equal(value, given[0]); }},
    {"< lt lessthan", "other", [](Subject value, Given given) { return compare("<", value, given); }},
    {"> gt greaterthan", "other", [](Subject value, Given given) { return compare(">", value, given); }},
    {"<= le", "other", [](Subject value, Given given) { return compare("<=", value, given); }},
    {">= ge", "other", [](Subject value, Given given) { return compare(">=", value, given); }},
    {"in", "seq", [](Subject value, Given given) -> Value { return contains(given[0], value); }},
    {"sameas", "other", [](Subject value, Given given) -> Value { return value.is_same_object(given[0]); }},
    {"odd", "", [](Subject value, Given) -> Value { return equal(modulo(value, 2), 1); }},
    {"even", "", [](Subject value, Given) -> Value { return equal(modulo(value, 2), 0); }},
    {"divisibleby", "num",
     [](Subject value, Given given) -> Value { return equal(modulo(value, given[0]), 0); }},
    {"lower", "", [](Subject value, Given) -> Value { return is_lower_case(to_text(value)); }},
    {"upper", "", [](Subject value, Given) -> Value { return is_upper_case(to_text(value)); }},
    {"escaped", "",
     [](Subject value, Given) -> Value { return value.is(Kind::kString) && value.is_marked(); }},
    {"filter", "", [](Subject value, Given) -> Value { return find_filter(to_text(value)) != nullptr; }},
    {"test", "", [](Subject value, Given) -> Value { return find_test(to_text(value)) != nullptr; }},
};

}  // namespace

const Value* Arguments::find(size_t position) const {
  if (position < positional.size()) return &positional[position];
  for (const auto& [name, value] : keywords) {
    if (name.string() == word_at(parameters, position)) return &value;
  }
  return nullptr;
}

const Value& Arguments::operator[](size_t position) const {
  const Value* found = find(position);
  if (found == nullptr) fail("the argument '{}' is missing", word_at(parameters, position));
  return *found;
}

Value Arguments::get(size_t position, const Value& fallback) const {
  const Value* found = find(position);
  return found != nullptr ? *found : fallback;
}

std::optional<std::string_view> Arguments::optional_string(size_t position) const {
  const Value* found = find(position);
  if (found == nullptr || found->is(Kind::kNone)) return std::nullopt;
  return found->string();
}

Value Builtin::call(Subject subject, Arguments& arguments) const {
  const Budget::Level level;
  arguments.parameters = parameters;
  if (!parameters.ends_with('*')) {
    const size_t count = arguments.positional.size();
    if (count > 0 && word_at(parameters, count - 1).empty())
      fail("too many arguments for {}", word_at(names, 0));
    for (const auto& [name, value] : arguments.keywords) {
      if (!has_word(parameters, name.string()))
        fail("{} has no parameter '{}'", word_at(names, 0), name.string());
    }
  }
  return body(subject, arguments);
}

bool has_word(std::string_view words, std::string_view word) {
  while (words.size() >= word.size() && !words.empty()) {
    if (take_word(words) == word) return true;
  }
  return false;
}

const Builtin* find_builtin(std::span<const Builtin> table, std::string_view name) {
  for (const Builtin& builtin : table) {
    if (has_word(builtin.names, name)) return &builtin;
  }
  return nullptr;
}

const Builtin* find_test(std::string_view name) { return find_builtin(kTests, name); }

Value find_function(const Value& name) {
  const Builtin* function = find_builtin(kFunctions, name.string());
  if (function == nullptr) return Value::undefined(name);
  return Value::function([function](Arguments& arguments) { return function->call({}, arguments); });
}

List member_pairs(const Value& mapping) {
  List pairs;
  for (const auto& [key, value] : mapping.dict()) pairs.emplace_back(Kind::kTuple, List{key, value});
  return pairs;
}

}  // namespace katydid::jinja
