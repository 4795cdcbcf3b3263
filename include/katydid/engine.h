#pragma once

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "katydid/error.h"
#include "katydid/options.h"
#include "katydid/request.h"

namespace katydid {

struct AdapterSource;  // katydid/adapters.h

struct ChatMessage {
  std::string role;
  std::string content;
};

// Everything that a chat template can be given, as JSON text in the form that transformers takes.
struct Conversation {
  std::string messages;   // an array
  std::string tools;      // an array, or empty for none
  std::string variables;  // an object such as {"enable_thinking": false}, or empty for none
  bool add_generation_prompt = true;
  // Leaves the last message open for the model to go on with. Overrides add_generation_prompt.
  bool continue_final_message = false;
};

// What a model makes of a prompt.
enum class Task : uint8_t { kGenerate, kEmbed, kScore };

// What was loaded, and the limits that were settled at start.
struct EngineInfo {
  std::string architecture;  // "LlamaForCausalLM"
  std::string model_type;    // "llama"
  std::string device;        // "NVIDIA H200"
  bool on_gpu = false;
  bool has_tokenizer = false;
  bool has_chat_template = false;
  int32_t vocabulary_size = 0;
  std::vector<int32_t> eos_tokens;
  // What generation_config.json recommends for temperature, top_k, top_p, min_p and the penalties.
  SamplingParameters default_sampling;

  int32_t context_length = 0;
  int64_t max_total_tokens = 0;
  int32_t max_running_requests = 0;
  int32_t chunked_prefill_size = 0;
  int32_t page_size = 0;

  Task task = Task::kGenerate;
  int32_t pooled_size = 0;   // of Event::pooled
  int32_t draft_tokens = 0;  // 0 without speculation
};

// Each choice of a request counts as one sequence.
struct Statistics {
  int64_t running = 0;
  int64_t queued = 0;
  int64_t preempted = 0;         // of those queued, the ones that have already run
  int64_t queued_tokens = 0;     // in the prompts of those queued
  int64_t used_tokens = 0;       // of the KV cache, held by running sequences
  int64_t evictable_tokens = 0;  // of the KV cache, kept only in case a prefix comes again
  int64_t total_tokens = 0;      // of the KV cache

  // Since the start.
  int64_t prompt_tokens = 0;
  int64_t cached_tokens = 0;  // the part of prompt_tokens that came from the prefix cache
  int64_t generated_tokens = 0;
  int64_t preemptions = 0;
  int64_t steps = 0;
  int64_t verifications = 0;  // one for each sequence that had drafts in a step
  int64_t drafted_tokens = 0;
  int64_t accepted_tokens = 0;  // of those drafted
};

struct WeightUpdate {
  std::string model;  // a repository or a folder
  // What Event::weight_version is to say from then on. By default it stays as it is.
  std::optional<std::string> version;
  // Aborts the open requests instead of waiting for those that have started.
  bool abort_requests = false;
};

using RequestId = uint64_t;

// Called on one of the engine's threads, one event at a time, so it should return quickly. It may submit and
// abort, but must not wait for the engine or destroy it. Throwing aborts the request, which then gets no more
// events.
using EventCallback = std::function<void(Event)>;

// A loaded model that serves many requests at once. Every method is safe on any thread.
class Engine {
 public:
  // Downloads what is missing, loads the model and plans all memory. Throws Error.
  explicit Engine(const EngineOptions& options);
  // Aborts open requests and delivers their last events.
  ~Engine();
  Engine(Engine&&) noexcept;
  Engine& operator=(Engine&&) noexcept;

  // Throws InvalidRequest for a request that can never be served. A constraint is compiled on the calling
  // thread, which can take seconds the first time.
  void validate(const Request& request) const;
  // Validates and queues a request; events may arrive before this returns. Throws Error once the device has
  // failed.
  RequestId submit(Request request, EventCallback callback);
  // Ends a request's open choices with kAbort. Does nothing for one that has finished.
  void abort(RequestId id);
  // Waits for a request, and returns one event for the whole of each choice. Throws Error if a choice fails.
  std::vector<Event> generate(Request request);

  // The text methods throw InvalidRequest for bad input, and when the tokenizer or template is absent.

  // Special tokens are those that the tokenizer puts around any text, such as BOS.
  std::vector<int32_t> tokenize(std::string_view text, bool add_special_tokens = true) const;
  // A request for the embedding of a text, or for the scores of a pair of texts.
  Request pooling_request(std::string_view text, std::optional<std::string_view> second = {}) const;
  std::string detokenize(std::span<const int32_t> tokens, bool skip_special_tokens = true) const;
  // What a token adds in the middle of a text, which need not be valid UTF-8.
  std::string token_bytes(int32_t token) const;
  std::string render_chat(const Conversation& conversation) const;
  // The prompt for the assistant's next turn. It has only the special tokens that the template writes.
  std::vector<int32_t> tokenize_chat(const Conversation& conversation) const;
  std::vector<int32_t> tokenize_chat(const std::vector<ChatMessage>& messages) const;
  std::vector<int32_t> tokenize_chat(std::initializer_list<ChatMessage> messages) const {
    return tokenize_chat(std::vector(messages));
  }

  const EngineInfo& info() const;
  Statistics statistics() const;
  // False after the device has failed, and while work waits but no step completes (see stall_seconds).
  bool healthy() const;
  // Forgets every cached prefix that no running request is using, before any later request starts.
  void clear_prefix_cache();
  // Replaces the weights, in place, with those of another checkpoint of the same model, and forgets every
  // cached prefix. Requests that have started finish first, and the others wait. Throws InvalidRequest,
  // having changed nothing, if the checkpoint does not fit.
  void update_weights(const WeightUpdate& update);

  // These are for LoRA adapters, which EngineOptions::adapters enables. A refusal is an InvalidRequest, and
  // changes nothing.

  // Reads an adapter, downloading it if need be, and checks it against the model. Requests run meanwhile.
  std::shared_ptr<const Adapter> load_adapter(const AdapterSource& source);
  // Frees the name at once. Requests that have been submitted still finish with the adapter.
  void unload_adapter(std::string_view name);
  // Null if none has that name.
  std::shared_ptr<const Adapter> adapter(std::string_view name) const;
  // In the order in which they were loaded.
  std::vector<std::shared_ptr<const Adapter>> adapters() const;

 private:
  friend struct EngineSeam;
  struct Implementation;
  explicit Engine(std::unique_ptr<Implementation> implementation);

  std::unique_ptr<Implementation> implementation_;
};

}  // namespace katydid
