#pragma once

#include <optional>
#include <string>

#include "text/jinja/value.h"

namespace katydid::jinja {

// Python's str() and repr().
std::string to_text(const Value& value);
std::string to_repr(const Value& value);

// str() as a value. A string stays itself, with its mark.
Value as_string(const Value& value);
// Safe as HTML: escaped and marked, unless it is marked already.
Value as_markup(const Value& value);

struct JsonStyle {
  bool ensure_ascii = false;
  bool sort_keys = false;
  std::optional<std::string> indent;
  std::string item_separator = ", ";
  std::string key_separator = ": ";
};

// Python's json.dumps().
std::string to_json(const Value& value, const JsonStyle& style = {});

}  // namespace katydid::jinja
