#include "cli/lora_flags.h"

#include <filesystem>
#include <sstream>

#include "base/error.h"
#include "checkpoint/config.h"

namespace katydid::cli {

void LoraFlags::add_to(Command command) {
  command.begin_group("LoRA adapters");
  command.add_values("--lora-paths,--lora-modules", "NAME=PATH", "PEFT adapters to load at start",
                     [this](const Argument& value) { add_sources(value); });
  command.add_switch("--enable-lora", "Make room for adapters, even if none is named yet", enabled_);
  command.add_count("--max-lora-rank", "Default: 16, or the highest of --lora-paths", options_.max_rank);
  command.add_value(
      "--max-loras-per-batch,--max-loras", "N", "The adapters that the device holds (default 8)",
      [this](const Argument& value) { options_.slots = static_cast<int32_t>(value.integer(1)); });
  command.add_count("--max-loaded-loras,--max-cpu-loras", "The most in host memory (default: no limit)",
                    options_.max_loaded);
  command.add_values("--lora-target-modules", "MODULE", "Those that adapters may change (default: all)",
                     [this](const Argument& value) {
                       std::istringstream list(value.text);
                       for (std::string name; std::getline(list, name, ',');)
                         options_.target_modules.push_back(name);
                     });
  command.add_ignored_switches("--fully-sharded-loras,--enable-lora-overlap-loading");
  command.add_ignored_values("--lora-backend,--lora-eviction-policy,--max-lora-chunk-size,--lora-dtype");
}

void LoraFlags::add_sources(const Argument& value) {
  const std::string& text = value.text;
  if (!text.starts_with('{')) {
    std::error_code ignored;
    const size_t equals = std::filesystem::is_directory(text, ignored) ? std::string::npos : text.find('=');
    options_.sources.push_back(
        {text.substr(0, equals), equals == std::string::npos ? text : text.substr(equals + 1)});
    return;
  }
  const Config object = Config::from_text(text, value.flag);
  for (const std::string prefix : {"lora_", ""}) {
    if (!object.has(prefix + "path")) continue;
    options_.sources.push_back({object.get<std::string>(prefix + "name"),
                                object.get<std::string>(prefix + "path"), object.get<bool>("pinned", false)});
    return;
  }
  for (const std::string& name : object.keys())
    options_.sources.push_back({name, object.get<std::string>(name)});
}

void LoraFlags::apply(EngineOptions& options) const {
  if (enabled_ || !options_.sources.empty()) options.adapters = std::make_shared<AdapterOptions>(options_);
}

std::shared_ptr<const Adapter> sole_adapter(const Engine& engine) {
  const std::vector<std::shared_ptr<const Adapter>> adapters = engine.adapters();
  if (adapters.size() > 1) fail("this command uses one adapter, and --lora-paths names {}", adapters.size());
  return adapters.empty() ? nullptr : adapters.front();
}

}  // namespace katydid::cli
