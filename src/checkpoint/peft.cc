#include "checkpoint/peft.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "checkpoint/weight_files.h"

namespace katydid {
namespace {

namespace fs = std::filesystem;

constexpr int32_t kDefaultRank = 8;
constexpr double kDefaultAlpha = 8;
constexpr std::string_view kWrapperPrefix = "base_model.model.";
constexpr std::string_view kEndingOfA = ".lora_A.weight";
constexpr std::string_view kEndingOfB = ".lora_B.weight";

bool has_file(const fs::path& folder, std::string_view name) {
  std::error_code ignored;
  return fs::is_regular_file(folder / name, ignored);
}

Config read_config(const fs::path& folder) {
  if (!has_file(folder, kAdapterConfigFile)) {
    fail("{} has no {}{}", folder.string(), kAdapterConfigFile,
         has_file(folder, "config.json") ? ", and looks like a whole model" : "");
  }
  return Config::from_file(folder / kAdapterConfigFile);
}

// PiSSA and its like also change the model's own weights, and PEFT does that again on every load.
void check_initialisation(const Config& config) {
  constexpr std::string_view kKey = "init_lora_weights";
  try {
    config.find<bool>(kKey);
  } catch (const Error&) {
    const auto method = config.get<std::string>(kKey);
    if (method == "gaussian" || method == "eva" || method == "orthogonal") return;
    config.refuse(kKey,
                  formatted("is {}, which is not supported; convert the adapter to plain LoRA", method));
  }
}

// A later PEFT may have variants that only their settings show. Other tools add harmless settings of their
// own.
void warn_of_unknown_settings(const fs::path& folder) {
  constexpr std::string_view kKnown =
      " alpha_pattern auto_mapping base_model_name_or_path bias ensure_weight_tying eva_config "
      "exclude_modules "
      "fan_in_fan_out inference_mode init_lora_weights layers_pattern layers_to_transform lora_alpha "
      "lora_dropout "
      "megatron_core peft_type peft_version qalora_group_size r rank_pattern revision target_modules "
      "task_type "
      "use_rslora ";
  const Json settings = read_json_file(folder / kAdapterConfigFile);
  for (const auto& [key, value] : settings.items()) {
    if (value.empty() || value == false || kKnown.find(formatted(" {} ", key)) != std::string_view::npos)
      continue;
    log_message(LogLevel::kWarning,
                "{} sets {}, which Katydid does not know; the adapter is run as plain LoRA",
                (folder / kAdapterConfigFile).string(), key);
  }
}

void refuse_variants(const Config& config) {
  if (const auto type = config.get<std::string>("peft_type", "LORA"); type != "LORA")
    config.refuse("peft_type", formatted("is {}, and only LORA is supported", type));
  const auto refuse = [&](std::string_view key, std::string_view what) {
    config.refuse(key,
                  formatted("asks for {}, which is not supported; merge the adapter into the model", what));
  };
  for (const auto& [key, what] :
       {std::pair("use_dora", "DoRA"), {"use_qalora", "QA-LoRA"}, {"lora_bias", "a bias beside B"}}) {
    if (config.get<bool>(key, false)) refuse(key, what);
  }
  for (const auto& [key, what] : {std::pair("modules_to_save", "replacing whole modules"),
                                  {"target_parameters", "adapting routed experts or other bare tensors"}}) {
    if (!config.get<std::vector<std::string>>(key, {}).empty()) refuse(key, what);
  }
  for (const auto& [key, what] : {std::pair("trainable_token_indices", "changing embeddings"),
                                  {"layer_replication", "repeating layers"},
                                  {"alora_invocation_tokens", "activated LoRA"},
                                  {"use_bdlora", "block-diagonal LoRA"},
                                  {"arrow_config", "Arrow routing"},
                                  {"kasa_config", "KaSA"}}) {
    if (config.has(key)) refuse(key, what);
  }
  if (config.get<std::string>("bias", "none") != "none") refuse("bias", "changing the model's biases");
  check_initialisation(config);
}

double look_up(const std::vector<std::pair<ModuleList, double>>& patterns, const std::string& module,
               double fallback) {
  const auto found =
      std::ranges::find_if(patterns, [&](const auto& entry) { return entry.first.contains(module); });
  return found != patterns.end() ? found->second : fallback;
}

void add_ending(ModuleList& list, const Config& config, std::string_view key, std::string_view expression) {
  list.add_expression(config, key, formatted(R"((.*\.)?({})$)", expression));
}

[[noreturn]] void refuse_tensor(const Safetensors& tensors, std::string_view name) {
  const char* kind = "is no A or B of a linear module";
  if (name.find("lora_embedding_") != std::string_view::npos) kind = "adapts an embedding";
  if (name.find("lora_magnitude_vector") != std::string_view::npos) kind = "belongs to DoRA";
  if (name.find(".lora_") == std::string_view::npos) kind = "replaces one of the model's own";
  fail("{}: tensor {} {}, which is not supported; merge the adapter into the model", tensors.source(), name,
       kind);
}

}  // namespace

PeftConfig::PeftConfig(const fs::path& folder)
    : config_(read_config(folder)),
      rank_(config_.size("r", kDefaultRank)),
      alpha_(config_.get<double>("lora_alpha", kDefaultAlpha)),
      rank_stabilised_(config_.get<bool>("use_rslora", false)) {
  refuse_variants(config_);
  warn_of_unknown_settings(folder);
  for (const auto& [key, patterns] : {std::pair("rank_pattern", &ranks_), {"alpha_pattern", &alphas_}}) {
    const std::optional<Config> section = config_.section(key);
    if (!section) continue;
    for (const std::string& pattern : section->keys()) {
      const double value = patterns == &ranks_ ? section->size(pattern) : section->get<double>(pattern);
      add_ending(patterns->emplace_back(ModuleList(), value).first, config_, key, pattern);
    }
  }
}

int32_t PeftConfig::highest_rank() const {
  int32_t highest = rank_;
  for (const auto& entry : ranks_) highest = std::max(highest, static_cast<int32_t>(entry.second));
  return highest;
}

int32_t PeftConfig::rank_of(const std::string& module) const {
  return static_cast<int32_t>(look_up(ranks_, module, rank_));
}

float PeftConfig::scale_of(const std::string& module) const {
  const double rank = rank_of(module);
  return static_cast<float>(look_up(alphas_, module, alpha_) / (rank_stabilised_ ? std::sqrt(rank) : rank));
}

ModuleList PeftConfig::targets() const {
  constexpr std::string_view kKey = "target_modules";
  ModuleList list;
  for (const std::string& entry : config_.get<std::vector<std::string>>(kKey))
    add_ending(list, config_, kKey, entry == "all-linear" ? ".*" : entry);
  return list;
}

Safetensors open_peft_tensors(const fs::path& folder) {
  if (!has_file(folder, kAdapterWeightsFile)) {
    fail("{} has no {}{}", folder.string(), kAdapterWeightsFile,
         has_file(folder, "adapter_model.bin") ? "; adapter_model.bin is a pickle, which is never loaded"
                                               : "");
  }
  return Safetensors(folder / kAdapterWeightsFile);
}

std::vector<PeftModule> read_peft_modules(Safetensors& tensors) {
  std::vector<PeftModule> modules;
  for (const std::string& name : tensors.names()) {
    if (!name.ends_with(kEndingOfA) && !name.ends_with(kEndingOfB)) refuse_tensor(tensors, name);
    const std::string stem = name.substr(0, name.size() - kEndingOfA.size());
    const PeftModule module{stem.substr(stem.starts_with(kWrapperPrefix) ? kWrapperPrefix.size() : 0),
                            &tensors.read(formatted("{}{}", stem, kEndingOfA)),
                            &tensors.read(formatted("{}{}", stem, kEndingOfB))};
    if (name.ends_with(kEndingOfA)) modules.push_back(module);
  }
  return modules;
}

}  // namespace katydid
