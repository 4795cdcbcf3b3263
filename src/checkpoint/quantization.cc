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

constexpr std::string_view kGptq = "gptq";
constexpr std::string_view kAwq = "awq";
constexpr std::string_view kInt8 = "int8";
constexpr std::string_view kInt4 = "int4";

constexpr int32_t kIntegerGroupUnit = 32;
constexpr int32_t kFloat4Group = 16;
constexpr CodeScheme kMicroscaledFloat8{.packing = Packing::kMicroscaledFloat8, .bits = 8, .group = 32};

// The values of --quantization, each with the quant_method that it stands for.
constexpr std::pair<std::string_view, std::string_view> kRequests[] = {
    {kFloat8, kFloat8},
    {kInt8, kInt8},
    {kInt4, kInt4},
    {kFloat4, kFloat4},
    {kGptq, kGptq},
    {"gptq_marlin", kGptq},
    {kAwq, kAwq},
    {"awq_marlin", kAwq},
    {kCompressedTensors, kCompressedTensors},
    {kModelOpt, kModelOpt},
    {"modelopt_fp8", kModelOpt},
    {"modelopt_fp4", kModelOpt}};

std::string_view method_requested(std::string_view requested) {
  for (const auto& [name, method] : kRequests) {
    if (name == requested) return method;
  }
  fail(
      "--quantization {} is not supported; use fp8, int8 or int4, or leave it out for a checkpoint that is "
      "already quantised",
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

Quantization for_every_module(std::string_view method, const Scheme& scheme) {
  Quantization quantization{.method = std::string(method), .schemes = {scheme}};
  quantization.schemes.front().modules.add_everything();
  return quantization;
}

Quantization read_float8(const Config& config) {
  one_of(config, "fmt", {"e4m3", "float8_e4m3fn"});
  const bool blocks = config.has("weight_block_size");
  if (blocks) check_block_size(config, "weight_block_size");
  Quantization quantization =
      for_every_module(kFloat8, {.layout = blocks ? ScaleLayout::kBlock : ScaleLayout::kTensor});
  for (const char* key : {"modules_to_not_convert", "ignored_layers"}) {
    quantization.skipped.add(config, key, Dialect::kTransformers);
  }
  quantization.skipped.add_name("lm_head");  // whether or not it is listed
  return quantization;
}

// 0 for a whole row.
int32_t read_integer_group(const Config& config, int32_t fallback) {
  const auto group = config.get<int32_t>("group_size", fallback);
  if (group == -1) return 0;
  if (group < 1 || group % kIntegerGroupUnit != 0)
    config.refuse("group_size",
                  formatted("is {}, but must be -1 or a multiple of {}", group, kIntegerGroupUnit));
  return group;
}

// GPTQModel's patterns either leave modules out, or give them settings of their own: often none.
void read_gptq_exceptions(const Config& config, ModuleList& skipped) {
  skipped.add(config, "modules_to_not_convert", Dialect::kTransformers);
  const std::optional<Config> dynamic = config.section("dynamic");
  for (const std::string& pattern : dynamic ? dynamic->keys() : std::vector<std::string>()) {
    if (pattern.starts_with("-:")) {
      skipped.add_expression(config, "dynamic", pattern.substr(2));
    } else if (!dynamic->section(pattern)->keys().empty()) {
      dynamic->refuse(pattern, "is not supported; modules may only be left out");
    }
  }
}

Quantization read_gptq(const Config& config) {
  const int32_t bits = config.size("bits");
  if (bits != 4 && bits != 8) config.refuse("bits", formatted("is {}, but only 4 and 8 are supported", bits));
  const int32_t group = read_integer_group(config, 128);
  if (config.get<bool>("is_marlin_format", false)) config.refuse("is_marlin_format", "is not supported");
  for (const char* key : {"rotation", "adapter"}) {
    if (config.has(key)) config.refuse(key, "is not supported");
  }
  const std::string format =
      one_of(config, config.has("checkpoint_format") ? "checkpoint_format" : "format", {"gptq", "gptq_v2"});
  // With static groups, only the order in which columns were rounded differs.
  const bool reordered =
      group > 0 && config.get<bool>("desc_act", false) && !config.get<bool>("static_groups", false);
  Quantization quantization = for_every_module(
      kGptq, {.codes = CodeScheme{.packing = format == kGptq ? Packing::kGptq : Packing::kGptqV2,
                                  .bits = bits,
                                  .group = group,
                                  .symmetric = config.get<bool>("sym", true),
                                  .reordered = reordered}});
  read_gptq_exceptions(config, quantization.skipped);
  if (!config.get<bool>("lm_head", false)) quantization.skipped.add_name("lm_head");
  return quantization;
}

Quantization read_awq(const Config& config) {
  if (const int32_t bits = config.size("bits", 4); bits != 4)
    config.refuse("bits", formatted("is {}, but only 4 is supported", bits));
  for (const char* key : {"version", "format"}) one_of(config, key, {"gemm", "GEMM"});
  if (config.get<std::string>("backend", "") == "llm-awq")
    config.refuse("backend", "is llm-awq, which is not supported");
  if (!config.get<bool>("zero_point", true)) config.refuse("zero_point", "must be true");
  Quantization quantization = for_every_module(
      kAwq, {.codes = CodeScheme{Packing::kAwq, 4, read_integer_group(config, 128), /*symmetric=*/false}});
  quantization.skipped.add(config, "modules_to_not_convert", Dialect::kAwq);
  quantization.skipped.add_name("lm_head");
  return quantization;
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

// With actorder "weight" or "static", only the order in which columns were rounded differs.
bool reorders_groups(const Config& weights) {
  try {
    return weights.get<bool>("actorder", false);  // as early releases wrote it
  } catch (const Error&) {
    const std::string order = one_of(weights, "actorder", {"weight", "static", "group", "dynamic"});
    return order == "group" || order == "dynamic";
  }
}

// What the group says of activations does not matter: each backend has its own way with them.
Scheme read_compressed_scheme(const Config& group, const Config& weights) {
  const int32_t bits = weights.size("num_bits", 8);
  const std::string type = weights.get<std::string>("type", "int") + std::to_string(bits);
  const auto group_size = weights.get<int32_t>("group_size", -1);
  const auto symmetric = weights.get<bool>("symmetric", true);
  if (type == "int8" || type == "int4") {
    const std::string strategy = one_of(weights, "strategy", {"group", "channel", "tensor"});
    return {.codes = CodeScheme{.packing = Packing::kCompressedIntegers,
                                .bits = bits,
                                .group = strategy == "group" ? read_integer_group(weights, -1) : 0,
                                .symmetric = symmetric,
                                .one_scale = strategy == "tensor" || !weights.has("strategy"),
                                .reordered = strategy == "group" && reorders_groups(weights)}};
  }
  if (!symmetric) weights.refuse("symmetric", "must be true");
  if (type == "float4" && group_size == kFloat4Group)
    return {.codes = CodeScheme{Packing::kCompressedFloat4, bits, group_size}};
  if (type != "float8")
    group.refuse(
        "weights",
        formatted("are {}, but only float8, int8, int4, and float4 in groups of 16 are supported", type));
  if (group_size == kMicroscaledFloat8.group && weights.get<std::string>("scale_dtype", "") == "torch.uint8")
    return {.codes = kMicroscaledFloat8};
  return {.layout = read_strategy(weights)};
}

Quantization read_compressed_tensors(const Config& config) {
  Quantization quantization{.method = std::string(kCompressedTensors)};
  const std::optional<Config> groups = config.section("config_groups");
  for (const std::string& name : groups ? groups->keys() : std::vector<std::string>()) {
    const Config group = *groups->section(name);
    if (const std::optional<Config> weights = group.section("weights")) {
      quantization.schemes.push_back(read_compressed_scheme(group, *weights));
      quantization.schemes.back().modules.add(group, "targets", Dialect::kCompressedTensors);
    }
  }
  if (!quantization.schemes.empty()) {
    one_of(config, "format",
           {"float-quantized", "naive-quantized", "int-quantized", "pack-quantized", "nvfp4-pack-quantized",
            "mxfp8-quantized", "mixed-precision"});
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
      one_of(config, "quant_algo", {"FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "NVFP4", "MXFP8"});
  Scheme scheme{.layout = algorithm == "FP8" ? ScaleLayout::kTensor : ScaleLayout::kChannel};
  if (algorithm == "FP8_PB_WO") scheme.layout = ScaleLayout::kBlock;
  if (algorithm == "NVFP4") scheme.codes = CodeScheme{Packing::kModelOptFloat4, 4, kFloat4Group};
  if (algorithm == "MXFP8") scheme.codes = kMicroscaledFloat8;
  if (scheme.codes || scheme.layout == ScaleLayout::kBlock) {
    const int32_t group = scheme.codes ? scheme.codes->group : kScaleBlock;
    if (config.size("group_size", group) != group)
      config.refuse("group_size", formatted("must be {}", group));
  }
  Quantization quantization = for_every_module(kModelOpt, scheme);
  for (const char* key : {"exclude_modules", "ignore"})
    quantization.skipped.add(config, key, Dialect::kModelOpt);
  return quantization;
}

Quantization read_stored(const Config& config, const std::filesystem::path& folder) {
  // The second is where the first releases of compressed-tensors wrote.
  for (const char* key : {"quantization_config", "compression_config"}) {
    const std::optional<Config> section =
        config.has(key) ? config.section(key) : config.language_model().section(key);
    if (!section) continue;
    const bool marked_as_modelopt = section->has("quant_algo") || section->has("quantization");
    if (!section->has("quant_method") && marked_as_modelopt) return read_modelopt(*section);
    const auto method = section->get<std::string>("quant_method");
    if (method == kFloat8) return read_float8(*section);
    if (method == kFloat4) return {.method = method};
    if (method == kCompressedTensors) return read_compressed_tensors(*section);
    if (method == kModelOpt) return read_modelopt(*section);
    if (method == kGptq) return read_gptq(*section);
    if (method == kAwq) return read_awq(*section);
    config.refuse(
        key, formatted("asks for {} weights, but only fp8, mxfp4, gptq, awq, {} and {} are supported", method,
                       kCompressedTensors, kModelOpt));
  }
  std::error_code ignored;
  if (folder.empty() || !std::filesystem::exists(folder / kModelOptFile, ignored)) return {};
  return read_modelopt(Config::from_file(folder / kModelOptFile));
}

}  // namespace

bool Quantization::float4() const { return method == kFloat4; }

std::optional<ScaleLayout> Quantization::layout_of(const std::string& module) const {
  const Scheme* scheme = scheme_of(module);
  return scheme != nullptr && !scheme->codes ? std::optional(scheme->layout) : std::nullopt;
}

const Scheme* Quantization::scheme_of(const std::string& module) const {
  if (skipped.contains(module)) return nullptr;
  // A scheme that names its modules wins over one for every linear module.
  for (const bool general : {false, true}) {
    for (const Scheme& scheme : schemes) {
      if (scheme.modules.has_everything() == general && scheme.modules.contains(module)) return &scheme;
    }
  }
  return nullptr;
}

void check_requested_quantization(std::string_view requested) {
  if (!requested.empty()) method_requested(requested);
}

Quantization read_quantization(const Config& config, const std::filesystem::path& folder,
                               std::string_view requested) {
  Quantization quantization = read_stored(config, folder);
  if (requested.empty()) return quantization;
  const std::string_view method = method_requested(requested);
  if (method == kFloat8 || method == kInt8 || method == kInt4) {
    const bool conflicts =
        quantization.float4() || std::ranges::any_of(quantization.schemes, [&](const Scheme& scheme) {
          return scheme.codes || method != kFloat8;
        });
    if (conflicts)
      fail("--quantization is {}, but the checkpoint is already {}; leave it out", method,
           quantization.method);
    quantization.at_load = method == kFloat8 && quantization.schemes.empty();
    if (method != kFloat8) quantization.bits_at_load = method == kInt8 ? 8 : 4;
  } else if (method != quantization.method) {
    fail("--quantization is {}, but the checkpoint is {}; only fp8, int8 and int4 can be made at load",
         requested, quantization.method.empty() ? "not quantised" : quantization.method);
  }
  return quantization;
}

}  // namespace katydid
