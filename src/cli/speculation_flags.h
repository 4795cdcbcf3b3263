#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "cli/command.h"
#include "katydid/options.h"

namespace katydid::cli {

// SGLang's flags for speculative decoding, and vLLM's one.
class SpeculationFlags {
 public:
  void add_to(Command command);
  void apply(EngineOptions& options) const;

 private:
  void choose(const std::string& algorithm);
  void read_config(const Argument& value);

  std::string algorithm_;  // in capitals
  std::string model_;
  std::string revision_;
  std::optional<int32_t> steps_;
  std::optional<int32_t> verified_tokens_;  // the drafts, and the token that they go on from
};

}  // namespace katydid::cli
