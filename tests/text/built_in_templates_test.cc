#include <gtest/gtest.h>

#include <fstream>

#include "base/json.h"
#include "tests/support/errors.h"
#include "tests/support/files.h"
#include "text/chat_template.h"
#include "text/output/formats.h"

namespace katydid::testing {
namespace {

constexpr std::string_view kArchitecture = "DeepseekV32ForCausalLM";
constexpr std::string_view kTools = R"([{"type": "function", "function": {"name": "order"}}])";
constexpr std::string_view kRoundOfCalls = R"([
  {"role": "user", "content": "Buy"},
  {"role": "assistant", "content": null, "reasoning_content": "Hm", "tool_calls": [
    {"function": {"name": "order", "arguments": "{\"sku\": \"é\\\"\", \"sizes\": [7, true]}"}},
    {"function": {"name": "now", "arguments": "{}"}}]},
  {"role": "tool", "content": "done"},
  {"role": "tool", "content": [{"type": "text", "text": "noon"}]}])";

class DeepseekTemplate : public ::testing::Test {
 protected:
  std::string render(const Json& messages, const Json& variables = {}, const Json& tools = {}) const {
    return template_.render(messages, {.tools = &tools, .variables = &variables});
  }

  const TemporaryFolder folder_;
  const ChatTemplate template_ = ChatTemplate::load(folder_.path(), "", kArchitecture).value();
};

TEST_F(DeepseekTemplate, ServesOnlyItsArchitectureAndYieldsToTheModelsOwn) {
  EXPECT_FALSE(ChatTemplate::load(folder_.path(), "", "DeepseekV3ForCausalLM"));
  std::ofstream(folder_.path() / "chat_template.jinja") << "own";
  EXPECT_EQ(ChatTemplate::load(folder_.path(), "", kArchitecture)->render(Json::parse(kRoundOfCalls)), "own");
}

TEST_F(DeepseekTemplate, ThinksOnlyWhenAskedAndDropsEarlierReasoning) {
  const Json chat =
      Json::parse(R"([{"role": "system", "content": "Be brief."}, {"role": "user", "content": "A"},
      {"role": "assistant", "content": "B", "reasoning_content": "Hm"}, {"role": "user", "content": "C"}])");
  const std::string start =
      "<｜begin▁of▁sentence｜>Be brief.<｜User｜>A<｜Assistant｜></think>B<｜end▁of▁sentence｜>"
      "<｜User｜>C<｜Assistant｜>";
  EXPECT_EQ(render(chat), start + "</think>");
  EXPECT_EQ(render(chat, {{"thinking", false}}), start + "</think>");
  EXPECT_EQ(render(chat, {{"thinking", true}}), start + "<think>");
  EXPECT_EQ(render(chat, {{"enable_thinking", true}}), start + "<think>");
  EXPECT_EQ(render(Json::array({chat[1], chat[3]})),
            "<｜begin▁of▁sentence｜><｜User｜>A<｜Assistant｜></think><｜User｜>C<｜Assistant｜></think>");
  EXPECT_FAILS_WITH(render(Json::parse(R"([{"role": "critic", "content": "A"}])")), "no role critic");
}

TEST_F(DeepseekTemplate, WritesCallsAndResultsAndKeepsReasoningThroughThem) {
  const std::string question = "<｜begin▁of▁sentence｜><｜User｜>Buy<｜Assistant｜>";
  const std::string round =
      "\n\n<｜DSML｜function_calls>\n<｜DSML｜invoke name=\"order\">\n"
      "<｜DSML｜parameter name=\"sku\" string=\"true\">é\"</｜DSML｜parameter>\n"
      "<｜DSML｜parameter name=\"sizes\" string=\"false\">[7, true]</｜DSML｜parameter>\n</｜DSML｜invoke>\n"
      "<｜DSML｜invoke name=\"now\">\n\n</｜DSML｜invoke>\n</｜DSML｜function_calls><｜end▁of▁sentence｜>"
      "\n\n<function_results>\n<result>done</result>\n<result>noon</result>\n</function_results>\n\n";
  const Json messages = Json::parse(kRoundOfCalls);
  EXPECT_EQ(render(messages), question + "</think>" + round + "</think>");
  EXPECT_EQ(render(messages, {{"thinking", true}}), question + "<think>Hm</think>" + round + "<think>");
}

TEST_F(DeepseekTemplate, ListsToolsAfterTheSystemPrompt) {
  const std::string prompt =
      render(Json::parse(R"([{"role": "system", "content": "S"}, {"role": "user", "content": "A"}])"), {},
             Json::parse(kTools));
  EXPECT_THAT(prompt, ::testing::StartsWith("<｜begin▁of▁sentence｜>S\n\n## Tools\n\n"));
  EXPECT_THAT(prompt, ::testing::EndsWith("<functions>\n{\"name\": \"order\"}\n</functions>\n"
                                          "<｜User｜>A<｜Assistant｜></think>"));
}

TEST_F(DeepseekTemplate, ItsFormatsAreRecognised) {
  const TemplateTrial trial = [&](const Json& messages, const Json& tools, const Json& variables) {
    return std::optional(render(messages, variables, tools));
  };
  EXPECT_EQ(recognize_call_format(trial), find_call_format("deepseekv32"));
  EXPECT_EQ(recognize_reasoning_format(trial), find_reasoning_format("deepseek-v3"));
}

}  // namespace
}  // namespace katydid::testing
