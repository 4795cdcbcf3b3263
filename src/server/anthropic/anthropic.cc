#include "server/anthropic/anthropic.h"

#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "server/adapter/block_responder.h"
#include "server/adapter/chat_request.h"
#include "server/openai/openai.h"
#include "server/request_fields.h"

namespace katydid::server::anthropic {
namespace {

// No context length bounds a prompt that is only counted.
constexpr size_t kMaxCountedBytes = size_t{8} << 20;

Json error_object(const Failure& failure) {
  const auto type = [&] {
    switch (failure.status) {
      case 401:
        return "authentication_error";
      case 403:
        return "permission_error";
      case 404:
        return "not_found_error";
      case 413:
        return "request_too_large";
      case 503:
        return "overloaded_error";
      default:
        return failure.status >= 500 ? "api_error" : "invalid_request_error";
    }
  };
  return {{"type", "error"}, {"error", {{"type", type()}, {"message", failure.message}}}};
}

Json usage_json(const Usage& usage) {
  return {{"input_tokens", usage.prompt_tokens - usage.cached_tokens},
          {"cache_creation_input_tokens", 0},
          {"cache_read_input_tokens", usage.cached_tokens},
          {"output_tokens", usage.completion_tokens}};
}

// The API has room only for an object, and an empty one would pass for a sound call.
Json call_input(const std::string& arguments) {
  Json unsound = {{"invalid_json", arguments}};
  try {
    Json input = parse_json(arguments, "the arguments");
    return input.is_object() ? input : unsound;
  } catch (const Error&) {
    return unsound;
  }
}

class MessageResponder final : public BlockResponder {
 public:
  MessageResponder(openai::AnswerFormat answer_format, const Engine& engine)
      : BlockResponder(std::move(answer_format), engine, "toolu_"),
        id_(format().id.empty() ? "msg_" + random_name() : format().id) {}

  std::string request_name(size_t /*index*/) const override { return id_; }

 private:
  std::string whole_answer(const Usage& usage) override {
    Json answer = empty_message(usage);
    for (const Block& block : blocks()) answer["content"].push_back(block_json(block));
    answer.update(stop());
    return json_text(answer);
  }

  void begin(const Usage& usage) override { emit("message_start", {{"message", empty_message(usage)}}); }

  void open_block() override {
    emit("content_block_start", {{"index", index()}, {"content_block", block_json(blocks().back())}});
  }

  void extend_block(const std::string& text) override {
    switch (blocks().back().kind) {
      case Kind::kReasoning:
        return emit_delta("thinking_delta", "thinking", text);
      case Kind::kContent:
        return emit_delta("text_delta", "text", text);
      default:
        return emit_delta("input_json_delta", "partial_json", text);
    }
  }

  void close_block() override {
    if (blocks().back().kind == Kind::kReasoning)
      emit_delta("signature_delta", "signature", blocks().back().id);
    emit("content_block_stop", {{"index", index()}});
  }

  void end(const Usage& usage) override {
    emit("message_delta", {{"delta", stop()}, {"usage", usage_json(usage)}});
    emit("message_stop", Json::object());
  }

  void end_in_failure(const Failure& failure) override { emit("error", error_object(failure)); }

  size_t index() const { return blocks().size() - 1; }

  void emit_delta(const char* type, const char* key, const std::string& text) {
    emit("content_block_delta", {{"index", index()}, {"delta", {{"type", type}, {key, text}}}});
  }

  // Nothing checks a signature, but some clients drop thinking that has none.
  static Json block_json(const Block& block) {
    if (block.kind == Kind::kContent) return {{"type", "text"}, {"text", block.text}};
    if (block.kind == Kind::kReasoning) {
      return {
          {"type", "thinking"}, {"thinking", block.text}, {"signature", block.text.empty() ? "" : block.id}};
    }
    return {{"type", "tool_use"},
            {"id", block.id},
            {"name", block.name},
            {"input", block.text.empty() ? Json::object() : call_input(block.text)}};
  }

  Json empty_message(const Usage& usage) const {
    return {{"id", id_},
            {"type", "message"},
            {"role", "assistant"},
            {"model", format().model},
            {"content", Json::array()},
            {"stop_reason", nullptr},
            {"stop_sequence", nullptr},
            {"usage", usage_json(usage)}};
  }

  Json stop() const {
    const auto* sequence = std::get_if<std::string>(&ending().matched_stop);
    const char* reason = choice().has_calls() ? "tool_use" : "end_turn";
    if (sequence != nullptr) reason = "stop_sequence";
    if (ending().finish_reason == FinishReason::kLength) reason = "max_tokens";
    return {{"stop_reason", reason}, {"stop_sequence", sequence != nullptr ? Json(*sequence) : Json()}};
  }

  const std::string id_;
};

void add_system(ChatRequest& chat, const Field& system) {
  const auto add = [&](std::string_view text) {
    // One client opens with a line that differs in every request, which would defeat the prefix cache.
    if (text.starts_with("x-anthropic-billing-header:")) {
      const size_t end = text.find('\n');
      text.remove_prefix(end == std::string_view::npos ? text.size() : end + 1);
    }
    if (!text.empty()) chat.add_text("system", std::string(text));
  };
  if (!system) return;
  if (!system.json().is_array()) return add(joined_text(system, {}));
  for (const Field& block : system.elements()) {
    if (required_string(block["type"]) != "text") refuse_kind(block["type"]);
    add(required_string(block["text"]));
  }
}

void add_block(ChatRequest& chat, const std::string& role, const Field& block) {
  const std::string type = required_string(block["type"]);
  const auto require_role = [&](std::string_view wanted) {
    if (role == wanted) return;
    reject(block.name(), "{} is a {} block, which needs the role {}", block.name(), type, wanted);
  };
  if (type == "text") {
    chat.add_text(role, required_string(block["text"]));
  } else if (type == "thinking") {
    require_role("assistant");
    chat.add_reasoning(required_string(block["thinking"]));
  } else if (type == "tool_use") {
    require_role("assistant");
    const Json* input = block["input"].object();
    chat.add_call(required_string(block["id"]), required_string(block["name"]),
                  input != nullptr ? json_text(*input) : "{}");
  } else if (type == "tool_result") {
    require_role("user");
    // Templates have no other place for the flag.
    std::string text = block["is_error"].boolean().value_or(false) ? "Error: " : "";
    if (block["content"]) text += joined_text(block["content"], {"text"});
    chat.add_result(required_string(block["tool_use_id"]), text);
  } else if (type != "redacted_thinking") {  // which only the model that wrote it can read
    refuse_kind(block["type"]);
  }
}

void add_messages(ChatRequest& chat, const Field& messages) {
  if (messages.array() == nullptr || messages.is_blank()) messages.reject_as_not("an array of messages");
  for (const Field& message : messages.elements()) {
    const std::string role = required_string(message["role"]);
    if (role != "user" && role != "assistant" && role != "system") {
      message["role"].reject_as_not("user, assistant or system");
    }
    if (const Field content = message["content"]; content && content.json().is_array()) {
      for (const Field& block : content.elements()) add_block(chat, role, block);
    } else {
      chat.add_text(role, joined_text(content, {}));
    }
  }
  // A last message from the assistant is the start of the reply.
  Json& all = chat.messages();
  if (all.empty() || all.back()["role"] != "assistant" || all.back().contains("tool_calls")) return;
  if (all.back()["content"].get_ref<const std::string&>().empty()) {
    all.erase(all.size() - 1);
  } else {
    chat["continue_final_message"] = true;
  }
}

void add_tools(ChatRequest& chat, const Field& body) {
  for (const Field& tool : body["tools"].elements()) {
    if (tool["type"].string().value_or("custom") != "custom") refuse_kind(tool["type"]);
    chat.add_tool(tool, "input_schema");
  }
  const Field choice = body["tool_choice"];
  if (!choice) return;
  const std::string type = required_string(choice["type"]);
  if (type == "tool") {
    chat["tool_choice"] = {{"type", "function"}, {"function", {{"name", required_string(choice["name"])}}}};
  } else if (type == "auto" || type == "none" || type == "any") {
    chat["tool_choice"] = type == "any" ? "required" : type;
  } else {
    refuse_kind(choice["type"]);
  }
  if (choice["disable_parallel_tool_use"].boolean().value_or(false)) chat["parallel_tool_calls"] = false;
}

void set_thinking(ChatRequest& chat, const Field& body) {
  if (const auto effort = body["output_config"]["effort"].string()) chat["reasoning_effort"] = *effort;
  if (!body["thinking"]) return;
  const Field kind = body["thinking"]["type"];
  const std::string type = required_string(kind);
  if (type != "enabled" && type != "adaptive" && type != "disabled") refuse_kind(kind);
  Json variables = {{"thinking", type != "disabled"}, {"enable_thinking", type != "disabled"}};
  if (const Json* own = body["chat_template_kwargs"].object()) variables.update(*own);
  chat["chat_template_kwargs"] = std::move(variables);
}

Field output_format(const Field& body) {
  return body["output_format"] ? body["output_format"] : body["output_config"]["format"];
}

ChatRequest restate(const Field& body) {
  refuse_fields(body, {"mcp_servers", "container"});
  for (const Field& edit : body["context_management"]["edits"].elements()) {
    // How much earlier thinking the model sees is its template's decision.
    if (!required_string(edit["type"]).starts_with("clear_thinking")) refuse_kind(edit["type"]);
  }
  ChatRequest chat(body);
  add_system(chat, body["system"]);
  add_messages(chat, body["messages"]);
  add_tools(chat, body);
  set_thinking(chat, body);
  chat.set_format(output_format(body));
  if (body["stop_sequences"]) chat["stop"] = body["stop_sequences"].strings();
  return chat;
}

Job read_message(const Json& json, const Engine& engine, const ServingOptions& options) {
  const Field body(json);
  if (!body["max_tokens"]) reject("max_tokens", "max_tokens is required");
  return restate(body).read(engine, options,
                            {{"stop", "stop_sequences"},
                             {"reasoning_effort", "output_config.effort"},
                             {"response_format", output_format(body).name()}},
                            [&](openai::AnswerFormat format, const Engine&) {
                              return std::make_unique<MessageResponder>(std::move(format), engine);
                            });
}

// A prompt too long for the context is counted too, since that is how clients learn to shorten it.
Job count_tokens(const Json& json, const Engine& engine, const ServingOptions& options) {
  const std::string prompt = openai::chat_prompt(restate(Field(json)).body(), engine, options);
  if (prompt.size() > kMaxCountedBytes) {
    reject("messages", "messages come to {} of text, but at most {} can be counted",
           formatted_bytes(prompt.size()), formatted_bytes(kMaxCountedBytes));
  }
  const size_t count = engine.tokenize(prompt, /*add_special_tokens=*/false).size();
  return {.answer = HttpResponse{.body = json_text({{"input_tokens", count}})}};
}

}  // namespace

HttpResponse error_response(const Failure& failure) {
  return {.status = failure.status, .body = json_text(error_object(failure))};
}

const Protocol kMessages = {.read = read_message, .refuse = error_response};
const Protocol kCountTokens = {.read = count_tokens, .refuse = error_response};

}  // namespace katydid::server::anthropic
