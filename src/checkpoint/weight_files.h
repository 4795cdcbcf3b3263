#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace katydid {

// As in transformers, the single file wins where a checkpoint has both.
inline constexpr std::string_view kWeightsFile = "model.safetensors";
inline constexpr std::string_view kWeightsIndexFile = "model.safetensors.index.json";
// Of a LoRA adapter.
inline constexpr std::string_view kAdapterConfigFile = "adapter_config.json";
inline constexpr std::string_view kAdapterWeightsFile = "adapter_model.safetensors";

// The names of the tensors that an index places in each shard, by the shard's file name.
std::map<std::string, std::vector<std::string>> read_weights_index(const std::filesystem::path& index);

// Fails for a checkpoint that has neither of the two files, saying what it has among `files` instead.
[[noreturn]] void refuse_missing_weights(std::string_view checkpoint, const std::vector<std::string>& files);

// Whether a path that came from a file or a server stays inside the folder that it is appended to.
bool is_safe_relative_path(std::string_view path);

}  // namespace katydid
