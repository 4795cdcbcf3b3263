// Input: a template, and optionally a request with messages, tools and variables. Without one, the template
// sees the variables that seeds.py has saved.

#include <optional>

#include "base/json.h"
#include "tests/fuzz/harness.h"
#include "tests/support/files.h"
#include "text/chat_template.h"
#include "text/jinja/template.h"
#include "text/unicode.h"

namespace katydid::fuzz {
namespace {

// A thousandth of the real limits, so that work which they fail to count stands out.
constexpr jinja::Limits kLimits{.steps = 20'000, .text_bytes = size_t{64} << 10};

void check_text(std::string_view text) {
  require(unicode::find_invalid(text) == std::string_view::npos, "a prompt is UTF-8");
}

// False if the template is faulty or runs into a limit.
bool check_rendering(std::string_view source, const jinja::Dict& variables) {
  const TimeLimit limit(1);
  std::optional<jinja::Template> program;
  if (!accepts([&] { program.emplace(source, "the template"); })) return false;
  std::string text;
  try {
    text = program->render(variables, kLimits);
  } catch (const Error& error) {
    const std::string_view message = error.what();
    if (!message.empty()) check_refusal(error);  // raise_exception('') has none
    return message.find("steps") == message.npos && message.find("grows beyond") == message.npos;
  }
  require(text.size() <= kLimits.text_bytes, "the text stays within its limit");
  check_text(text);
  if (source.find("strftime_now") == source.npos) {
    require(text == program->render(variables, kLimits), "rendering changes neither template nor variables");
  }
  return true;
}

void check_conversation(std::string_view source, Json request) {
  const testing::TemporaryFolder folder;
  folder.write("chat_template.jinja", source);
  folder.write("tokenizer_config.json", R"({"bos_token": "<s>", "eos_token": "</s>"})");
  std::optional<ChatTemplate> chat;
  if (!accepts([&] { chat = ChatTemplate::load(folder.path()); })) return;
  const Json messages = request["messages"];
  const Json tools = request["tools"];
  const Json variables = request["variables"];
  try {
    check_text(chat->render(messages, {.tools = &tools,
                                       .variables = &variables,
                                       .add_generation_prompt = request["add_generation_prompt"] == true,
                                       .continue_final_message = request["continue_final_message"] == true}));
  } catch (const InvalidRequest& refusal) {
    check_refusal(refusal);
  }
}

}  // namespace

void test_input(std::string_view input) {
  static const jinja::Value saved = jinja::Value::from_json(read_json_file("variables.json"));
  const std::vector<std::string_view> texts = sections(input, 2);
  Json request;
  if (texts[1].empty() || !accepts([&] { request = parse_json(texts[1], "the request"); }) ||
      !request.is_object()) {
    check_rendering(texts[0], saved.dict());
  } else if (check_rendering(texts[0], jinja::Value::from_json(request).dict())) {
    check_conversation(texts[0], request);
  }
}

}  // namespace katydid::fuzz
