#include "text/chat_template.h"

#include <algorithm>
#include <cstring>
#include <map>

#include "base/error.h"
#include "base/file.h"
#include "base/json.h"
#include "text/built_in_templates.h"
#include "text/default_tokens.h"
#include "text/jinja/builtins.h"
#include "text/jinja/strings.h"
#include "text/jinja/template.h"
#include "text/message_dialect.h"

namespace katydid {
namespace {

namespace fs = std::filesystem;
using jinja::Dict;
using jinja::Kind;
using jinja::List;
using jinja::Value;

// Marks where the last message ends, through whatever the template does to it. The trailing space shows
// whether the template trims.
constexpr std::string_view kEndMark = "CONTINUE_FINAL_MESSAGE_TAG ";

constexpr std::string_view kSampleTools = R"([{"type": "function", "function": {
  "name": "sample", "description": "A sample.", "parameters": {"type": "object", "required": ["key"],
  "properties": {"key": {"type": "string", "description": "A sample."}}}}}])";
// Samples are tiny, so a template that needs more than this for one is looping.
constexpr jinja::Limits kSampleLimits{.steps = 200'000, .text_bytes = size_t{4} << 20};

struct Source {
  std::string text;
  std::string origin;
};

using Sources = std::map<std::string, Source>;

bool file_exists(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(path, ignored) && !fs::is_directory(path, ignored);
}

// An empty object when there is no such file.
Value read_settings(const fs::path& path) {
  if (!file_exists(path)) return Value(Dict());
  Value settings = Value::from_json(read_json_file(path));
  if (!settings.is(Kind::kDict)) fail("{} must hold a JSON object", path.string());
  return settings;
}

Source source_in_file(const fs::path& path) { return {read_text_file(path), path.string()}; }

Sources sources_in_settings(const Value& settings, const fs::path& path) {
  const Value entry = member_of(settings, "chat_template");
  Sources sources;
  const auto add = [&](const Value& name, const Value& text) {
    if (!name.is(Kind::kString) || !text.is(Kind::kString)) {
      fail("{}: chat_template must be a string, or a list of objects with a name and a template",
           path.string());
    }
    const std::string label = entry.is(Kind::kString) ? "" : formatted(" '{}'", name.string());
    sources[name.string()] = {text.string(), formatted("{}: chat_template{}", path.string(), label)};
  };
  if (entry.is(Kind::kList)) {
    for (const Value& named : entry) add(member_of(named, "name"), member_of(named, "template"));
  } else if (entry.is(Kind::kDict)) {
    for (const auto& [name, text] : entry.dict()) add(name, text);
  } else if (entry.truthy()) {
    add("default", entry);
  }
  return sources;
}

Sources sources_in_folder(const fs::path& folder, const Value& tokenizer_settings) {
  Sources sources;
  if (const fs::path path = folder / "chat_template.jinja"; file_exists(path)) {
    sources["default"] = source_in_file(path);
  }
  std::error_code absent;
  for (const auto& entry : fs::directory_iterator(folder / "additional_chat_templates", absent)) {
    const fs::path& path = entry.path();
    if (path.extension() == ".jinja") sources[path.stem().string()] = source_in_file(path);
  }
  if (sources.empty()) sources = sources_in_settings(tokenizer_settings, folder / "tokenizer_config.json");
  // Only a multimodal model's processor reads this file, so it counts last.
  const fs::path legacy = folder / "chat_template.json";
  return sources.empty() ? sources_in_settings(read_settings(legacy), legacy) : sources;
}

Sources replacement_sources(const std::string& replacement, const fs::path& folder, const Value& settings) {
  if (file_exists(replacement)) {
    if (!replacement.ends_with(".json")) return {{"default", source_in_file(replacement)}};
    Sources sources = sources_in_settings(read_settings(replacement), replacement);
    if (sources.empty()) fail("--chat-template: {} has no chat_template entry", replacement);
    return sources;
  }
  if (replacement.find("{{") != std::string::npos || replacement.find("{%") != std::string::npos) {
    return {{"default", {replacement, "--chat-template"}}};
  }
  const Sources own = sources_in_folder(folder, settings);
  if (!own.contains(replacement)) {
    fail("--chat-template: '{}' is not a file, the name of one of the model's templates, or Jinja text",
         replacement);
  }
  return {{"default", own.at(replacement)}};
}

Dict default_special_tokens(const fs::path& folder, const Value& settings) {
  Value family = member_of(settings, "tokenizer_class");
  if (!family.is(Kind::kString)) family = member_of(read_settings(folder / "config.json"), "model_type");
  Dict tokens;
  if (!family.is(Kind::kString)) return tokens;
  for (const DefaultToken& token : default_tokens(family.string())) {
    tokens.emplace_back(std::string(token.role), std::string(token.content));
  }
  return tokens;
}

void add_special_tokens(Dict& tokens, const Value& settings, bool any_name = false) {
  for (const auto& [name, entry] : settings.dict()) {
    if (!any_name && !name.string().ends_with("_token")) continue;
    const Value text = entry.is(Kind::kDict) ? member_of(entry, "content") : entry;
    if (text.is(Kind::kString)) set_member(tokens, name, text);
    if (text.is(Kind::kNone)) set_member(tokens, name, Value::undefined(name));
  }
  if (const Value extra = member_of(settings, "extra_special_tokens"); extra.is(Kind::kDict)) {
    add_special_tokens(tokens, extra, true);
  }
}

Dict read_special_tokens(const fs::path& folder, const Value& settings) {
  Dict tokens = default_special_tokens(folder, settings);
  add_special_tokens(tokens, settings);
  // The older file counts only beside a tokenizer_config.json of its own age, and then it wins.
  if (member_of(settings, "added_tokens_decoder").is(Kind::kUndefined)) {
    add_special_tokens(tokens, read_settings(folder / "special_tokens_map.json"));
  }
  return tokens;
}

Dict with_conversation(Dict variables, List messages, const Value& tools, bool add_generation_prompt) {
  set_member(variables, "messages", {Kind::kList, std::move(messages)});
  set_member(variables, "tools", tools);
  set_member(variables, "add_generation_prompt", add_generation_prompt);
  return variables;
}

MessageDialect learn_dialect(const jinja::Template& program, const Dict& variables) {
  const Value sample_tools = Value::from_json(parse_json(kSampleTools, "the sample tools"));
  return MessageDialect([&](const List& messages) -> std::optional<std::string> {
    for (const Value& tools : {Value(nullptr), sample_tools}) {
      try {
        return program.render(with_conversation(variables, messages, tools, false), kSampleLimits);
      } catch (const Error&) {
        // A template that is meant for tools may fail without any.
        continue;
      }
    }
    return std::nullopt;
  });
}

// A function's description is optional, but some templates fail without one.
bool needs_descriptions(const jinja::Template& program, const Dict& variables) {
  const auto renders = [&](const Json& tools) {
    try {
      const List messages = {Value(Dict{{"role", "user"}, {"content", "question"}})};
      program.render(with_conversation(variables, messages, Value::from_json(tools), true), kSampleLimits);
      return true;
    } catch (const Error&) {
      return false;
    }
  };
  Json tools = parse_json(kSampleTools, "the sample tools");
  if (!renders(tools)) return false;
  tools[0]["function"].erase("description");
  return !renders(tools);
}

struct Prepared {
  Prepared(const Source& source, const Dict& variables)
      : program(source.text, source.origin),
        dialect(learn_dialect(program, variables)),
        describes_tools(needs_descriptions(program, variables)) {
    if (jinja::strip(source.text, jinja::Side::kBoth).empty()) fail("{} is empty", source.origin);
  }

  jinja::Template program;
  MessageDialect dialect;
  bool describes_tools;
};

Value read_tools(const Json* json) {
  if (json == nullptr || json->is_null()) return nullptr;
  if (!json->is_array() || !std::all_of(json->begin(), json->end(), std::mem_fn(&Json::is_object))) {
    reject("tools", "tools must be a list of objects");
  }
  return Value::from_json(*json);
}

Value with_descriptions(const Value& tools) {
  List described;
  for (const Value& tool : tools) {
    const Value function = member_of(tool, "function");
    const bool lacks = function.is(Kind::kDict) && !member_of(function, "description").is(Kind::kString);
    described.push_back(lacks ? with_member(tool, "function", with_member(function, "description", ""))
                              : tool);
  }
  return {Kind::kList, std::move(described)};
}

Dict with_request_variables(const Dict& defaults, const Json* json) {
  if (json == nullptr || json->is_null()) return defaults;
  if (!json->is_object()) reject("chat_template_kwargs", "chat_template_kwargs must be an object");
  Dict variables = Value::from_json(*json).dict();
  for (const auto& [name, value] : variables) {
    if (jinja::has_word("messages tools add_generation_prompt continue_final_message", name.string())) {
      reject("chat_template_kwargs", "chat_template_kwargs may not set '{}', which is a field of its own",
             name.string());
    }
  }
  for (const auto& member : defaults) {
    if (find_member(variables, member.first) == nullptr) variables.push_back(member);
  }
  return variables;
}

// Appends kEndMark to the text that ends the message, and returns that text as it was.
std::string mark_end(Value& message) {
  Value content = member_of(message, "content");
  const bool has_parts = content.is(Kind::kList) && content.truthy();
  const Value text = has_parts ? member_of(content.list().back(), "text") : content;
  if (!text.is(Kind::kString)) {
    reject("continue_final_message",
           "continue_final_message is set, but the last message has no text to continue");
  }
  const Value marked = text.string() + std::string(kEndMark);
  if (has_parts) {
    List parts = content.list();
    parts.back() = with_member(parts.back(), "text", marked);
    content = {Kind::kList, std::move(parts)};
  }
  message = with_member(message, "content", has_parts ? content : marked);
  return text.string();
}

std::string cut_at_mark(const std::string& prompt, std::string_view final_text) {
  const size_t mark = prompt.rfind(jinja::strip(kEndMark, jinja::Side::kRight));
  final_text = jinja::strip(final_text, jinja::Side::kBoth);
  // memmem takes linear time; find() could take quadratic time on two long, repetitive texts.
  if (mark == std::string::npos ||
      memmem(prompt.data(), prompt.size(), final_text.data(), final_text.size()) == nullptr) {
    reject("continue_final_message",
           "continue_final_message is set, but the chat template drops or rewrites the last message");
  }
  const std::string_view kept = std::string_view(prompt).substr(0, mark);
  const bool trims = prompt.compare(mark, kEndMark.size(), kEndMark) != 0;
  return std::string(trims ? jinja::strip(kept, jinja::Side::kRight) : kept);
}

}  // namespace

struct ChatTemplate::Contents {
  Dict variables;
  std::optional<Prepared> plain;
  std::optional<Prepared> for_tools;
};

std::optional<ChatTemplate> ChatTemplate::load(const fs::path& folder, const std::string& replacement,
                                               std::string_view architecture) {
  const Value settings = read_settings(folder / "tokenizer_config.json");
  Sources sources = replacement.empty() ? sources_in_folder(folder, settings)
                                        : replacement_sources(replacement, folder, settings);
  if (sources.empty()) {
    const std::string_view built_in = built_in_template(architecture);
    if (built_in.empty()) return std::nullopt;
    sources["default"] = {std::string(built_in), "the built-in template"};
  }

  auto contents = std::make_shared<Contents>();
  contents->variables = read_special_tokens(folder, settings);
  contents->variables.emplace_back("documents", nullptr);
  if (sources.contains("default")) contents->plain.emplace(sources.at("default"), contents->variables);
  if (sources.contains("tool_use")) contents->for_tools.emplace(sources.at("tool_use"), contents->variables);
  return ChatTemplate(std::move(contents));
}

std::string ChatTemplate::render(const Json& messages, const ChatTemplateOptions& options) const {
  if (options.continue_final_message && options.add_generation_prompt) {
    reject("continue_final_message", "continue_final_message and add_generation_prompt cannot both be set");
  }
  Value tools = read_tools(options.tools);
  const std::optional<Prepared>& chosen =
      !tools.is(Kind::kNone) && contents_->for_tools ? contents_->for_tools : contents_->plain;
  if (!chosen) {
    reject("messages",
           "messages need a chat template, and none of this model's is named 'default'; "
           "choose one with --chat-template");
  }

  if (chosen->describes_tools && tools.is(Kind::kList)) tools = with_descriptions(tools);
  List conversation = chosen->dialect.adapt(Value::from_json(messages));
  const std::string final_text = options.continue_final_message ? mark_end(conversation.back()) : "";
  const Dict variables = with_conversation(with_request_variables(contents_->variables, options.variables),
                                           std::move(conversation), tools, options.add_generation_prompt);
  std::string prompt;
  try {
    prompt = chosen->program.render(variables);
  } catch (const jinja::Raised& refusal) {
    reject("messages", "the chat template refuses these messages: {}", refusal.what());
  } catch (const Error& error) {
    reject("messages", "the chat template fails on these messages at {}", error.what());
  }
  return options.continue_final_message ? cut_at_mark(prompt, final_text) : prompt;
}

}  // namespace katydid
