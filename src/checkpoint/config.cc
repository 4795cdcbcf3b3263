#include "checkpoint/config.h"

#include <algorithm>
#include <cmath>
#include <concepts>
#include <limits>

#include "base/error.h"
#include "base/file.h"
#include "base/json.h"

namespace katydid {
namespace {

constexpr std::string_view kOverridesFlag = "--json-model-override-args";
constexpr const char* kTextSection = "text_config";

// Python writes Infinity and NaN bare, which is not JSON. They become {"__float__": "Infinity"}, the form
// that transformers 5 writes.
std::string with_special_floats_wrapped(std::string_view text) {
  std::string result;
  bool in_string = false;
  while (!text.empty()) {
    std::string_view piece = text.substr(0, in_string && text[0] == '\\' ? 2 : 1);
    if (piece == "\"") in_string = !in_string;
    bool special = false;
    for (const std::string_view word : {"Infinity", "-Infinity", "NaN"}) {
      if (!in_string && text.starts_with(word)) {
        piece = word;
        special = true;
      }
    }
    result += special ? formatted(R"({{"__float__":"{}"}})", piece) : piece;
    text.remove_prefix(piece.size());
  }
  return result;
}

Json parse_object(std::string_view text, std::string_view source) {
  Json object = parse_json(with_special_floats_wrapped(text), source);
  if (!object.is_object()) fail("{} must hold a JSON object, not {}", source, object.type_name());
  return object;
}

void merge(Json& target, const Json& overrides) {
  for (const auto& [key, value] : overrides.items()) {
    Json& old = target[key];
    // What is left of one kind of scaling would be misread as part of another.
    if (old.is_object() && value.is_object() && key != "rope_scaling") {
      merge(old, value);
    } else {
      old = value;
    }
  }
}

std::string shown(const Json& value) {
  constexpr size_t kMaxLength = 60;
  const std::string text = json_text(value.contains("__float__") ? value["__float__"] : value);
  return text.size() <= kMaxLength ? text : text.substr(0, kMaxLength) + "...";
}

std::optional<double> number_of(const Json& value) {
  if (value.is_number()) return value.get<double>();
  if (!value.contains("__float__")) return std::nullopt;
  if (value["__float__"] == "Infinity") return std::numeric_limits<double>::infinity();
  if (value["__float__"] == "-Infinity") return -std::numeric_limits<double>::infinity();
  return std::nullopt;
}

// Reads one key's value, and refuses it in that key's name.
struct Reader {
  const Config& config;
  std::string_view key;

  [[noreturn]] void refuse(std::string_view expected, const Json& value) const {
    config.refuse(key, formatted("must be {}, not {}", expected, shown(value)));
  }

  void read(const Json& value, bool& result) const {
    // Python takes 0 and 1 for truth values, and some configs rely on it.
    if (!value.is_boolean() && value != 0 && value != 1) refuse("true or false", value);
    result = value.is_boolean() ? value.get<bool>() : value == 1;
  }

  void read(const Json& value, std::string& result) const {
    if (!value.is_string()) refuse("a string", value);
    result = value.get<std::string>();
  }

  template <std::floating_point Real>
  void read(const Json& value, Real& result) const {
    const std::optional<double> number = number_of(value);
    if (!number) refuse("a number", value);
    if (std::isfinite(*number) && std::fabs(*number) > std::numeric_limits<Real>::max()) {
      config.refuse(key, formatted("is out of range: {}", shown(value)));
    }
    result = static_cast<Real>(*number);
  }

  template <std::signed_integral Integer>
  void read(const Json& value, Integer& result) const {
    const std::optional<double> number = number_of(value);
    if (!number || *number != std::floor(*number)) refuse("an integer", value);
    const auto lowest = static_cast<double>(std::numeric_limits<Integer>::min());
    const bool fits = value.is_number_unsigned()
                          ? value.get<uint64_t>() <= uint64_t{std::numeric_limits<Integer>::max()}
                          : *number >= lowest && *number < -lowest;
    if (!fits) config.refuse(key, formatted("is out of range: {}", shown(value)));
    result = value.get<Integer>();
  }

  template <typename Element>
  void read(const Json& value, std::vector<Element>& result) const {
    if (!value.is_array()) {
      read(value, result.emplace_back());
      return;
    }
    for (const Json& element : value) {
      const std::string element_key = formatted("{}[{}]", key, result.size());
      Reader{config, element_key}.read(element, result.emplace_back());
    }
  }
};

}  // namespace

Config::Config(std::shared_ptr<const Json> object, std::string source, std::string prefix)
    : object_(std::move(object)), source_(std::move(source)), prefix_(std::move(prefix)) {}

Config Config::from_file(const std::filesystem::path& path) {
  return from_text(read_text_file(path), path.string());
}

Config Config::from_text(std::string_view text, std::string source) {
  auto object = std::make_shared<const Json>(parse_object(text, source));
  return {std::move(object), std::move(source), ""};
}

Config Config::overridden(std::string_view overrides) const {
  if (overrides.find_first_not_of(" \t\r\n") == std::string_view::npos) return *this;
  const Json changes = parse_object(overrides, kOverridesFlag);
  if (changes.empty()) return *this;
  auto object = std::make_shared<Json>(*object_);
  merge(*object, changes);
  Config result(std::move(object), formatted("{} (with {})", source_, kOverridesFlag), prefix_);
  result.overridden_keys_ = overridden_keys_;
  for (const auto& change : changes.items()) result.overridden_keys_.push_back(change.key());
  if (changes.contains(kTextSection)) {
    for (const auto& change : changes[kTextSection].items())
      result.overridden_keys_.push_back(formatted("{}.{}", kTextSection, change.key()));
  }
  return result;
}

Config Config::language_model() const {
  std::optional<Config> text = section(kTextSection);
  if (!text) return *this;
  const std::string inside = formatted("{}.", kTextSection);
  Json inherited = Json::object();
  constexpr const char* kTied = "tie_word_embeddings";
  if (has(kTied) && !is_overridden(inside + kTied)) inherited[kTied] = object_->at(kTied);
  for (const std::string& key : overridden_keys_) {
    if (key == kTextSection) continue;
    if (!key.starts_with(inside)) inherited[key] = object_->at(key);
    text->overridden_keys_.push_back(key.substr(key.starts_with(inside) ? inside.size() : 0));
  }
  auto object = std::make_shared<Json>(*text->object_);
  merge(*object, inherited);
  text->object_ = std::move(object);
  return *text;
}

bool Config::is_overridden(std::string_view key) const {
  return std::find(overridden_keys_.begin(), overridden_keys_.end(), key) != overridden_keys_.end();
}

const Json* Config::lookup(std::string_view key) const {
  const auto found = object_->find(std::string(key));
  return found == object_->end() || found->is_null() ? nullptr : &*found;
}

bool Config::has(std::string_view key) const { return lookup(key) != nullptr; }

bool Config::is_null(std::string_view key) const { return object_->contains(std::string(key)) && !has(key); }

std::vector<std::string> Config::keys() const {
  std::vector<std::string> result;
  for (const auto& [key, value] : object_->items()) {
    if (!value.is_null()) result.push_back(key);
  }
  return result;
}

template <typename Value>
std::optional<Value> Config::find(std::string_view key) const {
  const Json* value = lookup(key);
  if (value == nullptr) return std::nullopt;
  Value result{};
  Reader{*this, key}.read(*value, result);
  return result;
}

template std::optional<bool> Config::find(std::string_view) const;
template std::optional<int32_t> Config::find(std::string_view) const;
template std::optional<int64_t> Config::find(std::string_view) const;
template std::optional<float> Config::find(std::string_view) const;
template std::optional<double> Config::find(std::string_view) const;
template std::optional<std::string> Config::find(std::string_view) const;
template std::optional<std::vector<int32_t>> Config::find(std::string_view) const;
template std::optional<std::vector<float>> Config::find(std::string_view) const;
template std::optional<std::vector<double>> Config::find(std::string_view) const;
template std::optional<std::vector<std::string>> Config::find(std::string_view) const;

int32_t Config::size(std::string_view key) const {
  const auto value = get<int32_t>(key);
  if (value < 1) refuse(key, formatted("must be at least 1, not {}", value));
  return value;
}

int32_t Config::size(std::string_view key, int32_t fallback) const { return has(key) ? size(key) : fallback; }

double Config::positive(std::string_view key) const {
  const auto value = get<double>(key);
  if (value <= 0 || std::isinf(value)) refuse(key, formatted("must be finite and above 0, not {}", value));
  return value;
}

double Config::positive(std::string_view key, double fallback) const {
  return has(key) ? positive(key) : fallback;
}

std::optional<Config> Config::section(std::string_view key) const {
  const Json* value = lookup(key);
  if (value == nullptr) return std::nullopt;
  if (!value->is_object()) Reader{*this, key}.refuse("an object", *value);
  return Config({object_, value}, source_, formatted("{}{}.", prefix_, key));
}

void Config::refuse(std::string_view key, std::string_view problem) const {
  fail("{}: {}{} {}", source_, prefix_, key, problem);
}

Config read_model_config(const std::filesystem::path& folder, std::string_view overrides) {
  return Config::from_file(folder / "config.json").overridden(overrides);
}

}  // namespace katydid
