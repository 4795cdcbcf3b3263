#include "cli/serving_flags.h"

#include "cli/engine_flags.h"
#include "text/output/formats.h"

namespace katydid::cli {
namespace {

template <typename Format>
Command::Reader parser_name_reader(const std::vector<Format>& formats, std::string& target) {
  return [&formats, &target](const Argument& value) {
    std::vector<std::string> names = {"auto", "none"};
    for (const Format& format : formats) names.insert(names.end(), format.names.begin(), format.names.end());
    value.require_one_of(names);
    target = value.text == "none" ? "" : value.text;
  };
}

}  // namespace

void add_serving_flags(Command command, server::ServingOptions& options) {
  command.add_text("--served-model-name", "NAME", "The model's name in the API", options.model_name);
  command.add_value("--sampling-defaults,--generation-config", "SOURCE",
                    "model (default) reads generation_config.json for chat; openai does not",
                    [&options](const Argument& value) {
                      value.require_one_of({"model", "openai", "auto", "vllm"});
                      options.model_sampling_defaults = value.text == "model" || value.text == "auto";
                    });
  command.add_value("--tool-call-parser", "NAME",
                    "How the model writes calls (default: as its template does)",
                    parser_name_reader(call_formats(), options.tool_call_parser));
  command.add_value("--reasoning-parser", "NAME",
                    "How the model marks reasoning (default: as its template does)",
                    parser_name_reader(reasoning_formats(), options.reasoning_parser));
  add_template_variables_flag(command, options.default_template_variables);
}

void add_live_serving_flags(Command command, server::ServingOptions& options) {
  command.add_switch("--enable-priority-scheduling", "Serve requests with a higher priority first",
                     options.priority_scheduling);
  command.add_switch("--schedule-low-priority-values-first", "Reverse the meaning of priority",
                     options.low_priority_values_first);
  command.add_switch("--incremental-streaming-output,--stream-output", "/generate streams only what is new",
                     options.incremental_streaming);
}

}  // namespace katydid::cli
