#include <memory>

#include "base/error.h"
#include "bench/gpu/benchmarks.h"
#include "cli/commands.h"

namespace katydid::cli {
namespace {

std::shared_ptr<bench::KernelOptions> add_options(Command& command,
                                                  void (*run)(const bench::KernelOptions&)) {
  auto options = std::make_shared<bench::KernelOptions>();
  command.add_text("--baseline", "FILE", "CSV of the cases, with other programs' times", options->baseline);
  command.add_text("--filter", "TEXT", "Only the rows that contain every word of this", options->filter);
  command.add_text("--out", "FILE", "Write our times as CSV", options->out);
  command.add_switch("--portable", "Keep to the kernels that every GPU has", options->portable_only);
  command.set_action([options, run] {
    if (options->baseline.empty()) fail("--baseline is required");
    run(*options);
  });
  return options;
}

}  // namespace

void add_bench_kernels(Command parent) {
  Command kernels = parent.add_command("kernels", "Time GPU kernels against a baseline");
  const auto options = add_options(kernels, bench::benchmark_kernels);
  kernels.add_switch("--all-tilings", "Write the time of every way to tile each GEMM", options->all_tilings);
  Command mixture = parent.add_command("moe", "Time the mixture-of-experts layer against a baseline");
  add_options(mixture, bench::benchmark_mixture);
}

}  // namespace katydid::cli
