#include "text/output/output_parser.h"

#include <gtest/gtest.h>

#include <random>

#include "base/format.h"
#include "base/json.h"
#include "text/output/formats.h"

namespace katydid {

// NOLINTNEXTLINE(readability-identifier-naming,misc-use-internal-linkage): GoogleTest looks it up by name.
void PrintTo(const ParsedOutput& output, std::ostream* stream) {
  *stream << "reasoning [" << output.reasoning << "] content [" << output.content << "]";
  for (const FunctionCall& call : output.calls) *stream << " " << call.name << "(" << call.arguments << ")";
}

namespace {

using Syntax = std::shared_ptr<const OutputSyntax>;

constexpr std::string_view kTools =
    R"([{"function": {"name": "now"}}, {"function": {"name": "order", "parameters": {
  "$defs": {"Code": {"enum": ["1", "2"]}, "Loop": {"anyOf": [{"$ref": "#/$defs/Loop"}, {"$ref": "#/$defs/Loop"}]}},
  "properties": {"sku": {"type": "string"}, "note": {"type": "string"}, "qty": {"type": "integer"},
    "gift": {"type": "boolean"}, "tags": {"type": "array"}, "code": {"$ref": "#/$defs/Code"},
    "loop": {"$ref": "#/$defs/Loop"}, "either": {"type": ["string", "integer"]},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]}}}}}])";

Syntax syntax_of(std::string_view calls, std::string_view reasoning = "qwen3", std::string_view prompt = "") {
  const ReasoningFormat* format = find_reasoning_format(calls == "gpt-oss" ? calls : reasoning);
  return std::make_shared<OutputSyntax>(
      OutputSyntax{.reasoning = format,
                   .starts_in_reasoning = format != nullptr && format->is_open_after(prompt),
                   .calls = find_call_format(calls),
                   .functions = ArgumentTypes(parse_json(kTools, "tools"))});
}

ParsedOutput parse_in_pieces(const Syntax& syntax, std::string_view text, size_t first, size_t later) {
  OutputParser parser(syntax);
  ParsedOutput output;
  for (size_t length = first;; length = later) {
    const bool last = text.empty();
    for (const OutputPiece& piece : parser.push(text.substr(0, length), last)) {
      EXPECT_FALSE(piece.text.empty());
      EXPECT_EQ(json_text(piece.text).find("\uFFFD"), std::string::npos);
      output.add(piece);
    }
    if (last) return output;
    text.remove_prefix(std::min(length, text.size()));
  }
}

void expect_at_every_cut(const Syntax& syntax, std::string_view text, const ParsedOutput& expected) {
  SCOPED_TRACE(text);
  ASSERT_EQ(parse_output(syntax, text), expected);
  ASSERT_EQ(parse_in_pieces(syntax, text, 1, 1), expected);
  for (size_t cut = 0; cut < text.size(); ++cut) {
    ASSERT_EQ(parse_in_pieces(syntax, text, cut, text.size()), expected) << cut;
  }
}

struct Example {
  std::string_view format;
  std::string_view text;
  ParsedOutput expected;
};

std::vector<Example> examples() {
  const FunctionCall now = {"now", "{}"};
  const FunctionCall order = {"order", R"({"sku":"é\"}","qty":7})"};
  const ParsedOutput both = {.content = "On it.", .calls = {order, now}};
  return {
      {"hermes",
       "On it.\n<tool_call>\n{\"name\": \"order\", \"arguments\": "
       "{\"sku\":\"é\\\"}\",\"qty\":7}}\n</tool_call>\n"
       "<tool_call>\n{\"name\": \"now\", \"arguments\": {}}\n</tool_call>\n",
       both},
      {"qwen3_coder",
       "On it.\n\n<tool_call>\n<function=order>\n<parameter=sku>\né\"}\n</parameter>\n<parameter=qty>\n7\n"
       "</parameter>\n</function>\n</tool_call>\n<tool_call>\n<function=now>\n</function>\n</tool_call>",
       both},
      {"llama3",
       R"({"name": "order", "parameters": {"sku":"é\"}","qty":7}}; {"name": "now", "parameters": {}})",
       {.calls = {order, now}}},
      {"llama3", R"(<|python_tag|>{"type": "function", "name": "now", "parameters": {}})", {.calls = {now}}},
      {"mistral",
       R"(On it.[TOOL_CALLS]order[ARGS]{"sku":"é\"}","qty":7}[TOOL_CALLS]now[CALL_ID]a1b2c3d4e[ARGS]{})",
       both},
      {"mistral",
       R"(On it.[TOOL_CALLS] [{"name": "order", "arguments": {"sku":"é\"}","qty":7}, "id": "a1b2c3d4e"}, )"
       R"({"name": "now", "arguments": {}}])",
       both},
      {"mistral",
       R"([TOOL_CALLS][{"name": "order", "arguments": {"tags": [[1]]}}])",
       {.calls = {{"order", R"({"tags": [[1]]})"}}}},
      {"deepseekv3",
       "On it.<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>order\n```json\n"
       "{\"sku\":\"é\\\"}\",\"qty\":7}\n```<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>"
       "now\n"
       "```json\n{}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
       both},
      {"deepseekv31",
       "On it.<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>order<｜tool▁sep｜>{\"sku\":\"é\\\"}\",\"qty\":7}"
       "<｜tool▁call▁end｜><｜tool▁call▁begin｜>now<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
       both},
      {"deepseekv32",
       "On it.\n\n<｜DSML｜function_calls>\n<｜DSML｜invoke name=\"order\">\n"
       "<｜DSML｜parameter name=\"sku\" string=\"true\">é\"}</｜DSML｜parameter>\n"
       "<｜DSML｜parameter name=\"qty\" string=\"false\">7</｜DSML｜parameter>\n</｜DSML｜invoke>\n"
       "<｜DSML｜invoke name=\"now\">\n{}\n</｜DSML｜invoke>\n</｜DSML｜function_calls>",
       both},
      {"glm45",
       "\nOn it.\n<tool_call>order\n<arg_key>sku</arg_key>\n<arg_value>é\"}</arg_value>"
       "<arg_key>qty</arg_key><arg_value>7</arg_value>\n</tool_call><tool_call>now</tool_call>",
       {.content = "\nOn it.", .calls = {order, now}}},

      // Channels.
      {"gpt-oss",
       "<|channel|>analysis<|message|>Two and\ntwo.<|end|><|start|>assistant<|channel|>final<|message|>to 4 "
       "<",
       {.reasoning = "Two and\ntwo.", .content = "to 4 <"}},
      {"gpt-oss", "<|channel|>final <|constrain|>json<|message|>{}<|return|>", {.content = "{}"}},
      {"gpt-oss",
       "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>On "
       "it.<|end|>"
       "<|start|>assistant<|channel|>commentary to=functions.order <|constrain|>json<|message|>"
       "{\"sku\":\"é\\\"}\",\"qty\":7}<|call|><|start|>assistant to=functions.now<|channel|>commentary json"
       "<|message|>{}<|call|>",
       {"Hm.", "On it.", {order, now}}},
      {"gpt-oss", " to=functions.now<|channel|>commentary<|message|>{}", {.calls = {now}}},
      {"gpt-oss", "<|channel|>analysis to=functions.now code<|message|>{}", {.calls = {now}}},
      {"gpt-oss",
       "<|channel|>commentary to=functions.now<|channel|>commentary<|message|> {}",
       {.calls = {now}}},
      {"gpt-oss",
       "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>analysis to=python "
       "code<|message|>b<|end|>"
       "<|start|>assistant<|channel|>commentary<|message|>c<|end|><|start|>assistant<|channel|>analysis<|"
       "message|>d",
       {.reasoning = "a\nb\nd", .content = "c"}},
      {"gpt-oss", "<|channel|>commentary to=functions.now<|message|>no object", {.content = "no object"}},
      {"gpt-oss", "goes on in the answer<|end|>", {.content = "goes on in the answer"}},
      {"gpt-oss", "<|channel|>analysis<|message|>a<|end|><|start|>assist", {.reasoning = "a"}},
      {"gpt-oss", "<|channel|>commentary to=functions.ord", {}},

      // As models stray from the form.
      {"hermes",
       R"(<tool_call>{"arguments": {"qty": 1}, "name": "order"}</tool_call>)",
       {.calls = {{"order", R"({"qty":1})"}}}},
      {"hermes",
       R"(<tool_call>{"name": "order", "arguments": "{\"qty\": 1}"}</tool_call>)",
       {.calls = {{"order", R"({"qty":1})"}}}},
      {"hermes", R"(<tool_call>{"name": "now"}</tool_call>)", {.calls = {now}}},
      {"hermes",
       "A\n<tool_call>{\"name\": \"now\", \"arguments\": {}\n</tool_call>\nB",
       {.content = "A\nB", .calls = {now}}},
      {"hermes",
       R"(<tool_call>{"name": "unlisted", "arguments": {"a": "</tool_call>"}}</tool_call>)",
       {.calls = {{"unlisted", R"({"a": "</tool_call>"})"}}}},

      // Cut short.
      {"hermes",
       R"(<tool_call>{"name": "order", "arguments": {"sku": "a)",
       {.calls = {{"order", R"({"sku": "a)"}}}},
      {"hermes", R"(<tool_call>{"name": "now", "arguments": {}}</tool_)", {.calls = {now}}},
      {"qwen3_coder",
       "<tool_call>\n<function=order>\n<parameter=sku>\na",
       {.calls = {{"order", R"({"sku":"a)"}}}},

      // Reasoning.
      {"hermes",
       "\n<think>\na\n\nb\n</think>\n\nc <think>d</think>\n",
       {.reasoning = "a\n\nb", .content = "c <think>d</think>\n"}},
      {"hermes", "<think>\n\n</think>\n\n4", {.content = "4"}},
      {"hermes", "<think>and so </thi", {.reasoning = "and so </thi"}},
      {"hermes",
       R"(<think>Maybe <tool_call>{"name": "now"}</tool_call></think>No.)",
       {.reasoning = R"(Maybe <tool_call>{"name": "now"}</tool_call>)", .content = "No."}},
  };
}

TEST(OutputParser, ReadsEveryFormatHoweverTheTextIsCut) {
  for (const Example& example : examples()) {
    expect_at_every_cut(syntax_of(example.format), example.text, example.expected);
  }
}

TEST(OutputParser, WhatIsNoCallStaysContentToTheByte) {
  for (const CallFormat& format : call_formats()) {
    for (const std::string text :
         {"  a < b \n", "<thin", "Write <tool_call> tags, or [TOOL_CALLS] here.",
          "<tool_call>{oops}</tool_call> ", R"(<tool_call>{"name": "no)",
          R"({"name": "Ada", "parameters": {}})", R"({"name": "now", "age": 3} )",
          R"(Try {"name": "now", "parameters": {}})", "<function=now> is how", "\n"}) {
      expect_at_every_cut(syntax_of(format.names.front()), text, {.content = text});
    }
  }
  const std::string marked = " <think>a</think><tool_call>{\"name\": \"now\"}</tool_call> ";
  expect_at_every_cut(nullptr, marked, {.content = marked});
}

TEST(OutputParser, APromptCanOpenTheReasoning) {
  expect_at_every_cut(syntax_of("", "qwen3", "Hi<think>\n"), "two and two</think>4", {"two and two", "4"});
  expect_at_every_cut(syntax_of("", "qwen3", "Hi<think>"), "<think>again</think>4", {"again", "4"});
  expect_at_every_cut(syntax_of("", "qwen3", "Hi<think></think>"), "4", {.content = "4"});
  expect_at_every_cut(syntax_of("", "deepseek-r1", "Hi"), "hm</think>4", {"hm", "4"});
  expect_at_every_cut(syntax_of("", "deepseek-r1", "Hi</think>"), "4", {.content = "4"});
  expect_at_every_cut(syntax_of("", "mistral"), "[THINK]hm[/THINK]4", {"hm", "4"});
  expect_at_every_cut(syntax_of("hermes", "qwen3", "<think>"),
                      R"(so look it up.</think><tool_call>{"name": "now", "arguments": {}}</tool_call>)",
                      {.reasoning = "so look it up.", .calls = {{"now", "{}"}}});
}

TEST(OutputParser, ChannelsAreReadForReasoningOrForCallsAlone) {
  const std::string thought = "<|channel|>analysis<|message|>Hm.<|end|>";
  const std::string text = thought + "<|start|>assistant to=functions.now<|channel|>commentary<|message|>{}";
  const Syntax calls = std::make_shared<OutputSyntax>(OutputSyntax{.calls = find_call_format("gpt-oss")});
  expect_at_every_cut(calls, text, {.content = thought, .calls = {{"now", "{}"}}});
  expect_at_every_cut(syntax_of("", "gpt-oss"), thought + "<|start|>assistant<|channel|>final<|message|>4\n",
                      {"Hm.", "4\n"});
  const std::string endless = "<|channel|>" + std::string(400, 'a');
  expect_at_every_cut(syntax_of("gpt-oss"), endless, {.content = endless});
}

TEST(OutputParser, TheSchemaTypesValuesWrittenWithoutQuotes) {
  const std::string cases[][3] = {{"sku", "00420", R"("00420")"},
                                  {"note", "false", R"("false")"},
                                  {"qty", "7", "7"},
                                  {"note", " a\n", R"(" a\n")"},
                                  {"note", "", R"("")"},
                                  {"note", R"("a")", R"("\"a\"")"},
                                  {"qty", "many", R"("many")"},
                                  {"gift", "True", "true"},
                                  {"tags", R"(["a", 1])", R"(["a", 1])"},
                                  {"tags", R"(['a"\\', "it's", 'None\'\x07', {'b': None}])",
                                   R"(["a\"\\", "it's", "None'\u0007", {"b": null}])"},
                                  {"unlisted", "None", R"("None")"},
                                  {"code", "1", R"("1")"},
                                  {"maybe", "12", R"("12")"},
                                  {"maybe", "None", "null"},
                                  {"either", "12", "12"},
                                  {"either", "true", R"("true")"},
                                  {"loop", "1", "1"},
                                  {"unlisted", "1.50", "1.50"},
                                  {"unlisted", "a", R"("a")"},
                                  {"qty", "12345678901234567890123", "12345678901234567890123"}};
  for (const auto& [key, written, typed] : cases) {
    expect_at_every_cut(
        syntax_of("qwen3_coder"),
        formatted(
            "<tool_call>\n<function=order>\n<parameter={}>\n{}\n</parameter>\n</function>\n</tool_call>", key,
            written),
        {.calls = {{"order", formatted(R"({{"{}":{}}})", key, typed)}}});
  }
}

TEST(OutputParser, PassesLongArgumentsOnBeforeTheyEnd) {
  for (const auto& [format, text] :
       {std::pair{"hermes", R"(<tool_call>{"name": "order", "arguments": {"sku":"abc)"},
        std::pair{"glm47", "<tool_call>order<arg_key>sku</arg_key><arg_value>abc"}}) {
    const std::vector<OutputPiece> expected = {{OutputPiece::Kind::kCall, "order"},
                                               {OutputPiece::Kind::kArguments, R"({"sku":"abc)"}};
    EXPECT_EQ(OutputParser(syntax_of(format)).push(text), expected);
  }
}

TEST(OutputParser, GarbledRepliesHaveOneReadingToo) {
  const std::vector<Example> all = examples();
  std::mt19937 random(1);  // NOLINT(cert-msc32-c,cert-msc51-cpp,bugprone-random-generator-seed)
  const auto cut = [&](std::string_view text) {
    size_t place = random() % (text.size() + 1);
    while (place < text.size() && (text[place] & 0xC0) == 0x80) ++place;
    return place;
  };
  for (const Example& example : all) {
    const Syntax syntax = syntax_of(example.format);
    for (int round = 0; round < 100; ++round) {
      std::string text(example.text);
      for (int splice = 0; splice < 2; ++splice) {
        const std::string_view other = random() % 2 == 0 ? example.text : all[random() % all.size()].text;
        text.resize(cut(text));
        text += other.substr(cut(other));
      }
      ASSERT_EQ(parse_in_pieces(syntax, text, 1, 1 + random() % 4), parse_output(syntax, text)) << text;
    }
  }
}

}  // namespace
}  // namespace katydid
