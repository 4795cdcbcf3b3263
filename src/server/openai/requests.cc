#include <algorithm>
#include <string_view>
#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "server/constraint_fields.h"
#include "server/fields.h"
#include "server/lora_fields.h"
#include "server/openai/openai.h"
#include "server/openai/responders.h"
#include "server/reply_syntax.h"
#include "server/request_fields.h"

namespace katydid::server::openai {
namespace {

constexpr int32_t kDefaultCompletionTokens = 16;
void refuse_unsupported(const Field& body) {
  refuse_unsupported_fields(body);
  for (const std::string& modality : body["modalities"].strings()) {
    if (modality != "text") reject("modalities", "modalities other than text are not supported");
  }
  if (body["best_of"].integer().value_or(1) > std::max(1, body["n"].integer().value_or(1))) {
    reject("best_of", "best_of greater than n is not supported");
  }
}

// Reads what the two routes share. Ranges are the engine's to check.
class RequestReader {
 public:
  RequestReader(const Json& body, const Engine& engine, const ServingOptions& options,
                const SamplingParameters& defaults)
      : body_(body), engine_(engine) {
    refuse_unsupported(body_);
    read_sampling(defaults);
    request_.n = body_["n"].integer().value_or(1);
    request_.cache_salt = read_cache_salt(body_["cache_salt"], body_["extra_key"]);
    request_.adapter = read_adapter_choice(body_["lora_path"], body_["model"], engine, options);
    request_.priority = read_priority(body_["priority"], options);
    format_ = {
        .id = read_label(body_.first_of({"rid", "request_id"})).value_or(""),
        .model = read_label(body_["model"]).value_or(options.model_name),
        .choices_per_prompt = request_.n,
        .return_token_ids = body_["return_token_ids"].boolean().value_or(false),
        .tokens_as_ids =
            body_["return_tokens_as_token_ids"].boolean().value_or(false) || !engine.info().has_tokenizer,
        .skip_special_tokens = request_.sampling.skip_special_tokens,
        .include_usage = body_["stream_options"]["include_usage"].boolean().value_or(false),
        .continuous_usage = body_["stream_options"]["continuous_usage_stats"].boolean().value_or(false)};
    job_.stream = body_["stream"].boolean().value_or(false);
  }

  const Field& body() const { return body_; }

  // `name` is the field that the count came from.
  void ask_for_logprobs(int32_t alternatives, const std::string& name) {
    format_.logprobs = true;
    request_.logprobs = alternatives;
    if (format_.echo) request_.prompt_logprobs = alternatives;
    for (const char* ours : {"logprobs", "top_logprobs", "prompt_logprobs"}) client_names_[ours] = name;
  }

  // Must come before the prompt is added.
  void ask_for_parsing(const ServingOptions& options, const Conversation& conversation,
                       std::string_view prompt) {
    format_.syntax = reply_syntax(options, conversation, prompt, request_.sampling,
                                  read_demands(body_, request_.sampling.constraint.get()),
                                  body_["separate_reasoning"].boolean().value_or(true));
    format_.stream_reasoning = body_["stream_reasoning"].boolean().value_or(true);
    format_.parallel_tool_calls = body_["parallel_tool_calls"].boolean().value_or(true);
  }

  void ask_for_echo() { format_.echo = true; }

  void add_text(const std::string& text, const std::string& name, bool add_special_tokens) {
    client_names_["prompt"] = name;
    add(tokenize_prompt(engine_, text, name, add_special_tokens));
    if (format_.echo) format_.prompts.back().text = text;
  }

  void add_tokens(const Field& field) {
    client_names_["prompt"] = field.name();
    add(field.integers());
    if (format_.echo && engine_.info().has_tokenizer) {
      AnswerFormat::Prompt& prompt = format_.prompts.back();
      prompt.text = engine_.detokenize(prompt.tokens, format_.skip_special_tokens);
    }
  }

  Job finish(const MakeResponder& make_responder) {
    job_.responder = make_responder(std::move(format_), engine_);
    return std::move(job_);
  }

 private:
  // The first present of `spellings`, remembered as the client's name for the engine's field `ours`.
  Field spelled(const char* ours, std::initializer_list<std::string_view> spellings) {
    Field field = body_.first_of(spellings);
    if (field) client_names_[ours] = field.name();
    return field;
  }

  void read_sampling(const SamplingParameters& defaults) {
    SamplingParameters& sampling = request_.sampling = read_sampling_fields(body_, defaults);
    if (const Field limit = spelled("max_tokens", {"max_completion_tokens", "max_tokens"})) {
      sampling.max_tokens = limit.integer();
    }
    sampling.min_tokens = body_["min_tokens"].integer().value_or(0);
  }

  void add(std::vector<int32_t> tokens) {
    Request& request = job_.requests.emplace_back(request_);
    request.prompt = std::move(tokens);
    if (!client_names_.contains("max_tokens")) fit_default_limit(request, engine_.info());
    validate_as_named(engine_, request, client_names_);
    if (std::ssize(job_.requests) * request.n > kMaxJobChoices) {
      reject(request.n > 1 ? "n" : "prompt", "the number of prompts times n must be at most {}",
             kMaxJobChoices);
    }
    if (format_.echo || format_.return_token_ids) keep_prompt(request);
  }

  void keep_prompt(const Request& request) {
    repeated_tokens_ += std::ssize(request.prompt) * request.n * (1 + request.prompt_logprobs.value_or(0));
    if (repeated_tokens_ > kMaxRepeatedTokens) {
      const char* name = format_.echo ? "echo" : "return_token_ids";
      reject(name, "{} may repeat {} prompt tokens, counting every choice and alternative; ask for fewer",
             name, kMaxRepeatedTokens);
    }
    format_.prompts.push_back({.tokens = request.prompt});
  }

  const Field body_;
  const Engine& engine_;
  Request request_;  // everything but the prompt
  AnswerFormat format_;
  Job job_;
  int64_t repeated_tokens_ = 0;
  ClientNames client_names_;
};

// The tools that the template is to show, as JSON text.
std::string read_tools(const Field& body) {
  for (const Field& tool : body["tools"].elements()) {
    if (!tool) tool.reject_as_not("an object");
    tool["function"]["parameters"].object();
    if (const Field name = tool["function"]["name"]; !name.string()) name.reject_as_not("a string");
  }
  const Field choice = body.first_of({"tool_choice", "function_call"});
  if (choice && choice.json() == "none") return "";
  return body["tools"].is_blank() ? "" : json_text(body["tools"].json());
}

// The server's defaults, then the request's general fields, then its chat_template_kwargs.
Json read_template_variables(const Field& body, const ServingOptions& options) {
  Json variables =
      parse_json(options.default_template_variables.empty() ? "{}" : options.default_template_variables,
                 "--default-chat-template-kwargs");
  const Field effort = body["reasoning_effort"] ? body["reasoning_effort"] : body["reasoning"]["effort"];
  if (const std::optional<std::string> level = effort.string()) {
    constexpr std::string_view kLevels[] = {"none", "minimal", "low", "medium", "high", "xhigh", "max"};
    if (std::find(std::begin(kLevels), std::end(kLevels), *level) == std::end(kLevels)) {
      effort.reject_as_not("none, minimal, low, medium, high, xhigh or max");
    }
    variables["reasoning_effort"] = *level;
    variables["thinking"] = *level != "none";
    variables["enable_thinking"] = *level != "none";
  }
  if (const Json* documents = body["documents"].array()) variables["documents"] = *documents;
  if (const Json* own = body["chat_template_kwargs"].object()) variables.update(*own);
  return variables;
}

Conversation read_conversation(const Field& body, const ServingOptions& options) {
  const Field messages = body["messages"];
  if (messages.array() == nullptr || messages.is_blank()) messages.reject_as_not("an array of messages");
  return {.messages = json_text(messages.json()),
          .tools = read_tools(body),
          .variables = json_text(read_template_variables(body, options)),
          .add_generation_prompt = body["add_generation_prompt"].boolean().value_or(true),
          .continue_final_message = body["continue_final_message"].boolean().value_or(false)};
}

Job read_chat(const Json& json, const Engine& engine, const ServingOptions& options) {
  return read_chat_for(json, engine, options, chat_responder);
}

Job read_completion(const Json& json, const Engine& engine, const ServingOptions& options) {
  RequestReader reader(json, engine, options, {.max_tokens = kDefaultCompletionTokens});
  const Field& body = reader.body();
  if (body["echo"].boolean().value_or(false)) reader.ask_for_echo();
  if (body["top_logprobs"].integer().value_or(0) != 0) {
    reject("top_logprobs", "top_logprobs belongs to chat; here logprobs is the number of alternatives");
  }
  // Clients that share code with chat send false for none.
  if (const Field logprobs = body["logprobs"]; logprobs && logprobs.json() != false) {
    reader.ask_for_logprobs(*logprobs.integer(), "logprobs");
  }

  const bool add_special_tokens = body["add_special_tokens"].boolean().value_or(true);
  const auto add_prompt = [&](const Field& prompt) {
    if (prompt && prompt.json().is_string()) {
      reader.add_text(*prompt.string(), prompt.name(), add_special_tokens);
    } else if (prompt && prompt.json().is_array()) {
      reader.add_tokens(prompt);
    } else {
      prompt.reject_as_not("a string or an array of token ids");
    }
  };
  const Field prompt = body["prompt"];
  if (!prompt.is_blank() && prompt.json().is_array() && !prompt.json().front().is_number()) {
    for (const Field& element : prompt.elements()) add_prompt(element);
  } else {
    add_prompt(prompt);
  }
  return reader.finish(completion_responder);
}

}  // namespace

Job read_chat_for(const Json& json, const Engine& engine, const ServingOptions& options,
                  const MakeResponder& make_responder) {
  RequestReader reader(
      json, engine, options,
      options.model_sampling_defaults ? engine.info().default_sampling : SamplingParameters());
  const Field& body = reader.body();
  if (!body["echo"].is_blank()) reject("echo", "echo is supported only by /v1/completions");

  const int32_t alternatives = body["top_logprobs"].integer().value_or(0);
  if (body["logprobs"].boolean().value_or(false)) {
    reader.ask_for_logprobs(alternatives, "top_logprobs");
  } else if (alternatives != 0) {
    reject("top_logprobs", "top_logprobs needs logprobs to be true");
  }

  if (const Field tokens = body["input_ids"]) {
    reader.ask_for_parsing(options, {.tools = read_tools(body)}, prompt_ending(tokens.integers(), engine));
    reader.add_tokens(tokens);
  } else {
    const Conversation conversation = read_conversation(body, options);
    const std::string prompt = engine.render_chat(conversation);
    reader.ask_for_parsing(options, conversation, prompt);
    reader.add_text(prompt, "messages", body["add_special_tokens"].boolean().value_or(false));
  }
  return reader.finish(make_responder);
}

std::string chat_prompt(const Json& body, const Engine& engine, const ServingOptions& options) {
  return engine.render_chat(read_conversation(Field(body), options));
}

const Protocol kChat = {.read = read_chat, .refuse = error_response};
const Protocol kCompletions = {.read = read_completion, .refuse = error_response};

}  // namespace katydid::server::openai
