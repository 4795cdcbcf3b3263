#include "text/jinja/operators.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "text/jinja/budget.h"
#include "text/jinja/builtins.h"
#include "text/jinja/formatting.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"

namespace katydid::jinja {
namespace {

[[noreturn]] void fail_on_operands(std::string_view spelling, const Value& left, const Value& right) {
  left.require_defined();
  right.require_defined();
  fail("'{}' does not work between {} and {}", spelling, left.type_name(), right.type_name());
}

// Whether the arithmetic is done in integers; if not, it is done in floats.
bool both_integral(std::string_view spelling, const Value& left, const Value& right) {
  if (!left.is_number() || !right.is_number()) fail_on_operands(spelling, left, right);
  return left.is_integral() && right.is_integral();
}

// Python's integers have no bounds. Ours stop far enough from their type's that sums cannot wrap.
Value checked(Integer number, bool overflowed = false) {
  constexpr Integer kLimit = Integer{1} << 120;
  if (overflowed || number > kLimit || number < -kLimit) fail("an integer grows too large");
  return number;
}

bool is_list_or_tuple(const Value& value) { return value.is(Kind::kList) || value.is(Kind::kTuple); }

Value subtract(const Value& left, const Value& right) {
  if (both_integral("-", left, right)) return checked(left.integer() - right.integer());
  return left.real() - right.real();
}

Value multiply(const Value& left, const Value& right) {
  if (left.is_integral() && right.is_indexable()) return multiply(right, left);
  if (left.is(Kind::kString) && right.is_integral()) {
    return Value(repeated(left.string(), right.index())).marked(left.is_marked());
  }
  if (is_list_or_tuple(left) && right.is_integral()) {
    const size_t count = left.truthy() ? std::max<int64_t>(right.index(), 0) : 0;
    // The count alone first, so that the product cannot overflow.
    Budget::spend(count);
    Budget::spend(count * left.length());
    List items;
    for (size_t turn = 0; turn < count; ++turn) items.insert(items.end(), left.begin(), left.end());
    return {left.kind(), std::move(items)};
  }
  if (!both_integral("*", left, right)) return left.real() * right.real();
  Integer product = 0;
  const bool overflowed = __builtin_mul_overflow(left.integer(), right.integer(), &product);
  return checked(product, overflowed);
}

// Whether the division is done in integers.
bool check_division(std::string_view spelling, const Value& left, const Value& right) {
  const bool integral = both_integral(spelling, left, right);
  if (!right.truthy()) fail("division by zero");
  return integral;
}

Value divide(const Value& left, const Value& right) {
  check_division("/", left, right);
  return left.real() / right.real();
}

Value floor_divide(const Value& left, const Value& right) {
  const bool integral = check_division("//", left, right);
  const Value rest = modulo(left, right);
  if (integral) return (left.integer() - rest.integer()) / right.integer();
  return std::copysign(std::round((left.real() - rest.real()) / right.real()), left.real() / right.real());
}

Value power(const Value& left, const Value& right) {
  if (!both_integral("**", left, right) || right.integer() < 0) {
    const double result = std::pow(left.real(), right.real());
    if (!std::isfinite(result)) fail("a power has no finite, real value");
    return result;
  }
  Budget::spend(right.index());
  Value result = 1;
  for (Integer turn = 0; turn < right.integer(); ++turn) result = multiply(result, left);
  return result;
}

bool at_most(const Value& left, const Value& right) { return less(left, right) || equal(left, right); }

struct Spelling {
  std::string_view text;
  BinaryOperator apply;
};

using Operand = const Value&;

constexpr Spelling kOperators[] = {
    {"+", add},
    {"-", subtract},
    {"*", multiply},
    {"/", divide},
    {"//", floor_divide},
    {"%", modulo},
    {"**", power},
    {"~", [](Operand left, Operand right) -> Value { return to_text(left) + to_text(right); }},
    {"==", [](Operand left, Operand right) -> Value { return equal(left, right); }},
    {"!=", [](Operand left, Operand right) -> Value { return !equal(left, right); }},
    {"<", [](Operand left, Operand right) -> Value { return less(left, right); }},
    {">", [](Operand left, Operand right) -> Value { return less(right, left); }},
    {"<=", [](Operand left, Operand right) -> Value { return at_most(left, right); }},
    {">=", [](Operand left, Operand right) -> Value { return at_most(right, left); }},
    {"in", [](Operand left, Operand right) -> Value { return contains(right, left); }},
    {"not in", [](Operand left, Operand right) -> Value { return !contains(right, left); }},
};

Value substring(const Value& text, size_t first, size_t count) {
  std::string_view rest = text.string();
  rest.remove_prefix(byte_offset(rest, first));
  return Value(rest.substr(0, byte_offset(rest, count))).marked(text.is_marked());
}

}  // namespace

BinaryOperator find_operator(std::string_view spelling) {
  for (const Spelling& entry : kOperators) {
    if (entry.text == spelling) return entry.apply;
  }
  return nullptr;
}

bool less(const Value& left, const Value& right) {
  Budget::spend(1);
  if (left.is(Kind::kString) && right.is(Kind::kString)) {
    Budget::spend_on_text(std::min(left.string().size(), right.string().size()));
    // UTF-8 sorts in code point order.
    return left.string() < right.string();
  }
  if (is_list_or_tuple(left) && left.kind() == right.kind()) {
    const auto [ours, theirs] = std::mismatch(left.begin(), left.end(), right.begin(), right.end(), equal);
    return theirs != right.end() && (ours == left.end() || less(*ours, *theirs));
  }
  return both_integral("<", left, right) ? left.integer() < right.integer() : left.real() < right.real();
}

bool contains(const Value& container, const Value& item) {
  if (container.is(Kind::kString)) {
    Budget::spend_on_text(container.string().size());
    return container.string().find(item.string()) != std::string::npos;
  }
  if (container.is(Kind::kDict)) {
    if (item.is(Kind::kList) || item.is(Kind::kDict)) item.fail_as_not("a key");
    return find_member(container.dict(), item) != nullptr;
  }
  const Value items = container.elements();
  Budget::spend(items.length() / 4);
  return std::any_of(items.begin(), items.end(), [&](const Value& other) { return equal(item, other); });
}

Value add(const Value& left, const Value& right) {
  if (left.is(Kind::kString) && right.is(Kind::kString)) {
    if (!left.is_marked() && !right.is_marked()) return left.string() + right.string();
    // Jinja escapes whatever is added to a safe string, and models were trained on the outcome.
    return Value(as_markup(left).string() + as_markup(right).string()).marked();
  }
  if (is_list_or_tuple(left) && left.kind() == right.kind()) {
    List items = left.list();
    items.insert(items.end(), right.begin(), right.end());
    return {left.kind(), std::move(items)};
  }
  if (both_integral("+", left, right)) return checked(left.integer() + right.integer());
  return left.real() + right.real();
}

Value modulo(const Value& left, const Value& right) {
  if (left.is(Kind::kString)) return percent_format(left.string(), right);
  // The remainder takes the divisor's sign.
  if (check_division("%", left, right)) {
    const Integer rest = left.integer() % right.integer();
    return rest != 0 && (rest < 0) != (right.integer() < 0) ? rest + right.integer() : rest;
  }
  const double rest = std::fmod(left.real(), right.real());
  if (rest == 0) return std::copysign(0.0, right.real());
  return (rest < 0) != (right.real() < 0) ? rest + right.real() : rest;
}

Value negate(const Value& value) {
  return value.is_integral() ? Value(-value.integer()) : Value(-value.real());
}

Value get_attribute(const Value& value, const Value& name) {
  value.require_defined();
  if (std::optional<Value> attribute = find_attribute(value, name)) return std::move(*attribute);
  const Value* item = value.is(Kind::kDict) ? find_member(value.dict(), name) : nullptr;
  return item != nullptr ? *item : Value::undefined(name);
}

Value get_item(const Value& value, const Value& key) {
  value.require_defined();
  if (value.is(Kind::kDict)) {
    if (const Value* item = find_member(value.dict(), key)) return *item;
  } else if (value.is_indexable() && key.is_integral()) {
    const auto size = static_cast<int64_t>(value.length());
    const int64_t position = key.index() < 0 ? key.index() + size : key.index();
    if (position < 0 || position >= size) return {};
    return value.is(Kind::kString) ? substring(value, position, 1) : value.list()[position];
  }
  return key.is(Kind::kString) ? find_attribute(value, key).value_or(Value::undefined(key)) : Value();
}

Value get_slice(const Value& value, const Value& start, const Value& stop, const Value& step) {
  if (!value.is_indexable()) value.fail_as_not("a list or a string to slice");
  const int64_t stride = step.is(Kind::kNone) ? 1 : step.index();
  if (stride == 0) fail("the step of a slice is zero");
  const auto size = static_cast<int64_t>(value.length());
  const int64_t lowest = stride > 0 ? 0 : -1;
  const int64_t highest = size + lowest;
  const auto resolve = [&](const Value& bound, int64_t fallback) {
    if (bound.is(Kind::kNone)) return fallback;
    return std::clamp(bound.index() < 0 ? bound.index() + size : bound.index(), lowest, highest);
  };
  const int64_t first = resolve(start, stride > 0 ? lowest : highest);
  const int64_t last = resolve(stop, stride > 0 ? highest : lowest);
  if (value.is(Kind::kString) && stride == 1)
    return substring(value, first, std::max<int64_t>(last - first, 0));

  const Value source = value.elements();
  List items;
  for (int64_t position = first; stride > 0 ? position < last : position > last; position += stride) {
    items.push_back(source.list()[position]);
  }
  if (!value.is(Kind::kString)) return {value.kind(), std::move(items)};
  std::string text;
  for (const Value& letter : items) text += letter.string();
  return Value(std::move(text)).marked(value.is_marked());
}

}  // namespace katydid::jinja
