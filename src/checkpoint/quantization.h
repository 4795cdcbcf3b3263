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

// How a maker lays out weights that have a scale for each group of columns in a row.
enum class Packing : uint8_t {
  kGptq,
  kGptqV2,
  kAwq,
  kCompressedIntegers,
  kCompressedFloat4,  // NVFP4
  kModelOptFloat4,    // likewise
  kMicroscaledFloat8,
};

struct CodeScheme {
  Packing packing = Packing::kGptq;
  int32_t bits = 4;
  int32_t group = 0;       // 0 is the whole row
  bool symmetric = true;   // so zero points need not be stored
  bool one_scale = false;  // for all the rows
  bool reordered = false;  // act-order: a tensor gives the group of each column
};

// Linear modules that are stored alike: as `codes` says, or else in FP8.
struct Scheme {
  ModuleList modules;
  ScaleLayout layout = ScaleLayout::kBlock;
  std::optional<CodeScheme> codes;
};

// What of a model is quantised. By default nothing is.
struct Quantization {
  std::string method;  // the checkpoint's quant_method
  std::vector<Scheme> schemes;
  ModuleList skipped;
  bool at_load = false;       // the checkpoint is not quantised, and the backend is to bring it to FP8
  int32_t bits_at_load = 0;   // or to integers of 8 or 4 bits
  bool float8_cache = false;  // --kv-cache-dtype

  // Whether the experts are MXFP4.
  bool float4() const;
  // How the config says that a linear module is stored, or nothing if it is not FP8.
  std::optional<ScaleLayout> layout_of(const std::string& module) const;
  // Null if the config says that it is not quantised.
  const Scheme* scheme_of(const std::string& module) const;
};

// Refuses a value of --quantization that no checkpoint could satisfy. Empty is none.
void check_requested_quantization(std::string_view requested);

// Reads quantization_config, or else ModelOpt's file in `folder`, and refuses by name what is not
// supported. `requested` is --quantization.
Quantization read_quantization(const Config& config, const std::filesystem::path& folder = {},
                               std::string_view requested = {});

}  // namespace katydid
