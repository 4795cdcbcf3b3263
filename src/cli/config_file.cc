#include "cli/config_file.h"

#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/file.h"
#include "base/json.h"

namespace katydid::cli {
namespace {

// Aliases can make a small file endless.
constexpr int kMaxNodes = 2000;

bool is_unquoted(const YAML::Node& node) { return node.IsScalar() && node.Tag() == "?"; }

std::optional<bool> truth_of(const YAML::Node& node) {
  bool truth = false;
  // The library also takes y and n, which SGLang leaves as text.
  if (!node.IsScalar() || node.Scalar().size() < 2 || !YAML::convert<bool>::decode(node, truth)) return {};
  return truth;
}

Json to_json(const YAML::Node& node, const std::string& place, int& nodes) {
  if (++nodes > kMaxNodes) fail("{}: the value has more than {} parts", place, kMaxNodes);
  Json result;
  if (node.IsMap()) {
    result = Json::object();
    for (const auto& member : node) result[member.first.Scalar()] = to_json(member.second, place, nodes);
  } else if (node.IsSequence()) {
    result = Json::array();
    for (const auto& element : node) result.push_back(to_json(element, place, nodes));
  } else if (node.IsScalar()) {
    result = node.Scalar();
    if (!is_unquoted(node)) return result;
    if (const std::optional<bool> truth = truth_of(node)) return *truth;
    if (Json::accept(node.Scalar())) return parse_json(node.Scalar(), place);
  }
  return result;
}

std::string to_text(const YAML::Node& node, const std::string& place) {
  int nodes = 0;
  return node.IsScalar() ? node.Scalar() : json_text(to_json(node, place, nodes));
}

YAML::Node load_document(const std::string& path) {
  std::string text = read_text_file(path);
  // YAML lets a carriage return alone end a line, and the library does not.
  if (text.find('\n') == std::string::npos) std::replace(text.begin(), text.end(), '\r', '\n');
  try {
    std::vector<YAML::Node> documents = YAML::LoadAll(text);
    const auto is_filled = [](const YAML::Node& document) { return !document.IsNull(); };
    if (std::count_if(documents.begin(), documents.end(), is_filled) > 1) {
      fail("{} holds several YAML documents; keep one", path);
    }
    const auto filled = std::find_if(documents.begin(), documents.end(), is_filled);
    return filled == documents.end() ? YAML::Node(YAML::NodeType::Map) : *filled;
  } catch (const YAML::Exception& error) {
    fail("{}, line {}: not valid YAML: {}", path, error.mark.line + 1, error.msg);
  }
}

}  // namespace

std::vector<Setting> read_config_file(const std::string& path) {
  const YAML::Node document = load_document(path);
  if (!document.IsMap()) fail("{} must hold lines such as 'port: 30000'", path);
  std::vector<Setting> settings;
  for (const auto& entry : document) {
    Setting setting{.flag = entry.first.Scalar(),
                    .place = formatted("{}, line {}", path, entry.first.Mark().line + 1),
                    .truth = truth_of(entry.second)};
    std::replace(setting.flag.begin(), setting.flag.end(), '_', '-');
    if (!setting.flag.starts_with("--")) setting.flag.insert(0, "--");
    if (entry.second.IsSequence()) {
      for (const auto& element : entry.second) setting.values.push_back(to_text(element, setting.place));
    } else if (!entry.second.IsNull()) {
      setting.values.push_back(to_text(entry.second, setting.place));
    }
    std::erase_if(settings, [&](const Setting& earlier) { return earlier.flag == setting.flag; });
    settings.push_back(std::move(setting));
  }
  return settings;
}

}  // namespace katydid::cli
