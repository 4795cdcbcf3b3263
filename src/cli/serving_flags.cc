#include "cli/serving_flags.h"

#include "cli/engine_flags.h"

namespace katydid::cli {

void add_serving_flags(Command command, server::ServingOptions& options) {
  command.add_text("--served-model-name", "NAME", "The model's name in the API", options.model_name);
  command.add_value("--sampling-defaults,--generation-config", "SOURCE",
                    "model (default) reads generation_config.json for chat; openai does not",
                    [&options](const Argument& value) {
                      value.require_one_of({"model", "openai", "auto", "vllm"});
                      options.model_sampling_defaults = value.text == "model" || value.text == "auto";
                    });
  add_template_variables_flag(command, options.default_template_variables);
}

}  // namespace katydid::cli
