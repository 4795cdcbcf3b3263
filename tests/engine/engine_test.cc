#include <atomic>
#include <cmath>
#include <future>
#include <set>

#include "backends/cuda/cuda_backend.h"
#include "tests/engine/tiny_engine.h"
#include "tests/support/errors.h"
#include "tests/support/scripted_backend.h"

namespace katydid::testing {
namespace {

using ::testing::HasSubstr;
using Stop = decltype(Event::matched_stop);

class EngineTest : public TinyEngineTest {
 protected:
  // The events of a reply that is forced to be `tokens`.
  std::vector<Event> forced_events(const std::vector<int32_t>& tokens, SamplingParameters sampling) {
    Engine engine = script_.start(options_);
    script_.force_reply(1, tokens);
    sampling.max_tokens = static_cast<int32_t>(tokens.size());
    return Submission(engine, {.prompt = {kBos}, .sampling = sampling}).events();
  }

  Event forced(const std::vector<int32_t>& tokens, const SamplingParameters& sampling) {
    Event joined;
    for (const Event& event : forced_events(tokens, sampling)) joined.append(event);
    return joined;
  }

  static bool drains(const Engine& engine) {
    return eventually([&] {
      const Statistics statistics = engine.statistics();
      return statistics.running + statistics.queued + statistics.used_tokens == 0;
    });
  }

  DeviceScript script_;
};

// Text and stops

TEST_F(EngineTest, NeverSendsPartOfACharacter) {
  std::vector<std::string> pieces;
  for (const Event& event : forced_events(byte_tokens("🦩 鱻 𝄞"), {})) {
    if (!event.text.empty()) pieces.push_back(event.text);
  }
  EXPECT_EQ(pieces, (std::vector<std::string>{"🦩", " ", "鱻", " ", "𝄞"}));
}

TEST_F(EngineTest, AStopStringEndsTheReplyAtTheTokenThatCompletesIt) {
  const std::vector<int32_t> reply = byte_tokens("red green blue black");
  const Event stopped = forced(reply, {.stop = {"een blu"}});
  EXPECT_EQ(stopped.text, "red gr");
  EXPECT_EQ(stopped.tokens, byte_tokens("red green blu"));
  EXPECT_EQ(stopped.completion_tokens, 13);
  EXPECT_EQ(stopped.finish_reason, FinishReason::kStop);
  EXPECT_TRUE(stopped.matched_stop == Stop("een blu"));

  const Event unstopped = forced(reply, {.stop = {"black!"}});
  EXPECT_EQ(unstopped.text, "red green blue black");
  EXPECT_EQ(unstopped.finish_reason, FinishReason::kLength);
  EXPECT_EQ(forced(reply, {.stop = {"black"}}).finish_reason, FinishReason::kStop);
  EXPECT_EQ(forced(reply, {.stop = {"een"}, .keep_stop_text = true}).text, "red green");
  EXPECT_EQ(forced(reply, {.min_tokens = 5, .stop = {" "}}).text, "red green");
}

TEST_F(EngineTest, AStopPatternEndsTheReplyAsAStringDoes) {
  const std::vector<int32_t> reply = byte_tokens("red 1 green 鱻 42; blue");
  const Event stopped = forced(reply, {.stop_regex = {"", R"(\w \d+;)"}});
  EXPECT_EQ(stopped.text, "red 1 green ");
  EXPECT_EQ(stopped.tokens, byte_tokens("red 1 green 鱻 42;"));
  EXPECT_EQ(stopped.finish_reason, FinishReason::kStop);
  EXPECT_TRUE(stopped.matched_stop == Stop(R"(\w \d+;)"));
  EXPECT_EQ(forced(reply, {.stop_regex = {R"(\d)"}, .keep_stop_text = true}).text, "red 1");
  EXPECT_EQ(forced(reply, {.min_tokens = 5, .stop_regex = {R"(\d)"}}).text, "red 1 green 鱻 ");
  EXPECT_EQ(forced(reply, {.stop_regex = {"blue."}}).text, "red 1 green 鱻 42; blue");
}

TEST_F(EngineTest, AStopPatternThatExplodesFailsItsOwnRequestAlone) {
  Engine engine = script_.start(options_);
  script_.force_reply(1, std::vector<int32_t>(60, 'a'));
  const std::vector<Event> replies = generate_together(
      engine,
      {{{kBos}, {.max_tokens = 60, .stop_regex = {"(a|aa|aaa)+[bc]"}}}, {{kBos}, {.max_tokens = 60}}});
  EXPECT_THAT(replies[0].error, HasSubstr("stop_regex (a|aa|aaa)+[bc] is too costly"));
  EXPECT_EQ(replies[1].text, std::string(60, 'a'));
  EXPECT_TRUE(drains(engine));
}

TEST_F(EngineTest, StopTokensAndTheEndOfSequence) {
  const std::vector<int32_t> reply{'a', kEos, 'b', 'c', 'd'};
  const Event ended = forced(reply, {});
  EXPECT_EQ(ended.tokens, (std::vector<int32_t>{'a', kEos}));
  EXPECT_TRUE(ended.matched_stop == Stop(kEos));
  EXPECT_EQ(forced(reply, {.ignore_eos = true}).text, "abcd");
  EXPECT_EQ(forced(reply, {.ignore_eos = true, .skip_special_tokens = false}).text, "a</s>bcd");
  EXPECT_EQ(forced(reply, {.stop = {"bx"}, .stop_token_ids = {'c'}, .ignore_eos = true}).text, "ab");
  EXPECT_EQ(forced(reply, {.stop_token_ids = {'c'}, .ignore_eos = true, .keep_stop_text = true}).text, "abc");
}

TEST_F(EngineTest, AStopStringFreesTheRequestHoweverFarTheStepsRanAhead) {
  Engine engine = script_.start(options_);
  script_.force_reply(1, byte_tokens("ab"));
  std::vector<int32_t> tokens;
  std::promise<void> done;
  engine.submit({.prompt = {kBos}, .sampling = {.stop = {"b"}, .ignore_eos = true}}, [&](const Event& event) {
    EXPECT_TRUE(eventually([&] { return engine.statistics().steps > 20; }));
    tokens.insert(tokens.end(), event.tokens.begin(), event.tokens.end());
    if (event.last) done.set_value();
  });
  done.get_future().wait();
  EXPECT_TRUE(drains(engine));
  EXPECT_EQ(tokens, byte_tokens("ab"));
  EXPECT_EQ(engine.statistics().generated_tokens, 2);
}

TEST_F(EngineTest, ReportsTheCheckpointsModelType) { EXPECT_EQ(Engine(options_).info().model_type, "llama"); }

TEST_F(EngineTest, ChatAndPlainPromptsEachHaveOneBos) {
  const Engine engine(options_);
  EXPECT_EQ(engine.detokenize(engine.tokenize("ping"), false), "<s>ping");
  EXPECT_EQ(engine.detokenize(engine.tokenize_chat({{"user", "ping"}}), false), "<s>user:ping;>");
  Conversation conversation{.messages = R"([{"role": "user", "content": "ping"}])",
                            .tools = R"([{"z":1,"a":2}])",
                            .variables = R"({"cue": "go"})"};
  EXPECT_EQ(engine.render_chat(conversation), R"(<s>user:ping;[{"z": 1, "a": 2}]go>)");
  conversation.tools = "[";
  EXPECT_THROW(engine.render_chat(conversation), InvalidRequest);
  EXPECT_THROW(engine.tokenize("\xFF"), InvalidRequest);
}

// Sampling

TEST_F(EngineTest, MinTokensHoldsBackAnEndThatIsBiasedToComeAtOnce) {
  Engine engine(options_);
  Request request{.prompt = {kBos}, .sampling = {.logit_bias = {{kEos, 100}}}};
  EXPECT_EQ(engine.generate(request).front().tokens, std::vector{kEos});
  request.sampling.min_tokens = 5;
  const Event reply = engine.generate(request).front();
  EXPECT_EQ(reply.completion_tokens, 6);
  EXPECT_EQ(reply.tokens.back(), kEos);
}

TEST_F(EngineTest, EachWayToKeepOneTokenIsGreedy) {
  Engine engine(options_);
  const SamplingParameters ways[] = {
      {.temperature = 0}, {.temperature = 1e-30F}, {.top_k = 1}, {.top_p = 1e-6F}, {.min_p = 1}};
  for (SamplingParameters sampling : ways) {
    sampling.max_tokens = 10;
    sampling.ignore_eos = true;
    const Event reply = engine.generate({.prompt = {kBos}, .sampling = sampling, .logprobs = 2}).front();
    ASSERT_EQ(reply.logprobs.size(), 10);
    for (const PositionLogprobs& position : reply.logprobs) {
      ASSERT_EQ(position.top.size(), 2);
      EXPECT_TRUE(position.top.front() == (TokenLogprob{position.token, position.logprob}));
    }
  }
}

TEST_F(EngineTest, EachPenaltyMakesAReplyMoreVaried) {
  Engine engine(options_);
  const auto distinct_tokens = [&](SamplingParameters sampling) {
    sampling.max_tokens = 100;
    sampling.temperature = 0;
    sampling.ignore_eos = true;
    const std::vector<int32_t> tokens = engine.generate({{kBos}, sampling}).front().tokens;
    return std::set(tokens.begin(), tokens.end()).size();
  };
  const size_t plain = distinct_tokens({});
  EXPECT_GT(distinct_tokens({.repetition_penalty = 2}), plain);
  EXPECT_GT(distinct_tokens({.frequency_penalty = 2}), plain);
  EXPECT_GT(distinct_tokens({.presence_penalty = 2}), plain);
}

TEST_F(EngineTest, ChoicesDifferButSeedsRepeatThem) {
  options_.seed = 5;
  Engine engine(options_);
  Request request = seeded_request(1, 40, 12);
  request.sampling.seed.reset();
  const std::vector<int32_t> unseeded = engine.generate(request).front().tokens;
  EXPECT_NE(engine.generate(request).front().tokens, unseeded);
  EXPECT_EQ(Engine(options_).generate(request).front().tokens, unseeded);

  request = seeded_request(2, 40, 12);
  request.n = 3;
  const std::vector<Event> choices = engine.generate(request);
  const std::vector<Event> again = engine.generate(request);
  ASSERT_EQ(choices.size(), 3);
  for (int32_t choice = 0; choice < 3; ++choice) {
    EXPECT_EQ(choices[choice].choice, choice);
    EXPECT_EQ(choices[choice].tokens, again[choice].tokens);
    EXPECT_NE(choices[choice].tokens, choices[(choice + 1) % 3].tokens);
    EXPECT_EQ(choices[choice].cached_tokens, choice == 0 ? 0 : 32);
  }
}

// The prefix cache

TEST_F(EngineTest, LaterTurnsOfAChatReuseEarlierPromptsAndReplies) {
  Engine engine(options_);
  Request request = seeded_request(1, 500, 30);
  int32_t computed = 0;
  int32_t cached = 0;
  for (int32_t turn = 0; turn < 3; ++turn) {
    const Event reply = engine.generate(request).front();
    EXPECT_EQ(reply.cached_tokens, computed / 16 * 16);
    cached += reply.cached_tokens;
    computed = reply.prompt_tokens + reply.completion_tokens - 1;
    request.prompt.insert(request.prompt.end(), reply.tokens.begin(), reply.tokens.end());
    request.prompt.insert(request.prompt.end(), 10, '?');
  }
  const Statistics statistics = engine.statistics();
  EXPECT_EQ(statistics.prompt_tokens, 500 + 540 + 580);
  EXPECT_EQ(statistics.cached_tokens, cached);
  EXPECT_EQ(statistics.generated_tokens, 90);
  EXPECT_EQ(statistics.evictable_tokens, computed / 16 * 16);
}

TEST_F(EngineTest, SaltsAndClearingKeepPrefixesApart) {
  Engine engine(options_);
  Request request = seeded_request(1, 40, 0);
  const auto cached_with = [&](const char* salt) {
    request.cache_salt = salt;
    return engine.generate(request).front().cached_tokens;
  };
  EXPECT_EQ(cached_with("a"), 0);
  EXPECT_EQ(cached_with("b"), 0);
  EXPECT_EQ(cached_with("a"), 32);
  engine.clear_prefix_cache();
  EXPECT_EQ(cached_with("a"), 0);
}

// Scheduling and memory

TEST_F(EngineTest, AbortedStreamsLeaveNothingHeld) {
  Engine engine = script_.start(options_);
  script_.stall();
  std::vector<Submission> streams;
  for (int32_t index = 0; index < 20; ++index) streams.emplace_back(engine, seeded_request(index, 8, 300));
  script_.allow_steps(5);
  for (const Submission& stream : streams) {
    stream.events(1);
    engine.abort(stream.id());
    EXPECT_EQ(stream.whole().finish_reason, FinishReason::kAbort);
    engine.abort(stream.id());
  }
  script_.resume();
  EXPECT_TRUE(drains(engine));
  EXPECT_LE(engine.statistics().steps, 8);
}

TEST_F(EngineTest, APromptLargerThanThePoolIsRefusedAndTheNextIsServed) {
  options_.max_total_tokens = 512;
  Engine engine(options_);
  EXPECT_FAILS_WITH(engine.generate(seeded_request(1, 900, 1)), "holds 512 tokens (--max-total-tokens)");
  const Event reply =
      engine.generate({.prompt = engine.tokenize("hi"), .sampling = {.ignore_eos = true}}).front();
  EXPECT_EQ(reply.prompt_tokens + reply.completion_tokens, 512);
  EXPECT_EQ(reply.finish_reason, FinishReason::kLength);
}

TEST_F(EngineTest, ManyRequestsAllFinishInASmallPool) {
  options_.max_total_tokens = 1024;
  Engine engine = script_.start(options_);
  // With a head start, the first would be out of step with the rest, and they might never peak together.
  script_.stall();
  std::vector<Submission> streams;
  streams.reserve(32);
  for (int32_t index = 0; index < 32; ++index) streams.emplace_back(engine, seeded_request(index, 100, 300));
  script_.resume();
  for (const Submission& stream : streams) EXPECT_EQ(stream.whole().tokens.size(), 300);
  EXPECT_GT(engine.statistics().preemptions, 0);
  EXPECT_TRUE(drains(engine));
}

TEST_F(EngineTest, EightPromptsThatFillTheContextAreScoredAtOnce) {
  options_.context_length = 400;
  options_.max_total_tokens = 1024;
  options_.max_running_requests = 8;
  Engine engine = script_.start(options_);
  std::vector<Request> requests;
  for (int32_t index = 0; index < 8; ++index) {
    requests.push_back(seeded_request(index, 400 - index, index));
    requests.back().prompt_logprobs = 32;
  }
  for (const Event& reply : generate_together(engine, requests)) {
    ASSERT_EQ(reply.prompt_logprobs.size(), reply.prompt_tokens - 1);
    EXPECT_EQ(reply.prompt_logprobs.back().top.size(), 32);
    EXPECT_EQ(reply.prompt_tokens + reply.completion_tokens, 400);
  }
}

TEST_F(EngineTest, AShortPromptIsAnsweredWhileALongOneIsRead) {
  options_.chunked_prefill_size = 32;
  Engine engine = script_.start(options_);
  script_.stall();
  const Submission long_one(engine, seeded_request(1, 30 * 32, 1));
  const Submission short_one(engine, seeded_request(2, 10, 1));
  script_.allow_steps(3);
  EXPECT_EQ(short_one.whole().tokens.size(), 1);
  EXPECT_TRUE(long_one.events(0).empty());
  script_.resume();
  EXPECT_EQ(long_one.whole().tokens.size(), 1);
}

TEST_F(EngineTest, BadRequestsNameTheirFieldWhileOthersCarryOn) {
  Engine engine = script_.start(options_);
  script_.stall();
  const Submission bystander(engine, seeded_request(1, 10, 10));
  const std::pair<const char*, Request> cases[] = {
      {"prompt", {}},
      {"prompt", {{1, -1}}},
      {"prompt", {{kVocabulary}}},
      {"prompt", {std::vector<int32_t>(4096)}},
      {"n", {.prompt = {1}, .n = 1'000'000}},
      {"n", {.prompt = {1}, .n = 0}},
      {"logprobs", {.prompt = {1}, .logprobs = kVocabulary + 1}},
      {"prompt_logprobs", {.prompt = {1}, .prompt_logprobs = -1}},
      {"max_tokens", {{1}, {.max_tokens = -1}}},
      {"max_tokens", {{1}, {.max_tokens = 4096}}},
      {"max_tokens", {{1}, {.max_tokens = INT32_MAX}}},
      {"min_tokens", {{1}, {.max_tokens = 3, .min_tokens = 4}}},
      {"min_tokens", {{1}, {.min_tokens = INT32_MAX}}},
      {"temperature", {{1}, {.temperature = -1}}},
      {"temperature", {{1}, {.temperature = INFINITY}}},
      {"top_k", {{1}, {.top_k = -2}}},
      {"top_p", {{1}, {.top_p = 0}}},
      {"min_p", {{1}, {.min_p = NAN}}},
      {"repetition_penalty", {{1}, {.repetition_penalty = 0}}},
      {"frequency_penalty", {{1}, {.frequency_penalty = 3}}},
      {"presence_penalty", {{1}, {.presence_penalty = NAN}}},
      {"logit_bias", {{1}, {.logit_bias = {{kVocabulary, 1}}}}},
      {"logit_bias", {{1}, {.logit_bias = {{1, NAN}}}}},
      {"stop", {{1}, {.stop = {std::string(100'000, 'x')}}}},
      {"stop_regex", {{1}, {.stop_regex = {"^([a-c$"}}}},
      {"stop_regex", {{1}, {.stop_regex = std::vector<std::string>(100, "((ab){20}){20}")}}},
      {"stop_regex", {{1}, {.stop_regex = {std::string(100'000, 'x')}}}},
      {"stop_token_ids", {{1}, {.stop_token_ids = {-1}}}},
      {"stop_token_ids", {{1}, {.stop_token_ids = std::vector<int32_t>(100'000)}}},
      {"cache_salt", {.prompt = {1}, .cache_salt = std::string(100'000, 'x')}},
  };
  for (const auto& [field, request] : cases) {
    try {
      engine.submit(request, [](const Event&) {});
      ADD_FAILURE() << "a bad " << field << " was accepted";
    } catch (const InvalidRequest& error) {
      EXPECT_EQ(error.field(), field);
      EXPECT_THAT(error.what(), HasSubstr(field));
    }
  }
  script_.resume();
  EXPECT_EQ(bystander.whole().tokens.size(), 10);
}

// Faults

TEST_F(EngineTest, IsUnhealthyOnlyWhileWorkWaitsOnAStalledDevice) {
  options_.stall_seconds = 0.01;
  Engine engine = script_.start(options_);
  script_.stall();
  EXPECT_TRUE(engine.healthy());
  const Submission submission(engine, seeded_request(1, 10, 2));
  EXPECT_TRUE(eventually([&] { return !engine.healthy(); }));
  script_.resume();
  submission.events();
  EXPECT_TRUE(engine.healthy());
}

TEST_F(EngineTest, LogitsThatAreNotFiniteFailOneRequestAlone) {
  Engine engine = script_.start(options_);
  const Request sound = seeded_request(1, 10, 30);
  const std::vector<int32_t> alone = engine.generate(sound).front().tokens;
  script_.choose_with([](const SamplingRow& row) {
    return row.seed == 2 && row.position == 13 ? std::optional(-1) : std::nullopt;
  });
  const std::vector<Event> replies = generate_together(engine, {seeded_request(2, 10, 30), sound});
  EXPECT_EQ(replies[0].finish_reason, FinishReason::kError);
  EXPECT_EQ(replies[0].tokens.size(), 3);
  EXPECT_EQ(replies[1].tokens, alone);
  EXPECT_FAILS_WITH(engine.generate(seeded_request(2, 10, 30)), "not finite");
  EXPECT_TRUE(engine.healthy());
}

TEST_F(EngineTest, ADeviceFailureFailsEveryRequest) {
  options_.max_running_requests = 1;
  Engine engine = script_.start(options_);
  script_.stall();
  const Submission running(engine, seeded_request(1, 10, 10));
  const Submission queued(engine, seeded_request(2, 10, 10));
  script_.fail_with("the GPU fell off the bus");
  script_.resume();
  for (const Event& reply : {running.whole(), queued.whole()}) {
    EXPECT_EQ(reply.finish_reason, FinishReason::kError);
    EXPECT_THAT(reply.error, HasSubstr("off the bus"));
  }
  EXPECT_FALSE(engine.healthy());
  EXPECT_FAILS_WITH(engine.generate(seeded_request(3, 10, 10)), "off the bus");
}

TEST_F(EngineTest, AThrowingCallbackHarmsNobodyElse) {
  std::atomic<int32_t> calls = 0;
  Engine engine(options_);
  Request request = seeded_request(1, 10, 4000);
  request.n = 2;
  engine.submit(request, [&](const Event&) {
    ++calls;
    engine.generate(request);  // throws, since it would wait for its own thread
  });
  EXPECT_EQ(engine.generate(seeded_request(2, 10, 20)).front().tokens.size(), 20);
  EXPECT_TRUE(drains(engine));
  EXPECT_EQ(calls, 1);
}

TEST_F(EngineTest, ShuttingDownEndsEveryOpenChoice) {
  options_.max_running_requests = 2;
  std::optional<Engine> engine(options_);
  Request request = seeded_request(1, 10, 4000);
  request.n = 500;
  const Submission submission(*engine, request);
  submission.events(1);
  engine.reset();
  const std::vector<Event> events = submission.events(0);
  EXPECT_EQ(std::count_if(events.begin(), events.end(),
                          [](const Event& event) { return event.finish_reason != FinishReason::kNone; }),
            500);
  EXPECT_EQ(events.back().finish_reason, FinishReason::kAbort);
  EXPECT_TRUE(events.back().last);
}

// Start-up

TEST_F(EngineTest, ServesTokenIdsFromAConfigAlone) {
  const std::filesystem::path tokenizer = folder_.write("tokenizer.json", R"({"model": )");
  EXPECT_FAILS_WITH(Engine{options_}, "tokenizer.json");
  std::filesystem::remove(tokenizer);
  options_.skip_tokenizer = true;
  Engine engine(options_);
  const Event reply = engine.generate(seeded_request(1, 5, 5)).front();
  EXPECT_EQ(reply.tokens.size(), 5);
  EXPECT_EQ(reply.text, "");
  EXPECT_FAILS_WITH(engine.tokenize("hi"), "needs a tokenizer");
  EXPECT_FAILS_WITH(engine.generate({{1}, {.stop = {"x"}}}), "stop needs a tokenizer");
}

TEST_F(EngineTest, ReportsWhatTheCheckpointRecommends) {
  folder_.write("generation_config.json", R"({"do_sample": true, "top_k": 7, "eos_token_id": [10, 999]})");
  options_.json_model_override_args = R"({"max_position_embeddings": 300})";
  const Engine engine(options_);
  EXPECT_EQ(engine.info().default_sampling.top_k, 7);
  EXPECT_EQ(engine.info().default_sampling.temperature, 1);
  EXPECT_THAT(engine.info().eos_tokens, ::testing::UnorderedElementsAre(10, kEos));
  EXPECT_EQ(engine.info().context_length, 300);
}

TEST_F(EngineTest, BadOptionsNameTheirFlag) {
  const std::pair<const char*, EngineOptions> cases[] = {
      {"--threads", {.threads = 0}},
      {"--context-length", {.context_length = 4097}},
      {"--mem-fraction-static", {.mem_fraction = 1.5}},
      {"--mem-fraction-static", {.mem_fraction = 1e-9}},
      {"--max-total-tokens", {.max_total_tokens = 0}},
      {"--max-running-requests", {.max_running_requests = -1}},
      {"--chunked-prefill-size", {.chunked_prefill_size = 0}},
      {"--page-size", {.page_size = 24}},
  };
  for (auto entry : cases) {
    EngineOptions& options = entry.second;
    options.model = options_.model;
    options.load_format = LoadFormat::kDummy;
    options.device = Device::kCpu;
    EXPECT_FAILS_WITH(Engine{options}, entry.first);
  }
}

TEST_F(EngineTest, WithoutAGpuOnlyTheAutomaticChoiceFallsBack) {
  const std::optional<std::string> obstacle = cuda_obstacle();
  if (!obstacle) GTEST_SKIP() << "this machine has a GPU";
  options_.device = Device::kAuto;
  EXPECT_FALSE(Engine(options_).info().on_gpu);
  options_.device = Device::kCuda;
  EXPECT_FAILS_WITH(Engine{options_}, *obstacle);
}

}  // namespace
}  // namespace katydid::testing
