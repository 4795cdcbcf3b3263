#include "checkpoint/quantization.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/tensor.h"

namespace katydid {
namespace {

using Dialect = ModuleList::Dialect;

constexpr std::string_view kFloat8 = "fp8";
constexpr std::string_view kFloat4 = "mxfp4";
constexpr std::string_view kCompressedTensors = "compressed-tensors";
constexpr std::string_view kModelOpt = "modelopt";

// The values of --quantization, each with the quant_method that it stands for.
constexpr std::pair<std::string_view, std::string_view> kRequests[] = {
    {kFloat8, kFloat8},
    {kFloat4, kFloat4},
    {kCompressedTensors, kCompressedTensors},
    {kModelOpt, kModelOpt},
    {"modelopt_fp8", kModelOpt}};

std::string_view method_requested(std::string_view requested) {
  for (const auto& [name, method] : kRequests) {
    if (name == requested) return method;
  }
  fail(
      "--quantization {} is not supported; use fp8, or leave it out for a checkpoint that is already FP8 or "
      "MXFP4",
      requested);
}

// Returns the setting, or the first of `supported` when there is none.
std::string one_of(const Config& config, std::string_view key, const std::vector<std::string>& supported) {
  auto value = config.get<std::string>(key, supported.front());
  if (std::find(supported.begin(), supported.end(), value) != supported.end()) return value;
  std::string list;
  for (const std::string& name : supported) list += (list.empty() ? "" : ", ") + name;
  config.refuse(key, formatted("is {}, which is not supported; these are: {}", value, list));
}

void check_block_size(const Config& config, std::string_view key) {
  const auto sizes = config.get<std::vector<int32_t>>(key);
  if (sizes == std::vector{kScaleBlock, kScaleBlock}) return;
  std::string text;
  for (const int32_t size : sizes) text += formatted("{}{}", text.empty() ? "" : " x ", size);
  config.refuse(key,
                formatted("is {}, but only blocks of {} x {} are supported", text, kScaleBlock, kScaleBlock));
}

Quantization for_every_module(std::string_view method, ScaleLayout layout) {
  Quantization quantization{.method = std::string(method), .schemes = {{.layout = layout}}};
  quantization.schemes.front().modules.add_everything();
  return quantization;
}

Quantization read_float8(const Config& config) {
  one_of(config, "fmt", {"e4m3", "float8_e4m3fn"});
  const bool blocks = config.has("weight_block_size");
  if (blocks) check_block_size(config, "weight_block_size");
  Quantization quantization = for_every_module(kFloat8, blocks ? ScaleLayout::kBlock : ScaleLayout::kTensor);
  for (const char* key : {"modules_to_not_convert", "ignored_layers"}) {
    quantization.skipped.add(config, key, Dialect::kTransformers);
  }
  quantization.skipped.add_name("lm_head");  // whether or not it is listed
  return quantization;
}

void require_float8(const Config& group, std::string_view key) {
  const std::optional<Config> values = group.section(key);
  if (!values) return;
  const std::string type =
      values->get<std::string>("type", "int") + std::to_string(values->size("num_bits", 8));
  if (type != "float8") group.refuse(key, formatted("are {}, but only float8 is supported", type));
  if (!values->get<bool>("symmetric", true)) values->refuse("symmetric", "must be true");
}

ScaleLayout read_strategy(const Config& weights) {
  // With no strategy, a group size implies one.
  if (!weights.has("strategy") && weights.has("group_size")) {
    if (weights.get<int32_t>("group_size") != -1) weights.refuse("group_size", "is not supported");
    return ScaleLayout::kChannel;
  }
  const std::string strategy = one_of(weights, "strategy", {"tensor", "channel", "block"});
  if (strategy != "block") return strategy == "tensor" ? ScaleLayout::kTensor : ScaleLayout::kChannel;
  check_block_size(weights, "block_structure");
  return ScaleLayout::kBlock;
}

Quantization read_compressed_tensors(const Config& config) {
  Quantization quantization{.method = std::string(kCompressedTensors)};
  const std::optional<Config> groups = config.section("config_groups");
  for (const std::string& name : groups ? groups->keys() : std::vector<std::string>()) {
    const Config group = *groups->section(name);
    for (const char* key : {"weights", "input_activations", "output_activations"}) require_float8(group, key);
    if (const std::optional<Config> weights = group.section("weights")) {
      quantization.schemes.push_back({.layout = read_strategy(*weights)});
      quantization.schemes.back().modules.add(group, "targets", Dialect::kCompressedTensors);
    }
  }
  if (!quantization.schemes.empty()) {
    one_of(config, "format", {"float-quantized", "naive-quantized", "mixed-precision"});
  }
  if (const std::optional<Config> sparsity = config.section("sparsity_config"))
    one_of(*sparsity, "format", {"dense"});
  for (const char* key : {"transform_config", "moe_sparsity_config"}) {
    const std::optional<Config> section = config.section(key);
    if (section && !section->keys().empty()) config.refuse(key, "is not supported");
  }
  quantization.skipped.add(config, "ignore", Dialect::kCompressedTensors);
  return quantization;
}

// Its own file nests the settings, and its section of config.json usually does not.
Quantization read_modelopt(const Config& outer) {
  const Config config = outer.section("quantization").value_or(outer);
  if (!config.has("quant_algo"))
    return {.method = std::string(kModelOpt)};  // only the KV cache was calibrated
  const std::string algorithm =
      one_of(config, "quant_algo", {"FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO"});
  ScaleLayout layout = algorithm == "FP8" ? ScaleLayout::kTensor : ScaleLayout::kChannel;
  if (algorithm == "FP8_PB_WO") {
    layout = ScaleLayout::kBlock;
    if (config.size("group_size", kScaleBlock) != kScaleBlock) config.refuse("group_size", "must be 128");
  }
  Quantization quantization = for_every_module(kModelOpt, layout);
  for (const char* key : {"exclude_modules", "ignore"})
    quantization.skipped.add(config, key, Dialect::kModelOpt);
  return quantization;
}

Quantization read_stored(const Config& config, const std::filesystem::path& folder) {
  // The second is where the first releases of compressed-tensors wrote.
  for (const char* key : {"quantization_config", "compression_config"}) {
    const std::optional<Config> section = config.section(key);
    if (!section) continue;
    const bool marked_as_modelopt = section->has("quant_algo") || section->has("quantization");
    if (!section->has("quant_method") && marked_as_modelopt) return read_modelopt(*section);
    const auto method = section->get<std::string>("quant_method");
    if (method == kFloat8) return read_float8(*section);
    if (method == kFloat4) return {.method = method};
    if (method == kCompressedTensors) return read_compressed_tensors(*section);
    if (method == kModelOpt) return read_modelopt(*section);
    config.refuse(key,
                  formatted("asks for {} weights, but only mxfp4 and FP8, from fp8, {} or {}, are supported",
                            method, kCompressedTensors, kModelOpt));
  }
  std::error_code ignored;
  if (folder.empty() || !std::filesystem::exists(folder / kModelOptFile, ignored)) return {};
  return read_modelopt(Config::from_file(folder / kModelOptFile));
}

}  // namespace

bool Quantization::float4() const { return method == kFloat4; }

std::optional<ScaleLayout> Quantization::layout_of(const std::string& module) const {
  if (skipped.contains(module)) return std::nullopt;
  // A scheme that names its modules wins over one for every linear module.
  for (const bool general : {false, true}) {
    for (const Float8Scheme& scheme : schemes) {
      if (scheme.modules.has_everything() == general && scheme.modules.contains(module)) return scheme.layout;
    }
  }
  return std::nullopt;
}

void check_requested_quantization(std::string_view requested) {
  if (!requested.empty()) method_requested(requested);
}

Quantization read_quantization(const Config& config, const std::filesystem::path& folder,
                               std::string_view requested) {
  Quantization quantization = read_stored(config, folder);
  if (requested.empty()) return quantization;
  const std::string_view method = method_requested(requested);
  if (method == kFloat8) {
    if (quantization.float4())
      fail("--quantization is fp8, but the checkpoint is already mxfp4; leave it out");
    quantization.at_load = quantization.schemes.empty();
  } else if (method != quantization.method) {
    fail("--quantization is {}, but the checkpoint is {}; only fp8 can be made at load", requested,
         quantization.method.empty() ? "not quantised" : quantization.method);
  }
  return quantization;
}

}  // namespace katydid
