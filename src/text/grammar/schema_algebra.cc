#include "text/grammar/schema_algebra.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "base/error.h"
#include "base/json.h"
#include "text/grammar/schema.h"
#include "text/grammar/supervision.h"

namespace katydid {
namespace {

// References can form cycles, or multiply at every level.
constexpr int32_t kMostMerged = 64;

bool holds(const Json& list, const Json& value) {
  return std::find(list.begin(), list.end(), value) != list.end();
}

Json as_list(const Json& value) { return value.is_array() ? value : Json::array({value}); }

Json common_types(const Json& first, const Json& second) {
  Json common = Json::array();
  const Json others = as_list(second);
  for (const Json& type : as_list(first)) {
    if (holds(others, type)) {
      common.push_back(type);
    } else if ((type == "integer" && holds(others, "number")) ||
               (type == "number" && holds(others, "integer"))) {
      common.push_back("integer");
    }
  }
  return common;
}

Json common_values(const Json& first, const Json& second) {
  Json common = Json::array();
  const std::set<Json> others(second.begin(), second.end());
  for (const Json& value : first) {
    if (others.contains(value)) common.push_back(value);
  }
  return common;
}

// These keywords apply to whatever their own schema does not list, which merging would change.
void check_mergeable(const Json& schema, const Json& other) {
  for (const auto& [rest, listed] : {std::pair("additionalProperties", "properties"),
                                     {"additionalProperties", "patternProperties"},
                                     {"unevaluatedProperties", "properties"},
                                     {"items", "prefixItems"}}) {
    if (schema.value(rest, Json(true)) == true || !other.contains(listed)) continue;
    for (const auto& entry : other[listed].items()) {
      if (schema.contains(listed) && schema[listed].contains(entry.key())) continue;
      fail("{} cannot be enforced together with the {} of another schema", rest, listed);
    }
  }
}

void merge_keyword(const std::string& keyword, Json& ours, const Json& theirs) {
  if (ours == theirs) return;
  const bool numbers = ours.is_number() && theirs.is_number();
  if (keyword == "type") {
    ours = common_types(ours, theirs);
  } else if (keyword == "enum") {
    ours = common_values(ours, theirs);
  } else if (keyword == "required" && ours.is_array() && theirs.is_array()) {
    ours.insert(ours.end(), theirs.begin(), theirs.end());
  } else if (keyword == "properties" && ours.is_object() && theirs.is_object()) {
    for (const auto& [name, schema] : theirs.items()) {
      ours[name] = ours.contains(name) ? Json{{"allOf", Json::array({ours[name], schema})}} : schema;
    }
  } else if (keyword == "items" || keyword == "additionalProperties") {
    ours = ours == false || theirs == false ? Json(false) : Json{{"allOf", Json::array({ours, theirs})}};
  } else if (numbers && (keyword.starts_with("min") || keyword == "exclusiveMinimum")) {
    if (theirs > ours) ours = theirs;
  } else if (numbers && (keyword.starts_with("max") || keyword == "exclusiveMaximum")) {
    if (theirs < ours) ours = theirs;
  } else {
    fail("two values of {} cannot be enforced together", keyword);
  }
}

void merge(Json& merged, const Json& other) {
  check_mergeable(merged, other);
  check_mergeable(other, merged);
  for (const auto& [keyword, value] : other.items()) {
    if (merged.contains(keyword)) {
      merge_keyword(keyword, merged[keyword], value);
    } else {
      merged[keyword] = value;
    }
  }
}

void merge_flattened(Json& merged, const Json& schema, const Json& root, int32_t& allowance) {
  if (--allowance < 0) fail("$ref and allOf lead in a circle, or through more than {} schemas", kMostMerged);
  Supervision::check();
  if (schema == true) return;
  if (schema == false) return merge(merged, {{"enum", Json::array()}});
  if (!schema.is_object()) fail("a schema must be an object, not {}", schema.type_name());
  Json own = Json::object();
  for (const auto& [keyword, value] : schema.items()) {
    if (keyword == "enum" || keyword == "allOf" || keyword == "anyOf" || keyword == "oneOf") {
      if (!value.is_array()) fail("{} must be an array", keyword);
    }
    if (keyword != "enum" && std::ssize(value) > kMaxSchemaParts)
      fail("a schema may have only {} parts", kMaxSchemaParts);
    if (keyword == "$ref" || keyword == "allOf" || keyword == "const") continue;
    if (!type_constrained_by(keyword).empty()) own[keyword] = value;
  }
  merge(merged, own);
  if (schema.contains("const")) merge(merged, {{"enum", Json::array({schema["const"]})}});
  if (schema.contains("$ref"))
    merge_flattened(merged, resolve_reference(schema["$ref"], root), root, allowance);
  for (const Json& part : schema.value("allOf", Json::array()))
    merge_flattened(merged, part, root, allowance);
}

bool values_differ(const Json& first, const Json& second) {
  if (first.contains("enum") && second.contains("enum"))
    return common_values(first["enum"], second["enum"]).empty();
  if (!second.contains("type")) return false;
  if (!first.contains("enum")) {
    const Json types = types_of(first);
    return !types.empty() && !first.contains("anyOf") && !first.contains("oneOf") &&
           common_types(types, second["type"]).empty();
  }
  return std::ranges::none_of(types_of(second), [&](const std::string& type) {
    return std::ranges::any_of(first["enum"], [&](const Json& value) { return has_type(value, type); });
  });
}

}  // namespace

std::string_view type_constrained_by(std::string_view keyword) {
  static const std::map<std::string_view, std::vector<std::string_view>> keywords = {
      {"any",
       {"type", "enum", "const", "anyOf", "oneOf", "allOf", "not", "if", "then", "else", "$ref",
        "$dynamicRef", "$recursiveRef"}},
      {"number", {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}},
      {"string", {"minLength", "maxLength", "pattern", "format"}},
      {"array",
       {"items", "prefixItems", "additionalItems", "unevaluatedItems", "minItems", "maxItems", "uniqueItems",
        "contains", "minContains", "maxContains"}},
      {"object",
       {"properties", "required", "additionalProperties", "unevaluatedProperties", "patternProperties",
        "propertyNames", "minProperties", "maxProperties", "dependencies", "dependentRequired",
        "dependentSchemas"}}};
  for (const auto& [type, names] : keywords) {
    if (std::ranges::find(names, keyword) != names.end()) return type;
  }
  return {};
}

std::vector<std::string> types_of(const Json& schema) {
  std::vector<std::string> types;
  const auto add = [&](std::string_view type) {
    if (std::ranges::find(types, type) == types.end()) types.emplace_back(type);
  };
  if (schema.contains("type")) {
    constexpr std::string_view kTypes[] = {"object",  "array",   "string", "number",
                                           "integer", "boolean", "null"};
    for (const Json& type : as_list(schema["type"])) {
      if (!type.is_string() || std::ranges::find(kTypes, type.get<std::string>()) == std::end(kTypes)) {
        fail("{} is not a type", json_text(type).substr(0, 40));
      }
      add(type.get<std::string>());
    }
    return types;
  }
  for (const auto& entry : schema.items()) {
    if (const std::string_view type = type_constrained_by(entry.key()); type != "any") add(type);
  }
  return types;
}

bool has_type(const Json& value, std::string_view type) {
  if (type != "integer") return type == value.type_name();
  return value.is_number() && std::floor(value.get<double>()) == value.get<double>();
}

const Json& resolve_reference(const Json& reference, const Json& root) {
  const std::string text = reference.is_string() ? reference.get<std::string>() : "";
  try {
    if (text.starts_with('#')) return root.at(Json::json_pointer(text.substr(1)));
  } catch (const Json::exception&) {  // NOLINT(bugprone-empty-catch): reported below
  }
  fail("the $ref {} names no part of this schema", json_text(reference).substr(0, 200));
}

Json flattened(const Json& schema, const Json& root) {
  Json merged = Json::object();
  int32_t allowance = kMostMerged;
  merge_flattened(merged, schema, root, allowance);
  return merged;
}

bool excludes(const Json& first, const Json& second, const Json& root) {
  Supervision::check();
  if (values_differ(first, second)) return true;
  if (first.value("type", Json()) != "object" || first.contains("enum") || first.contains("anyOf") ||
      first.contains("oneOf")) {
    return false;
  }
  const Json ours = first.value("properties", Json::object());
  const Json theirs = second.value("properties", Json::object());
  const Json required = first.value("required", Json::array());
  for (const Json& name : required) {
    if (!name.is_string() || !ours.contains(name) || !theirs.contains(name)) continue;
    const std::string key = name;
    if (values_differ(flattened(ours[key], root), flattened(theirs[key], root))) return true;
  }
  // An object that lists its properties gets no others unless it asks for them.
  const bool closed =
      first.contains("properties") && !first.contains("patternProperties") &&
      !first.contains("propertyNames") &&
      first.value("additionalProperties", first.value("unevaluatedProperties", Json(false))) == false;
  return closed && std::ranges::any_of(second.value("required", Json::array()), [&](const Json& name) {
           return name.is_string() && !ours.contains(name) && !holds(required, name);
         });
}

}  // namespace katydid
