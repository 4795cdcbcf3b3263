#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/json_fwd.h"

namespace katydid {

// A value in one of the tokenizer's JSON files that knows where it is, so that every complaint names the file
// and the field. An absent value reads as null.
class Setting {
 public:
  Setting(std::shared_ptr<const Json> value, std::string file, std::string path = "");

  // The object in a file; an empty one if there is no such file.
  static Setting read_optional(const std::filesystem::path& path);

  explicit operator bool() const;  // whether it is not null
  bool is_text() const;
  bool is_list() const;
  bool has(std::string_view key) const;

  Setting operator[](std::string_view key) const;
  std::vector<Setting> items() const;
  std::vector<std::pair<std::string, Setting>> members() const;

  const std::string& text() const;
  const std::string& character() const;  // text of exactly one character
  bool flag(bool otherwise) const;
  double number() const;
  int32_t count() const;

  // The steps of a pipeline stage in order, with every Sequence opened; `list` is a Sequence's field.
  std::vector<Setting> steps(std::string_view list) const;

  // Throws "<file>: <field> <complaint>".
  [[noreturn]] void refuse(std::string_view complaint) const;
  [[noreturn]] void refuse_as_unsupported() const;

 private:
  Setting child(const Json& value, std::string path) const;

  std::shared_ptr<const Json> value_;
  std::string file_;
  std::string path_;
};

}  // namespace katydid
