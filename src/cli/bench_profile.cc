#include <algorithm>
#include <memory>

#include "bench/profile/profile.h"
#include "cli/commands.h"
#include "cli/engine_flags.h"

namespace katydid::cli {
namespace {

struct ProfileFlags {
  EngineFlags engine;
  bench::ProfileOptions profile;
};

void add_counts(Command command, const std::string& name, const std::string& help,
                std::vector<int32_t>& target) {
  command.add_value(name, "N,...", help, [&target](const Argument& list) {
    for (size_t start = 0; start <= list.text.size();) {
      const size_t end = std::min(list.text.find(',', start), list.text.size());
      const Argument one{list.flag, list.text.substr(start, end - start)};
      target.push_back(static_cast<int32_t>(one.integer(0)));
      start = end + 1;
    }
  });
}

}  // namespace

void add_bench_profile(Command parent) {
  Command command = parent.add_command("profile", "Show where the time of a step goes, op by op");
  const auto flags = std::make_shared<ProfileFlags>();
  bench::ProfileOptions& profile = flags->profile;
  command.begin_group("Steps, in every combination");
  add_counts(command, "--batch", "Sequences that decode (default 1, or 0 beside prompts)", profile.batches);
  add_counts(command, "--context", "Tokens that each of those has cached (default 1024)", profile.contexts);
  add_counts(command, "--prefill-tokens", "Tokens of new prompts (default 0)", profile.prefill_tokens);
  command.add_count("--input-len", "Tokens in each of those prompts (default: all)", profile.prompt_tokens);
  command.begin_group("Profile");
  command.add_count("--steps", "How often to run each (default 8)", profile.steps);
  command.add_text("--trace", "FILE", "Write a trace for Perfetto", profile.trace);
  command.add_switch("--events", "On a GPU, time ops with events instead of CUPTI", profile.events);
  flags->engine.add_to(command);
  command.set_action([flags] { bench::profile_model(flags->engine.options(), flags->profile); });
}

}  // namespace katydid::cli
