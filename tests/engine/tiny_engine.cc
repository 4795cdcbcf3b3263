#include "tests/engine/tiny_engine.h"

#include <chrono>
#include <thread>

#include "base/error.h"
#include "base/log.h"
#include "base/random.h"
#include "tests/support/scripted_backend.h"

namespace katydid::testing {
namespace {

constexpr std::chrono::seconds kPatience{120};

constexpr std::string_view kConfig = R"({
  "architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": 258, "hidden_size": 64,
  "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1,
  "head_dim": 64, "max_position_embeddings": 4096, "rms_norm_eps": 1e-5, "eos_token_id": 257})";

constexpr std::string_view kTokenizerConfig =
    R"({"bos_token": "<s>", "eos_token": "</s>", "chat_template":
  "{{ bos_token }}{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %})"
    R"({% if tools %}{{ tools | tojson }}{% endif %}{% if add_generation_prompt %}{{ cue }}>{% endif %}"})";

std::string tokenizer_json() {
  std::string vocabulary;
  for (int32_t byte = 0; byte < 256; ++byte) {
    vocabulary += formatted(R"({}"<0x{:02X}>": {})", byte == 0 ? "" : ",", byte, byte);
  }
  return R"({
    "added_tokens": [{"id": 256, "content": "<s>", "special": true},
                     {"id": 257, "content": "</s>", "special": true}],
    "post_processor": {"type": "TemplateProcessing",
      "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}],
      "special_tokens": {"<s>": {"id": "<s>", "ids": [256], "tokens": ["<s>"]}}},
    "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
    "model": {"type": "BPE", "byte_fallback": true, "merges": [], "vocab": {)" +
         vocabulary + "}}}";
}

}  // namespace

TinyEngineTest::TinyEngineTest()
    : options_{.model = folder_.path().string(),
               .load_format = LoadFormat::kDummy,
               .device = Device::kCpu,
               .threads = 1,
               .max_total_tokens = 8192} {
  set_log_level("error");
  folder_.write("config.json", kConfig);
  folder_.write("tokenizer.json", tokenizer_json());
  folder_.write("tokenizer_config.json", kTokenizerConfig);
}

TinyEngineTest::~TinyEngineTest() { set_log_level("info"); }

std::vector<int32_t> byte_tokens(std::string_view text) {
  std::vector<int32_t> tokens;
  for (const char byte : text) tokens.push_back(static_cast<unsigned char>(byte));
  return tokens;
}

Request seeded_request(uint64_t theme, int32_t prompt_tokens, int32_t max_tokens) {
  Request request{.sampling = {.max_tokens = max_tokens, .seed = theme, .ignore_eos = true}, .logprobs = 3};
  for (int32_t index = 0; index < prompt_tokens; ++index) {
    request.prompt.push_back(static_cast<int32_t>(random_bits(theme, index) % 256));
  }
  return request;
}

Submission::Submission(Engine& engine, Request request)
    : id_(engine.submit(std::move(request), [inbox = inbox_](Event event) {
        const std::lock_guard lock(inbox->mutex);
        EXPECT_TRUE(inbox->events.empty() || !inbox->events.back().last) << "an event came after the last";
        inbox->events.push_back(std::move(event));
        inbox->arrived.notify_all();
      })) {}

std::vector<Event> Submission::events(size_t count) const {
  std::unique_lock lock(inbox_->mutex);
  const std::vector<Event>& events = inbox_->events;
  const auto ready = [&] { return events.size() >= count || (!events.empty() && events.back().last); };
  if (!inbox_->arrived.wait_for(lock, kPatience, ready)) fail("request {} hangs", id_);
  return events;
}

Event Submission::whole() const {
  Event joined;
  for (Event& event : events()) {
    if (event.choice == 0) joined.append(std::move(event));
  }
  return joined;
}

std::vector<Event> generate_together(Engine& engine, const std::vector<Request>& requests,
                                     DeviceScript* script) {
  if (script != nullptr) script->stall();
  std::vector<Submission> submissions;
  submissions.reserve(requests.size());
  for (const Request& request : requests) submissions.emplace_back(engine, request);
  if (script != nullptr) script->resume();
  std::vector<Event> replies;
  replies.reserve(requests.size());
  for (const Submission& submission : submissions) replies.push_back(submission.whole());
  return replies;
}

bool eventually(const std::function<bool()>& condition) {
  const auto deadline = std::chrono::steady_clock::now() + kPatience;
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return true;
}

}  // namespace katydid::testing
