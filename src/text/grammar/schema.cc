#include "text/grammar/schema.h"

#include <algorithm>
#include <deque>
#include <map>
#include <set>
#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "text/grammar/patterns.h"
#include "text/grammar/schema_algebra.h"

namespace katydid {
namespace {

constexpr std::string_view kDefinitions = "#/$defs/";
// Each pair of them is compared.
constexpr size_t kMaxOneOf = 64;
// Merging copies schemas, so a small one could otherwise grow without end.
constexpr size_t kMaxRestatedBytes = size_t{16} << 20;

constexpr std::string_view kUnenforceable[] = {
    "not",      "if",          "then",        "else",         "$dynamicRef",       "$recursiveRef",
    "contains", "minContains", "maxContains", "dependencies", "dependentRequired", "dependentSchemas"};

void copy_keywords(const Json& from, Json& to, std::initializer_list<const char*> keywords) {
  for (const char* keyword : keywords) {
    if (from.contains(keyword)) to[keyword] = from[keyword];
  }
}

std::optional<int64_t> read_count(const Json& schema, const char* keyword) {
  if (!schema.contains(keyword)) return std::nullopt;
  const Json& value = schema[keyword];
  if (!has_type(value, "integer") || value < 0) fail("{} must be a whole number", keyword);
  return static_cast<int64_t>(std::min(value.get<double>(), double{INT32_MAX}));
}

std::string read_text(const Json& schema, const char* keyword) {
  if (!schema[keyword].is_string()) fail("{} must be a string", keyword);
  return schema[keyword];
}

Json one_or_any_of(Json parts) {
  if (parts.empty()) fail("no value can fit");
  return parts.size() == 1 ? std::move(parts[0]) : Json{{"anyOf", std::move(parts)}};
}

// The one reference that a schema consists of, if that is all that it asserts.
const Json* lone_reference(const Json& schema) {
  if (!schema.is_object()) return nullptr;
  const Json* reference = nullptr;
  for (const auto& [keyword, value] : schema.items()) {
    if (type_constrained_by(keyword).empty()) continue;
    if (reference != nullptr) return nullptr;
    if (keyword == "$ref") reference = &value;
    if (keyword == "allOf" && value.is_array() && value.size() == 1) reference = lone_reference(value[0]);
    if (reference == nullptr) return nullptr;
  }
  return reference;
}

class Restater {
 public:
  explicit Restater(const Json& root) : root_(root) {}

  Json restate_all(const Json& schema) {
    try {
      Json result = restate(flattened(schema, root_));
      Json definitions = Json::object();
      for (size_t index = 0; index < referents_.size(); ++index) {
        place_ = {referents_[index].first};
        definitions[std::to_string(index)] = restate(flattened(*referents_[index].second, root_));
      }
      if (!definitions.empty()) result["$defs"] = std::move(definitions);
      return result;
    } catch (const Error& error) {
      std::string place;
      for (const std::string& step : place_) place += (place.empty() ? "" : "/") + step.substr(0, 64);
      fail("{} (at {})", error.what(), place);
    }
  }

 private:
  Json restate_part(const Json& schema, std::string step) {
    place_.push_back(std::move(step));
    if (std::ssize(place_) > kMaxSchemaDepth) fail("schemas may nest only {} deep", kMaxSchemaDepth);
    if (++parts_ > kMaxSchemaParts) fail("a schema may have only {} parts", kMaxSchemaParts);
    const Json* reference = lone_reference(schema);
    Json result = reference != nullptr ? restate_reference(*reference) : restate(flattened(schema, root_));
    place_.pop_back();
    return result;
  }

  Json restate_reference(const Json& reference) {
    const Json* target = &resolve_reference(reference, root_);
    const auto [entry, added] = numbers_.try_emplace(target, referents_.size());
    if (added) referents_.emplace_back(reference, target);
    return {{"$ref", formatted("{}{}", kDefinitions, entry->second)}};
  }

  Json restate(const Json& flat) {
    spend(flat);
    for (const std::string_view keyword : kUnenforceable) {
      if (flat.contains(keyword)) fail("the keyword {} cannot be enforced", keyword);
    }
    if (flat.contains("anyOf")) return restate_choice(flat, "anyOf");
    if (flat.contains("oneOf")) return restate_choice(flat, "oneOf");
    if (flat.contains("enum")) return restate_enum(flat);
    const std::vector<std::string> types = types_of(flat);
    if (types.empty() && !flat.contains("type")) return Json::object();
    Json parts = Json::array();
    for (const std::string& type : types) {
      Json part = {{"type", type}};
      if (type == "object") restate_object(flat, part);
      if (type == "array") restate_array(flat, part);
      if (type == "string") restate_string(flat, part);
      if (type == "number" || type == "integer") {
        copy_keywords(flat, part,
                      {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"});
      }
      parts.push_back(std::move(part));
    }
    return one_or_any_of(std::move(parts));
  }

  // xgrammar would overlook the keywords beside the choice, so each option takes them in.
  Json restate_choice(const Json& flat, const std::string& keyword) {
    Json rest = flat;
    rest.erase(keyword);
    std::vector<Json> options;
    for (const Json& option : flat[keyword]) {
      spend(rest);
      options.push_back(rest.empty() ? option : Json{{"allOf", Json::array({rest, option})}});
    }
    if (keyword == "oneOf") check_exclusive(options);
    Json parts = Json::array();
    for (size_t index = 0; index < options.size(); ++index) {
      // An option can rule itself out, as a null does beside "type": "string".
      if (!rest.empty() && flattened(options[index], root_).value("type", Json(true)) == Json::array())
        continue;
      parts.push_back(restate_part(options[index], formatted("{}/{}", keyword, index)));
    }
    return one_or_any_of(std::move(parts));
  }

  void check_exclusive(std::vector<Json> options) {
    if (options.size() > kMaxOneOf) fail("oneOf may have only {} options; use anyOf", kMaxOneOf);
    for (Json& option : options) spend(option = flattened(option, root_));
    for (size_t first = 0; first < options.size(); ++first) {
      for (size_t second = 0; second < options.size(); ++second) {
        if (first == second || excludes(options[first], options[second], root_)) continue;
        fail("oneOf cannot be enforced, since a value for option {} might fit option {} too; use anyOf",
             first, second);
      }
    }
  }

  Json restate_enum(const Json& flat) {
    const std::vector<std::string> types =
        flat.contains("type") ? types_of(flat) : std::vector<std::string>();
    Json values = Json::array();
    for (const Json& value : flat["enum"]) {
      const auto fits = [&](const std::string& type) { return has_type(value, type); };
      if (flat.contains("type") && std::ranges::none_of(types, fits)) continue;
      for (const auto& entry : flat.items()) {
        if (entry.key() == "format" && !format_pattern(read_text(flat, "format"), 0, std::nullopt)) continue;
        if (type_constrained_by(entry.key()) != value.type_name()) continue;
        fail("{} cannot be enforced together with enum or const", entry.key());
      }
      values.push_back(value);
    }
    if (values.empty()) fail("no value can fit");
    const bool structured =
        std::ranges::any_of(values, [](const Json& value) { return value.is_structured(); });
    Json part = {{"enum", std::move(values)}};
    if (structured) set_apart(part);
    return part;
  }

  static void restate_string(const Json& flat, Json& part) {
    const int64_t shortest = read_count(flat, "minLength").value_or(0);
    const std::optional<int64_t> longest = read_count(flat, "maxLength");
    const std::optional<std::string> of_format =
        flat.contains("format") ? format_pattern(read_text(flat, "format"), shortest, longest) : std::nullopt;
    if (flat.contains("pattern")) {
      if (of_format || shortest > 0 || longest) {
        fail("pattern cannot be enforced together with format, minLength or maxLength");
      }
      part["pattern"] = plain_regex(read_text(flat, "pattern"));
    } else if (of_format) {
      part["pattern"] = plain_regex(*of_format);
    } else {
      if (shortest > 0) part["minLength"] = shortest;
      if (longest) part["maxLength"] = *longest;
    }
  }

  void restate_array(const Json& flat, Json& part) {
    const std::optional<int64_t> most = read_count(flat, "maxItems");
    if (flat.value("uniqueItems", Json(false)) != false && most.value_or(2) > 1) {
      fail("the keyword uniqueItems cannot be enforced");
    }
    if (const auto least = read_count(flat, "minItems")) part["minItems"] = *least;
    if (most) part["maxItems"] = *most;
    // Drafts before 2020 call prefixItems items, and items additionalItems.
    const bool older = flat.value("items", Json()).is_array();
    const char* first_keyword = older ? "items" : "prefixItems";
    const Json first = flat.value(first_keyword, Json::array());
    if (!first.is_array()) fail("prefixItems must be an array");
    for (size_t index = 0; index < first.size(); ++index) {
      part["prefixItems"].push_back(restate_part(first[index], formatted("{}/{}", first_keyword, index)));
    }
    const Json rest = flat.value(
        older ? "additionalItems" : "items",
        flat.value("unevaluatedItems", Json(first.empty() || part.value("minItems", 0U) > first.size())));
    part["items"] = rest == false ? rest : restate_part(rest, "items");
  }

  void restate_object(const Json& flat, Json& part) {
    Json listed = flat.value("properties", Json::object());
    const Json patterns = flat.value("patternProperties", Json::object());
    const Json required = flat.value("required", Json::array());
    if (!listed.is_object() || !patterns.is_object())
      fail("properties and patternProperties must be objects");
    if (!required.is_array()) fail("required must be an array");
    const Json stated_rest = flat.value("additionalProperties", flat.value("unevaluatedProperties", Json()));
    std::set<std::string> needed;
    for (const Json& name : required) {
      if (!name.is_string()) fail("required must hold strings");
      needed.insert(name.get<std::string>());
      if (listed.contains(name)) continue;
      spend(listed[name.get<std::string>()] = stated_rest.is_null() ? Json(true) : stated_rest);
    }
    const size_t kinds_of_name = patterns.size() + (listed.empty() ? 0 : 1) + flat.count("propertyNames");
    if (kinds_of_name > 1) {
      fail("only one of properties, propertyNames and a single entry of patternProperties can be enforced");
    }

    part["properties"] = Json::object();
    part["required"] = needed;
    for (const auto& [name, schema] : listed.items()) {
      if (schema == false && !needed.contains(name) && (stated_rest.is_null() || stated_rest == false))
        continue;
      part["properties"][name] = restate_part(schema, "properties/" + name);
    }
    const Json rest = stated_rest.is_null()
                          ? Json(!flat.contains("properties") || flat.contains("propertyNames"))
                          : stated_rest;
    const bool open = rest != false || !patterns.empty();
    part["additionalProperties"] = false;
    if (!patterns.empty()) {
      part["patternProperties"][plain_regex(patterns.begin().key())] =
          restate_part(patterns.front(), "patternProperties");
    } else if (open) {
      part["additionalProperties"] = restate_part(rest, "additionalProperties");
      if (flat.contains("propertyNames")) {
        const Json names = {{"allOf", Json::array({{{"type", "string"}}, flat["propertyNames"]})}};
        part["propertyNames"] = restate_part(names, "propertyNames");
      }
    }

    if (const auto most = read_count(flat, "maxProperties")) part["maxProperties"] = *most;
    if (const int64_t least = read_count(flat, "minProperties").value_or(0); least > std::ssize(needed)) {
      if (open && least > 1) fail("minProperties cannot be enforced where the model could repeat a name");
      part["minProperties"] = least;
    }
    set_apart(part);
  }

  // xgrammar takes two schemas for the same if they differ only under keys such as title and description,
  // even where those are the names of properties.
  void set_apart(Json& part) { part["x-serial"] = serial_++; }

  void spend(const Json& schema) {
    restated_bytes_ += json_text(schema).size();
    if (restated_bytes_ > kMaxRestatedBytes) fail("the schema is too large once its parts are merged");
  }

  const Json& root_;
  std::vector<std::string> place_ = {"#"};
  std::map<const Json*, size_t> numbers_;
  std::deque<std::pair<std::string, const Json*>> referents_;
  int32_t parts_ = 0;
  int32_t serial_ = 0;
  size_t restated_bytes_ = 0;
};

}  // namespace

Json enforceable_schema(const Json& schema, const Json& root) { return Restater(root).restate_all(schema); }

const Json& referent(const Json& part, const Json& enforceable) {
  return part.contains("$ref") ? resolve_reference(part["$ref"], enforceable) : part;
}

}  // namespace katydid
