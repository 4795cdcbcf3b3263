#pragma once

#include <functional>
#include <optional>
#include <string>

#include "cli/command.h"
#include "cli/launch.h"
#include "cli/lora_flags.h"
#include "cli/speculation_flags.h"
#include "katydid/engine.h"

namespace katydid::cli {

// The flags of every command that loads a model.
class EngineFlags {
 public:
  // The model becomes the command's first positional argument.
  void add_to(Command command);

  // When a flag names the model, what was taken for it belongs to the command's next positional argument.
  std::optional<std::string> take_spare_positional();

  EngineOptions options() const;
  // Runs the command's work, which calls `start`: under a launcher in the first process alone.
  void run(const std::function<void()>& work);
  Processes* processes() const { return processes_; }  // null unless there are several
  Engine start() const;

 private:
  void add_model_flags(Command command);
  void add_device_flags(Command command);
  void add_layout_flags(Command command);
  void add_scheduling_flags(Command command);

  EngineOptions options_;
  SpeculationFlags speculation_;
  LoraFlags lora_;
  std::optional<std::string> positional_model_;
  bool experts_on_every_rank_ = false;
  Processes* processes_ = nullptr;  // within `run`
};

// For the commands that apply a chat template. `target` gets a JSON object.
void add_template_variables_flag(Command command, std::string& target);

}  // namespace katydid::cli
