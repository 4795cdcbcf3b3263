#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>

#include "base/json_fwd.h"

namespace katydid {

// A set of JSON's types. The empty set says that nothing is known.
using JsonTypes = uint8_t;
constexpr JsonTypes kStringType = 1;

// A request's functions, with the types that their schemas allow each argument. Formats that write values
// without quotes leave only the schema to tell 7 from "7".
class ArgumentTypes {
 public:
  ArgumentTypes() = default;
  // `tools` is a list in OpenAI's form. Whatever is malformed in it counts as unknown.
  explicit ArgumentTypes(const Json& tools);

  bool has(std::string_view function) const { return functions_.contains(function); }
  JsonTypes of(std::string_view function, std::string_view argument) const;

 private:
  std::map<std::string, std::map<std::string, JsonTypes, std::less<>>, std::less<>> functions_;
};

// The JSON text of a value that was written without quotes. It is a string if it can be nothing else.
std::string typed_value(std::string_view written, JsonTypes allowed);

}  // namespace katydid
