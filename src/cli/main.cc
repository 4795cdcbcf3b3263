#include "cli/commands.h"

int main(int count, char** arguments) {
  using namespace katydid::cli;
  return Command::run({arguments + 1, arguments + count}, [](Command program) {
    add_serve(program);
    add_chat(program);
    add_generate(program);
    add_batch(program);
    add_check_env(program);
    const Command bench = program.add_command("bench", "Measure speed");
    add_bench_throughput(bench);
    add_bench_profile(bench);
    add_bench_kernels(bench);
    add_bench_dsa(bench);
    add_eval_perplexity(program.add_command("eval", "Measure quality"));
  });
}
