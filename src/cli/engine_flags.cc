#include "cli/engine_flags.h"

#include <utility>
#include <vector>

#include "base/error.h"
#include "base/log.h"
#include "checkpoint/config.h"
#include "engine/ranks/layout.h"
#include "engine/seam.h"

namespace katydid::cli {
namespace {

// Flags of SGLang and vLLM that ask for what always happens here, or that tune machinery of their own.
constexpr const char* kHarmlessSwitches =
    "--enable-auto-tool-choice,--language-model-only,"
    "--trust-remote-code,--enable-metrics,--enable-cache-report,--enable-prompt-tokens-details,"
    "--enable-prefix-caching,--enable-chunked-prefill,--enable-mixed-chunk,--async-scheduling,"
    "--enable-torch-compile,--skip-server-warmup,--disable-custom-all-reduce,--enable-p2p-check,"
    "--disable-log-requests,--no-enable-log-requests,--disable-uvicorn-access-log,"
    "--log-requests,--enable-log-requests,--show-time-cost,--disable-fastapi-docs,--disable-cuda-graph-"
    "padding,"
    "--no-enable-chunked-prefill";
constexpr const char* kHarmlessValues =
    "--attention-backend,--prefill-attention-backend,--decode-attention-backend,--sampling-backend,"
    "--grammar-backend,--moe-runner-backend,--schedule-conservativeness,"
    "--max-prefill-tokens,--stream-interval,--tokenizer-worker-num,--swap-space,--log-level-http,"
    "--uvicorn-log-level,--decode-log-interval,--log-requests-level,--max-log-len,--nccl-port,"
    "--dist-init-addr,--dist-timeout,--load-balance-method,"
    "--distributed-executor-backend,--max-seq-len-to-capture,--torch-compile-max-bs,"
    "--moe-a2a-backend,--mamba-full-memory-ratio,--mamba-scheduler-strategy,--mamba-track-interval";

// Flags that would change results or placement with any value but these.
void add_restricted_flags(Command command) {
  const std::pair<const char*, std::vector<std::string>> restricted[] = {
      {"--pp-size,--pipeline-parallel-size,--pp", {"1"}},
      {"--dtype", {"auto", "bfloat16", "bf16"}},
      {"--mamba-ssm-dtype,--mamba-ssm-cache-dtype", {"auto", "float32"}},
      {"--tokenizer-mode", {"auto", "hf", "slow"}},
      {"--cpu-offload-gb", {"0"}},
      {"--disaggregation-mode", {"null"}},
  };
  for (const auto& flag : restricted) {
    command.add_value(flag.first, "", "",
                      [supported = flag.second](const Argument& value) { value.require_one_of(supported); });
  }
  const auto refuse_but = [](const char* usual) {
    return [usual](const Argument& value) {
      if (value.text == usual) return;
      fail("{} {} is not supported; start the processes of several machines with mpirun or srun", value.flag,
           value.text);
    };
  };
  command.add_value("--nnodes", "", "", refuse_but("1"));
  command.add_value("--node-rank", "", "", refuse_but("0"));
}

// -1 and auto are how launch scripts ask for no particular limit.
Command::Reader count_or_automatic(std::optional<int32_t>& target) {
  return [&target](const Argument& value) {
    target.reset();
    if (value.text != "-1" && value.text != "auto") target = value.integer(1);
  };
}

// SGLang's other orders change no answer, so the nearest one stands in for each.
SchedulePolicy schedule_policy(const Argument& value) {
  value.require_one_of({"lpm", "fcfs", "dfs-weight", "routing-key", "lof", "random", "priority"});
  const bool by_prefix = value.text == "lpm" || value.text == "dfs-weight" || value.text == "routing-key";
  const char* used = by_prefix ? "lpm" : "fcfs";
  if (value.text != used) {
    log_message(LogLevel::kWarning, "{} {} is not implemented; using {}", value.flag, value.text, used);
  }
  return by_prefix ? SchedulePolicy::kLongestPrefix : SchedulePolicy::kArrival;
}

}  // namespace

void EngineFlags::add_to(Command command) {
  command.add_value("MODEL", "", "A Hugging Face repository, or a folder",
                    [this](const Argument& value) { positional_model_ = value.text; });
  command.add_value("--log-level", "LEVEL", "debug, info (default), warning or error",
                    [](const Argument& value) { set_log_level(value.text); });
  add_model_flags(command);
  add_device_flags(command);
  add_layout_flags(command);
  add_scheduling_flags(command);
  speculation_.add_to(command);
  lora_.add_to(command);
  add_restricted_flags(command);
  command.add_ignored_switches(kHarmlessSwitches);
  command.add_ignored_values(kHarmlessValues);
}

void EngineFlags::add_model_flags(Command command) {
  command.begin_group("Model");
  command.add_text("--model-path,--model", "MODEL", "In place of the positional argument", options_.model);
  command.add_text("--revision", "NAME", "A branch, tag or commit of the repository", options_.revision);
  command.add_text("--download-dir", "FOLDER", "In place of the Hugging Face cache", options_.download_dir);
  command.add_value("--load-format", "FORMAT", "auto (default), safetensors, or dummy for random weights",
                    [this](const Argument& value) {
                      value.require_one_of({"auto", "safetensors", "dummy"});
                      options_.load_format =
                          value.text == "dummy" ? LoadFormat::kDummy : LoadFormat::kSafetensors;
                    });
  command.add_text("--quantization,-q", "METHOD", "fp8, int8 or int4 quantises 16-bit weights as they load",
                   options_.quantization);
  command.add_text("--json-model-override-args,--hf-overrides", "JSON", "Replaces members of config.json",
                   options_.json_model_override_args);
  command.add_switch("--is-embedding", "Give a language model's embeddings in place of text",
                     options_.is_embedding);
  command.add_value("--task,--runner", "", "", [this](const Argument& value) {
    value.require_one_of({"auto", "generate", "pooling", "embed", "embedding", "score"});
    if (value.text != "auto") options_.is_embedding = value.text != "generate";
  });
  command.add_switch("--allow-auto-truncate", "Cut texts to embed or rerank to the context length",
                     options_.truncate_inputs);
  command.add_text("--tokenizer-path,--tokenizer", "MODEL",
                   "Where to take the tokenizer and chat template from", options_.tokenizer_path);
  command.add_text("--chat-template", "FILE", "A Jinja file or text that replaces the model's",
                   options_.chat_template);
  command.add_switch("--skip-tokenizer-init", "Take and give token ids only", options_.skip_tokenizer);
  command.add_value("--context-length,--max-model-len", "N",
                    "The most tokens in a sequence (default: the model's)",
                    count_or_automatic(options_.context_length));
  command.add_value("--random-seed,--seed", "N", "Makes sampling repeatable",
                    [this](const Argument& value) { options_.seed = value.integer(INT64_MIN, INT64_MAX); });
}

void EngineFlags::add_device_flags(Command command) {
  command.begin_group("Device and memory");
  command.add_value("--device", "DEVICE", "auto (default), cpu or cuda", [this](const Argument& value) {
    value.require_one_of({"auto", "cpu", "cuda"});
    options_.device = value.text == "cpu"    ? Device::kCpu
                      : value.text == "cuda" ? Device::kCuda
                                             : Device::kAuto;
  });
  command.add_value(
      "--base-gpu-id", "N", "Which GPU to use, or the first of several (default 0)",
      [this](const Argument& value) { options_.gpu_index = static_cast<int32_t>(value.integer(0)); });
  command.add_count("--threads", "Threads that compute on the CPU (default: one a core)", options_.threads);
  command.add_value("--mem-fraction-static,--gpu-memory-utilization,--mem-fraction", "SHARE",
                    "The share of memory for the weights and the KV cache",
                    [this](const Argument& value) { options_.mem_fraction = value.number(); });
  command.add_value("--kv-cache-dtype", "TYPE", "auto (default) for 16 bits, or fp8_e4m3 for 8",
                    [this](const Argument& value) {
                      value.require_one_of({"auto", "bf16", "bfloat16", "fp8_e4m3", "fp8"});
                      options_.kv_cache_type =
                          value.text.starts_with("fp8") ? CacheType::kFloat8 : CacheType::kAuto;
                    });
  command.add_value("--max-total-tokens", "N", "The size of the KV cache",
                    [this](const Argument& value) { options_.max_total_tokens = value.integer(1); });
  command.add_count("--max-mamba-cache-size", "The states of recurrent layers to keep, running and cached",
                    options_.recurrent_states, 2);
  command.add_value("--swa-full-tokens-ratio", "SHARE",
                    "The cache of layers with a sliding window, as a share of the others'",
                    [this](const Argument& value) { options_.window_cache_ratio = value.number(); });
  command.add_switch("--disable-hybrid-swa-memory", "", [this] { options_.window_cache_ratio = 1; });
  command.add_count("--page-size,--block-size", "Tokens in a page of the KV cache", options_.page_size);
  command.add_count("--cuda-graph-max-bs,--cuda-graph-max-bs-decode",
                    "The largest batch to replay as a CUDA graph", options_.max_graph_batch, 0);
  command.add_switch("--disable-cuda-graph,--enforce-eager", "Use no CUDA graphs",
                     [this] { options_.max_graph_batch = 0; });
  command.add_switch("--enable-deterministic-inference",
                     "Make a seeded reply independent of other requests on a GPU too",
                     options_.deterministic);
}

void EngineFlags::add_layout_flags(Command command) {
  const auto reader = [](int32_t& target, int32_t least) {
    return [&target, least](const Argument& value) { target = static_cast<int32_t>(value.integer(least)); };
  };
  command.begin_group("Several GPUs or machines");
  command.add_value("--tp-size,--tensor-parallel-size,--tp", "N",
                    "The ranks that divide one copy of the model", reader(options_.tp_size, 1));
  command.add_value("--ep-size,--expert-parallel-size,--ep", "N",
                    "Groups of those ranks, each with its own experts", reader(options_.ep_size, 1));
  command.add_switch("--enable-expert-parallel", "As many such groups as ranks", experts_on_every_rank_);
  command.add_count("--dp-size,--data-parallel-size,--dp", "Copies of the model, each on ranks of its own",
                    options_.dp_size);
  command.add_switch("--enable-dp-attention",
                     "One copy, in which --dp-size groups of ranks attend to different requests",
                     options_.dp_attention);
  command.add_value("--gpu-id-step", "N", "How far apart the ranks' GPUs are (default 1)",
                    reader(options_.gpu_step, 0));
}

void EngineFlags::add_scheduling_flags(Command command) {
  command.begin_group("Scheduling");
  command.add_count("--max-running-requests,--max-num-seqs", "The most sequences in a step",
                    options_.max_running_requests);
  command.add_value("--chunked-prefill-size,--max-num-batched-tokens", "N",
                    "The most prompt tokens in a step", count_or_automatic(options_.chunked_prefill_size));
  command.add_value("--schedule-policy", "POLICY",
                    "lpm (default) starts the longest cached prefix first, fcfs the oldest",
                    [this](const Argument& value) { options_.schedule_policy = schedule_policy(value); });
  command.add_switch("--disable-radix-cache,--no-enable-prefix-caching", "Reuse no prefixes",
                     options_.prefix_cache, false);
  command.add_switch("--disable-overlap-schedule,--no-async-scheduling",
                     "Read each step's tokens before launching the next", options_.overlap, false);
  command.add_value("--watchdog-timeout", "SECONDS",
                    "How long a step may take before /health fails (default 20)",
                    [this](const Argument& value) {
                      options_.stall_seconds = value.number();
                      if (options_.stall_seconds <= 0)
                        fail("{} must be above 0, not {}", value.flag, value.text);
                    });
}

std::optional<std::string> EngineFlags::take_spare_positional() {
  return options_.model.empty() ? std::nullopt : std::exchange(positional_model_, std::nullopt);
}

EngineOptions EngineFlags::options() const {
  EngineOptions options = options_;
  if (positional_model_ && !options.model.empty() && options.model != *positional_model_) {
    fail("two models were named: {}, and --model-path {}", *positional_model_, options.model);
  }
  options.model = positional_model_.value_or(options.model);
  if (options.model.empty()) fail("name a model, as the first argument or with --model-path");
  if (experts_on_every_rank_ && options.ep_size == 1) options.ep_size = options.tp_size;
  speculation_.apply(options);
  lora_.apply(options);
  return options;
}

void EngineFlags::run(const std::function<void()>& work) {
  run_on_ranks(options(), [&](Processes* processes) {
    processes_ = processes;
    work();
  });
}

Engine EngineFlags::start() const {
  const EngineOptions chosen = options();
  if (processes_ != nullptr) return EngineSeam::lead(chosen, *processes_);
  Engine engine(chosen);
  if (all_ranks_of(chosen) > 1) exit_after_failure(chosen, EngineSeam::rank_health(engine));
  return engine;
}

void add_template_variables_flag(Command command, std::string& target) {
  command.add_value("--default-chat-template-kwargs", "JSON",
                    R"(Template variables, such as {"enable_thinking":false})",
                    [&target](const Argument& value) {
                      Config::from_text(value.text, value.flag);  // refuses all but a JSON object
                      target = value.text;
                    });
}

}  // namespace katydid::cli
