#include <gmock/gmock.h>

#include <regex>
#include <set>

#include "tests/engine/tiny_engine.h"
#include "tests/support/scripted_backend.h"

namespace katydid::testing {
namespace {

using ::testing::HasSubstr;
using ConstraintTest = TinyEngineTest;

Request constrained(const std::string& regex, uint64_t seed = 0) {
  Request request = seeded_request(seed, 20, 80);
  for (int32_t& token : request.prompt) token %= 128;  // so that it ends with a whole character
  request.sampling.ignore_eos = false;
  request.sampling.constraint =
      std::make_shared<Constraint>(Constraint{Constraint::Kind::kRegex, regex, "shape"});
  return request;
}

TEST_F(ConstraintTest, OverlapAndPreemptionChangeNoReply) {
  const std::string regex = "([a-f][0-9]-){15,20}!";
  std::vector<Request> requests;
  for (uint64_t seed = 0; seed < 12; ++seed) {
    requests.push_back(seed % 3 == 0 ? seeded_request(seed, 20, 60) : constrained(regex, seed));
  }
  Engine plain(options_);
  const std::vector<Event> expected = generate_together(plain, requests);

  options_.max_total_tokens = 256;
  DeviceScript script;
  Engine crowded = script.start(options_);
  const std::vector<Event> actual = generate_together(crowded, requests, &script);
  EXPECT_GT(crowded.statistics().preemptions, 0);
  for (size_t index = 0; index < requests.size(); ++index) {
    EXPECT_EQ(actual[index].logprobs, expected[index].logprobs) << index;
    if (!requests[index].sampling.constraint) continue;
    EXPECT_TRUE(std::regex_match(actual[index].text, std::regex(regex))) << actual[index].text;
    EXPECT_EQ(actual[index].finish_reason, FinishReason::kStop);
  }
}

TEST_F(ConstraintTest, EachChoiceFollowsItAlone) {
  Request request = constrained("a{9}|b{9}|c{9}");
  request.n = 40;
  std::set<std::string> texts;
  for (const Event& choice : Engine(options_).generate(request)) texts.insert(choice.text);
  EXPECT_THAT(texts, ::testing::ElementsAre("aaaaaaaaa", "bbbbbbbbb", "ccccccccc"));
}

TEST_F(ConstraintTest, LogprobsAreTheModelsOwn) {
  Engine engine(options_);
  const PositionLogprobs masked = engine.generate(constrained("x")).at(0).logprobs.at(0);
  Request biased = constrained("x");
  biased.sampling.constraint = nullptr;
  biased.sampling.logit_bias = {{'x', 100}};
  EXPECT_EQ(masked, engine.generate(biased).at(0).logprobs.at(0));
}

TEST_F(ConstraintTest, EndsAsSoonAsItMayOrMust) {
  Engine engine(options_);
  const auto reply = [&](const std::string& regex, const SamplingParameters& changes) {
    Request request = constrained(regex);
    request.sampling.logit_bias = {{kEos, 100}, {';', 50}};
    request.sampling.min_tokens = changes.min_tokens;
    request.sampling.ignore_eos = changes.ignore_eos;
    request.sampling.stop = changes.stop;
    request.sampling.stop_token_ids = changes.stop_token_ids;
    const Event event = engine.generate(request).at(0);
    EXPECT_EQ(event.finish_reason, FinishReason::kStop);
    return event.text;
  };
  EXPECT_EQ(reply("a{2,6}", {}), "aa");
  EXPECT_EQ(reply("a{2,6}", {.min_tokens = 4}), "aaaa");
  EXPECT_EQ(reply("a{2,6}", {.min_tokens = 20}), "aaaaaa");
  EXPECT_EQ(reply("a{2,6}", {.ignore_eos = true}), "aaaaaa");
  EXPECT_EQ(reply("a{2,6}", {.stop_token_ids = {';'}, .ignore_eos = true}), "aa");
  EXPECT_EQ(reply("ab;cd", {.stop_token_ids = {';'}}), "ab");
  EXPECT_EQ(reply("abcd", {.stop = {"bc"}}), "a");
}

TEST_F(ConstraintTest, AllowsOnlyTheSpecialTokensThatItNames) {
  Engine engine(options_);
  Request request = constrained("[<s>]{3}");
  request.sampling.logit_bias = {{kBos, 100}};
  const Event named = engine.generate(request).at(0);
  EXPECT_THAT(named.tokens, ::testing::ElementsAre(kBos, kEos));
  EXPECT_EQ(named.text, "<s>");
  request.sampling.constraint = constrained("[><s]{3}").sampling.constraint;
  EXPECT_EQ(engine.generate(request).at(0).tokens.size(), 4U);
}

TEST_F(ConstraintTest, AReplyThatBreaksItFailsAlone) {
  DeviceScript script;
  Engine engine = script.start(options_);
  script.force_reply(20, byte_tokens("z"));
  const std::vector<Event> replies =
      generate_together(engine, {constrained("a+"), seeded_request(1, 30, 10)});
  EXPECT_EQ(replies[0].finish_reason, FinishReason::kError);
  EXPECT_THAT(replies[0].error, HasSubstr("shape"));
  EXPECT_EQ(replies[1].finish_reason, FinishReason::kLength);
}

TEST_F(ConstraintTest, OutcomesAreRemembered) {
  const Engine engine(options_);
  EXPECT_TRUE(EngineSeam::needs_compiling(engine, constrained("a+")));
  engine.validate(constrained("a+"));
  EXPECT_FALSE(EngineSeam::needs_compiling(engine, constrained("a+", 1)));
  EXPECT_THROW(engine.validate(constrained("(a")), InvalidRequest);
  EXPECT_FALSE(EngineSeam::needs_compiling(engine, constrained("(a")));
  EXPECT_THROW(engine.validate(constrained("(a")), InvalidRequest);
}

TEST_F(ConstraintTest, OneThatIsTooLargeIsNotKept) {
  const Engine engine(options_);
  const Request request = constrained(std::string(600'000, 'a'));
  EXPECT_THROW(engine.validate(request), InvalidRequest);
  EXPECT_TRUE(EngineSeam::needs_compiling(engine, request));
}

}  // namespace
}  // namespace katydid::testing
