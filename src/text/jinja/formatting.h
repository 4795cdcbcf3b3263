#pragma once

#include <string>
#include <string_view>

#include "text/jinja/value.h"

namespace katydid::jinja {

// Python's `pattern % values`.
std::string percent_format(std::string_view pattern, const Value& values);

// Python's pattern.format(...).
std::string brace_format(std::string_view pattern, const Arguments& arguments);

// Python's int() of a float or of a string, and float() of a string. Empty where Python refuses.
std::optional<Integer> truncated(double number);
std::optional<Integer> parse_integer(std::string_view text, int base);
std::optional<double> parse_float(std::string_view text);

}  // namespace katydid::jinja
