#include "server/responses/responses.h"

#include <algorithm>
#include <ctime>
#include <random>
#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "server/adapter/block_responder.h"
#include "server/adapter/chat_request.h"
#include "server/openai/openai.h"

namespace katydid::server::responses {
namespace {

constexpr size_t kMaxSettingBytes = size_t{64} << 10;
constexpr size_t kMaxPromptSettingBytes = size_t{4} << 20;

// An id is all it takes to read a stored response, so earlier ones must give no clue to it.
std::string unguessable_id() {
  thread_local std::random_device device;
  return formatted("resp_{:08x}{:08x}{:08x}{:08x}", device(), device(), device(), device());
}

std::string not_stored(const std::string& id) {
  constexpr size_t kLongestQuote = 64;
  return formatted("there is no response {}: it was never stored, or has been deleted or forgotten",
                   id.substr(0, kLongestQuote));
}

void add_message(ChatRequest& chat, const Field& item) {
  const std::string role = required_string(item["role"]);
  if (role != "user" && role != "assistant" && role != "system" && role != "developer") {
    item["role"].reject_as_not("user, assistant, system or developer");
  }
  chat.add_text(role == "developer" ? "system" : role,
                joined_text(item["content"], {"input_text", "output_text", "text"}));
}

void add_items(ChatRequest& chat, const Field& items) {
  for (const Field& item : items.elements()) {
    const std::string type = item["type"].string().value_or("message");
    if (type == "message") {
      add_message(chat, item);
    } else if (type == "function_call") {
      chat.add_call(required_string(item["call_id"]), required_string(item["name"]),
                    required_string(item["arguments"]));
    } else if (type == "function_call_output") {
      chat.add_result(required_string(item["call_id"]), joined_text(item["output"], {"input_text"}));
    } else if (type == "reasoning") {
      const Field text = item[item["content"].is_blank() ? "summary" : "content"];
      if (text) chat.add_reasoning(joined_text(text, {"reasoning_text", "summary_text"}));
    } else {
      refuse_kind(item["type"]);
    }
  }
}

// What a finished response is kept with.
struct Keeping {
  std::shared_ptr<Store> store;  // null when it is not to be kept
  std::string messages;          // those that it replies to, as a JSON array
};

class ResponseResponder final : public BlockResponder {
 public:
  // `settings` are the members of the response that repeat the request.
  ResponseResponder(openai::AnswerFormat answer_format, const Engine& engine, const Json& settings,
                    Keeping keeping)
      : BlockResponder(std::move(answer_format), engine, "call_"), keeping_(std::move(keeping)) {
    response_ = {
        {"id", unguessable_id()},        {"object", "response"},    {"created_at", std::time(nullptr)},
        {"model", format().model},       {"status", "in_progress"}, {"error", nullptr},
        {"incomplete_details", nullptr}, {"output", Json::array()}, {"usage", nullptr}};
    response_.update(settings);
  }

  std::string request_name(size_t /*index*/) const override { return response_["id"]; }

 private:
  std::string whole_answer(const Usage& usage) override {
    finish(usage);
    return json_text(response_);
  }

  void begin(const Usage& /*usage*/) override {
    emit_numbered("created", {{"response", response_}});
    emit_numbered("in_progress", {{"response", response_}});
  }

  void open_block() override {
    const Block& block = blocks().back();
    emit_item("output_item.added", "in_progress");
    if (block.kind != Kind::kCall) emit_within("content_part.added", {{"part", part(block)}});
  }

  void extend_block(const std::string& text) override { emit_text("delta", "delta", text); }

  void close_block() override {
    const Block& block = blocks().back();
    emit_text("done", block.kind == Kind::kCall ? "arguments" : "text", block.text);
    if (block.kind != Kind::kCall) emit_within("content_part.done", {{"part", part(block)}});
    emit_item("output_item.done", status());
  }

  void end(const Usage& usage) override {
    finish(usage);
    emit_numbered(status(), {{"response", response_}});
  }

  void end_in_failure(const Failure& failure) override {
    response_["status"] = "failed";
    response_["error"] = {{"code", "server_error"}, {"message", failure.message}};
    emit_numbered("failed", {{"response", response_}});
  }

  void emit_numbered(std::string_view type, Json members) {
    members["sequence_number"] = sequence_number_++;
    emit(formatted("response.{}", type), members);
  }

  void emit_item(const char* type, const char* item_status) {
    emit_numbered(type,
                  {{"output_index", blocks().size() - 1}, {"item", item(blocks().back(), item_status)}});
  }

  void emit_within(std::string_view type, Json members) {
    members["item_id"] = item_id(blocks().back());
    members["output_index"] = blocks().size() - 1;
    if (blocks().back().kind != Kind::kCall) members["content_index"] = 0;
    emit_numbered(type, std::move(members));
  }

  void emit_text(const char* stage, const char* key, const std::string& text) {
    const Block& block = blocks().back();
    Json members = {{key, text}};
    if (block.kind == Kind::kContent) members["logprobs"] = Json::array();
    emit_within(formatted("{}.{}", names(block).text, stage), std::move(members));
  }

  struct Names {
    const char* item;
    const char* id_prefix;
    const char* text;
  };

  static Names names(const Block& block) {
    if (block.kind == Kind::kReasoning) return {"reasoning", "rs_", "reasoning_text"};
    if (block.kind == Kind::kContent) return {"message", "msg_", "output_text"};
    return {"function_call", "fc_", "function_call_arguments"};
  }

  static std::string item_id(const Block& block) { return names(block).id_prefix + block.id; }

  static Json part(const Block& block) {
    Json result = {{"type", names(block).text}, {"text", block.text}};
    if (block.kind == Kind::kContent) result["annotations"] = Json::array();
    return result;
  }

  static Json item(const Block& block, const char* item_status) {
    Json result = {{"id", item_id(block)}, {"type", names(block).item}, {"status", item_status}};
    if (block.kind == Kind::kCall) {
      result.update({{"call_id", block.id}, {"name", block.name}, {"arguments", block.text}});
      return result;
    }
    if (block.kind == Kind::kContent) result["role"] = "assistant";
    if (block.kind == Kind::kReasoning) result["summary"] = Json::array();
    result["content"] = block.text.empty() ? Json::array() : Json::array({part(block)});
    return result;
  }

  // Of the response, and so of its last item.
  const char* status() const {
    return ending().finish_reason == FinishReason::kLength ? "incomplete" : "completed";
  }

  void finish(const Usage& usage) {
    for (const Block& block : blocks()) {
      response_["output"].push_back(item(block, &block == &blocks().back() ? status() : "completed"));
    }
    response_["status"] = status();
    if (ending().finish_reason == FinishReason::kLength) {
      response_["incomplete_details"] = {{"reason", "max_output_tokens"}};
    }
    response_["usage"] = {
        {"input_tokens", usage.prompt_tokens},
        {"input_tokens_details", {{"cached_tokens", usage.cached_tokens}, {"cache_write_tokens", 0}}},
        {"output_tokens", usage.completion_tokens},
        {"output_tokens_details", {{"reasoning_tokens", choice().reasoning_tokens()}}},
        {"total_tokens", usage.prompt_tokens + usage.completion_tokens}};
    if (!keeping_.store) return;
    keeping_.store->add(
        {.id = response_["id"], .response = json_text(response_), .messages = std::move(keeping_.messages)});
  }

  Keeping keeping_;
  Json response_;
  int64_t sequence_number_ = 0;
};

void refuse_unsupported(const Field& body) {
  refuse_fields(body, {"background", "conversation", "prompt", "context_management", "moderation"});
  if (body["truncation"].string().value_or("disabled") != "disabled") refuse_kind(body["truncation"]);
  for (const Field& extra : body["include"].elements()) {
    if (extra.string() == "message.output_text.logprobs") refuse_kind(extra);
  }
}

// Returns the conversation without the instructions, which hold for one response only.
std::string add_conversation(ChatRequest& chat, const Field& body, Store& store) {
  if (const std::optional<std::string> id = body["previous_response_id"].string()) {
    const auto previous = store.find(*id);
    if (!previous) reject("previous_response_id", "previous_response_id: {}", not_stored(*id));
    chat.add_messages(parse_json(previous->messages, "a stored conversation"));
    const Json response = parse_json(previous->response, "a stored response");
    add_items(chat, Field(response)["output"]);
  }
  const Field input = body["input"];
  if (input && input.json().is_array()) {
    add_items(chat, input);
  } else {
    chat.add_text("user", joined_text(input, {}));
  }
  std::string conversation = json_text(chat.messages());
  if (const std::string instructions = body["instructions"].string().value_or(""); !instructions.empty()) {
    const Json rest = std::exchange(chat.messages(), Json::array());
    chat.add_text("system", instructions);
    chat.add_messages(rest);
  }
  return conversation;
}

// Chat nests what stands side by side here.
Json chat_tool_choice(const Field& choice) {
  if (!choice.json().is_object()) return choice.json();
  const auto function = [](const Field& tool) -> Json {
    if (required_string(tool["type"]) != "function") refuse_kind(tool["type"]);
    return {{"type", "function"}, {"function", {{"name", required_string(tool["name"])}}}};
  };
  if (choice["type"].string() != "allowed_tools") return function(choice);
  Json tools = Json::array();
  for (const Field& tool : choice["tools"].elements()) tools.push_back(function(tool));
  return {{"type", "allowed_tools"},
          {"allowed_tools", {{"mode", required_string(choice["mode"])}, {"tools", tools}}}};
}

Json repeated_settings(const Field& body) {
  Json settings = {{"instructions", nullptr},
                   {"previous_response_id", nullptr},
                   {"max_output_tokens", nullptr},
                   {"temperature", nullptr},
                   {"top_p", nullptr},
                   {"reasoning", nullptr},
                   {"text", {{"format", {{"type", "text"}}}}},
                   {"tools", Json::array()},
                   {"tool_choice", "auto"},
                   {"parallel_tool_calls", true},
                   {"truncation", "disabled"},
                   {"background", false},
                   {"store", true},
                   {"metadata", Json::object()},
                   {"user", nullptr}};
  for (auto& [name, value] : settings.get_ref<Json::object_t&>()) {
    const Field given = body[name];
    if (!given) continue;
    // A stream repeats these three times, on the thread that writes every other reply too.
    const size_t limit = name == "instructions" || name == "tools" || name == "text" ? kMaxPromptSettingBytes
                                                                                     : kMaxSettingBytes;
    if (json_text(given.json()).size() > limit) {
      reject(name, "{} must be at most {}", name, formatted_bytes(limit));
    }
    value = given.json();
  }
  return settings;
}

Job read_response(const Json& json, const Engine& engine, const ServingOptions& options) {
  const Field body(json);
  refuse_unsupported(body);
  ChatRequest chat(body);
  Keeping keeping = {.messages = add_conversation(chat, body, *options.response_store)};
  if (body["store"].boolean().value_or(true)) keeping.store = options.response_store;
  for (const Field& tool : body["tools"].elements()) {
    if (required_string(tool["type"]) != "function") refuse_kind(tool["type"]);
    chat.add_tool(tool, "parameters");
  }
  if (const Field choice = body["tool_choice"]) chat["tool_choice"] = chat_tool_choice(choice);
  chat.set_format(body["text"]["format"]);
  if (const auto limit = body["max_output_tokens"].integer()) chat["max_tokens"] = *limit;
  return chat.read(
      engine, options,
      {{"messages", "input"}, {"max_tokens", "max_output_tokens"}, {"response_format", "text.format"}},
      [&](openai::AnswerFormat format, const Engine&) {
        return std::make_unique<ResponseResponder>(std::move(format), engine, repeated_settings(body),
                                                   std::move(keeping));
      });
}

}  // namespace

const Protocol kResponses = {.read = read_response, .refuse = openai::error_response};

HttpResponse stored_response(Store& store, const HttpRequest& request) {
  const std::string below = request.path.substr(kStoredPrefix.size());
  const std::string id = below.substr(0, below.find('/'));
  const std::string action = below.substr(std::min(below.size(), id.size() + 1));
  if (action == "cancel") {
    return openai::error_response(
        {400, "only a background response can be cancelled, and background is not supported"});
  }
  if (!action.empty() || request.method == "POST") {
    return openai::error_response({404, formatted("there is no route {} {}", request.method, request.path)});
  }
  if (request.query.find("stream=true") != std::string::npos) {
    return openai::error_response({400, "stream is not supported for a stored response", "stream"});
  }
  if (request.method == "DELETE") {
    if (store.remove(id)) return {.body = json_text({{"id", id}, {"object", "response"}, {"deleted", true}})};
  } else if (const auto stored = store.find(id)) {
    return {.body = stored->response};
  }
  return openai::error_response({404, not_stored(id)});
}

}  // namespace katydid::server::responses
