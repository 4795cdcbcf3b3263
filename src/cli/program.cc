#include "cli/program.h"

#include <utility>

#include "cli/commands.h"

namespace katydid::cli {

int run_program(std::vector<std::string> arguments) {
  return Command::run(std::move(arguments), [](Command program) {
    add_serve(program);
    add_chat(program);
    add_generate(program);
    add_batch(program);
    add_plan(program);
    add_check_env(program);
    const Command bench = program.add_command("bench", "Measure speed");
    add_bench_throughput(bench);
    add_bench_profile(bench);
    add_bench_kernels(bench);
    add_bench_dsa(bench);
    add_eval_perplexity(program.add_command("eval", "Measure quality"));
  });
}

}  // namespace katydid::cli
