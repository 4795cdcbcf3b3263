#pragma once

#include <cstdint>
#include <memory>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "checkpoint/config.h"

struct pcre2_real_code_8;

namespace katydid {

// A setting that lists modules, such as those that a quantiser left alone.
class ModuleList {
 public:
  // Each maker has its own way to read an entry.
  enum class Dialect : uint8_t {
    kTransformers,       // whole components of a name, or a regular expression for its start
    kAwq,                // any part of a name, or else as for transformers
    kCompressedTensors,  // a name, the class Linear, or "re:" and a regular expression for its start
    kModelOpt,           // a shell pattern
  };

  // Takes the entries of `key`, if it is set.
  void add(const Config& config, std::string_view key, Dialect dialect);
  // For the start of a name. `key` is the setting that has it.
  void add_expression(const Config& config, std::string_view key, std::string_view expression);
  void add_name(std::string module) { names_.insert(std::move(module)); }
  void add_everything() { everything_ = true; }

  bool has_everything() const { return everything_; }
  // `module` is the full name of a linear module.
  bool contains(const std::string& module) const;

 private:
  bool has_fragment_of(std::string_view module) const;
  bool has_substring_of(const std::string& module) const;

  bool everything_ = false;
  std::set<std::string, std::less<>> names_;
  std::set<std::string, std::less<>> fragments_;
  std::vector<std::string> substrings_;
  std::vector<std::string> shell_patterns_;
  std::vector<std::shared_ptr<pcre2_real_code_8>> expressions_;
};

}  // namespace katydid
