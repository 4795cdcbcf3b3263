#include "text/jinja/value.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/json.h"
#include "text/jinja/budget.h"
#include "text/jinja/strings.h"

namespace katydid::jinja {
namespace {

constexpr int kMaxNesting = 300;

}  // namespace

Value::Value(std::string text) : kind_(Kind::kString) {
  Budget::check_text_size(text.size());
  Budget::spend(1);
  Budget::spend_on_text(text.size());
  contents_ = std::make_shared<std::string>(std::move(text));
}

Value::Value(Kind kind, List items) : kind_(kind) {
  Budget::spend(items.size());
  for (const Value& item : items) contain(item);
  contents_ = std::make_shared<List>(std::move(items));
}

Value::Value(Dict members) : kind_(Kind::kDict) {
  Budget::spend(members.size());
  for (const auto& [key, value] : members) {
    contain(key);
    contain(value);
  }
  contents_ = std::make_shared<Dict>(std::move(members));
}

void Value::contain(const Value& part) {
  if (part.nesting_ == kMaxNesting) fail("a value nests deeper than {} levels", kMaxNesting);
  nesting_ = std::max<uint16_t>(nesting_, part.nesting_ + 1);
}

Value Value::undefined(const Value& name) {
  return {Kind::kUndefined, name.is(Kind::kString) ? name.contents_ : nullptr};
}

Value Value::from_json(const Json& json) {
  if (json.is_string()) return json.get_ref<const std::string&>();
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_number_unsigned()) return Integer{json.get<uint64_t>()};
  if (json.is_number_integer()) return Integer{json.get<int64_t>()};
  if (json.is_number_float()) return json.get<double>();
  if (json.is_array()) {
    List items;
    items.reserve(json.size());
    for (const Json& item : json) items.push_back(from_json(item));
    return {Kind::kList, std::move(items)};
  }
  if (!json.is_object()) return nullptr;
  Dict members;
  members.reserve(json.size());
  for (const auto& [key, value] : json.get_ref<const Json::object_t&>()) {
    members.emplace_back(key, from_json(value));
  }
  return Value(std::move(members));
}

Value Value::new_namespace(Dict members) {
  const Value checked(std::move(members));
  Value result(Kind::kNamespace, std::make_shared<Namespace>(Namespace{checked.dict()}));
  result.contain(checked);
  return result;
}

Value Value::new_loop(const Value& source) {
  Value result(Kind::kLoop, std::make_shared<Loop>());
  result.contain(source);
  return result;
}

Value Value::function(Callable callable, const Value& source) {
  Value result(Kind::kCallable, std::make_shared<Callable>(std::move(callable)));
  result.contain(source);
  return result;
}

bool Value::is_same_object(const Value& other) const {
  if (kind_ != other.kind_ || is(Kind::kUndefined)) return false;
  return is_number() ? equal(*this, other) : contents_ == other.contents_;
}

bool Value::truthy() const {
  if (is(Kind::kUndefined) || is(Kind::kNone)) return false;
  if (is_integral()) return integer_ != 0;
  if (is(Kind::kFloat)) return real_ != 0;
  if (is(Kind::kString)) return !string().empty();
  if (is(Kind::kDict)) return !dict().empty();
  return !holds_list() || is(Kind::kGenerator) || !list().empty();
}

std::string_view Value::type_name() const {
  static constexpr std::array kNames = {
      "Undefined", "None",        "bool",       "int",       "float", "str",       "list", "tuple",   "range",
      "dict_keys", "dict_values", "dict_items", "generator", "dict",  "Namespace", "loop", "function"};
  return kNames.at(static_cast<size_t>(kind_));
}

Value Value::marked(bool mark) const {
  Value result = *this;
  result.marked_ = mark;
  return result;
}

Integer Value::integer() const {
  if (!is_integral()) fail_as_not("an integer");
  return integer_;
}

int64_t Value::index() const {
  constexpr Integer kFar = Integer{1} << 60;
  return static_cast<int64_t>(std::clamp(integer(), -kFar, kFar));
}

double Value::real() const {
  if (!is_number()) fail_as_not("a number");
  return is(Kind::kFloat) ? real_ : static_cast<double>(integer_);
}

const std::string& Value::string() const {
  if (!is(Kind::kString)) fail_as_not("a string");
  return *static_cast<const std::string*>(contents_.get());
}

const List& Value::list() const {
  if (!holds_list()) fail_as_not("a list");
  return *static_cast<const List*>(contents_.get());
}

const Dict& Value::dict() const {
  if (!is(Kind::kDict)) fail_as_not("a mapping");
  return *static_cast<const Dict*>(contents_.get());
}

Namespace& Value::as_namespace() const {
  if (!is(Kind::kNamespace)) fail_as_not("a namespace");
  return *static_cast<Namespace*>(contents_.get());
}

Loop& Value::loop() const {
  if (!is(Kind::kLoop)) fail_as_not("a loop");
  return *static_cast<Loop*>(contents_.get());
}

const Callable& Value::callable() const {
  if (is(Kind::kLoop) && loop().recurse) return loop().recurse;
  if (!is(Kind::kCallable)) fail_as_not("something to call");
  return *static_cast<const Callable*>(contents_.get());
}

Value Value::elements(size_t limit) const {
  List items;
  if (is(Kind::kGenerator)) {
    List& waiting = *static_cast<List*>(contents_.get());
    Budget::spend(waiting.size());
    const auto cut = waiting.begin() + static_cast<ptrdiff_t>(std::min(limit, waiting.size()));
    items.assign(waiting.begin(), cut);
    waiting.erase(waiting.begin(), cut);
  } else if (holds_list()) {
    Value result = marked(false);
    result.kind_ = Kind::kList;
    return result;
  } else if (is(Kind::kDict)) {
    for (const auto& member : dict()) items.push_back(member.first);
  } else if (is(Kind::kString)) {
    const std::string_view text = string();
    // Each code point becomes a string of its own, which weighs far more than a step's worth of text.
    Budget::spend(8 * std::min(limit, text.size()));
    for (size_t offset = 0; offset < text.size() && items.size() < limit;) {
      const size_t start = offset;
      next_code_point(text, offset);
      items.emplace_back(text.substr(start, offset - start));
    }
  } else if (!is(Kind::kUndefined)) {
    fail_as_not("something to loop over");
  }
  return {Kind::kList, std::move(items)};
}

size_t Value::length() const {
  if (is(Kind::kUndefined)) return 0;
  if (is(Kind::kString)) return count_code_points(string());
  if (is(Kind::kDict)) return dict().size();
  if (is(Kind::kLoop)) return loop().length();
  if (!holds_list() || is(Kind::kGenerator)) fail_as_not("something with a length");
  return list().size();
}

void Value::require_defined() const {
  if (!is(Kind::kUndefined)) return;
  if (!contents_) fail("an item that does not exist is used");
  fail("'{}' is undefined", *static_cast<const std::string*>(contents_.get()));
}

void Value::fail_as_not(std::string_view expected) const {
  require_defined();
  fail("expected {}, not {}", expected, type_name());
}

bool Loop::has(size_t position) {
  while (position >= items.size() && fetch) {
    std::optional<Value> item = fetch();
    if (!item) break;
    items.push_back(std::move(*item));
  }
  return position < items.size();
}

size_t Loop::length() {
  has(SIZE_MAX);
  return items.size();
}

bool equal(const Value& left, const Value& right) {
  if (left.is_integral() && right.is_integral()) return left.integer() == right.integer();
  if (left.is_number() && right.is_number()) return left.real() == right.real();
  if (left.kind() != right.kind()) return false;
  if (left.is(Kind::kUndefined)) return true;
  if (left.is(Kind::kString)) {
    if (left.string().size() != right.string().size()) return false;
    Budget::spend_on_text(left.string().size());
    return left.string() == right.string();
  }
  if (left.is_same_object(right)) return true;
  if (left.is(Kind::kDict)) {
    return left.length() == right.length() &&
           std::all_of(left.dict().begin(), left.dict().end(), [&](const auto& member) {
             const Value* other = find_member(right.dict(), member.first);
             return other != nullptr && equal(member.second, *other);
           });
  }
  if (!left.holds_list() || left.is(Kind::kGenerator) || left.is(Kind::kValues)) return false;
  if (left.length() != right.length()) return false;
  Budget::spend(left.length());
  if (left.is_indexable()) return std::equal(left.begin(), left.end(), right.begin(), equal);
  Budget::spend(left.length() * left.length());
  return std::is_permutation(left.begin(), left.end(), right.begin(), equal);
}

const Value* find_member(const Dict& members, const Value& key) {
  Budget::spend(1 + members.size() / 8);
  for (const auto& [name, value] : members) {
    if (equal(name, key)) return &value;
  }
  return nullptr;
}

void set_member(Dict& members, const Value& key, Value value) {
  if (key.is(Kind::kList) || key.is(Kind::kDict)) key.fail_as_not("a key");
  if (const Value* found = find_member(members, key)) {
    *const_cast<Value*>(found) = std::move(value);
  } else {
    members.emplace_back(key, std::move(value));
  }
}

}  // namespace katydid::jinja
