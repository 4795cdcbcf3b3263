#include "text/tokenizer/setting.h"

#include "base/error.h"
#include "base/json.h"
#include "text/unicode.h"

namespace katydid {

Setting::Setting(std::shared_ptr<const Json> value, std::string file, std::string path)
    : value_(std::move(value)), file_(std::move(file)), path_(std::move(path)) {}

Setting Setting::read_optional(const std::filesystem::path& path) {
  Json value = std::filesystem::exists(path) ? read_json_file(path) : Json::object();
  if (!value.is_object()) fail("{} must hold a JSON object", path.string());
  return {std::make_shared<const Json>(std::move(value)), path.string()};
}

Setting::operator bool() const { return !value_->is_null(); }

bool Setting::is_text() const { return value_->is_string(); }

bool Setting::is_list() const { return value_->is_array(); }

bool Setting::has(std::string_view key) const { return value_->contains(std::string(key)); }

Setting Setting::child(const Json& value, std::string path) const {
  return {std::shared_ptr<const Json>(value_, &value), file_, std::move(path)};
}

Setting Setting::operator[](std::string_view key) const {
  static const Json absent;
  if (*this && !value_->is_object()) refuse("must be an object");
  const auto found = value_->find(std::string(key));
  return child(found == value_->end() ? absent : *found,
               path_.empty() ? std::string(key) : formatted("{}.{}", path_, key));
}

std::vector<Setting> Setting::items() const {
  if (*this && !is_list()) refuse("must be a list");
  std::vector<Setting> result;
  for (const Json& item : *value_) result.push_back(child(item, formatted("{}[{}]", path_, result.size())));
  return result;
}

std::vector<std::pair<std::string, Setting>> Setting::members() const {
  if (*this && !value_->is_object()) refuse("must be an object");
  std::vector<std::pair<std::string, Setting>> result;
  for (auto member = value_->begin(); member != value_->end(); ++member) {
    const std::string& key = member.key();
    result.emplace_back(key, child(*member, path_.empty() ? key : formatted("{}.{}", path_, key)));
  }
  return result;
}

const std::string& Setting::text() const {
  if (!is_text()) refuse("must be a string");
  return value_->get_ref<const std::string&>();
}

const std::string& Setting::character() const {
  if (text().empty() || unicode::character_at(text(), 0).size != text().size())
    refuse("must be one character");
  return text();
}

bool Setting::flag(bool otherwise) const {
  if (!*this) return otherwise;
  if (!value_->is_boolean()) refuse("must be true or false");
  return value_->get<bool>();
}

double Setting::number() const {
  if (!value_->is_number()) refuse("must be a number");
  return value_->get<double>();
}

int32_t Setting::count() const {
  if (!value_->is_number_unsigned() || number() > INT32_MAX)
    refuse("must be a whole number from 0 to 2^31 - 1");
  return value_->get<int32_t>();
}

std::vector<Setting> Setting::steps(std::string_view list) const {
  if (!*this) return {};
  if ((*this)["type"].text() != "Sequence") return {*this};
  if (!(*this)[list]) (*this)[list].refuse("is missing");
  std::vector<Setting> result;
  for (const Setting& item : (*this)[list].items()) {
    for (Setting& step : item.steps(list)) result.push_back(std::move(step));
  }
  return result;
}

void Setting::refuse(std::string_view complaint) const { fail("{}: {} {}", file_, path_, complaint); }

void Setting::refuse_as_unsupported() const {
  refuse(formatted("is {}, which is not supported", json_text(*value_)));
}

}  // namespace katydid
