#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/json_fwd.h"

namespace katydid {

// Typed access to one object of a JSON settings file as Python writes it. Every error names the file and the
// key. A key set to null counts as absent. Cheap to copy.
//
// Value is bool, int32_t, int64_t, float, double, std::string, or a std::vector of int32_t, float, double or
// std::string. An integer may be written as 4096.0, and a list of one without its brackets.
class Config {
 public:
  static Config from_file(const std::filesystem::path& path);
  // `source` is what errors call the text.
  static Config from_text(std::string_view text, std::string source = "config.json");

  // A copy with the JSON object `overrides`, from --json-model-override-args, merged in. Sections are merged
  // key by key, except that rope_scaling is replaced whole; null unsets a key. Blank text changes nothing.
  Config overridden(std::string_view overrides) const;

  // The text_config of a multimodal model, with its tie_word_embeddings and with all that was overridden, at
  // either level. Any other model's settings are returned as they are.
  Config language_model() const;

  bool has(std::string_view key) const;
  // Tells an explicit null from a missing key, for the few settings whose default is not null.
  bool is_null(std::string_view key) const;
  // Whether `overridden` set or unset this key.
  bool is_overridden(std::string_view key) const;
  // Those that are not null, in the file's order.
  std::vector<std::string> keys() const;

  template <typename Value>
  std::optional<Value> find(std::string_view key) const;

  template <typename Value>
  Value get(std::string_view key) const {
    std::optional<Value> value = find<Value>(key);
    if (!value) refuse(key, "is missing");
    return *std::move(value);
  }

  template <typename Value>
  Value get(std::string_view key, Value fallback) const {
    return find<Value>(key).value_or(std::move(fallback));
  }

  // A dimension or a count: an integer of at least 1.
  int32_t size(std::string_view key) const;
  int32_t size(std::string_view key, int32_t fallback) const;

  // A finite number above 0.
  double positive(std::string_view key) const;
  double positive(std::string_view key, double fallback) const;

  std::optional<Config> section(std::string_view key) const;

  // Throws "<file>: <section.key> <problem>", as in refuse("head_dim", "must be even").
  [[noreturn]] void refuse(std::string_view key, std::string_view problem) const;

  const std::string& source() const { return source_; }

 private:
  Config(std::shared_ptr<const Json> object, std::string source, std::string prefix);

  const Json* lookup(std::string_view key) const;

  std::shared_ptr<const Json> object_;
  std::vector<std::string> overridden_keys_;
  std::string source_;
  std::string prefix_;  // the enclosing sections, each followed by a dot
};

// A checkpoint's config.json, with --json-model-override-args merged in.
Config read_model_config(const std::filesystem::path& folder, std::string_view overrides = {});

}  // namespace katydid
