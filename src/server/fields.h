#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/json_fwd.h"

namespace katydid::server {

// A value in a request's body, with the name that errors call it by. A null counts as absent. Every reader
// gives nothing for an absent value, and throws InvalidRequest for one of the wrong type.
class Field {
 public:
  // The whole body, which must be an object.
  explicit Field(const Json& body);

  explicit operator bool() const { return value_ != nullptr; }
  const std::string& name() const { return name_; }
  // Only when present.
  const Json& json() const { return *value_; }

  // A member of an object.
  Field operator[](std::string_view key) const;
  // The first that is present of several spellings.
  Field first_of(std::initializer_list<std::string_view> keys) const;
  // The elements of an array.
  std::vector<Field> elements() const;

  std::optional<bool> boolean() const;
  std::optional<int32_t> integer() const;
  // Any 64-bit integer, signed or not.
  std::optional<uint64_t> bits() const;
  std::optional<float> number() const;
  std::optional<std::string> string() const;
  std::vector<int32_t> integers() const;
  // A string, or an array of them.
  std::vector<std::string> strings() const;
  const Json* object() const;
  const Json* array() const;

  // Whether this is absent, false, or an empty string or array.
  bool is_blank() const;

  // Throws "NAME must be EXPECTED, not VALUE".
  [[noreturn]] void reject_as_not(std::string_view expected) const;

 private:
  Field(const Json* value, std::string name);

  const Json* value_;
  std::string name_;
};

}  // namespace katydid::server
