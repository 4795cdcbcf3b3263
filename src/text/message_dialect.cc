#include "text/message_dialect.h"

#include <algorithm>

#include "base/error.h"
#include "base/json.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"

namespace katydid {
namespace {

using jinja::Dict;
using jinja::Kind;
using jinja::List;
using jinja::Value;

constexpr std::array<std::string_view, 5> kRoleNames = {"user", "system", "developer", "assistant", "tool"};

// A template that prints a list whole, as Python or as JSON, escapes the line break and so loses these.
constexpr std::string_view kFirstSample = "first\nsample";
constexpr std::string_view kSecondSample = "second\nsample";
constexpr std::string_view kSampleArgument = "sample_argument";
// Mistral's templates insist on nine letters.
constexpr std::string_view kSampleCallId = "abcdefghi";

Value object(Dict members) { return Value(std::move(members)); }

Value text_part(const Value& text) { return object({{"type", "text"}, {"text", text}}); }

Value message_from(std::string_view role, const Value& content) {
  return object({{"role", role}, {"content", content}});
}

Value with_sample_call(const Value& message) {
  const Value function = object({{"name", "sample"}, {"arguments", object({{"key", kSampleArgument}})}});
  const Value call = object({{"id", kSampleCallId}, {"type", "function"}, {"function", function}});
  return with_member(message, "tool_calls", {Kind::kList, List{call}});
}

bool shows(const std::optional<std::string>& prompt, std::string_view text) {
  return prompt && prompt->find(text) != std::string::npos;
}

Value text_of_part(const Value& part, size_t message_index, size_t part_index) {
  if (part.is(Kind::kString)) return part;
  const Value type = member_of(part, "type");
  if (type.is(Kind::kString) && type.string() != "text") {
    reject("messages", "messages[{}].content[{}] has type '{:.40}', but only text is supported",
           message_index, part_index, type.string());
  }
  Value text = member_of(part, "text");
  if (!text.is(Kind::kString)) {
    reject("messages", "messages[{}].content[{}].text must be a string", message_index, part_index);
  }
  return text;
}

// Models do write broken JSON, and clients send it back. It stays text, which some templates can show.
Value parsed_arguments(const Value& text) {
  if (jinja::strip(text.string(), jinja::Side::kBoth).empty()) return object({});
  try {
    const Json parsed = parse_json(text.string(), "arguments");
    return parsed.is_object() ? Value::from_json(parsed) : text;
  } catch (const Error&) {
    return text;
  }
}

}  // namespace

Value member_of(const Value& object, const char* name) {
  const Value* found = object.is(Kind::kDict) ? find_member(object.dict(), name) : nullptr;
  return found != nullptr ? *found : Value();
}

Value with_member(const Value& object, const char* name, Value value) {
  Dict members = object.dict();
  set_member(members, name, std::move(value));
  return Value(std::move(members));
}

MessageDialect::MessageDialect(const Trial& trial) {
  // Each sample is spelled with what the earlier ones have taught.
  for (const Role role : {kUser, kSystem, kDeveloper, kAssistant}) learn_content(role, trial);
  learn_tool_calls(trial);
  learn_content(kTool, trial);
}

// A conversation in which `role` says `content`, exactly as it is given.
List MessageDialect::sample_around(Role role, const Value& content) const {
  const Value question = adapt_message(message_from("user", "question"), 0);
  const Value message = message_from(kRoleNames[role], content);
  if (role == kUser) return {message};
  if (role == kAssistant) return {question, message, question};
  if (role != kTool) return {message, question};
  return {question, adapt_message(with_sample_call(message_from("assistant", nullptr)), 0),
          with_member(with_member(message, "tool_call_id", kSampleCallId), "name", "sample")};
}

void MessageDialect::learn_content(Role role, const Trial& trial) {
  const auto render = [&](const Value& content) { return trial(sample_around(role, content)); };
  const auto both = render({Kind::kList, List{text_part(kFirstSample), text_part(kSecondSample)}});
  content_[role].parts = shows(both, kFirstSample) && shows(both, kSecondSample);
  content_[role].text = shows(render(kFirstSample), kFirstSample) ||
                        !shows(render({Kind::kList, List{text_part(kFirstSample)}}), kFirstSample);
}

void MessageDialect::learn_tool_calls(const Trial& trial) {
  const auto render = [&](const Value& message) {
    return trial({sample_around(kAssistant, "")[0], adapt_message(with_sample_call(message), 0)});
  };
  // Python's None in a prompt is a template's accident.
  const auto works = [&](const Value& message) {
    const std::optional<std::string> prompt = render(message);
    return prompt && !shows(prompt, "None");
  };
  const Value null_content = message_from("assistant", nullptr);
  // Some templates write calls only beside null content, and others only beside text.
  const auto writes_arguments = [&] {
    return shows(render(null_content), kSampleArgument) ||
           shows(render(message_from("assistant", "")), kSampleArgument);
  };
  takes_null_content_ = true;
  takes_missing_content_ = true;
  if (!writes_arguments()) {
    arguments_as_text_ = true;
    arguments_as_text_ = writes_arguments();
  }
  takes_null_content_ = works(null_content);
  takes_missing_content_ = works(object({{"role", "assistant"}}));
  const auto writes_reasoning = [&](const char* key) {
    return shows(render(with_member(null_content, key, kFirstSample)), kFirstSample);
  };
  reasoning_as_thinking_ = !writes_reasoning("reasoning_content") && writes_reasoning("thinking");
}

List MessageDialect::adapt(const Value& messages) const {
  if (!messages.is(Kind::kList) || !messages.truthy()) {
    reject("messages", "messages must be a list of at least one message");
  }
  List adapted;
  for (const Value& message : messages) adapted.push_back(adapt_message(message, adapted.size()));
  return adapted;
}

Value MessageDialect::adapt_message(const Value& message, size_t index) const {
  const Value role = member_of(message, "role");
  if (!role.is(Kind::kString))
    reject("messages", "messages[{}] must be an object with a string as its role", index);
  Value adapted = message;

  const Value calls = member_of(message, "tool_calls");
  if (calls.truthy()) {
    if (!calls.is(Kind::kList)) reject("messages", "messages[{}].tool_calls must be a list", index);
    List adapted_calls;
    for (const Value& call : calls) adapted_calls.push_back(adapt_call(call));
    adapted = with_member(adapted, "tool_calls", {Kind::kList, std::move(adapted_calls)});
    // Such a template takes any content beside a call for its reasoning, and refuses to have both.
    const Value reasoning = member_of(message, "reasoning_content");
    if (reasoning_as_thinking_ && reasoning.is(Kind::kString) && !member_of(message, "content").truthy() &&
        !member_of(message, "thinking").truthy()) {
      adapted = with_member(adapted, "thinking", reasoning);
    }
  } else if (calls.is(Kind::kNone) || calls.is(Kind::kList)) {
    // Clients echo a reply's null or empty list back, and templates ask whether the key is there.
    Dict members = adapted.dict();
    std::erase_if(members, [](const auto& member) { return member.first.string() == "tool_calls"; });
    adapted = Value(std::move(members));
  }

  Value content = member_of(message, "content");
  if (content.is(Kind::kNone) || content.is(Kind::kUndefined)) {
    if (calls.truthy() && (content.is(Kind::kNone) ? takes_null_content_ : takes_missing_content_))
      return adapted;
    content = "";
  }
  const size_t known = std::find(kRoleNames.begin(), kRoleNames.end(), role.string()) - kRoleNames.begin();
  const ContentForms forms = content_[known < kRoleCount ? known : size_t{kTool}];
  return with_member(adapted, "content", adapt_content(content, forms, index));
}

Value MessageDialect::adapt_content(const Value& content, ContentForms forms, size_t index) {
  Value whole = content;
  if (content.is(Kind::kList)) {
    List parts;
    std::string joined;
    for (const Value& part : content) {
      const Value text = text_of_part(part, index, parts.size());
      joined.append(parts.empty() ? "" : "\n").append(text.string());
      parts.push_back(member_of(part, "type").is(Kind::kString) ? part : text_part(text));
    }
    if (forms.parts) return {Kind::kList, std::move(parts)};
    whole = std::move(joined);
  } else if (!content.is(Kind::kString)) {
    reject("messages", "messages[{}].content must be a string or a list of text parts", index);
  }
  return forms.text ? whole : Value(Kind::kList, List{text_part(whole)});
}

Value MessageDialect::adapt_call(const Value& call) const {
  const Value function = member_of(call, "function");
  const Value arguments = member_of(function, "arguments");
  if (!arguments.is(arguments_as_text_ ? Kind::kDict : Kind::kString)) return call;
  const Value respelled = arguments_as_text_ ? Value(to_json(arguments)) : parsed_arguments(arguments);
  return with_member(call, "function", with_member(function, "arguments", respelled));
}

}  // namespace katydid
