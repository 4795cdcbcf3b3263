#pragma once

#include <optional>
#include <span>
#include <string_view>

#include "katydid/error.h"
#include "text/jinja/value.h"

// The filters, tests, methods and functions that templates can call.
namespace katydid::jinja {

// The arguments of a call. A parameter is asked for by its position, however it was passed.
struct Arguments {
  const Value* find(size_t position) const;
  const Value& operator[](size_t position) const;
  Value get(size_t position, const Value& fallback = nullptr) const;
  bool flag(size_t position) const { return get(position).truthy(); }
  // Empty when the argument is left out or None.
  std::optional<std::string_view> optional_string(size_t position) const;

  List positional;
  Dict keywords;
  std::string_view parameters;
};

// The table entries below are lambdas by the dozen; these keep each to a line.
using Subject = const Value&;
using Given = const Arguments&;

struct Builtin {
  // Refuses arguments that match no parameter.
  Value call(Subject subject, Arguments& arguments) const;

  // Both are lists with spaces between the words. A "*" among the parameters admits any further arguments.
  std::string_view names;
  std::string_view parameters;
  Value (*body)(Subject subject, Given arguments);
};

// What raise_exception() throws.
class Raised : public Error {
 public:
  using Error::Error;
};

bool has_word(std::string_view words, std::string_view word);

// Each gives null for an unknown name.
const Builtin* find_builtin(std::span<const Builtin> table, std::string_view name);
const Builtin* find_filter(std::string_view name);
const Builtin* find_sequence_filter(std::string_view name);
const Builtin* find_test(std::string_view name);

// range(), namespace() and the rest; undefined for an unknown name.
Value find_function(const Value& name);

// Python's getattr(): methods, and the members of namespaces and loops, but not a dict's items.
std::optional<Value> find_attribute(const Value& value, const Value& name);

// The (key, value) tuples of a dict.
List member_pairs(const Value& mapping);

}  // namespace katydid::jinja
