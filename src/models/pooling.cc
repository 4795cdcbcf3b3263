#include "models/pooling.h"

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/json.h"
#include "checkpoint/config.h"

namespace katydid {
namespace {

namespace fs = std::filesystem;

struct PoolingName {
  std::string_view mode;
  std::string_view flag;  // the older way to say it
  Pooling pooling;
};

constexpr PoolingName kPoolings[] = {
    {"cls", "pooling_mode_cls_token", Pooling::kFirst},
    {"mean", "pooling_mode_mean_tokens", Pooling::kMean},
    {"lasttoken", "pooling_mode_lasttoken", Pooling::kLast},
};

Pooling read_pooling(const Config& config) {
  auto modes = config.get<std::vector<std::string>>("pooling_mode", {});
  if (modes.empty()) {
    for (const std::string& key : config.keys()) {
      if (key.starts_with("pooling_mode_") && config.get<bool>(key)) modes.push_back(key);
    }
  }
  if (modes.size() != 1) fail("{} must choose one pooling mode, but has {}", config.source(), modes.size());
  for (const PoolingName& name : kPoolings) {
    if (modes.front() == name.mode || modes.front() == name.flag) return name.pooling;
  }
  fail("{} asks for {}, but only first-token, mean and last-token pooling are supported", config.source(),
       modes.front());
}

}  // namespace

PoolingSettings read_pooling_settings(const fs::path& folder) {
  const fs::path list = folder / "modules.json";
  if (!fs::exists(list)) return {};
  const Json modules = read_json_file(list);
  if (!modules.is_array()) fail("{} must hold a JSON array", list.string());

  PoolingSettings settings{.normalise = false};
  for (const Json& entry : modules) {
    const Config module = Config::from_text(json_text(entry), list.string());
    const auto type = module.get<std::string>("type");
    const auto path = module.get<std::string>("path", "");
    const std::string kind =
        type.starts_with("sentence_transformers.") ? type.substr(type.rfind('.') + 1) : "";
    if (kind == "Transformer") {
      if (!path.empty())
        module.refuse("path", formatted("is {}, but the model must be in the top folder", path));
    } else if (kind == "Pooling" && !settings.pooling) {
      settings.pooling = read_pooling(Config::from_file(folder / path / "config.json"));
      settings.wanted = true;
    } else if (kind == "Normalize" && settings.pooling) {
      settings.normalise = true;
    } else {
      module.refuse(
          "type",
          formatted("is {}, but only Transformer, Pooling and Normalize are supported, in that order", type));
    }
  }
  if (!settings.pooling) settings.normalise = true;

  if (const fs::path file = folder / "sentence_bert_config.json"; fs::exists(file)) {
    const Config config = Config::from_file(file);
    if (config.has("max_seq_length")) settings.max_length = config.size("max_seq_length");
    settings.lower_case = config.get<bool>("do_lower_case", false);
  }
  return settings;
}

}  // namespace katydid
