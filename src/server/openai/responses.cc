#include <algorithm>
#include <ctime>
#include <string_view>
#include <utility>

#include "base/format.h"
#include "base/json.h"
#include "katydid/adapters.h"
#include "server/openai/chat_choice.h"
#include "server/openai/openai.h"
#include "server/openai/responders.h"
#include "server/request_fields.h"

namespace katydid::server::openai {
namespace {

constexpr std::string_view kDone = "data: [DONE]\n\n";

std::string stream_event(const Json& data) { return "data: " + json_text(data) + "\n\n"; }

Json error_fields(const Failure& failure) {
  const char* type = failure.status == 404   ? "NotFoundError"
                     : failure.status == 503 ? "ServiceUnavailableError"
                     : failure.status >= 500 ? "InternalServerError"
                                             : "BadRequestError";
  return {{"message", failure.message},
          {"type", type},
          {"param", failure.field.empty() ? Json() : Json(failure.field)},
          {"code", failure.status}};
}

// SGLang's clients read the fields at the top, and OpenAI's and vLLM's under "error".
HttpResponse error_in_both_shapes(int status, const Json& fields) {
  Json body = {{"object", "error"}};
  body.update(fields);
  body["error"] = fields;
  return {.status = status, .body = json_text(body)};
}

Json card(const ServedModel& model) {
  return {{"id", model.name},
          {"object", "model"},
          {"created", model.created},
          {"owned_by", "katydid"},
          {"root", model.name},
          {"parent", nullptr},
          {"max_model_len", model.context_length}};
}

Json card(const ServedModel& model, const AdapterSource& adapter) {
  Json fields = card(model);
  fields.update({{"id", adapter.name}, {"root", adapter.path}, {"parent", model.name}});
  return fields;
}

// JSON has no infinity; this is OpenAI's stand-in for a token that cannot occur.
float finite(float logprob) { return logprob > -9999 ? logprob : -9999; }

int64_t count_characters(std::string_view text) {
  return std::count_if(text.begin(), text.end(), [](char byte) { return (byte & 0xC0) != 0x80; });
}

bool is_whole_characters(const std::string& bytes) {
  const Json text = bytes;
  return json_text(text) == text.dump(-1, ' ', false, Json::error_handler_t::ignore);
}

void add_finish(Json& choice, const Event& event) {
  Json& reason = choice["finish_reason"];
  if (event.finish_reason == FinishReason::kStop) reason = "stop";
  if (event.finish_reason == FinishReason::kLength) reason = "length";
  if (event.finish_reason == FinishReason::kAbort) reason = "abort";
  Json& matched = choice["matched_stop"];
  if (const auto* token = std::get_if<int32_t>(&event.matched_stop)) matched = *token;
  if (const auto* text = std::get_if<std::string>(&event.matched_stop)) matched = *text;
}

// The envelope that chat and completions share.
class CommonResponder : public Responder {
 public:
  struct Names {
    const char* id_prefix;
    const char* whole;
    const char* chunk;
  };

  CommonResponder(AnswerFormat format, const Engine& engine, Names names)
      : format_(std::move(format)), engine_(engine), names_(names) {
    if (format_.id.empty()) format_.id = formatted("{}-{}", names.id_prefix, random_name());
  }

  std::string request_name(size_t /*index*/) const final { return format_.id; }

  std::string whole(const std::vector<Event>& choices, const Usage& usage) final {
    // A choice at a time, since log-probabilities take several times more memory as a tree than as text.
    std::string answer = json_text(envelope(names_.whole));
    answer.erase(answer.rfind("]}"));
    for (const Event& event : choices) {
      if (&event != choices.data()) answer += ',';
      answer += json_text(whole_choice(event));
    }
    answer += formatted(R"(],"usage":{}}})", json_text(usage_json(usage)));
    return answer;
  }

  std::string end_stream(const Usage& usage) final {
    if (!format_.include_usage) return std::string(kDone);
    Json data = envelope(names_.chunk);
    data["usage"] = usage_json(usage);
    return stream_event(data).append(kDone);
  }

  std::string fail_stream(const Failure& failure) final {
    return stream_event({{"error", error_fields(failure)}}).append(kDone);
  }

 protected:
  virtual Json whole_choice(const Event& event) = 0;

  virtual Json usage_json(const Usage& usage) const {
    return {{"prompt_tokens", usage.prompt_tokens},
            {"completion_tokens", usage.completion_tokens},
            {"total_tokens", usage.prompt_tokens + usage.completion_tokens},
            {"prompt_tokens_details", {{"cached_tokens", usage.cached_tokens}}}};
  }

  std::string chunk(Json choice, const Usage& usage) const {
    Json data = envelope(names_.chunk);
    data["choices"].push_back(std::move(choice));
    data["usage"] = format_.continuous_usage ? usage_json(usage) : Json();
    return stream_event(data);
  }

  // True the first time that it is asked about a choice.
  bool opens_choice(const Event& event) {
    if (std::ssize(opened_) <= event.choice) opened_.resize(event.choice + 1);
    const bool opens = !opened_[event.choice];
    opened_[event.choice] = true;
    return opens;
  }

  void add_token_ids(Json& choice, const Event& event, bool with_prompt) const {
    if (!format_.return_token_ids) return;
    if (with_prompt) choice["prompt_token_ids"] = prompt_of(event).tokens;
    choice["token_ids"] = event.tokens;
  }

  const AnswerFormat::Prompt& prompt_of(const Event& event) const {
    return format_.prompts[event.choice / format_.choices_per_prompt];
  }

  std::string token_bytes(int32_t token) const {
    return engine_.info().has_tokenizer ? engine_.token_bytes(token) : "";
  }

  // A piece of a character is spelled out in bytes, which keeps distinct tokens distinct.
  std::string token_name(int32_t token) const {
    if (format_.tokens_as_ids) return formatted("token_id:{}", token);
    std::string bytes = token_bytes(token);
    if (is_whole_characters(bytes)) return bytes;
    std::string name = "bytes:";
    for (const unsigned char byte : bytes) name += formatted("\\x{:02x}", byte);
    return name;
  }

  // Whether the token is left out of the text.
  bool is_skipped(int32_t token) const {
    return format_.skip_special_tokens && engine_.info().has_tokenizer &&
           engine_.detokenize({&token, 1}, true) != engine_.detokenize({&token, 1}, false);
  }

  const AnswerFormat& format() const { return format_; }

 private:
  Json envelope(const char* object) const {
    Json data;
    data["id"] = format_.id;
    data["object"] = object;
    data["created"] = created_;
    data["model"] = format_.model;
    data["choices"] = Json::array();
    return data;
  }

  AnswerFormat format_;
  const Engine& engine_;
  const Names names_;
  const int64_t created_ = std::time(nullptr);
  std::vector<bool> opened_;
};

class ChatResponder final : public CommonResponder {
 public:
  ChatResponder(AnswerFormat format, const Engine& engine)
      : CommonResponder(std::move(format), engine, {"chatcmpl", "chat.completion", "chat.completion.chunk"}) {
    for (int32_t index = 0; index < this->format().choices_per_prompt; ++index)
      choices_.emplace_back(this->format(), engine);
  }

  std::string stream(const Event& event, const Usage& usage) override {
    std::string events;
    if (opens_choice(event)) {
      Json opening = open_choice(event, "delta", {{"role", "assistant"}, {"content", ""}});
      add_token_ids(opening, {.choice = event.choice}, true);
      events += chunk(std::move(opening), usage);
    }
    Json deltas = choices_.at(event.choice).deltas(event);
    if (deltas.empty() && !event.tokens.empty() && (format().logprobs || format().return_token_ids)) {
      deltas.push_back({{"content", ""}});
    }
    for (size_t index = 0; index < deltas.size(); ++index) {
      Json content = open_choice(event, "delta", std::move(deltas[index]));
      if (index + 1 == deltas.size()) {
        content["logprobs"] = logprobs(event);
        add_token_ids(content, event, false);
      }
      events += chunk(std::move(content), usage);
    }
    if (event.finish_reason != FinishReason::kNone) {
      Json closing = open_choice(event, "delta", Json::object());
      add_chat_finish(closing, event);
      events += chunk(std::move(closing), usage);
    }
    return events;
  }

 private:
  static Json open_choice(const Event& event, const char* key, Json content) {
    Json choice;
    choice["index"] = event.choice;
    choice[key] = std::move(content);
    choice["logprobs"] = nullptr;
    choice["finish_reason"] = nullptr;
    return choice;
  }

  Json whole_choice(const Event& event) override {
    Json choice = open_choice(event, "message", choices_.at(event.choice).message(event));
    choice["logprobs"] = logprobs(event);
    add_chat_finish(choice, event);
    add_token_ids(choice, event, true);
    return choice;
  }

  // A call that was cut short is not one to run, so such a reply keeps its own reason.
  void add_chat_finish(Json& choice, const Event& event) const {
    add_finish(choice, event);
    if (event.finish_reason != FinishReason::kStop || !choices_.at(event.choice).has_calls()) return;
    choice["finish_reason"] = "tool_calls";
    choice["matched_stop"] = nullptr;
  }

  // SGLang's name for the count, and OpenAI's.
  Json usage_json(const Usage& usage) const override {
    int64_t reasoning_tokens = 0;
    for (const ChatChoice& choice : choices_) reasoning_tokens += choice.reasoning_tokens();
    Json result = CommonResponder::usage_json(usage);
    result["reasoning_tokens"] = reasoning_tokens;
    result["completion_tokens_details"] = {{"reasoning_tokens", reasoning_tokens}};
    return result;
  }

  Json logprobs(const Event& event) const {
    if (!format().logprobs) return nullptr;
    Json result = {{"content", Json::array()}};
    for (const PositionLogprobs& position : event.logprobs) {
      Json entry = scored_token(position.token, position.logprob);
      Json& top = entry["top_logprobs"] = Json::array();
      for (const TokenLogprob& other : position.top) top.push_back(scored_token(other.token, other.logprob));
      result["content"].push_back(std::move(entry));
    }
    return result;
  }

  Json scored_token(int32_t token, float logprob) const {
    Json entry;
    entry["token"] = token_name(token);
    entry["logprob"] = finite(logprob);
    Json& bytes = entry["bytes"] = Json::array();
    for (const unsigned char byte : token_bytes(token)) bytes.push_back(int32_t{byte});
    return entry;
  }

  std::vector<ChatChoice> choices_;
};

class CompletionResponder final : public CommonResponder {
 public:
  CompletionResponder(AnswerFormat format, const Engine& engine)
      : CommonResponder(std::move(format), engine, {"cmpl", "text_completion", "text_completion"}) {}

  // Sent even when there is no text, since load generators time tokens by chunks.
  std::string stream(const Event& event, const Usage& usage) override {
    return chunk(whole_choice(event), usage);
  }

 private:
  struct Columns {
    Json tokens = Json::array();
    Json token_logprobs = Json::array();
    Json top_logprobs = Json::array();
    Json text_offset = Json::array();
  };

  Json whole_choice(const Event& event) override {
    const bool opens = opens_choice(event);
    const bool echoes = opens && format().echo;
    Json choice;
    choice["index"] = event.choice;
    choice["text"] = echoes ? prompt_of(event).text + event.text : event.text;
    choice["logprobs"] = format().logprobs ? logprobs(event, echoes) : Json();
    add_finish(choice, event);
    add_token_ids(choice, event, opens);
    return choice;
  }

  Json logprobs(const Event& event, bool echoes) {
    if (std::ssize(offsets_) <= event.choice) offsets_.resize(event.choice + 1);
    int64_t& offset = offsets_[event.choice];
    Columns columns;
    if (echoes) {
      add_prompt(columns, event);
      offset = count_characters(prompt_of(event).text);
    }
    for (const PositionLogprobs& position : event.logprobs) {
      add_position(columns, position.token, &position, offset);
      if (!is_skipped(position.token)) offset += count_characters(token_bytes(position.token));
    }
    Json result;
    result["tokens"] = std::move(columns.tokens);
    result["token_logprobs"] = std::move(columns.token_logprobs);
    result["top_logprobs"] = std::move(columns.top_logprobs);
    result["text_offset"] = std::move(columns.text_offset);
    return result;
  }

  // Offsets follow the text that is echoed, which lacks what the tokenizer added: BOS, or a first space.
  void add_prompt(Columns& columns, const Event& event) const {
    const AnswerFormat::Prompt& prompt = prompt_of(event);
    std::string_view rest = prompt.text;
    int64_t offset = 0;
    for (size_t index = 0; index < prompt.tokens.size(); ++index) {
      const int32_t token = prompt.tokens[index];
      const bool scored = index > 0 && index <= event.prompt_logprobs.size();
      add_position(columns, token, scored ? &event.prompt_logprobs[index - 1] : nullptr, offset);
      const std::string bytes = token_bytes(token);
      size_t length = bytes.size();
      if (!rest.starts_with(bytes))
        length = is_skipped(token) ? 0 : length - (bytes.starts_with(' ') ? 1 : 0);
      offset += count_characters(rest.substr(0, length));
      rest.remove_prefix(std::min(length, rest.size()));
    }
  }

  // A prompt's first token has no `scores`, and nor have those that an abort left unread.
  void add_position(Columns& columns, int32_t token, const PositionLogprobs* scores, int64_t offset) const {
    Json top;
    if (scores != nullptr) {
      top = Json::object();
      for (const TokenLogprob& other : scores->top) {
        // Of two tokens that read the same, the likelier keeps the name.
        Json& value = top[token_name(other.token)];
        if (value.is_null()) value = finite(other.logprob);
      }
    }
    columns.tokens.push_back(token_name(token));
    columns.token_logprobs.push_back(scores != nullptr ? Json(finite(scores->logprob)) : Json());
    columns.top_logprobs.push_back(std::move(top));
    columns.text_offset.push_back(offset);
  }

  std::vector<int64_t> offsets_;  // of each choice's next token, in characters
};

}  // namespace

std::unique_ptr<Responder> chat_responder(AnswerFormat format, const Engine& engine) {
  return std::make_unique<ChatResponder>(std::move(format), engine);
}

std::unique_ptr<Responder> completion_responder(AnswerFormat format, const Engine& engine) {
  return std::make_unique<CompletionResponder>(std::move(format), engine);
}

HttpResponse model_list(const ServedModel& model) {
  Json cards = Json::array({card(model)});
  for (const auto& adapter : model.adapters) cards.push_back(card(model, adapter->source()));
  return {.body = json_text({{"object", "list"}, {"data", std::move(cards)}})};
}

HttpResponse model_card(const ServedModel& model, const std::string& wanted) {
  if (wanted == model.name) return {.body = json_text(card(model))};
  for (const auto& adapter : model.adapters) {
    if (wanted == adapter->source().name) return {.body = json_text(card(model, adapter->source()))};
  }
  Json fields =
      error_fields({404, formatted("the model {} is not served here; {} is", wanted, model.name), "model"});
  fields["type"] = "invalid_request_error";
  fields["code"] = "model_not_found";
  return error_in_both_shapes(404, fields);
}

HttpResponse error_response(const Failure& failure) {
  return error_in_both_shapes(failure.status, error_fields(failure));
}

}  // namespace katydid::server::openai
