#pragma once

#include <filesystem>
#include <functional>
#include <string>

namespace katydid {

struct CheckpointRequest {
  std::string model;                   // a folder, or a name on the Hugging Face hub such as Qwen/Qwen3-8B
  std::string revision;                // a branch, a tag or a commit; empty for main
  bool weights = true;                 // false fetches only the configs, the tokenizer and the chat templates
  std::filesystem::path download_dir;  // takes the place of the standard cache unless empty
  // Optional. Is shown the folder once it has the small files and before any weights are fetched, and throws
  // to spare the download of a model that cannot run.
  std::function<void(const std::filesystem::path&)> check_before_weights;
  bool adapter = false;  // it is a LoRA adapter, of which only the two files are fetched
};

// The folder that holds a checkpoint's files. A hub model is first brought up to date in the cache that
// huggingface_hub uses, under the same environment variables, with progress on standard error. A model that
// is already there costs one short request at most, and is used as it is when the hub does not answer.
std::filesystem::path resolve_checkpoint(const CheckpointRequest& request);

}  // namespace katydid
