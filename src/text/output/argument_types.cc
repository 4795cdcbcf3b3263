#include "text/output/argument_types.h"

#include <span>
#include <utility>
#include <vector>

#include "base/json.h"
#include "text/output/markers.h"

namespace katydid {
namespace {

constexpr JsonTypes kNumberType = 2;
constexpr JsonTypes kBooleanType = 4;
constexpr JsonTypes kNullType = 8;
constexpr JsonTypes kArrayType = 16;
constexpr JsonTypes kObjectType = 32;

// References can form cycles, or multiply at every level, so only so many parts of a schema are looked at.
constexpr size_t kMostAlternatives = 64;
constexpr int64_t kMostMembersSearched = int64_t{1} << 24;

JsonTypes named_type(std::string_view name) {
  constexpr std::pair<std::string_view, JsonTypes> kNames[] = {
      {"string", kStringType}, {"number", kNumberType}, {"integer", kNumberType}, {"boolean", kBooleanType},
      {"null", kNullType},     {"array", kArrayType},   {"object", kObjectType}};
  for (const auto& [known, type] : kNames) {
    if (name == known) return type;
  }
  return 0;
}

class SchemaReader {
 public:
  // Null if absent. Members are found by a linear search, and so count against the allowance.
  const Json& member(const Json& object, const std::string& key) {
    if (!object.is_object() || !spend(object)) return absent_;
    const auto found = object.find(key);
    return found == object.end() ? absent_ : *found;
  }

  // The schema, and those that it refers to or is composed of.
  std::vector<const Json*> alternatives(const Json& schema, const Json& root) {
    std::vector<const Json*> found = {&schema};
    for (size_t index = 0; index < found.size() && found.size() < kMostAlternatives; ++index) {
      const Json& current = *found[index];
      if (const Json& reference = member(current, "$ref"); reference.is_string() && spend(reference)) {
        found.push_back(&resolve(reference.get_ref<const std::string&>(), root));
      }
      for (const char* key : {"anyOf", "oneOf", "allOf"}) {
        for (const Json& part : member(current, key)) {
          if (found.size() >= kMostAlternatives) break;
          found.push_back(&part);
        }
      }
    }
    return found;
  }

  JsonTypes types(const Json& schema, const Json& root) {
    JsonTypes types = 0;
    for (const Json* part : alternatives(schema, root)) {
      // Iterating over a single name gives that name.
      if (const Json& names = member(*part, "type"); spend(names)) {
        for (const Json& name : names)
          types |= name.is_string() ? named_type(name.get_ref<const std::string&>()) : 0;
      }
      if (const Json& values = member(*part, "enum"); spend(values)) {
        for (const Json& value : values) types |= named_type(value.type_name());
      }
      if (const Json& value = member(*part, "const"); !value.is_null())
        types |= named_type(value.type_name());
      if (member(*part, "nullable") == true) types |= kNullType;
    }
    return types;
  }

  bool spend(const Json& value) {
    allowance_ -=
        static_cast<int64_t>(value.is_string() ? value.get_ref<const std::string&>().size() : value.size());
    return allowance_ >= 0;
  }

 private:
  const Json& resolve(std::string_view reference, const Json& root) {
    if (!reference.starts_with('#')) return absent_;
    const Json* target = &root;
    for (size_t slash = reference.find('/'); slash != std::string_view::npos;) {
      const size_t start = slash + 1;
      slash = reference.find('/', start);
      target = &member(*target, std::string(reference.substr(start, slash - start)));
    }
    return *target;
  }

  const Json absent_;
  int64_t allowance_ = kMostMembersSearched;
};

// Of valid JSON text.
JsonTypes written_type(std::string_view text) {
  switch (text.front()) {
    case '"':
      return kStringType;
    case '[':
      return kArrayType;
    case '{':
      return kObjectType;
    case 'n':
      return kNullType;
    case 't':
    case 'f':
      return kBooleanType;
    default:
      return kNumberType;
  }
}

// The library forgives a byte-order mark and stops at a NUL, and a client's parser does neither.
bool is_json(std::string_view text) {
  return !text.starts_with('\xEF') && text.find('\0') == std::string_view::npos && Json::accept(text);
}

// Respells the strings and constants of a Python literal. Whether the result is JSON is the caller's to
// check.
std::string python_as_json(std::string_view text) {
  constexpr std::pair<std::string_view, std::string_view> kOutside[] = {
      {"True", "true"}, {"False", "false"}, {"None", "null"}};
  constexpr std::pair<std::string_view, std::string_view> kInside[] = {
      {R"(\\)", R"(\\)"}, {R"(\')", "'"}, {R"(\")", R"(\")"}, {R"(\x)", R"(\u00)"}, {"\"", R"(\")"}};
  std::string json;
  for (char quote = 0; !text.empty();) {
    std::pair spelling(text.substr(0, 1), text.substr(0, 1));
    if (quote == 0 ? text.front() == '\'' || text.front() == '"' : text.front() == quote) {
      quote = quote == 0 ? text.front() : '\0';
      spelling.second = "\"";
    } else {
      using Spellings = std::span<const std::pair<std::string_view, std::string_view>>;
      for (const auto& known : quote == 0 ? Spellings(kOutside) : Spellings(kInside)) {
        if (text.starts_with(known.first)) spelling = known;
      }
    }
    json += spelling.second;
    text.remove_prefix(spelling.first.size());
  }
  return json;
}

}  // namespace

ArgumentTypes::ArgumentTypes(const Json& tools) {
  SchemaReader reader;
  for (const Json& tool : tools) {
    const Json& function = reader.member(tool, "function");
    const Json& name = reader.member(function, "name");
    if (!name.is_string()) continue;
    auto& arguments = functions_[name.get<std::string>()];
    const Json& root = reader.member(function, "parameters");
    for (const Json* part : reader.alternatives(root, root)) {
      const Json& properties = reader.member(*part, "properties");
      if (!properties.is_object() || !reader.spend(properties)) continue;
      for (const auto& [key, schema] : properties.get_ref<const Json::object_t&>()) {
        arguments[key] |= reader.types(schema, root);
      }
    }
  }
}

JsonTypes ArgumentTypes::of(std::string_view function, std::string_view argument) const {
  const auto arguments = functions_.find(function);
  if (arguments == functions_.end()) return 0;
  const auto found = arguments->second.find(argument);
  return found == arguments->second.end() ? 0 : found->second;
}

std::string typed_value(std::string_view written, JsonTypes allowed) {
  const std::string_view text = trim_whitespace(written);
  const auto is_declared = [&](std::string_view json) {
    return (allowed & ~kStringType & written_type(json)) != 0;
  };
  if (is_json(text) && ((allowed & kStringType) == 0 || is_declared(text))) return std::string(text);
  // Some templates print values with Python's str(), and so their models write them that way.
  if (std::string json = python_as_json(text); is_json(json) && is_declared(json)) return json;
  return json_text(written);
}

}  // namespace katydid
