#include "checkpoint/weight_files.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/error.h"
#include "base/file.h"
#include "base/json.h"

namespace katydid {

std::map<std::string, std::vector<std::string>> read_weights_index(const std::filesystem::path& index) {
  const std::string text = read_text_file(index);
  // Json's ordered objects take quadratic time to build, and an index can name 100,000 tensors.
  const auto root = nlohmann::json::parse(text, nullptr, false);
  if (root.is_discarded()) parse_json(text, index.string());  // throws, saying where the text goes wrong
  const auto weight_map = root.find("weight_map");
  if (weight_map == root.end() || !weight_map->is_object() || weight_map->empty()) {
    fail("{}: weight_map must be an object that names each tensor's file", index.string());
  }
  std::map<std::string, std::vector<std::string>> shards;
  for (const auto& [tensor, file] : weight_map->items()) {
    const auto* name = file.get_ptr<const std::string*>();
    if (name == nullptr || !is_safe_relative_path(*name)) {
      fail("{}: weight_map must give tensor {} a file inside the checkpoint", index.string(), tensor);
    }
    shards[*name].push_back(tensor);
  }
  return shards;
}

void refuse_missing_weights(std::string_view checkpoint, const std::vector<std::string>& files) {
  constexpr std::array<std::pair<std::string_view, std::string_view>, 7> kExplanations = {{
      {"adapter_config.json", "belongs to an adapter; merge it into its base model first"},
      {".incomplete", "is an unfinished download"},
      {".safetensors", "needs the first name if it is the whole model, or else the index"},
      {"pytorch_model.bin.index.json", "lists PyTorch pickles; convert them with save_pretrained"},
      {"pytorch_model.bin", "is a PyTorch pickle; convert it with save_pretrained"},
      {".pth", "is a PyTorch pickle; use the model's transformers version"},
      {".gguf", "is GGUF, which is not supported; use the model that it was made from"},
  }};
  const std::string problem = formatted("{} has no {} or {}", checkpoint, kWeightsFile, kWeightsIndexFile);
  for (const auto& [ending, explanation] : kExplanations) {
    for (const std::string& file : files) {
      if (file.ends_with(ending)) fail("{}: {} {}", problem, file, explanation);
    }
  }
  throw Error(problem);
}

bool is_safe_relative_path(std::string_view path) {
  const auto is_control = [](unsigned char letter) { return letter < ' '; };
  const std::string enclosed = formatted("/{}/", path);
  return std::none_of(path.begin(), path.end(), is_control) && enclosed.find("//") == std::string::npos &&
         enclosed.find("/../") == std::string::npos;
}

}  // namespace katydid
