#pragma once

#include <cstdint>

#include "base/json_fwd.h"

namespace katydid {

inline constexpr int32_t kMaxSchemaDepth = 32;
inline constexpr int32_t kMaxSchemaParts = 10'000;

// Restates a JSON Schema with only those keywords, and in only those combinations, that xgrammar enforces in
// full. Whatever fits the result fits `schema`. References are resolved in `root`. Throws Error, naming the
// keyword and its place, for what cannot be enforced.
//
// Each part of the result is empty, or has one of $ref (to "#/$defs/NAME"), enum, anyOf and a single type.
Json enforceable_schema(const Json& schema, const Json& root);

// What a part of such a schema refers to, or else the part itself.
const Json& referent(const Json& part, const Json& enforceable);
const Json& referent(Json&& part, const Json& enforceable) = delete;

}  // namespace katydid
