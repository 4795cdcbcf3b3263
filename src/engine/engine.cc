#include "katydid/engine.h"

#include <atomic>
#include <future>
#include <mutex>
#include <random>
#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "engine/output_worker.h"
#include "engine/seam.h"
#include "engine/served_model.h"
#include "engine/step_loops.h"
#include "text/grammar/compiler.h"
#include "text/unicode.h"

namespace katydid {
namespace {

uint64_t fresh_seed() {
  std::random_device source;
  return (uint64_t{source()} << 32) | source();
}

// Runs `work`, laying any failure at the door of a request's field.
template <typename Work>
auto blaming(const char* field, const Work& work) {
  try {
    return work();
  } catch (const InvalidRequest&) {
    throw;
  } catch (const Error& error) {
    const std::string_view message = error.what();
    throw InvalidRequest(field,
                         message.starts_with(field) ? error.what() : formatted("{}: {}", field, message));
  }
}

Json parse_field(const char* field, const std::string& text) {
  return text.empty() ? Json() : blaming(field, [&] { return parse_json(text, field); });
}

}  // namespace

struct Engine::Implementation {
  Implementation(const EngineOptions& options, const EngineSeam::WrapBackend& wrap, bool free_drafts,
                 Processes* processes)
      : served(options, wrap, processes),
        // A CPU computes a step as it is launched, so launching early would only hold tokens back.
        overlap(options.overlap && (served.info.on_gpu || wrap)),
        seed(options.seed.value_or(fresh_seed())),
        stall_seconds(options.stall_seconds),
        output(served.tokenizer, [this](SequenceId id) { loops.cancel(id); }),
        loops(served.ranks, overlap, free_drafts, output) {
    output.set_weight_version(*weights.version);
    if (served.tokenizer && served.info.task == Task::kGenerate)
      grammars.emplace(*served.tokenizer, served.info.vocabulary_size, served.info.eos_tokens);
  }

  const ModelFacts& facts() const { return served.facts(); }

  // Returns the request's constraint, compiled, if it has one.
  std::shared_ptr<const Grammar> validate(const Request& request) {
    validate_request(request, served.info);
    served.adapters.validate(request);
    if (request.second_text && facts().token_types < 2) {
      reject("second_text", "this model has one type of token, and so takes no pair of texts with two");
    }
    return request.sampling.constraint && grammars ? grammars->compile(*request.sampling.constraint)
                                                   : nullptr;
  }

  // The threads call each other, so all must stop before any is destroyed.
  void finish() {
    loops.finish();
    output.finish();
  }

  const Tokenizer& tokenizer(const char* field) const {
    if (!served.tokenizer)
      reject(field, "{} needs a tokenizer, and none was loaded (--skip-tokenizer-init)", field);
    return *served.tokenizer;
  }

  std::string render(const Json& messages, const ChatTemplateOptions& options) const {
    tokenizer("messages");
    if (!served.chat_template) {
      validate_request({.prompt = {0}, .sampling = {.max_tokens = 0}},
                       served.info);  // an encoder has no use for one
      reject("messages",
             "messages need a chat template, and this model has none; give one with --chat-template");
    }
    return served.chat_template->render(messages, options);
  }

  std::vector<int32_t> tokenize_rendered(const std::string& prompt) const {
    return blaming("messages",
                   [&] { return tokenizer("messages").encode(prompt, /*add_special_tokens=*/false); });
  }

  ServedModel served;
  bool overlap;
  std::optional<GrammarCompiler> grammars;
  uint64_t seed;
  double stall_seconds;
  std::atomic<RequestId> next_id = 1;
  std::mutex updating;  // held throughout an update
  mutable std::mutex weights_mutex;
  WeightUpdate weights{served.options().model, "default"};
  OutputWorker output;
  StepLoops loops;
};

Engine EngineSeam::start(const EngineOptions& options, const WrapBackend& wrap, bool free_drafts) {
  return Engine(std::make_unique<Engine::Implementation>(options, wrap, free_drafts, nullptr));
}

Engine EngineSeam::lead(const EngineOptions& options, Processes& processes) {
  return Engine(std::make_unique<Engine::Implementation>(options, nullptr, false, &processes));
}

std::vector<Statistics> EngineSeam::replica_statistics(const Engine& engine) {
  return engine.implementation_->loops.statistics();
}

int32_t EngineSeam::machines(const Engine& engine) { return engine.implementation_->served.ranks.machines(); }

std::shared_ptr<RankHealth> EngineSeam::rank_health(const Engine& engine) {
  return engine.implementation_->served.ranks.health();
}

std::optional<std::string> EngineSeam::failure(const Engine& engine) {
  return engine.implementation_->loops.failure();
}

const EngineOptions& EngineSeam::options(const Engine& engine) {
  return engine.implementation_->served.options();
}

const AdapterRoom* EngineSeam::adapter_room(const Engine& engine) {
  const std::optional<AdapterRoom>& room = engine.implementation_->served.ranks.files().adapter_room;
  return room ? &*room : nullptr;
}

WeightUpdate EngineSeam::current_weights(const Engine& engine) {
  const std::lock_guard lock(engine.implementation_->weights_mutex);
  return engine.implementation_->weights;
}

bool EngineSeam::needs_compiling(const Engine& engine, const Request& request) {
  const std::optional<GrammarCompiler>& grammars = engine.implementation_->grammars;
  return request.sampling.constraint && grammars && !grammars->knows(*request.sampling.constraint);
}

void EngineSeam::set_pause(Engine& engine, Pause pause) { engine.implementation_->loops.set_pause(pause); }

bool EngineSeam::pause_settled(const Engine& engine) { return engine.implementation_->loops.pause_settled(); }

Engine::Engine(const EngineOptions& options) : Engine(EngineSeam::start(options, nullptr)) {}

Engine::Engine(std::unique_ptr<Implementation> implementation) : implementation_(std::move(implementation)) {}

Engine::~Engine() {
  if (implementation_) implementation_->finish();
}

Engine::Engine(Engine&&) noexcept = default;

Engine& Engine::operator=(Engine&& other) noexcept {
  if (this == &other) return *this;
  if (implementation_) implementation_->finish();
  implementation_ = std::move(other.implementation_);
  return *this;
}

void Engine::validate(const Request& request) const { implementation_->validate(request); }

RequestId Engine::submit(Request request, EventCallback callback) {
  Implementation& self = *implementation_;
  std::shared_ptr<const Grammar> grammar = self.validate(request);
  if (!callback) fail("submit needs a callback");
  if (const std::optional<std::string> failure = self.loops.failure()) throw Error(*failure);

  self.served.adapters.salt(request);
  const RequestId id = self.next_id++;
  auto job = std::make_shared<Job>(
      make_job(id, std::move(request), info(), random_bits(self.seed, id), std::move(grammar)));
  job->normalise = self.facts().pooling.normalise;
  job->sigmoid = self.facts().sigmoid_scores;
  job->arrival_seconds = steady_seconds();
  if (!self.output.open(job, std::move(callback))) fail("the engine is shutting down");
  self.loops.add(std::move(job));
  return id;
}

void Engine::abort(RequestId id) { implementation_->output.abort(id); }

std::vector<Event> Engine::generate(Request request) {
  if (implementation_->output.on_own_thread()) fail("generate cannot wait inside a callback; use submit");
  struct Reply {
    std::vector<Event> choices;
    std::promise<void> done;
  };
  const auto reply = std::make_shared<Reply>();
  std::future<void> done = reply->done.get_future();
  submit(std::move(request), [reply](Event event) {
    const bool last = event.last;
    const size_t choice = event.choice;
    reply->choices.resize(std::max(reply->choices.size(), choice + 1));
    reply->choices[choice].append(std::move(event));
    if (last) reply->done.set_value();
  });
  done.wait();
  for (const Event& choice : reply->choices) {
    if (choice.finish_reason == FinishReason::kError) throw Error(choice.error);
  }
  return std::move(reply->choices);
}

std::vector<int32_t> Engine::tokenize(std::string_view text, bool add_special_tokens) const {
  return blaming("prompt",
                 [&] { return implementation_->tokenizer("prompt").encode(text, add_special_tokens); });
}

Request Engine::pooling_request(std::string_view text, std::optional<std::string_view> second) const {
  const Implementation& self = *implementation_;
  const auto prepared = [&](std::string_view part) {
    const bool valid = unicode::find_invalid(part) == std::string_view::npos;  // else the tokenizer says why
    return self.facts().pooling.lower_case && valid ? unicode::lowercase(part) : std::string(part);
  };
  const size_t limit = self.served.options().truncate_inputs
                           ? std::min<int64_t>(info().context_length, info().max_total_tokens)
                           : SIZE_MAX;
  return blaming("prompt", [&] {
    const Tokenizer& tokenizer = self.tokenizer("prompt");
    if (!second) return Request{.prompt = tokenizer.encode_within(prepared(text), limit), .pool = true};
    Tokenizer::Pair pair = tokenizer.encode_pair(prepared(text), prepared(*second), limit);
    return Request{.prompt = std::move(pair.ids), .pool = true, .second_text = pair.second_type_from};
  });
}

std::string Engine::detokenize(std::span<const int32_t> tokens, bool skip_special_tokens) const {
  return implementation_->tokenizer("tokens").decode(tokens, skip_special_tokens);
}

std::string Engine::token_bytes(int32_t token) const {
  return std::string(implementation_->tokenizer("token").token_bytes(token));
}

std::string Engine::render_chat(const Conversation& conversation) const {
  const Json tools = parse_field("tools", conversation.tools);
  const Json variables = parse_field("chat_template_kwargs", conversation.variables);
  return implementation_->render(
      parse_field("messages", conversation.messages),
      {.tools = &tools,
       .variables = variables.is_null() ? nullptr : &variables,
       .add_generation_prompt = conversation.add_generation_prompt && !conversation.continue_final_message,
       .continue_final_message = conversation.continue_final_message});
}

std::vector<int32_t> Engine::tokenize_chat(const Conversation& conversation) const {
  return implementation_->tokenize_rendered(render_chat(conversation));
}

std::vector<int32_t> Engine::tokenize_chat(const std::vector<ChatMessage>& messages) const {
  Json list = Json::array();
  for (const ChatMessage& message : messages) {
    Json& object = list.emplace_back();
    object["role"] = message.role;
    object["content"] = message.content;
  }
  return implementation_->tokenize_rendered(implementation_->render(list, {}));
}

const EngineInfo& Engine::info() const { return implementation_->served.info; }

Statistics Engine::statistics() const {
  Statistics statistics = sum_of(implementation_->loops.statistics());
  statistics.generated_tokens = implementation_->output.generated_tokens();
  return statistics;
}

bool Engine::healthy() const {
  const StepLoops& loops = implementation_->loops;
  return !loops.failure() && loops.stalled_seconds() < implementation_->stall_seconds;
}

void Engine::clear_prefix_cache() { implementation_->loops.clear_prefix_cache(); }

void Engine::update_weights(const WeightUpdate& update) {
  Implementation& self = *implementation_;
  if (self.output.on_own_thread()) fail("update_weights cannot wait inside a callback");
  const std::unique_lock updating(self.updating, std::try_to_lock);
  if (!updating) reject("model_path", "another update of the weights is under way");
  blaming("model_path", [&] { self.served.ranks.prepare_update(update.model); });
  if (update.abort_requests) self.output.abort_all();
  self.loops.change_weights([&] {
    self.served.ranks.apply_update();
    const std::lock_guard lock(self.weights_mutex);
    self.weights = {update.model, update.version ? update.version : self.weights.version};
    self.output.set_weight_version(*self.weights.version);
  });
  log_message(LogLevel::kInfo, "now serving the weights of {}", update.model);
}

std::shared_ptr<const Adapter> Engine::load_adapter(const AdapterSource& source) {
  return implementation_->served.adapters.load(source);
}

void Engine::unload_adapter(std::string_view name) { implementation_->served.adapters.unload(name); }

std::shared_ptr<const Adapter> Engine::adapter(std::string_view name) const {
  return implementation_->served.adapters.find(name);
}

std::vector<std::shared_ptr<const Adapter>> Engine::adapters() const {
  return implementation_->served.adapters.list();
}

}  // namespace katydid
