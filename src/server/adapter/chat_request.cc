#include "server/adapter/chat_request.h"

#include <algorithm>

#include "base/error.h"

namespace katydid::server {
namespace {

void add_line(Json& member, const std::string& text) {
  if (member.is_null()) member = "";
  auto& lines = member.get_ref<std::string&>();
  if (!lines.empty() && !text.empty()) lines += '\n';
  lines += text;
}

}  // namespace

ChatRequest::ChatRequest(const Field& body) : body_(body.json()) {
  // These answers have room for one choice, and for nothing about its tokens.
  if (body["n"].integer().value_or(1) != 1) reject("n", "n must be 1 on this route");
  refuse_fields(body, {"logprobs", "return_token_ids", "input_ids"});
  if (body["top_logprobs"].integer().value_or(0) != 0) refuse_fields(body, {"top_logprobs"});
  body_["messages"] = Json::array();
  body_["tools"] = Json::array();
  body_["tool_choice"] = nullptr;
}

Json& ChatRequest::open_message(const std::string& role) {
  Json& all = messages();
  if (all.empty() || all.back()["role"] != role) all.push_back({{"role", role}, {"content", ""}});
  return all.back();
}

void ChatRequest::add_text(const std::string& role, const std::string& text) {
  add_line(open_message(role)["content"], text);
}

void ChatRequest::add_reasoning(const std::string& text) {
  if (!text.empty()) add_line(open_message("assistant")["reasoning_content"], text);
}

void ChatRequest::add_call(const std::string& id, const std::string& name, const std::string& arguments) {
  called_[id] = name;
  open_message("assistant")["tool_calls"].push_back(
      {{"id", id}, {"type", "function"}, {"function", {{"name", name}, {"arguments", arguments}}}});
}

void ChatRequest::add_result(const std::string& call_id, const std::string& text) {
  Json message = {{"role", "tool"}, {"tool_call_id", call_id}, {"content", text}};
  if (const auto found = called_.find(call_id); found != called_.end()) message["name"] = found->second;
  messages().push_back(std::move(message));
}

void ChatRequest::add_messages(const Json& earlier) {
  for (const Json& message : earlier) {
    if (message["role"] == "system") {
      add_text("system", message["content"]);
      continue;
    }
    for (const Json& call : message.value("tool_calls", Json::array())) {
      called_[call["id"]] = call["function"]["name"];
    }
    messages().push_back(message);
  }
}

void ChatRequest::add_tool(const Field& tool, std::string_view schema) {
  Json function = {{"name", required_string(tool["name"])}};
  if (const auto description = tool["description"].string()) function["description"] = *description;
  if (const Json* parameters = tool[schema].object()) function["parameters"] = *parameters;
  if (tool["strict"].boolean().value_or(false)) function["strict"] = true;
  body_["tools"].push_back({{"type", "function"}, {"function", std::move(function)}});
}

void ChatRequest::set_format(const Field& format) {
  if (!format) return;
  const std::string type = required_string(format["type"]);
  if (type != "text" && type != "json_object" && type != "json_schema") refuse_kind(format["type"]);
  if (type == "json_schema" && format["schema"].object() == nullptr)
    format["schema"].reject_as_not("an object");
  body_["response_format"] = format.json();
}

Job ChatRequest::read(const Engine& engine, const ServingOptions& options, Names names,
                      const openai::MakeResponder& make_responder) const {
  try {
    Job job = openai::read_chat_for(body_, engine, options, make_responder);
    std::shared_ptr<const Constraint>& constraint = job.requests.front().sampling.constraint;
    for (const auto& [ours, theirs] : names) {
      if (!constraint || constraint->name != ours) continue;
      constraint =
          std::make_shared<Constraint>(Constraint{constraint->kind, constraint->source, std::string(theirs)});
    }
    return job;
  } catch (const InvalidRequest& error) {
    for (const auto& [ours, theirs] : names) {
      if (error.field().substr(0, error.field().find_first_of(".[")) != ours) continue;
      std::string message = error.what();
      if (const size_t at = message.find(error.field()); at != std::string::npos) {
        message.replace(at, error.field().size(), theirs);
      }
      throw InvalidRequest(std::string(theirs), message);
    }
    throw;
  }
}

std::string required_string(const Field& field) {
  std::optional<std::string> text = field.string();
  if (!text) field.reject_as_not("a string");
  return std::move(*text);
}

std::string joined_text(const Field& content, std::initializer_list<std::string_view> types) {
  if (content && content.json().is_string()) return required_string(content);
  if (!content || !content.json().is_array()) content.reject_as_not("a string or an array");
  Json text = "";
  for (const Field& part : content.elements()) {
    const std::string type = required_string(part["type"]);
    if (std::find(types.begin(), types.end(), type) == types.end()) refuse_kind(part["type"]);
    add_line(text, required_string(part["text"]));
  }
  return text;
}

void refuse_fields(const Field& parent, std::initializer_list<std::string_view> names) {
  for (const std::string_view name : names) {
    if (const Field field = parent[name]; !field.is_blank()) {
      reject(field.name(), "{} is not supported", field.name());
    }
  }
}

void refuse_kind(const Field& kind) {
  constexpr size_t kLongestQuote = 64;
  reject(kind.name(), "{} \"{}\" is not supported", kind.name(),
         required_string(kind).substr(0, kLongestQuote));
}

}  // namespace katydid::server
