// Errors, limits and OpenAI's spellings. Agreement with jinja2 and transformers is in test_chat_template.py.

#include "text/chat_template.h"

#include <gtest/gtest.h>

#include <string>
#include <thread>
#include <vector>

#include "base/json.h"
#include "tests/support/errors.h"
#include "tests/support/files.h"
#include "text/jinja/strings.h"
#include "text/jinja/template.h"

namespace katydid {
namespace {

using jinja::repeated;
using ::testing::HasSubstr;

constexpr const char* kPing = R"([{"role": "user", "content": "ping"}])";
constexpr const char* kTwoParts =
    R"([{"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]}])";
constexpr const char* kEcho = "{% for m in messages %}{{ '<' + m.content + '>' }}{% endfor %}";

Json json(std::string_view text) { return parse_json(text, "the test"); }

std::string render(const std::string& source, const jinja::Limits& limits = {}) {
  return jinja::Template(source, "sample").render({}, limits);
}

TEST(Jinja, SyntaxErrorsNameTheLine) {
  const std::pair<const char*, const char*> cases[] = {
      {"a\n{{ x|nope }}", "sample, line 2: there is no filter named 'nope'"},
      {"a\r\n\r\n{{ x is nope }}", "line 3: there is no test named 'nope'"},
      {"{#\n#}\n{% include 'x' %}", "line 3: the tag 'include' is not supported"},
      {"\n{% if x %}\n\n", "line 2: this block has no 'endif'"},
      {"{% for x in y -%}\n\n{% endif %}", "line 3: expected 'endfor', found 'endif'"},
      {"{{ 'a\nb' +\n }}", "line 3: expected an expression, found '}}'"},
      {"\n{{ 'open\n\n }}", "line 2: a string is never closed"},
      {"{{ '\\u12' }}", "escape is cut short"},
      {"{% break %}", "'break' is outside a loop"},
      {"a\ngr\xF6\xDF", "line 2: the text is not UTF-8"},
  };
  for (const auto& entry : cases) EXPECT_FAILS_WITH(render(entry.first), entry.second);
}

TEST(Jinja, FailuresNameTheLineAndCause) {
  const std::pair<const char*, const char*> cases[] = {
      {"\n{{ a.b }}", "line 2: 'a' is undefined"},
      {"{% macro m(x) %}\n{{ 'a' + x }}\n{% endmacro %}\n{{ m(none) }}",
       "line 2: '+' does not work between str and None"},
      {"{{ [].append(1) }}", "a template may not change a list"},
      {"{% if true %}\n{{ 1|nope }}{% endif %}", "line 2: there is no filter named 'nope'"},
      {"{{ 'a'|replace('a') }}", "the argument 'new' is missing"},
      {"{{ 10 ** 100 }}", "an integer grows too large"},
  };
  for (const auto& entry : cases) EXPECT_FAILS_WITH(render(entry.first), entry.second);
}

TEST(Jinja, DeepTemplatesAreRefused) {
  for (const char* opener : {"(", "[", "not ", "-", "1 if 1 else ", "f("}) {
    const std::string closer = opener[0] == '[' ? "]" : std::string_view(opener).ends_with('(') ? ")" : "";
    EXPECT_FAILS_WITH(render("{{ " + repeated(opener, 2000) + "1" + repeated(closer, 2000) + " }}"),
                      "nests too deeply");
  }
  EXPECT_FAILS_WITH(render(repeated("{% if 1 %}", 2000)), "nests too deeply");
  EXPECT_FAILS_WITH(render("{{ 1" + repeated(" + 1", 2000) + " }}"), "too long");
  EXPECT_EQ(render("{{ 1" + repeated(" + 1", 499) + " }}"), "500");
}

TEST(Jinja, WorkIsBounded) {
  const jinja::Limits limits{.steps = 300'000, .text_bytes = 100'000};
  const auto growing = [](const std::string& start, const std::string& next) {
    return "{% set n = namespace(v=" + start + ") %}{% for i in range(400) %}{% set n.v = " + next +
           " %}{% endfor %}";
  };
  const std::pair<std::string, const char*> cases[] = {
      {"{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "recursion goes too deep"},
      {"{% for x in [1] recursive %}{{ loop([1]) }}{% endfor %}", "recursion goes too deep"},
      {"{% set n = namespace() %}{% set n.v = n %}{{ n }}", "recursion goes too deep"},
      {"{% set r = range(9999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}", "300000 steps"},
      {"{{ [1] * 10 ** 15 }}", "steps"},
      {"{{ [1]|batch(10 ** 15, 0)|list }}", "steps"},
      {"{{ range(10 ** 9) }}", "more than 100000 items"},
      {"{{ 'ab' * 10 ** 30 }}", "the text grows beyond"},
      {"{{ '%999999999999d' % 1 }}", "the text grows beyond"},
      {"{{ [[1]]|tojson(indent=10 ** 12) }}", "the text grows beyond"},
      {"{% for i in range(9999) %}{{ 'a' * 99 }}{% endfor %}", "the text grows beyond"},
      {growing("'a'", "n.v ~ n.v"), "the text grows beyond"},
      {growing("[1]", "n.v + n.v"), "steps"},
      {growing("1", "[n.v]"), "nests deeper"},
      {growing("1", "[n.v, n.v] if i < 60 else n.v|tojson"), "the text grows beyond"},
  };
  for (const auto& entry : cases) EXPECT_FAILS_WITH(render(entry.first, limits), entry.second);
}

TEST(Jinja, ValuesMayOutliveTheirBlocks) {
  const std::string start = "{% set n = namespace() %}";
  EXPECT_EQ(render(start + "{% for x in 'abc' %}{% set n.v = loop %}{% endfor %}{{ n.v.length }}"), "3");
  EXPECT_EQ(render(start + "{% for i in range(50000) %}{% set m = namespace() %}{% set m.v = n.v %}"
                           "{% set n.v = m %}{% endfor %}chained"),
            "chained");
  EXPECT_FAILS_WITH(
      render(start + "{% with %}{% macro m() %}{% endmacro %}{% set n.v = m %}{% endwith %}{{ n.v() }}"),
      "after the block that defined it has ended");
}

class ChatTemplateTest : public ::testing::Test {
 protected:
  ChatTemplate load(const std::string& replacement = "") const {
    return ChatTemplate::load(folder_.path(), replacement).value();
  }

  // "field: message"
  std::string refusal(const std::string& source, std::string_view messages,
                      const ChatTemplateOptions& options = {}) {
    try {
      return "accepted: " + load(source).render(json(messages), options);
    } catch (const InvalidRequest& error) {
      return error.field() + ": " + error.what();
    }
  }

  testing::TemporaryFolder folder_;
};

TEST_F(ChatTemplateTest, IsAbsentWhenTheModelHasNone) {
  EXPECT_FALSE(ChatTemplate::load(folder_.path()));
  folder_.write("tokenizer_config.json", R"({"chat_template": null})");
  EXPECT_FALSE(ChatTemplate::load(folder_.path()));
  folder_.write("chat_template.json", R"({"chat_template": "last resort"})");
  EXPECT_EQ(load().render(json(kPing)), "last resort");
}

TEST_F(ChatTemplateTest, ReadsFilesAsWindowsSavesThem) {
  folder_.write("tokenizer_config.json", "\xEF\xBB\xBF{\r\n\"bos_token\": \"<s>\"}\r\n");
  const auto path = folder_.write("chat_template.jinja",
                                  "\xEF\xBB\xBF{{ bos_token }}\r\n  {% for m in messages %}\r\n{{ m.content "
                                  "+ '\r\n' }}{% endfor %}end\r\n");
  EXPECT_EQ(load().render(json(kPing)), "<s>\nping\nend");
  EXPECT_EQ(load(path.string()).render(json(kPing)), "<s>\nping\nend");
}

TEST_F(ChatTemplateTest, LoadErrorsNameTheFile) {
  folder_.write("tokenizer_config.json", R"({"chat_template": 3})");
  EXPECT_FAILS_WITH(load(), "tokenizer_config.json: chat_template must be a string");
  folder_.write("tokenizer_config.json", R"({"chat_template": [{"name": "tool_use", "template": "\n{{"}]})");
  EXPECT_FAILS_WITH(load(), "tokenizer_config.json: chat_template 'tool_use', line 2");
  folder_.write("chat_template.jinja", "\n\n{{ messages|nope }}");
  EXPECT_FAILS_WITH(load(), "chat_template.jinja, line 3: there is no filter named 'nope'");
  folder_.write("chat_template.jinja", "\n");
  EXPECT_FAILS_WITH(load(), "chat_template.jinja is empty");
  EXPECT_FAILS_WITH(load("mistyped.jinja"), "--chat-template: 'mistyped.jinja' is not a file");
  EXPECT_FAILS_WITH(load("{% nope %}"), "--chat-template, line 1");
  EXPECT_FAILS_WITH(load(folder_.write("other.json", "{}").string()), "other.json has no chat_template");
}

TEST_F(ChatTemplateTest, AReplacementMayBeLongerThanAnyPath) {
  folder_.write("chat_template.jinja", "{% broken");
  EXPECT_EQ(load("{# " + repeated("x", 9000) + " #}" + kEcho).render(json(kPing)), "<ping>");
}

TEST_F(ChatTemplateTest, ToolsKeepTheirKeyOrderAndLetters) {
  const Json tools = json(R"([{"properties":{"zeta":1,"alpha":2.0},"description":"größe < 5 & it's new"}])");
  EXPECT_EQ(load("{{ tools|tojson(ensure_ascii=False) }}").render(json(kPing), {.tools = &tools}),
            R"([{"properties": {"zeta": 1, "alpha": 2.0}, "description": "größe < 5 & it's new"}])");
}

TEST_F(ChatTemplateTest, ContentTakesTheFormThatTheTemplateReads) {
  EXPECT_EQ(load(kEcho).render(json(kTwoParts)), "<a\nb>");
  EXPECT_EQ(load("{{ messages[0].content|trim }}").render(json(kTwoParts)), "a\nb");
  EXPECT_EQ(load("{{ messages[0].content[0].text }}").render(json(kTwoParts)), "a\nb");
  const ChatTemplate looping = load("{% for p in messages[0].content %}<{{ p.text }}>{% endfor %}");
  EXPECT_EQ(looping.render(json(kTwoParts)), "<a><b>");
  EXPECT_EQ(looping.render(json(kPing)), "<ping>");
  EXPECT_EQ(looping.render(json(kTwoParts), {.add_generation_prompt = false, .continue_final_message = true}),
            "<a><b");
  EXPECT_EQ(load(kEcho).render(json(R"([{"role": "assistant", "content": null}, {"role": "user"}])")),
            "<><>");
}

TEST_F(ChatTemplateTest, ToolCallsTakeTheFormThatTheTemplateReads) {
  const auto call = [&](const std::string& source, const Json& arguments) {
    Json messages = json(R"([{"role": "assistant", "content": null, "tool_calls": [{"function": {}}]}])");
    messages[0]["tool_calls"][0]["function"]["arguments"] = arguments;
    return load("{% for m in messages %}{% for c in m.tool_calls %}" + source + "{% endfor %}{% endfor %}")
        .render(messages);
  };
  const std::string wants_object = "{{ m.content }}{{ c.function.arguments|tojson }}";
  EXPECT_EQ(call(wants_object, R"({"b":1,"a":2})"), R"({"b": 1, "a": 2})");
  EXPECT_EQ(call(wants_object, ""), "{}");
  EXPECT_EQ(call(wants_object, "{cut"), R"("{cut")");
  const std::string wants_text = "{% if m.content is none %}{{ '=' + c.function.arguments }}{% endif %}";
  EXPECT_EQ(call(wants_text, R"({"b":1})"), R"(={"b":1})");
  EXPECT_EQ(call(wants_text, json(R"({"b":1})")), R"(={"b": 1})");
}

TEST_F(ChatTemplateTest, BadRequestsNameTheField) {
  const std::pair<const char*, const char*> cases[] = {
      {"[]", "messages: messages must be a list"},
      {R"(["hi"])", "messages: messages[0] must be an object"},
      {R"([{"role": "user", "content": 3}])", "messages: messages[0].content must be"},
      {R"([{"role": "user", "content": [{"type": "text"}]}])",
       "messages: messages[0].content[0].text must be"},
      {R"([{"role": "user", "content": ["a", {"type": "image_url"}]}])",
       "messages: messages[0].content[1] has type 'image_url'"},
      {R"([{"role": "assistant", "tool_calls": "f"}])", "messages: messages[0].tool_calls must be a list"},
  };
  for (const auto& [messages, expected] : cases) EXPECT_THAT(refusal(kEcho, messages), HasSubstr(expected));

  EXPECT_EQ(refusal("{{ raise_exception('Take turns.') }}", kPing),
            "messages: the chat template refuses these messages: Take turns.");
  EXPECT_EQ(refusal("\n{{ messages[0].name.first }}", kPing),
            "messages: the chat template fails on these messages at line 2: 'name' is undefined");
  const Json object = json(R"({"messages": []})");
  EXPECT_THAT(refusal(kEcho, kPing, {.tools = &object}), HasSubstr("tools: tools must be a list"));
  EXPECT_THAT(refusal(kEcho, kPing, {.variables = &object}), HasSubstr("chat_template_kwargs: "));
  EXPECT_THAT(refusal(kEcho, kPing, {.continue_final_message = true}), HasSubstr("cannot both be set"));
  EXPECT_THAT(refusal("{{ 1 }}", kPing, {.add_generation_prompt = false, .continue_final_message = true}),
              HasSubstr("continue_final_message: "));
}

TEST_F(ChatTemplateTest, AFunctionGetsAnEmptyDescriptionOnlyWhereItMustHaveOne) {
  const Json tools = json(R"([{"function": {"name": "f"}}])");
  const auto rendered = [&](const char* source) {
    return load(source).render(json(kPing), {.tools = &tools});
  };
  EXPECT_EQ(rendered("{% for t in tools or [] %}{{ '// ' + t.function.description }}{% endfor %}"), "// ");
  EXPECT_EQ(rendered("{{ tools | tojson }}"), R"([{"function": {"name": "f"}}])");
}

TEST_F(ChatTemplateTest, AnEmptyListOfCallsIsNone) {
  EXPECT_EQ(load("{{ 'tool_calls' in messages[0] }}")
                .render(json(R"([{"role": "assistant", "content": "a", "tool_calls": []}])")),
            "False");
}

TEST_F(ChatTemplateTest, RendersOnManyThreadsAtOnce) {
  const ChatTemplate chat = load(
      "{% set n = namespace(v=0) %}{% for i in range(count) %}{% set n.v = n.v + 1 %}{% endfor %}{{ n.v }}");
  std::vector<std::jthread> threads;
  for (int count = 1000; count < 1004; ++count) {
    threads.emplace_back([&chat, count] {
      const Json variables = {{"count", count}};
      for (int turn = 0; turn < 5; ++turn) {
        EXPECT_EQ(chat.render(json(kPing), {.variables = &variables}), std::to_string(count));
      }
    });
  }
}

}  // namespace
}  // namespace katydid
