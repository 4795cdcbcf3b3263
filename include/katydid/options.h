#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

namespace katydid {

struct AdapterOptions;  // katydid/adapters.h

enum class Device : uint8_t {
  kAuto,  // a GPU when there is a usable one, else the CPU
  kCpu,
  kCuda,
};

enum class LoadFormat : uint8_t {
  kSafetensors,
  kDummy,  // seeded random weights; only config.json is needed
};

enum class CacheType : uint8_t {
  kAuto,    // 16 bits
  kFloat8,  // E4M3
};

// The order in which waiting requests of one priority start.
enum class SchedulePolicy : uint8_t {
  kLongestPrefix,  // the longest cached prefix first, but no request is passed by many
  kArrival,
};

// What proposes tokens for the model to verify, several in a step. It changes speed, and never what is drawn.
enum class Speculation : uint8_t {
  kNone,
  kNgram,       // what followed the same tokens earlier in the sequence
  kNextN,       // the checkpoint's own multi-token prediction layer
  kEagle3,      // a small head that was trained on this model's hidden states
  kStandalone,  // a smaller model with the same vocabulary
};

// How to start an Engine. Only `model` is required: whatever is left unset is chosen to suit the model and
// the device.
struct EngineOptions {
  // A Hugging Face repository such as "Qwen/Qwen3-8B", or a folder.
  std::string model;
  std::string revision;
  // Where downloads are kept, in place of the standard Hugging Face cache.
  std::string download_dir;
  LoadFormat load_format = LoadFormat::kSafetensors;
  // "fp8", "int8" or "int4" brings a 16-bit checkpoint's weights to that form as they load. A quantised
  // checkpoint needs nothing here.
  std::string quantization;
  // A JSON object whose members replace those of config.json.
  std::string json_model_override_args;
  // Makes a language model give embeddings in place of text. Encoders, and checkpoints that have
  // sentence-transformers' modules.json, do so anyway.
  bool is_embedding = false;
  // Lets Engine::pooling_request cut its texts to the context length. Not for models that generate.
  bool truncate_inputs = false;

  // A repository or folder to take the tokenizer and chat template from, in place of the model's.
  std::string tokenizer_path;
  // Replaces the model's chat template: a Jinja file, Jinja text, or the name of another that it has.
  std::string chat_template;
  // Loads no tokenizer: requests and replies are token ids alone.
  bool skip_tokenizer = false;

  Device device = Device::kAuto;
  int32_t gpu_index = 0;
  // For the CPU; by default, one for each core that the process may use.
  std::optional<int32_t> threads;

  // The ranks that divide one copy of the model among them: GPUs, or on a CPU shares of the threads.
  int32_t tp_size = 1;
  // Those ranks form this many groups, each of which holds a run of the experts.
  int32_t ep_size = 1;
  // Copies of the model, each on tp_size ranks of its own; by default 1. With dp_attention there is one copy,
  // whose ranks form this many groups that attend to different sequences; by default tp_size.
  std::optional<int32_t> dp_size;
  bool dp_attention = false;
  // Ranks take the GPUs from gpu_index on, this far apart. With 0 they share one, which is only for tests.
  int32_t gpu_step = 1;

  // The most tokens in one sequence, prompt and reply together; by default the model's.
  std::optional<int32_t> context_length;
  // The share of the device's memory that the weights and the KV cache may take together.
  std::optional<double> mem_fraction;
  CacheType kv_cache_type = CacheType::kAuto;
  // The size of the KV cache.
  std::optional<int64_t> max_total_tokens;
  // Each choice of a request counts as one.
  std::optional<int32_t> max_running_requests;
  // The most prompt tokens in one step.
  std::optional<int32_t> chunked_prefill_size;
  // Tokens in a page of the KV cache: a power of two. Prefixes are shared in whole pages.
  std::optional<int32_t> page_size;
  // Decoding steps of up to this many sequences replay a CUDA graph; 0 turns graphs off.
  std::optional<int32_t> max_graph_batch;
  bool prefix_cache = true;
  SchedulePolicy schedule_policy = SchedulePolicy::kLongestPrefix;
  // On a GPU, launches each step before the tokens of the one before it have been read.
  bool overlap = true;

  // For models with recurrent layers: how many states to keep, for running requests and cached prefixes.
  std::optional<int32_t> recurrent_states;
  // For models with sliding windows: the size of those layers' cache, as a share of the other layers'.
  std::optional<double> window_cache_ratio;

  Speculation speculation = Speculation::kNone;
  // A repository or a folder. EAGLE3 and STANDALONE need one.
  std::string draft_model;
  std::string draft_revision;
  // The most tokens proposed for one sequence in a step. Fewer are, where they do not pay.
  std::optional<int32_t> draft_tokens;

  // Enables LoRA adapters.
  std::shared_ptr<const AdapterOptions> adapters;

  // Makes a seeded request's tokens and log-probabilities on a GPU independent of other requests and of the
  // cache, as they always are on a CPU. Refused on a GPU for models with latent attention.
  bool deterministic = false;
  // Makes repeatable the seeds given to requests that bring none.
  std::optional<uint64_t> seed;
  // The engine reports itself unhealthy while work waits and no step has completed for this long.
  double stall_seconds = 20;
};

}  // namespace katydid
