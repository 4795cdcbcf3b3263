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
    flags->plan.serve_arguments = command.arguments_without({"--gpu", "--gpus", "--batch", "--context"});
    bench::plan_model(flags->engine.options(), flags->plan);
  });
}

}  // namespace katydid::cli
