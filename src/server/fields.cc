#include "server/fields.h"

#include <cmath>
#include <limits>

#include "base/error.h"
#include "base/json.h"
#include "server/field_record.h"

namespace katydid::server {
namespace {

constexpr size_t kLongestQuote = 40;
// With its name, an element takes some forty times the memory of the shortest JSON text for one.
constexpr size_t kMaxElements = size_t{1} << 18;

std::string described(const Json* value) {
  if (value == nullptr) return "null";
  if (value->is_array()) return value->empty() ? "an empty array" : "an array";
  if (value->is_object()) return "an object";
  if (value->is_string() && value->get_ref<const std::string&>().size() > kLongestQuote) return "a string";
  return json_text(*value);
}

// Some clients have only one kind of number, and write 5 as 5.0.
std::optional<int32_t> whole_number(const Json& value) {
  if (!value.is_number()) return std::nullopt;
  const auto number = value.get<double>();
  using Limits = std::numeric_limits<int32_t>;
  if (number != std::floor(number) || number < Limits::min() || number > Limits::max()) return std::nullopt;
  return static_cast<int32_t>(number);
}

}  // namespace

Field::Field(const Json& body) : value_(&body) {
  if (!body.is_object()) reject("", "the request's body must be a JSON object, not {}", described(&body));
}

Field::Field(const Json* value, std::string name)
    : value_(value != nullptr && !value->is_null() ? value : nullptr), name_(std::move(name)) {}

Field Field::operator[](std::string_view key) const {
  const Json* member = nullptr;
  if (object() != nullptr) {
    const auto found = value_->find(std::string(key));
    if (found != value_->end()) member = &*found;
    FieldRecord::note(member);
  }
  return {member, name_.empty() ? std::string(key) : formatted("{}.{}", name_, key)};
}

Field Field::first_of(std::initializer_list<std::string_view> keys) const {
  Field first = (*this)[*keys.begin()];
  // Every spelling is looked up, so that a FieldRecord knows them all.
  for (const std::string_view key : keys) {
    if (Field field = (*this)[key]; field && !first) first = std::move(field);
  }
  return first;
}

std::vector<Field> Field::elements() const {
  std::vector<Field> fields;
  if (array() == nullptr) return fields;
  if (value_->size() > kMaxElements) reject(name_, "{} may hold at most {} entries", name_, kMaxElements);
  for (const Json& element : *value_) fields.push_back({&element, formatted("{}[{}]", name_, fields.size())});
  return fields;
}

std::optional<bool> Field::boolean() const {
  if (value_ == nullptr) return std::nullopt;
  if (!value_->is_boolean()) reject_as_not("true or false");
  return value_->get<bool>();
}

std::optional<int32_t> Field::integer() const {
  if (value_ == nullptr) return std::nullopt;
  const std::optional<int32_t> number = whole_number(*value_);
  if (!number) reject_as_not("a 32-bit integer");
  return number;
}

std::optional<uint64_t> Field::bits() const {
  if (value_ == nullptr) return std::nullopt;
  if (value_->is_number_integer()) return value_->get<uint64_t>();
  const std::optional<int32_t> number = whole_number(*value_);
  if (!number) reject_as_not("a 64-bit integer");
  return static_cast<uint64_t>(*number);
}

std::optional<float> Field::number() const {
  if (value_ == nullptr) return std::nullopt;
  if (!value_->is_number()) reject_as_not("a number");
  const auto number = value_->get<double>();
  if (std::abs(number) > std::numeric_limits<float>::max()) reject_as_not("a number that fits in 32 bits");
  return static_cast<float>(number);
}

std::optional<std::string> Field::string() const {
  if (value_ == nullptr) return std::nullopt;
  if (!value_->is_string()) reject_as_not("a string");
  return value_->get<std::string>();
}

std::vector<int32_t> Field::integers() const {
  std::vector<int32_t> numbers;
  if (array() == nullptr) return numbers;
  numbers.reserve(value_->size());
  for (const Json& element : *value_) {
    const std::optional<int32_t> number = whole_number(element);
    if (!number)
      Field(&element, formatted("{}[{}]", name_, numbers.size())).reject_as_not("a 32-bit integer");
    numbers.push_back(*number);
  }
  return numbers;
}

std::vector<std::string> Field::strings() const {
  std::vector<std::string> texts;
  if (value_ == nullptr) return texts;
  if (value_->is_string()) return {*string()};
  if (!value_->is_array()) reject_as_not("a string or an array of strings");
  for (const Field& element : elements()) {
    if (!element) element.reject_as_not("a string");
    texts.push_back(*element.string());
  }
  return texts;
}

const Json* Field::object() const {
  if (value_ != nullptr && !value_->is_object()) reject_as_not("an object");
  return value_;
}

const Json* Field::array() const {
  if (value_ != nullptr && !value_->is_array()) reject_as_not("an array");
  return value_;
}

bool Field::is_blank() const {
  if (value_ == nullptr) return true;
  if (value_->is_boolean()) return !value_->get<bool>();
  if (value_->is_string()) return value_->get_ref<const std::string&>().empty();
  return value_->is_array() && value_->empty();
}

void Field::reject_as_not(std::string_view expected) const {
  reject(name_, "{} must be {}, not {}", name_, expected, described(value_));
}

}  // namespace katydid::server
