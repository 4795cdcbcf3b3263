#include <algorithm>
#include <chrono>
#include <cmath>
#include <span>
#include <string_view>
#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "server/constraint_fields.h"
#include "server/lora_fields.h"
#include "server/metrics.h"
#include "server/native/native.h"
#include "server/openai/openai.h"
#include "server/reasoning_counter.h"
#include "server/reply_syntax.h"
#include "server/request_fields.h"

namespace katydid::server::native {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int32_t kDefaultNewTokens = 128;
constexpr std::string_view kDone = "data: [DONE]\n\n";

// What a request says about the answer to one of its prompts.
struct PromptFormat {
  std::string id;
  int32_t choices = 1;
  bool logprobs = false;
  bool alternatives = false;
  bool listed = false;
  // The end of the prompt, from logprob_start_len on.
  std::vector<int32_t> scored;
  std::string returned_prompt;  // as JSON text, or empty
  std::shared_ptr<const OutputSyntax> syntax;
};

struct AnswerFormat {
  std::vector<PromptFormat> prompts;
  bool batch = false;
  bool text_in_logprobs = false;
  bool incremental = false;
};

void add_element(std::string& list, std::string_view element) {
  if (!list.empty()) list += ',';
  list += element;
}

Json finish_reason(const Event& event) {
  if (event.finish_reason == FinishReason::kNone) return nullptr;
  if (event.finish_reason == FinishReason::kLength) {
    return {{"type", "length"}, {"length", event.completion_tokens}};
  }
  if (event.finish_reason != FinishReason::kStop) {
    return {{"type", "abort"}, {"message", "aborted"}, {"status_code", nullptr}, {"err_type", nullptr}};
  }
  Json matched;
  if (const auto* token = std::get_if<int32_t>(&event.matched_stop)) matched = *token;
  if (const auto* text = std::get_if<std::string>(&event.matched_stop)) matched = *text;
  return {{"type", "stop"}, {"matched", matched}};
}

class GenerateResponder final : public Responder {
 public:
  GenerateResponder(AnswerFormat format, const Engine& engine) : format_(std::move(format)), engine_(engine) {
    for (const PromptFormat& prompt : format_.prompts) {
      choices_.resize(choices_.size() + prompt.choices, {.prompt = &prompt});
      while (reasoning_.size() < choices_.size()) reasoning_.emplace_back(prompt.syntax);
    }
    format_.batch = format_.batch || choices_.size() > 1;
  }

  std::string whole(const std::vector<Event>& choices, const Usage& /*usage*/) override {
    std::string answers;
    for (const Event& event : choices) add_element(answers, answer(event, ""));
    return format_.batch ? "[" + answers + "]" : answers;
  }

  std::string stream(const Event& event, const Usage& /*usage*/) override {
    return "data: " + answer(event, format_.batch ? formatted(R"(,"index":{})", event.choice) : "") + "\n\n";
  }

  // Cumulative events come to the square of a reply's length, which a slow reader could never catch up with.
  bool postpone(const Event& event) override {
    if (format_.incremental) return false;
    take(event);
    return true;
  }

  std::string end_stream(const Usage& /*usage*/) override { return std::string(kDone); }

  std::string fail_stream(const Failure& failure) override {
    return formatted("data: {}\n\n{}", openai::error_response(failure).body, kDone);
  }

  std::string request_name(size_t index) const override { return format_.prompts[index].id; }

 private:
  // Lists of triples, without their outer brackets.
  struct Scores {
    std::string chosen;
    std::string top;
    std::string listed;
  };

  // Every event of a stream repeats all that came before, so that is kept as JSON text, ready to copy.
  struct Choice {
    const PromptFormat* prompt = nullptr;
    bool started = false;
    std::string text;
    std::string tokens;
    Scores input;
    Scores output;
  };

  std::string triple(std::optional<float> logprob, int32_t token) const {
    // JSON has no infinity.
    const std::string number = logprob ? formatted("{}", std::max(*logprob, -9999.0F)) : "null";
    const std::string text =
        format_.text_in_logprobs ? json_text(engine_.detokenize(std::span(&token, 1), false)) : "null";
    return formatted("[{},{},{}]", number, token, text);
  }

  std::string triples(std::span<const TokenLogprob> scores) const {
    std::string list;
    for (const TokenLogprob& score : scores) add_element(list, triple(score.logprob, score.token));
    return "[" + list + "]";
  }

  void add_scores(Scores& scores, std::span<const PositionLogprobs> positions) const {
    for (const PositionLogprobs& position : positions) {
      add_element(scores.chosen, triple(position.logprob, position.token));
      add_element(scores.top, triples(position.top));
      add_element(scores.listed, triples(position.listed));
    }
  }

  void take(const Event& event) {
    Choice& choice = choices_[event.choice];
    const std::vector<int32_t>& scored = choice.prompt->scored;
    // A choice that is aborted while it reads its prompt has only some of the scores, if any.
    const bool has_scores =
        scored.size() == 1 || std::ssize(event.prompt_logprobs) + 1 == event.prompt_tokens;
    if (!std::exchange(choice.started, true) && !scored.empty() && has_scores) {
      choice.input = {triple(std::nullopt, scored.front()), "null", "null"};
      add_scores(choice.input, std::span(event.prompt_logprobs).last(scored.size() - 1));
    }
    const std::string quoted = json_text(event.text);
    choice.text.append(quoted, 1, quoted.size() - 2);
    for (const int32_t token : event.tokens) add_element(choice.tokens, std::to_string(token));
    add_scores(choice.output, event.logprobs);
    reasoning_[event.choice].add(event.tokens, engine_);
  }

  // `more` holds further members, each after a comma.
  std::string answer(const Event& event, std::string more) {
    Choice& choice = choices_[event.choice];
    const PromptFormat& prompt = *choice.prompt;
    take(event);
    const bool finished = event.finish_reason != FinishReason::kNone;
    Json counts = {{"id", prompt.id},
                   {"finish_reason", finish_reason(event)},
                   {"prompt_tokens", event.prompt_tokens},
                   {"completion_tokens", event.completion_tokens},
                   {"reasoning_tokens", reasoning_[event.choice].count()},
                   {"cached_tokens", event.cached_tokens},
                   {"weight_version", event.weight_version},
                   {"num_retractions", event.preemptions}};
    if (finished && event.verifications > 0) {
      // Every step after the first token counts, with drafts or without, so the length is tokens for a step.
      const int32_t steps = std::max(event.completion_tokens - event.accepted_tokens - 1, 1);
      counts["spec_verify_ct"] = steps;
      counts["spec_accept_length"] = ratio(event.completion_tokens, steps);
      counts["spec_accept_rate"] = ratio(event.accepted_tokens, event.drafted_tokens);
      counts["spec_num_proposed_drafts"] = event.drafted_tokens;
      counts["spec_num_correct_drafts"] = event.accepted_tokens;
    }
    if (finished) counts["e2e_latency"] = std::chrono::duration<double>(Clock::now() - start_).count();
    std::string meta = json_text(counts);
    meta.pop_back();
    if (prompt.logprobs) {
      meta += formatted(
          R"(,"input_token_logprobs":[{}],"output_token_logprobs":[{}],"output_token_logprobs_length":{})",
          choice.input.chosen, choice.output.chosen, event.completion_tokens);
    }
    if (prompt.alternatives) {
      meta += formatted(R"(,"input_top_logprobs":[{}],"output_top_logprobs":[{}])", choice.input.top,
                        choice.output.top);
    }
    if (prompt.listed) {
      meta += formatted(R"(,"input_token_ids_logprobs":[{}],"output_token_ids_logprobs":[{}])",
                        choice.input.listed, choice.output.listed);
    }
    if (!prompt.returned_prompt.empty()) more += R"(,"prompt_token_ids":)" + prompt.returned_prompt;
    std::string text = formatted(R"({{"text":"{}","output_ids":[{}],"meta_info":{}}}{}}})", choice.text,
                                 choice.tokens, meta, more);
    if (finished || format_.incremental) choice = {.prompt = &prompt, .started = true};
    return text;
  }

  AnswerFormat format_;
  const Engine& engine_;
  const Clock::time_point start_ = Clock::now();
  std::vector<Choice> choices_;
  std::vector<ReasoningCounter> reasoning_;  // for each choice
};

bool is_array(const Field& field) { return field && field.json().is_array(); }

// Whether a field holds several prompts, and not the token ids of one.
bool is_prompt_list(const Field& field) {
  return is_array(field) && !field.is_blank() && !field.json().front().is_number();
}

std::vector<Field> prompt_list(const Field& field) {
  if (!is_prompt_list(field)) return {field};
  if (std::ssize(field.json()) > kMaxJobChoices) {
    reject(field.name(), "{} may hold at most {} prompts", field.name(), kMaxJobChoices);
  }
  return field.elements();
}

class GenerateReader {
 public:
  GenerateReader(const Json& body, const Engine& engine, const ServingOptions& options)
      : body_(body), engine_(engine), options_(options) {}

  Job read() {
    refuse_unsupported_fields(body_, "token_ids_logprob");
    refuse_constraints(body_);
    const Field text = body_["text"];
    const Field tokens = body_["input_ids"];
    if (!text == !tokens) reject("text", "give either text or input_ids");
    format_.batch = is_prompt_list(text ? text : tokens);
    format_.text_in_logprobs = body_["return_text_in_logprobs"].boolean().value_or(false);
    format_.incremental = options_.incremental_streaming;
    if (format_.text_in_logprobs && !engine_.info().has_tokenizer) {
      reject("return_text_in_logprobs", "return_text_in_logprobs needs a tokenizer, and none was loaded");
    }
    job_.stream = body_["stream"].boolean().value_or(false);

    const std::vector<Field> prompts = prompt_list(text ? text : tokens);
    count_ = prompts.size();
    for (const Field& prompt : prompts) {
      if (!prompt) prompt.reject_as_not(text ? "a string" : "an array");
      add(prompt, text ? tokenize_prompt(engine_, *prompt.string(), prompt.name(), true) : prompt.integers());
    }
    job_.responder = std::make_unique<GenerateResponder>(std::move(format_), engine_);
    return std::move(job_);
  }

 private:
  // The value for the prompt being read: in a batch, a list has one for each.
  Field own(const std::string& name) {
    Field field = body_[name];
    if (!format_.batch || !is_array(field)) return field;
    if (field.json().size() != count_) {
      reject(name, "{} must have one entry for each of the {} prompts, but has {}", name, count_,
             field.json().size());
    }
    std::vector<Field>& list = lists_[name];
    if (list.empty()) list = field.elements();
    return list[job_.requests.size()];
  }

  void read_sampling(const Field& fields) {
    refuse_unsupported_fields(fields);
    if (const Field adapter = fields["lora_path"]; !adapter.is_blank())
      reject(adapter.name(), "lora_path belongs beside sampling_params, and not within it");
    // Ignoring OpenAI's names would quietly give a reply of another length.
    for (const auto& [wrong, right] :
         {std::pair("max_tokens", "max_new_tokens"), {"min_tokens", "min_new_tokens"}}) {
      if (fields[wrong]) reject(fields[wrong].name(), "{} is called {} here", fields[wrong].name(), right);
    }
    SamplingParameters& sampling = common_.sampling = read_sampling_fields(fields, {});
    if (body_["require_reasoning"].boolean().value_or(false)) constrain_after_reasoning(options_, sampling);
    // Unlike elsewhere, null is not the default: it lifts the limit.
    default_limit_ = !fields || !fields.json().contains("max_new_tokens");
    sampling.max_tokens = default_limit_ ? kDefaultNewTokens : fields["max_new_tokens"].integer();
    sampling.min_tokens = fields["min_new_tokens"].integer().value_or(0);
    common_.n = fields["n"].integer().value_or(1);
  }

  void read_logprobs(Request& request, PromptFormat& format) {
    format.logprobs = own("return_logprob").boolean().value_or(false);
    if (!format.logprobs) return;
    request.logprobs = own("top_logprobs_num").integer().value_or(0);
    format.alternatives = request.logprobs > 0;
    const Field listed = body_["token_ids_logprob"];
    const bool one_for_all = !is_prompt_list(listed);
    request.listed_tokens = (one_for_all ? listed : own("token_ids_logprob")).integers();
    format.listed = !request.listed_tokens.empty();
    const Field field = own("logprob_start_len");
    const int32_t start = field.integer().value_or(-1);
    if (start < -1 || start > std::ssize(request.prompt)) {
      field.reject_as_not(formatted("from -1 to the prompt's length of {}", request.prompt.size()));
    }
    if (start >= 0) format.scored.assign(request.prompt.begin() + start, request.prompt.end());
    if (format.scored.size() > 1) request.prompt_logprobs = request.logprobs;
  }

  std::string read_id() {
    const std::optional<std::string> id = read_label(own("rid"));
    if (!id || id->empty()) return random_name();
    return format_.batch && !is_array(body_["rid"]) ? formatted("{}_{}", *id, job_.requests.size()) : *id;
  }

  void add(const Field& prompt, std::vector<int32_t> tokens) {
    if (job_.requests.empty() || is_array(body_["sampling_params"])) read_sampling(own("sampling_params"));
    Request request = common_;
    request.prompt = std::move(tokens);
    request.cache_salt = read_cache_salt(own("cache_salt"), own("extra_key"));
    request.adapter = read_adapter_choice(own("lora_path"), body_["model"], engine_, options_);
    request.priority = read_priority(own("priority"), options_);
    if (default_limit_) fit_default_limit(request, engine_.info());
    PromptFormat format{.id = read_id(), .choices = request.n};
    read_logprobs(request, format);
    validate_as_named(engine_, request,
                      {{"prompt", prompt.name()},
                       {"max_tokens", "max_new_tokens"},
                       {"min_tokens", "min_new_tokens"},
                       {"listed_tokens", "token_ids_logprob"},
                       {"logprobs", "top_logprobs_num"}});

    format.syntax = reasoning_syntax(options_, request.prompt, engine_);
    choices_ += request.n;
    if (choices_ > kMaxJobChoices) {
      reject("n", "the number of prompts times n must be at most {}", kMaxJobChoices);
    }
    const int64_t positions = (request.prompt_logprobs ? std::ssize(request.prompt) : 0) +
                              request.sampling.max_tokens.value_or(engine_.info().context_length);
    listed_scores_ += positions * request.n * std::ssize(request.listed_tokens);
    if (listed_scores_ > kMaxRepeatedTokens) {
      reject("token_ids_logprob", "token_ids_logprob may give {} scores, counting every position and choice",
             kMaxRepeatedTokens);
    }
    if (body_["return_prompt_token_ids"].boolean().value_or(false)) {
      format.returned_prompt = json_text(request.prompt);
    }
    if (!format.returned_prompt.empty() || request.prompt_logprobs) {
      repeated_tokens_ += std::ssize(request.prompt) * request.n * (1 + request.prompt_logprobs.value_or(0));
    }
    if (repeated_tokens_ > kMaxRepeatedTokens) {
      const char* name = request.prompt_logprobs ? "logprob_start_len" : "return_prompt_token_ids";
      reject(name, "{} may cover {} prompt tokens, counting every choice and alternative; ask for fewer",
             name, kMaxRepeatedTokens);
    }
    format_.prompts.push_back(std::move(format));
    job_.requests.push_back(std::move(request));
  }

  const Field body_;
  const Engine& engine_;
  const ServingOptions& options_;
  size_t count_ = 0;
  std::map<std::string, std::vector<Field>> lists_;
  Request common_;  // what sampling_params says
  bool default_limit_ = false;
  int64_t choices_ = 0;
  int64_t repeated_tokens_ = 0;
  int64_t listed_scores_ = 0;
  AnswerFormat format_;
  Job job_;
};

Job read_generate(const Json& body, const Engine& engine, const ServingOptions& options) {
  return GenerateReader(body, engine, options).read();
}

// Its job has a request for each label of each item.
class ScoreResponder final : public Responder {
 public:
  ScoreResponder(std::string model, size_t labels, bool softmax)
      : model_(std::move(model)), labels_(labels), softmax_(softmax) {}

  std::string whole(const std::vector<Event>& choices, const Usage& /*usage*/) override {
    Json scores = Json::array();
    int64_t tokens = 0;
    for (size_t first = 0; first < choices.size(); first += labels_) {
      scores.push_back(probabilities(std::span(choices).subspan(first, labels_)));
      tokens += choices[first].prompt_tokens;
    }
    return json_text({{"object", "scoring"},
                      {"model", model_},
                      {"scores", scores},
                      {"usage", {{"prompt_tokens", tokens}, {"total_tokens", tokens}}}});
  }

  // Its job is never streamed.
  std::string stream(const Event& /*event*/, const Usage& /*usage*/) override { return {}; }
  std::string end_stream(const Usage& /*usage*/) override { return {}; }
  std::string fail_stream(const Failure& /*failure*/) override { return {}; }

 private:
  std::vector<double> probabilities(std::span<const Event> labels) const {
    std::vector<double> values;
    for (const Event& label : labels) {
      if (label.logprobs.empty()) fail("the request was aborted");
      values.push_back(label.logprobs.front().logprob);
    }
    const double shift = softmax_ ? *std::max_element(values.begin(), values.end()) : 0;
    double sum = 0;
    for (double& value : values) {
      value = std::exp(value - shift);
      sum += value;
    }
    for (double& value : values) value /= softmax_ ? sum : 1;
    return values;
  }

  std::string model_;
  size_t labels_;
  bool softmax_;
};

std::vector<int32_t> joined_prompt(const Field& first, const Field& second, const Engine& engine) {
  for (const Field* part : {&first, &second}) {
    if (!*part) part->reject_as_not("a string or an array of token ids");
  }
  if (first.json().is_string())
    return tokenize_prompt(engine, *first.string() + *second.string(), "items", true);
  std::vector<int32_t> tokens = first.integers();
  for (const int32_t token : second.integers()) tokens.push_back(token);
  return tokens;
}

// Log-probabilities are taken before biases, so a label that is forced to be drawn reports the model's own.
// The labels of an item share its prompt through the prefix cache.
Job read_score(const Json& json, const Engine& engine, const ServingOptions& options) {
  constexpr float kForcingBias = 1e9F;
  const Field body(json);
  refuse_unsupported_fields(body);
  refuse_constraints(body);
  const std::vector<int32_t> labels = body["label_token_ids"].integers();
  if (labels.empty()) body["label_token_ids"].reject_as_not("an array of token ids");
  const std::vector<Field> items = prompt_list(body["items"]);
  if (std::ssize(items) * std::ssize(labels) > kMaxJobChoices) {
    reject("label_token_ids", "the number of items times label_token_ids must be at most {}", kMaxJobChoices);
  }
  const bool item_first = body["item_first"].boolean().value_or(false);

  Request request{.sampling = {.max_tokens = 1, .temperature = 0},
                  .logprobs = 0,
                  .cache_salt = read_cache_salt(body["cache_salt"], body["extra_key"]),
                  .priority = read_priority(body["priority"], options),
                  .adapter = read_adapter_choice(body["lora_path"], body["model"], engine, options)};
  Job job;
  int64_t tokens = 0;
  for (const Field& item : items) {
    request.prompt =
        item_first ? joined_prompt(item, body["query"], engine) : joined_prompt(body["query"], item, engine);
    tokens += std::ssize(request.prompt) * std::ssize(labels);
    if (tokens > kMaxRepeatedTokens) {
      reject("items", "query and items may come to {} tokens, counting every label", kMaxRepeatedTokens);
    }
    for (const int32_t label : labels) {
      request.sampling.logit_bias = {{label, kForcingBias}};
      validate_as_named(engine, request, {{"prompt", item.name()}, {"logit_bias", "label_token_ids"}});
      job.requests.push_back(request);
    }
  }
  job.responder =
      std::make_unique<ScoreResponder>(read_label(body["model"]).value_or(options.model_name), labels.size(),
                                       body["apply_softmax"].boolean().value_or(false));
  return job;
}

}  // namespace

const Protocol kGenerate = {.read = read_generate, .refuse = openai::error_response};
const Protocol kScore = {.read = read_score, .refuse = openai::error_response};

}  // namespace katydid::server::native
