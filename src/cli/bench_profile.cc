#include <memory>

#include "base/error.h"
#include "bench/profile/profile.h"
#include "cli/commands.h"
#include "cli/engine_flags.h"

namespace katydid::cli {
namespace {

struct ProfileFlags {
  EngineFlags engine;
  bench::ProfileOptions profile;
};

}  // namespace

void add_bench_profile(Command parent) {
  Command command = parent.add_command("profile", "Show where the time of a step goes, op by op");
  const auto flags = std::make_shared<ProfileFlags>();
  bench::ProfileOptions& profile = flags->profile;
  command.begin_group("Steps, in every combination");
  command.add_counts("--batch", "Sequences that decode (default 1, or 0 beside prompts)", profile.batches, 0);
  command.add_counts("--context", "Tokens that each of those has cached (default 1024)", profile.contexts, 0);
  command.add_counts("--prefill-tokens", "Tokens of new prompts (default 0)", profile.prefill_tokens, 0);
  command.add_count("--input-len", "Tokens in each of those prompts (default: all)", profile.prompt_tokens);
  command.begin_group("Profile");
  command.add_count("--steps", "How often to run each (default 8)", profile.steps);
  command.add_text("--trace", "FILE", "Write a trace for Perfetto", profile.trace);
  command.add_switch("--events", "On a GPU, time ops with events instead of CUPTI", profile.events);
  command.add_text("--gpu", "NAME", "Compare with `plan` for this GPU (default: the one in use)",
                   profile.gpu);
  flags->engine.add_to(command);
  command.set_action([flags] {
    const EngineOptions options = flags->engine.options();
    if (options.adapters) fail("bench profile does not run LoRA adapters; use bench throughput");
    bench::profile_model(options, flags->profile);
  });
}

}  // namespace katydid::cli
