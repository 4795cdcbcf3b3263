#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <vector>

#include "checkpoint/config.h"

namespace katydid {

// What a checkpoint's author recommends. Each sampling value is within the range that a request may use, and
// is empty where the author says nothing.
struct GenerationConfig {
  std::vector<int32_t> eos_token_ids;  // of both files, without repeats; not checked against the vocabulary
  std::optional<float> temperature;
  std::optional<int32_t> top_k;  // at least 1: the file's ways to say "no limit" leave it empty
  std::optional<float> top_p;
  std::optional<float> min_p;
  std::optional<float> repetition_penalty;
  std::optional<float> presence_penalty;
  std::optional<float> frequency_penalty;
};

// Reads generation_config.json, which need not exist, and adds the end tokens that `model_config` names.
GenerationConfig read_generation_config(const std::filesystem::path& folder, const Config& model_config);

}  // namespace katydid
