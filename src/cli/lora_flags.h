#pragma once

#include <memory>

#include "cli/command.h"
#include "katydid/adapters.h"

namespace katydid::cli {

// SGLang's and vLLM's flags for LoRA adapters.
class LoraFlags {
 public:
  void add_to(Command command);
  void apply(EngineOptions& options) const;

 private:
  void add_sources(const Argument& value);

  bool enabled_ = false;
  AdapterOptions options_;
};

// For a command that has no way to choose among adapters. Null if none is loaded.
std::shared_ptr<const Adapter> sole_adapter(const Engine& engine);

}  // namespace katydid::cli
