#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/json_fwd.h"

// Reasoning about JSON Schemas as their authors wrote them. All of it throws Error for what it cannot do.
namespace katydid {

// The type that a keyword constrains, with "number" for integers too; "any"; or empty for a keyword that
// asserts nothing, such as description.
std::string_view type_constrained_by(std::string_view keyword);

// What `type` names, or else the types that the other keywords imply. Empty when nothing says.
std::vector<std::string> types_of(const Json& schema);
bool has_type(const Json& value, std::string_view type);

// The part of `root` that a $ref names.
const Json& resolve_reference(const Json& reference, const Json& root);

// The schema's assertions as one object, with its $ref and allOf merged in and its const as an enum.
Json flattened(const Json& schema, const Json& root);

// Whether no value that is generated for one flattened schema can fit another. False when in doubt.
bool excludes(const Json& first, const Json& second, const Json& root);

}  // namespace katydid
