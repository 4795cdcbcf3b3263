#include "server/reply_syntax.h"

#include <algorithm>
#include <random>
#include <utility>
#include <vector>

#include "base/json.h"
#include "base/log.h"
#include "text/output/formats.h"
#include "text/output/markers.h"

namespace katydid::server {

struct ReplyFormats {
  const ReasoningFormat* reasoning = nullptr;
  const CallFormat* calls = nullptr;
  // The special tokens among each one's markers.
  std::vector<int32_t> reasoning_tokens;
  std::vector<int32_t> call_tokens;
  // Where a call ends the turn, the token that closes it. Some checkpoints leave it out of their EOS tokens.
  std::vector<int32_t> call_ending;
};

namespace {

std::vector<int32_t> special_tokens_in(const Markers& markers, const Engine& engine) {
  std::vector<int32_t> special;
  for (const std::string_view marker : markers) {
    std::string text(marker);
    std::erase(text, '~');
    for (const int32_t token : engine.tokenize(text, /*add_special_tokens=*/false)) {
      if (engine.detokenize({&token, 1}, true) != engine.detokenize({&token, 1}, false) &&
          std::find(special.begin(), special.end(), token) == special.end()) {
        special.push_back(token);
      }
    }
  }
  return special;
}

// Whether the message that the model is to go on with stops in the middle of its reasoning.
bool continues_reasoning(const Conversation& conversation, const ReasoningFormat& format) {
  const Json messages = parse_json(conversation.messages, "messages");
  const std::string last = messages.empty() ? "" : json_text(messages.back());
  const size_t opened = last.rfind(format.open);
  return opened != std::string::npos && last.find(format.close, opened) == std::string::npos;
}

}  // namespace

ServingOptions with_reply_formats(ServingOptions options, const Engine& engine) {
  const TemplateTrial trial = [&](const Json& messages, const Json& tools,
                                  const Json& variables) -> std::optional<std::string> {
    try {
      const std::string& defaults = options.default_template_variables;
      Json all = parse_json(defaults.empty() ? "{}" : defaults, "--default-chat-template-kwargs");
      all.update(variables);
      return engine.render_chat({.messages = json_text(messages),
                                 .tools = tools.is_null() ? "" : json_text(tools),
                                 .variables = json_text(all),
                                 .add_generation_prompt = messages.back().at("role") != "assistant"});
    } catch (const Error&) {
      return std::nullopt;
    }
  };
  ReplyFormats formats;
  if (engine.info().has_tokenizer) {
    formats.reasoning = options.reasoning_parser == "auto" ? recognize_reasoning_format(trial)
                                                           : find_reasoning_format(options.reasoning_parser);
    formats.calls = options.tool_call_parser == "auto" ? recognize_call_format(trial)
                                                       : find_call_format(options.tool_call_parser);
  }
  if (formats.reasoning != nullptr) {
    formats.reasoning_tokens = special_tokens_in(formats.reasoning->markers(), engine);
  }
  if (formats.calls != nullptr) formats.call_tokens = special_tokens_in(formats.calls->markers(), engine);
  if (formats.calls != nullptr && formats.calls->one_call)
    formats.call_ending = special_tokens_in({formats.calls->shapes.front().close.front()}, engine);

  const auto settle = [](std::string& name, const auto* format, std::string_view what) {
    if (format == nullptr) return name.clear();
    if (name == "auto") name = format->names.front();
    log_message(LogLevel::kInfo, "reading {} in the {} format", what, name);
  };
  settle(options.reasoning_parser, formats.reasoning, "reasoning");
  settle(options.tool_call_parser, formats.calls, "function calls");
  options.reply_formats = std::make_shared<ReplyFormats>(std::move(formats));
  return options;
}

std::shared_ptr<const OutputSyntax> reply_syntax(const ServingOptions& options,
                                                 const Conversation& conversation, std::string_view prompt,
                                                 SamplingParameters& sampling, ReplyDemands demands,
                                                 bool separate_reasoning) {
  if (!options.reply_formats) return nullptr;
  const ReplyFormats& formats = *options.reply_formats;
  const auto syntax = std::make_shared<OutputSyntax>();
  std::vector<int32_t>& kept = sampling.kept_special_tokens;
  kept = formats.reasoning_tokens;
  if (formats.reasoning != nullptr) {
    const bool continues = conversation.continue_final_message;
    const bool open = continues ? continues_reasoning(conversation, *formats.reasoning)
                                : formats.reasoning->is_open_after(prompt);
    if (separate_reasoning) syntax->reasoning = formats.reasoning;
    syntax->starts_in_reasoning = demands.starts_in_reasoning = open;
    // A template turns reasoning off by closing it.
    if (open || !(continues || trim_whitespace(prompt).ends_with(formats.reasoning->close))) {
      demands.reasoning = formats.reasoning;
    }
  }
  // A model with no format of its own can still be made to call, in plain JSON.
  demands.call_format =
      formats.calls == nullptr && demands.must_call ? find_call_format("llama3") : formats.calls;
  if (demands.call_format == nullptr) {
    demands.functions.clear();
  } else if (!conversation.tools.empty()) {
    syntax->calls = demands.call_format;
    syntax->functions = ArgumentTypes(parse_json(conversation.tools, "tools"));
    kept.insert(kept.end(), formats.call_tokens.begin(), formats.call_tokens.end());
    if (!sampling.ignore_eos)
      sampling.stop_token_ids.insert(sampling.stop_token_ids.end(), formats.call_ending.begin(),
                                     formats.call_ending.end());
  }
  if (demands.content != nullptr || !demands.functions.empty()) {
    sampling.constraint = std::make_shared<Constraint>(reply_constraint(demands));
  }
  return syntax;
}

std::string prompt_ending(std::span<const int32_t> tokens, const Engine& engine) {
  if (!engine.info().has_tokenizer) return "";
  return engine.detokenize(tokens.last(std::min<size_t>(tokens.size(), 32)), /*skip_special_tokens=*/false);
}

std::shared_ptr<const OutputSyntax> reasoning_syntax(const ServingOptions& options,
                                                     std::span<const int32_t> prompt, const Engine& engine) {
  const ReasoningFormat* format = options.reply_formats ? options.reply_formats->reasoning : nullptr;
  if (format == nullptr) return nullptr;
  return std::make_shared<OutputSyntax>(OutputSyntax{
      .reasoning = format, .starts_in_reasoning = format->is_open_after(prompt_ending(prompt, engine))});
}

void constrain_after_reasoning(const ServingOptions& options, SamplingParameters& sampling) {
  if (!sampling.constraint || !options.reply_formats) return;
  sampling.constraint =
      std::make_shared<Constraint>(reply_constraint({.content = sampling.constraint.get(),
                                                     .reasoning = options.reply_formats->reasoning,
                                                     .starts_in_reasoning = true}));
}

std::string new_call_id(const OutputSyntax* syntax, std::string_view prefix) {
  constexpr std::string_view kDigits = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
  thread_local std::mt19937_64 random(uint64_t{std::random_device()()} << 32 | std::random_device()());
  const bool is_short = syntax != nullptr && syntax->calls != nullptr && syntax->calls->short_ids;
  std::string id(is_short ? "" : prefix);
  for (int left = is_short ? 9 : 24; left > 0; --left)
    id += kDigits[random() % (is_short ? kDigits.size() : 16)];
  return id;
}

}  // namespace katydid::server
