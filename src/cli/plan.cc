#include "bench/plan/plan.h"

#include <memory>

#include "cli/commands.h"
#include "cli/engine_flags.h"

namespace katydid::cli {
namespace {

struct PlanFlags {
  EngineFlags engine;
  bench::PlanOptions plan;
};

bench::LayoutFlags layout_flags_of(const Command& command, const EngineOptions& engine) {
  const auto is_given = [&](const char* flag) {
    return command.arguments_without({flag}) != command.arguments_without({});
  };
  return {.tp_size = is_given("--tp-size") ? std::optional(engine.tp_size) : std::nullopt,
          .ep_size = is_given("--ep-size") ? std::optional(engine.ep_size) : std::nullopt,
          .dp_size = engine.dp_size,
          .expert_parallel = is_given("--enable-expert-parallel"),
          .dp_attention = engine.dp_attention};
}

}  // namespace

void add_plan(Command parent) {
  Command command =
      parent.add_command("plan", "Work out memory, cache and speed on GPUs, from the config alone");
  const auto flags = std::make_shared<PlanFlags>();
  bench::PlanOptions& plan = flags->plan;
  command.begin_group("Plan");
  command.add_text("--gpu", "NAME", "The kind of GPU, such as a100, h100 or h200", plan.gpu);
  command.add_count("--gpus", "How many there are (default 1)", plan.gpus);
  command.add_counts("--batch", "Sequences that decode, on all GPUs together (default 1,16,128)",
                     plan.batches, 1);
  command.add_count("--context", "Tokens that each of those has cached (default 4096)", plan.context, 0);
  flags->engine.add_to(command);
  command.set_action([flags, command] {
    const EngineOptions engine = flags->engine.options();
    flags->plan.layout = layout_flags_of(command, engine);
    flags->plan.serve_arguments =
        command.arguments_without({"--gpu", "--gpus", "--batch", "--context", "--tp-size", "--ep-size",
                                   "--dp-size", "--enable-expert-parallel", "--enable-dp-attention"});
    bench::plan_model(engine, flags->plan);
  });
}

}  // namespace katydid::cli
