#include <memory>

#include "bench/dsa/commands.h"
#include "cli/commands.h"

namespace katydid::cli {
namespace {

std::shared_ptr<bench::DsaOptions> add_options(Command& command, void (*run)(const bench::DsaOptions&)) {
  auto options = std::make_shared<bench::DsaOptions>();
  command.add_text("--baseline", "FILE", "CSV of the cases, with another program's times", options->baseline);
  command.add_text("--filter", "TEXT", "Only the rows whose names contain every word of this",
                   options->filter);
  command.add_count("--sample", "Only this many rows, the same ones each time", options->sample);
  command.add_switch("--full-block", "Include the layer's first projection", options->run.full_block);
  command.add_switch("--portable", "Keep to the kernels that every GPU has", options->portable_only);
  command.add_text("--out", "FILE", "Write our times as CSV", options->out);
  command.set_action([options, run] { run(*options); });
  return options;
}

}  // namespace

void add_bench_dsa(Command parent) {
  Command decode = parent.add_command("dsa-decode", "Time one layer of sparse attention as it decodes");
  const auto options = add_options(decode, bench::benchmark_dsa_decode);
  decode.add_switch("--cold", "Take turns with ten layers, to keep them out of the L2 cache",
                    options->run.cold);
  decode.add_text("--chart", "FILE", "Draw the comparison with --baseline as SVG", options->chart);
  decode.add_text("--times", "FILE", "Compare the --out of an earlier run, with no GPU", options->times);
  Command prefill = parent.add_command("dsa-prefill", "Time one layer of sparse attention on prompts");
  add_options(prefill, bench::benchmark_dsa_prefill);
}

}  // namespace katydid::cli
