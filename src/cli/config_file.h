#pragma once

#include <optional>
#include <string>
#include <vector>

namespace katydid::cli {

// One entry of a --config file.
struct Setting {
  std::string flag;                 // "--model-path"
  std::string place;                // "FILE, line 3"
  std::vector<std::string> values;  // none for null, several for a list; a mapping is one JSON text
  std::optional<bool> truth;        // when the value reads as true or false
};

// Reads a YAML mapping from flags' names to their values. Of a repeated name, the last counts.
std::vector<Setting> read_config_file(const std::string& path);

}  // namespace katydid::cli
