#include <memory>
#include <string>

#include "base/error.h"
#include "base/json.h"
#include "server/dispatcher.h"
#include "server/native/native.h"
#include "server/request_fields.h"
#include "text/output/formats.h"
#include "text/output/output_parser.h"

namespace katydid::server::native {
namespace {

// The format that `field` names, or else the server's own.
template <typename Format>
const Format* chosen_format(const Field& field, const std::string& served,
                            const Format* (*find)(std::string_view)) {
  const Format* format = find(field.string().value_or(served));
  if (format == nullptr) field.reject_as_not("the name of a supported parser");
  return format;
}

ParsedOutput parse_text(const Field& body, OutputSyntax syntax) {
  const Field text = body["text"];
  if (!text) text.reject_as_not("a string");
  return parse_output(std::make_shared<OutputSyntax>(std::move(syntax)), *text.string());
}

void parse_function_call_now(Call& call) {
  const Json json = read_body(call, kMaxTextBytes);
  const Field body(json);
  OutputSyntax syntax = {.calls =
                             chosen_format(body["tool_call_parser"],
                                           call.dispatcher.options().tool_call_parser, find_call_format)};
  if (const Json* tools = body["tools"].array()) syntax.functions = ArgumentTypes(*tools);
  const ParsedOutput output = parse_text(body, std::move(syntax));
  Json calls = Json::array();
  for (const FunctionCall& found : output.calls) {
    calls.push_back({{"tool_index", calls.size()}, {"name", found.name}, {"parameters", found.arguments}});
  }
  answer(call, {{"normal_text", output.content}, {"calls", std::move(calls)}});
}

void separate_reasoning_now(Call& call) {
  const Json json = read_body(call, kMaxTextBytes);
  const Field body(json);
  if (!body["return_blocks"].is_blank()) reject("return_blocks", "return_blocks is not supported");
  const ReasoningFormat* format = chosen_format(
      body["reasoning_parser"], call.dispatcher.options().reasoning_parser, find_reasoning_format);
  const ParsedOutput output = parse_text(body, {.reasoning = format, .starts_in_reasoning = format->implied});
  answer(call, {{"reasoning_text", output.reasoning}, {"text", output.content}});
}

}  // namespace

void parse_function_call(Call& call) { on_worker(parse_function_call_now, call); }

void separate_reasoning(Call& call) { on_worker(separate_reasoning_now, call); }

}  // namespace katydid::server::native
