#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "checkpoint/module_list.h"
#include "checkpoint/safetensors.h"

// LoRA adapters as the library PEFT saves them.

namespace katydid {

// adapter_config.json. Reading it refuses whatever would do more than add scale * B * A to linear modules.
class PeftConfig {
 public:
  explicit PeftConfig(const std::filesystem::path& folder);

  int32_t highest_rank() const;
  // These take a module's full name, as PEFT has it.
  int32_t rank_of(const std::string& module) const;
  float scale_of(const std::string& module) const;
  // Only dummy weights need this, since real ones say for themselves which modules they are for.
  ModuleList targets() const;

 private:
  // The first that matches a module counts.
  using Patterns = std::vector<std::pair<ModuleList, double>>;

  Config config_;
  int32_t rank_;
  double alpha_;
  bool rank_stabilised_;
  Patterns ranks_;
  Patterns alphas_;
};

struct PeftModule {
  std::string name;
  const StoredTensor* a = nullptr;  // [rank, inputs]
  const StoredTensor* b = nullptr;  // [outputs, rank]
};

// Fails if the folder has no such file, saying what it has instead.
Safetensors open_peft_tensors(const std::filesystem::path& folder);

// Pairs up the tensors, and refuses any that is not one of a linear module's two.
std::vector<PeftModule> read_peft_modules(Safetensors& tensors);

}  // namespace katydid
