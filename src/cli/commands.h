#pragma once

#include "cli/command.h"

namespace katydid::cli {

// Each adds one command under `parent`.
void add_serve(Command parent);
void add_chat(Command parent);
void add_generate(Command parent);
void add_batch(Command parent);
void add_plan(Command parent);
void add_check_env(Command parent);
void add_bench_throughput(Command parent);
void add_bench_profile(Command parent);
void add_bench_kernels(Command parent);
void add_bench_dsa(Command parent);
void add_eval_perplexity(Command parent);

}  // namespace katydid::cli
