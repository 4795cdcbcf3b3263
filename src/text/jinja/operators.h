#pragma once

#include "text/jinja/value.h"

// Python's operators, and Jinja's two ways to look inside a value.
namespace katydid::jinja {

using BinaryOperator = Value (*)(const Value& left, const Value& right);

// By its spelling: "+", "//", "<=", "in", "not in" and so on. Null when there is none.
BinaryOperator find_operator(std::string_view spelling);

bool less(const Value& left, const Value& right);
bool contains(const Value& container, const Value& item);
Value add(const Value& left, const Value& right);
Value modulo(const Value& left, const Value& right);
Value negate(const Value& value);

// value.name prefers a method to an item of that name; value[key] prefers the item.
Value get_attribute(const Value& value, const Value& name);
Value get_item(const Value& value, const Value& key);
// A bound that is left out is None.
Value get_slice(const Value& value, const Value& start, const Value& stop, const Value& step);

}  // namespace katydid::jinja
