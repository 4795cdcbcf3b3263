#include <chrono>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <random>

#include "base/error.h"
#include "bench/throughput.h"
#include "checkpoint/config.h"
#include "cli/commands.h"
#include "cli/engine_flags.h"

namespace katydid::cli {
namespace {

constexpr int32_t kDefaultInputTokens = 128;
constexpr int32_t kDefaultOutputTokens = 128;
constexpr int32_t kDefaultPrompts = 16;
// Llama 2's, which is about the smallest that a trained model has.
constexpr int32_t kAssumedVocabulary = 32000;

struct ThroughputFlags {
  EngineFlags engine;
  std::optional<int32_t> input_tokens;
  std::optional<int32_t> output_tokens;
  std::optional<int32_t> prompts;
  std::optional<int32_t> concurrency;
  bench::ServerAddress server;
  bool json = false;
};

// No server tells the size of its vocabulary, and its model's name may mean nothing to the hub.
int32_t served_vocabulary(const std::filesystem::path& model) {
  std::error_code ignored;
  if (!std::filesystem::exists(model / "config.json", ignored)) return kAssumedVocabulary;
  return read_model_config(model).size("vocab_size", kAssumedVocabulary);
}

bench::Throughput measure(const ThroughputFlags& flags) {
  const EngineOptions options = flags.engine.options();
  const int32_t prompts = flags.prompts.value_or(kDefaultPrompts);
  bench::Workload workload{.input_tokens = flags.input_tokens.value_or(kDefaultInputTokens),
                           .output_tokens = flags.output_tokens.value_or(kDefaultOutputTokens),
                           .prompts = prompts,
                           .concurrency = std::min(flags.concurrency.value_or(prompts), prompts),
                           .seed = options.seed.value_or(0)};
  if (!flags.server.url.empty()) {
    if (options.adapters) fail("--url takes no LoRA flags; choose an adapter with --served-model-name");
    bench::ServerAddress server = flags.server;
    if (server.model.empty()) server.model = options.model;
    server.vocabulary = served_vocabulary(options.model);
    // A server remembers the prompts of the last run.
    if (!options.seed) workload.seed = std::random_device()();
    return bench::measure_throughput(*bench::server_target(server, workload.concurrency), workload);
  }

  const auto start = std::chrono::steady_clock::now();
  Engine engine = flags.engine.start();
  const std::chrono::duration<double> ready = std::chrono::steady_clock::now() - start;
  engine.validate({.prompt = std::vector<int32_t>(workload.input_tokens),
                   .sampling = {.max_tokens = workload.output_tokens}});
  bench::Throughput result = bench::measure_throughput(*bench::engine_target(std::move(engine)), workload);
  result.ready_seconds = ready.count();
  result.peak_resident_mb = bench::peak_resident_mb();
  return result;
}

}  // namespace

void add_bench_throughput(Command parent) {
  Command command = parent.add_command("throughput", "Time random prompts, in this process or on a server");
  const auto flags = std::make_shared<ThroughputFlags>();
  command.begin_group("Workload");
  command.add_count("--input-len", "Tokens in each prompt (default 128)", flags->input_tokens);
  command.add_count("--output-len", "Tokens in each reply (default 128)", flags->output_tokens);
  command.add_count("--num-prompts", "Default 16", flags->prompts);
  command.add_count("--concurrency,--max-concurrency", "Requests open at once (default: all)",
                    flags->concurrency);
  command.add_switch("--json", "Print one JSON object", flags->json);
  command.begin_group("Server");
  command.add_text("--url", "URL", "Drive this OpenAI server instead of loading the model",
                   flags->server.url);
  command.add_text("--served-model-name", "NAME", "The server's name for MODEL", flags->server.model);
  command.add_text("--api-key", "KEY", "The server's key", flags->server.api_key);
  flags->engine.add_to(command);
  command.set_action([flags] {
    flags->engine.run([&] {
      const bench::Throughput result = measure(*flags);
      std::fputs((flags->json ? result.json() : result.table()).c_str(), stdout);
    });
  });
}

}  // namespace katydid::cli
