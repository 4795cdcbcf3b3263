#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/config.h"
#include "checkpoint/module_list.h"

namespace katydid {

// Where older ModelOpt checkpoints describe their quantisation.
inline constexpr std::string_view kModelOptFile = "hf_quant_config.json";

// What shares a scale in an FP8 matrix: all of it, a row, or 128 x 128 elements.
enum class ScaleLayout : uint8_t { kTensor, kChannel, kBlock };

// Linear modules that are stored alike.
struct Float8Scheme {
  ModuleList modules;
  ScaleLayout layout = ScaleLayout::kBlock;
};

// What of a model is FP8 or MXFP4. By default nothing is.
struct Quantization {
  std::string method;  // the checkpoint's quant_method
  std::vector<Float8Scheme> schemes;
  ModuleList skipped;
  bool at_load = false;       // the checkpoint is not quantised, and the backend is to do that
  bool float8_cache = false;  // --kv-cache-dtype

  // Whether the experts are MXFP4.
  bool float4() const;
  // How the config says that a linear module is stored, or nothing if it is not FP8.
  std::optional<ScaleLayout> layout_of(const std::string& module) const;
};

// Refuses a value of --quantization that no checkpoint could satisfy. Empty is none.
void check_requested_quantization(std::string_view requested);

// Reads quantization_config, or else ModelOpt's file in `folder`, and refuses by name all but FP8 E4M3 and
// MXFP4. `requested` is --quantization.
Quantization read_quantization(const Config& config, const std::filesystem::path& folder = {},
                               std::string_view requested = {});

}  // namespace katydid
