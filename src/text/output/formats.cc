#include "text/output/formats.h"

#include <algorithm>
#include <memory>

#include "base/json.h"
#include "text/output/markers.h"
#include "text/output/output_parser.h"

namespace katydid {
namespace {

using Layout = CallShape::Layout;

std::vector<CallShape> deepseek_markup_shapes() {
  const CallShape tagged = {.layout = Layout::kTagged,
                            .open = {"<｜DSML｜function_calls>~<｜DSML｜invoke name=\"",
                                     "<｜DSML｜tool_calls>~<｜DSML｜invoke name=\"",
                                     "<｜DSML｜ calls>~<｜DSML｜ invoke name=\"", "<｜DSML｜~invoke name=\""},
                            .name_close = {"\"~>"},
                            .key_open = {"<｜DSML｜~parameter name=\""},
                            .key_close = {"\"~>"},
                            .string_key_close = {"\"~string=\"true\"~>"},
                            .json_key_close = {"\"~string=\"false\"~>"},
                            .value_close = {"</｜DSML｜~parameter>"},
                            .close = {"</｜DSML｜~invoke>", "</｜DSML｜function_calls>",
                                      "</｜DSML｜tool_calls>", "</｜DSML｜ calls>"}};
  return {
      tagged,
      {.layout = Layout::kJson, .open = tagged.open, .name_close = tagged.name_close, .close = tagged.close}};
}

std::vector<CallSpelling> deepseek_markup_spellings() {
  return {{.open = {"~~<｜DSML｜function_calls>\n", "~~<｜DSML｜tool_calls>\n"},
           .call_open = "<｜DSML｜invoke name=\"",
           .name_close = {"\">\n"},
           .key_open = "<｜DSML｜parameter name=\"",
           .key_close = "\" string=\"false\">",
           .string_key_close = "\" string=\"true\">",
           .value_close = "</｜DSML｜parameter>\n",
           .call_close = "~</｜DSML｜invoke>\n",
           .close = {"</｜DSML｜function_calls>", "</｜DSML｜tool_calls>"}},
          {.open = {"~~<｜DSML｜ calls>\n"},
           .call_open = "<｜DSML｜ invoke name=\"",
           .name_close = {"\">\n"},
           .key_open = "<｜DSML｜ parameter name=\"",
           .key_close = "\" string=\"false\">",
           .string_key_close = "\" string=\"true\">",
           .value_close = "</｜DSML｜ parameter>\n",
           .call_close = "~</｜DSML｜ invoke>\n",
           .close = {"</｜DSML｜ calls>"}}};
}

// A message names its recipient after its role or after its channel, and may go on to name its type.
CallFormat channel_calls() {
  return {.names = {"gpt-oss", "openai"},
          .shapes = {{.layout = Layout::kJson,
                      .open = {"<|channel|>commentary~to=functions.", "<|channel|>analysis~to=functions.",
                               "<|start|>assistant~to=functions."},
                      .first_open = {"to=functions."},
                      .name_close = {"~<|constrain|>*<|message|>", "*<|message|>"},
                      .close = {"<|call|>", "<|end|>"}}},
          .spellings = {{.call_open = "<|channel|>commentary to=functions.",
                         .name_close = {" <|constrain|>json<|message|>", "<|constrain|>json<|message|>",
                                        " json<|message|>", "<|message|>"}},
                        {.call_open = " to=functions.",
                         .name_close = {"<|channel|>commentary json<|message|>",
                                        "<|channel|>commentary <|constrain|>json<|message|>"}}},
          .one_call = true};
}

ReasoningFormat channel_reasoning() {
  return {
      .names = {"gpt-oss", "openai_gptoss"},
      .open = "<|channel|>analysis<|message|>",
      .close = "<|end|>",
      .frames = {.reasoning = {"<|channel|>analysis*<|message|>"},
                 // Those that end in a star are for a header that is cut short.
                 .dropped = {"<|channel|>*<|message|>", "<|channel|>*", "<|start|>assistant", "<|start|>*",
                             "<|end|>", "<|call|>", "<|return|>"},
                 .next = "<|start|>assistant",
                 .answer = {"<|channel|>final<|message|>", "<|channel|>final <|constrain|>json<|message|>"},
                 .remark = "<|channel|>commentary<|message|>"}};
}

template <typename Format>
const Format* find_by_name(const std::vector<Format>& formats, std::string_view name) {
  for (const Format& format : formats) {
    if (std::find(format.names.begin(), format.names.end(), name) != format.names.end()) return &format;
  }
  return nullptr;
}

constexpr std::string_view kQuestion = "Sample question";
constexpr std::string_view kThought = "Sample thought";
constexpr std::string_view kAnswer = "Sample answer";

Json message(std::string_view role, std::string_view content) {
  return {{"role", role}, {"content", content}};
}

bool holds(const std::optional<std::string>& text, std::string_view part) {
  return text && text->find(part) != std::string::npos;
}

}  // namespace

const std::vector<CallFormat>& call_formats() {
  static const std::vector<CallFormat> formats = {
      {.names = {"qwen", "qwen25", "hermes"},
       .shapes = {{.open = {"<tool_call>"}, .close = {"</tool_call>"}}},
       .spellings = {{.call_open = "<tool_call>\n{\"name\": \"",
                      .name_close = {"\", \"arguments\": "},
                      .call_close = "}\n</tool_call>",
                      .separator = "\n"}}},
      {.names = {"qwen3_coder", "qwen3_xml"},
       .shapes = {{.layout = Layout::kTagged,
                   .open = {"<tool_call>~<function=", "<function="},
                   .name_close = {">"},
                   .key_open = {"<parameter="},
                   .key_close = {">\n", ">"},
                   .value_close = {"\n</parameter>", "</parameter>"},
                   .close = {"</function>", "</tool_call>"}}},
       .spellings = {{.call_open = "<tool_call>\n<function=",
                      .name_close = {">\n"},
                      .key_open = "<parameter=",
                      .key_close = ">\n",
                      .value_close = "\n</parameter>\n",
                      .python_booleans = true,
                      .call_close = "</function>\n</tool_call>",
                      .separator = "\n"}}},
      {.names = {"llama3", "llama3_json"},
       .shapes = {{.open = {"<|python_tag|>"}, .reopen = {";"}, .bare = true}},
       .spellings = {{.open = {"", "<|python_tag|>"},
                      .call_open = "{\"name\": \"",
                      .name_close = {"\", \"parameters\": "},
                      .call_close = "}",
                      .separator = "; "}}},
      {.names = {"mistral"},
       .shapes = {{.layout = Layout::kJson,
                   .open = {"[TOOL_CALLS]~"},
                   .id_open = "[CALL_ID]",
                   .name_close = {"[ARGS]", ""}},
                  {.open = {"[TOOL_CALLS]~["}, .reopen = {","}, .close = {"]"}}},
       .spellings = {{.call_open = "[TOOL_CALLS]", .name_close = {"[ARGS]", ""}},
                     {.open = {"[TOOL_CALLS][", "[TOOL_CALLS] ["},
                      .call_open = "{\"name\": \"",
                      .name_close = {"\", \"arguments\": "},
                      .call_close = "}",
                      .separator = ", ",
                      .close = {"]"}}},
       .short_ids = true},
      {.names = {"deepseekv3", "deepseek_v3"},
       .shapes = {{.layout = Layout::kJson,
                   .open = {"<｜tool▁calls▁begin｜>~<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
                            "<｜tool▁call▁begin｜>function<｜tool▁sep｜>"},
                   .name_close = {"~```json"},
                   .close = {"```~<｜tool▁call▁end｜>", "<｜tool▁call▁end｜>", "<｜tool▁calls▁end｜>"}}},
       .spellings = {{.open = {"<｜tool▁calls▁begin｜>"},
                      .call_open = "<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
                      .name_close = {"\n```json\n"},
                      .call_close = "\n```<｜tool▁call▁end｜>",
                      .separator = "\n",
                      .close = {"<｜tool▁calls▁end｜>"}}}},
      {.names = {"deepseekv31", "deepseek_v31"},
       .shapes = {{.layout = Layout::kJson,
                   .open = {"<｜tool▁calls▁begin｜>~<｜tool▁call▁begin｜>", "<｜tool▁call▁begin｜>"},
                   .name_close = {"<｜tool▁sep｜>"},
                   .close = {"<｜tool▁call▁end｜>", "<｜tool▁calls▁end｜>"}}},
       .spellings = {{.open = {"<｜tool▁calls▁begin｜>"},
                      .call_open = "<｜tool▁call▁begin｜>",
                      .name_close = {"<｜tool▁sep｜>"},
                      .call_close = "<｜tool▁call▁end｜>",
                      .close = {"<｜tool▁calls▁end｜>"}}}},
      {.names = {"deepseekv32", "deepseek_v32", "deepseekv4"},
       .shapes = deepseek_markup_shapes(),
       .spellings = deepseek_markup_spellings()},
      {.names = {"glm45", "glm47", "glm"},
       .shapes = {{.layout = Layout::kTagged,
                   .open = {"<tool_call>~"},
                   .key_open = {"<arg_key>"},
                   .key_close = {"</arg_key>~<arg_value>"},
                   .value_close = {"</arg_value>"},
                   .close = {"</tool_call>"}}},
       .spellings = {{.call_open = "~<tool_call>",
                      .name_close = {"~"},
                      .key_open = "<arg_key>",
                      .key_close = "</arg_key>~<arg_value>",
                      .value_close = "</arg_value>~",
                      .call_close = "</tool_call>"}}},
      channel_calls(),
  };
  return formats;
}

const std::vector<ReasoningFormat>& reasoning_formats() {
  static const std::vector<ReasoningFormat> formats = {
      {.names = {"qwen3", "deepseek-v3", "deepseek_v3", "deepseek-v4", "glm45", "nemotron_3"},
       .open = "<think>",
       .close = "</think>"},
      {.names = {"mistral"}, .open = "[THINK]", .close = "[/THINK]"},
      {.names = {"deepseek-r1", "deepseek_r1", "qwen3-thinking"},
       .open = "<think>",
       .close = "</think>",
       .implied = true},
      channel_reasoning(),
  };
  return formats;
}

const CallFormat* find_call_format(std::string_view name) { return find_by_name(call_formats(), name); }

const ReasoningFormat* find_reasoning_format(std::string_view name) {
  return find_by_name(reasoning_formats(), name);
}

Markers CallFormat::markers() const {
  Markers all;
  for (const CallShape& shape : shapes) {
    all.push_back(shape.id_open);
    for (const Markers* some :
         {&shape.open, &shape.reopen, &shape.first_open, &shape.name_close, &shape.key_open, &shape.key_close,
          &shape.string_key_close, &shape.json_key_close, &shape.value_close, &shape.close}) {
      all.insert(all.end(), some->begin(), some->end());
    }
  }
  return all;
}

Markers ReasoningFormat::markers() const {
  Markers all = {open, close};
  for (const Markers* some : {&frames.reasoning, &frames.dropped, &frames.answer})
    all.insert(all.end(), some->begin(), some->end());
  return all;
}

bool ReasoningFormat::is_open_after(std::string_view prompt) const {
  prompt = trim_whitespace(prompt);
  return prompt.ends_with(open) || (implied && !prompt.ends_with(close));
}

// The template writes a call, and the format that reads it back unchanged is the template's.
const CallFormat* recognize_call_format(const TemplateTrial& trial) {
  const Json tools =
      Json::parse(R"([{"type": "function", "function": {"name": "sample", "description": "A sample",
      "parameters": {"type": "object", "required": ["word"],
                     "properties": {"word": {"type": "string", "description": "A word"}}}}}])");
  const Json turn = Json::parse(R"({"role": "assistant", "content": null, "tool_calls": [{"id": "sample001",
      "type": "function", "function": {"name": "sample", "arguments": "{\"word\": \"moth\"}"}}]})");
  Json messages = Json::array({message("user", kQuestion)});
  const std::optional<std::string> prompt = trial(messages, tools, Json::object());
  messages.push_back(turn);
  const std::optional<std::string> whole = trial(messages, tools, Json::object());
  if (!prompt || !holds(whole, kQuestion)) return nullptr;
  const std::string reply =
      whole->substr(whole->starts_with(*prompt) ? prompt->size() : whole->rfind(kQuestion));

  for (const CallFormat& format : call_formats()) {
    const OutputSyntax syntax = {.calls = &format, .functions = ArgumentTypes(tools)};
    for (const FunctionCall& call : parse_output(std::make_shared<OutputSyntax>(syntax), reply).calls) {
      if (call.name == "sample" && Json::parse(call.arguments, nullptr, false) == Json{{"word", "moth"}}) {
        return &format;
      }
    }
  }
  return nullptr;
}

// A template for a reasoning model writes the markers, or else takes them out of earlier turns.
const ReasoningFormat* recognize_reasoning_format(const TemplateTrial& trial) {
  const Json question = message("user", kQuestion);
  Json answer = message("assistant", kAnswer);
  answer["reasoning_content"] = kThought;
  std::string written;
  for (const bool thinking : {true, false}) {
    const Json variables = {{"thinking", thinking}, {"enable_thinking", thinking}};
    written += trial(Json::array({question}), Json(), variables).value_or("");
    written += trial(Json::array({question, answer}), Json(), variables).value_or("");
  }
  for (const ReasoningFormat& format : reasoning_formats()) {
    if (format.frames.present()) {
      // Other templates end their turns with the same token.
      if (holds(written, format.frames.answer.front())) return &format;
      continue;
    }
    if (holds(written, format.open) || holds(written, format.close)) return &format;
    const std::string earlier =
        std::string(format.open).append(kThought).append(format.close).append(kAnswer);
    const std::optional<std::string> later =
        trial(Json::array({question, message("assistant", earlier), question}), Json(), Json::object());
    if (holds(later, kAnswer) && !holds(later, kThought)) return &format;
  }
  return nullptr;
}

}  // namespace katydid
