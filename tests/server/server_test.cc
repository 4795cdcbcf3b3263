// What needs a device that stalls or fails on cue. The protocols are tested with real clients, in
// tests/end_to_end.

#include "server/server.h"

#include <future>

#include "tests/server/client.h"
#include "tests/support/errors.h"
#include "tests/support/files.h"
#include "tests/support/scripted_backend.h"

namespace katydid::server {
namespace {

using katydid::testing::comes_true;
using katydid::testing::RawClient;
using ::testing::HasSubstr;
using ::testing::StartsWith;

constexpr const char* kRoute = "/v1/completions";
constexpr const char* kWhole = R"({"prompt": [1, 2, 3], "max_tokens": 20, "ignore_eos": true})";
constexpr const char* kStreamed =
    R"({"prompt": [1, 2, 3], "max_tokens": 20, "ignore_eos": true, "stream": true})";

class Serving : public ::testing::Test {
 protected:
  ~Serving() override { script_.resume(); }

  void listen(ServerOptions options = {}) {
    options.http.port = 0;
    options.serving.model_name = "tiny";
    server_ = std::make_unique<Server>(options);
  }

  void load(EngineOptions options = {}) {
    folder_.write("config.json", R"({
      "architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": 64, "hidden_size": 32,
      "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1,
      "max_position_embeddings": 256})");
    options.model = folder_.path();
    options.load_format = LoadFormat::kDummy;
    options.device = Device::kCpu;
    options.threads = 1;
    if (!server_) listen();
    server_->start(script_.start(options));
  }

  int port() const { return server_->port(); }
  std::string get(const char* path) const { return RawClient(port()).get(path).read_to_end(); }
  std::string post(std::string_view body) const { return RawClient(port()).post(kRoute, body).read_to_end(); }

  bool health_becomes(const std::string& status) const {
    return comes_true([&] { return get("/health").starts_with("HTTP/1.1 " + status); });
  }

  bool metric_becomes(const char* name, int value) const {
    const auto has_line = ::testing::ContainsRegex(formatted("sglang:{}[{{][^}}]*[}}] {}\n", name, value));
    return comes_true([&] { return ::testing::Value(get("/metrics"), has_line); });
  }

  testing::TemporaryFolder folder_;
  testing::DeviceScript script_;
  std::unique_ptr<Server> server_;
};

TEST_F(Serving, IsUnavailableUntilTheModelHasLoaded) {
  listen();
  for (const char* path : {"/health", "/metrics", "/v1/models"})
    EXPECT_THAT(get(path), StartsWith("HTTP/1.1 503"));
  EXPECT_THAT(post(kWhole), StartsWith("HTTP/1.1 503"));
  load();
  EXPECT_THAT(get("/health"), StartsWith("HTTP/1.1 200"));
  EXPECT_THAT(post(kWhole), HasSubstr(R"("completion_tokens":20)"));
}

TEST_F(Serving, IsUnhealthyWhileTheDeviceStalls) {
  load({.stall_seconds = 0.05});
  script_.stall();
  RawClient client(port());
  client.post(kRoute, kWhole);
  EXPECT_TRUE(health_becomes("503"));
  EXPECT_FALSE(server_->failure());
  script_.resume();
  EXPECT_THAT(client.read_to_end(), StartsWith("HTTP/1.1 200"));
  EXPECT_TRUE(health_becomes("200"));
}

TEST_F(Serving, BoundsItsQueueAndNeverComputesARequestAbandonedInIt) {
  listen({.max_queued_requests = 1});
  load({.max_running_requests = 1});
  script_.allow_steps(1);
  RawClient running(port());
  running.post(kRoute, kStreamed).read_through("data: ");
  ASSERT_TRUE(metric_becomes("num_queue_reqs", 0));
  {
    RawClient queued(port());
    queued.post(kRoute, kWhole);
    ASSERT_TRUE(metric_becomes("num_queue_reqs", 1));
    EXPECT_THAT(post(kWhole), AllOf(StartsWith("HTTP/1.1 503"), HasSubstr("--max-queued-requests")));
  }
  ASSERT_TRUE(metric_becomes("num_aborted_requests_total", 1));
  script_.resume();
  EXPECT_THAT(running.read_to_end(), HasSubstr(R"("finish_reason":"length")"));
  EXPECT_TRUE(metric_becomes("num_queue_reqs", 0));
  EXPECT_TRUE(metric_becomes("generation_tokens_total", 20));
}

TEST_F(Serving, TellsOfADeviceFailureInsideAStreamThatHasBegun) {
  load();
  script_.allow_steps(1);
  RawClient client(port());
  client.post(kRoute, kStreamed).read_through("data: ");
  script_.fail_with("the device is gone");
  script_.resume();
  EXPECT_THAT(client.read_to_end(), AllOf(HasSubstr(R"(data: {"error":{"message":")"),
                                          HasSubstr("the device is gone"), HasSubstr("data: [DONE]")));
  EXPECT_TRUE(health_becomes("503"));
  EXPECT_THAT(post(kStreamed), StartsWith("HTTP/1.1 500"));
  EXPECT_THAT(server_->failure().value_or(""), HasSubstr("the device is gone"));
}

TEST_F(Serving, DrainingFinishesOpenRequestsAndRefusesNewOnes) {
  load();
  script_.allow_steps(1);
  RawClient client(port());
  client.post(kRoute, kStreamed).read_through("data: ");
  [[maybe_unused]] const auto draining = std::async(std::launch::async, [&] { server_->drain(); });
  EXPECT_TRUE(health_becomes("503"));
  EXPECT_THAT(post(kWhole), AllOf(StartsWith("HTTP/1.1 503"), HasSubstr("shutting down")));
  script_.resume();
  EXPECT_THAT(client.read_to_end(), HasSubstr(R"("finish_reason":"length")"));
}

TEST_F(Serving, DrainingWaitsForNeitherAPauseNorAStall) {
  for (const bool pauses : {true, false}) {
    listen();
    load({.stall_seconds = 0.05});
    if (pauses) {
      RawClient(port()).post("/pause_generation", "{}").read_to_end();
    } else {
      script_.stall();
    }
    RawClient client(port());
    client.post(kRoute, kWhole);
    ASSERT_TRUE(pauses ? metric_becomes("num_queue_reqs", 1) : health_becomes("503"));
    server_->drain();
    EXPECT_TRUE(metric_becomes("num_requests_total", 0));
    script_.resume();
    server_.reset();
  }
}

TEST_F(Serving, ASlowReaderOfCumulativeEventsSkipsSomeAndMissesNothing) {
  listen({.http = {.max_unsent_bytes = 1 << 20}});
  load();
  // All of the events would come to 20 MB.
  const auto body = [](bool stream) {
    return formatted(R"({{"input_ids": [1], "return_logprob": true, "top_logprobs_num": 32, "stream": {},
        "sampling_params": {{"max_new_tokens": 250, "ignore_eos": true, "temperature": 0}}}})",
                     stream);
  };
  RawClient client(port());
  client.post("/generate", body(true));
  ASSERT_TRUE(metric_becomes("num_requests_total", 1));
  const std::string events = client.read_to_end();
  const std::string whole = RawClient(port()).post("/generate", body(false)).read_to_end();
  const std::string scores = whole.substr(whole.find(R"("output_token_logprobs")"));
  EXPECT_NE(events.find(scores), std::string::npos);
  EXPECT_NE(events.find("data: [DONE]"), std::string::npos);
}

TEST_F(Serving, StoppingAnswersOpenRequestsWithoutWaitingForTheDevice) {
  load();
  script_.allow_steps(1);
  RawClient client(port());
  client.post(kRoute, kStreamed).read_through("data: ");
  [[maybe_unused]] const auto stopping = std::async(std::launch::async, [&] { server_.reset(); });
  EXPECT_THAT(client.read_to_end(), AllOf(HasSubstr("shutting down"), HasSubstr("data: [DONE]")));
  script_.resume();
}

TEST_F(Serving, EchoesAPromptThatWasAbortedBeforeItWasScored) {
  load();
  ASSERT_THAT(RawClient(port()).post("/pause_generation", "{}").read_to_end(), StartsWith("HTTP/1.1 200"));
  RawClient client(port());
  client.post(kRoute, R"({"prompt": [1, 2, 3], "echo": true, "logprobs": 1})");
  ASSERT_TRUE(metric_becomes("num_queue_reqs", 1));
  RawClient(port()).post("/abort_request", R"({"abort_all": true})").read_to_end();
  EXPECT_THAT(client.read_to_end(), AllOf(HasSubstr(R"("token_logprobs":[null,null,null])"),
                                          HasSubstr(R"("finish_reason":"abort")")));
}

TEST_F(Serving, BoundsTheAlternativesThatItHoldsForOneAnswer) {
  listen({.serving = {.max_unstreamed_alternatives = 40}});
  load();
  const auto ask = [&](int alternatives, bool stream) {
    return post(
        formatted(R"({{"prompt": [1], "max_tokens": 20, "ignore_eos": true, "logprobs": {}, "stream": {}}})",
                  alternatives, stream));
  };
  EXPECT_THAT(ask(2, false), StartsWith("HTTP/1.1 200"));
  EXPECT_THAT(ask(3, false), AllOf(StartsWith("HTTP/1.1 400"), HasSubstr("stream it")));
  EXPECT_THAT(ask(3, true), HasSubstr(R"("finish_reason":"length")"));
}

TEST_F(Serving, RefusesALargeBodyInTheFormOfItsRoute) {
  listen({.http = {.max_body_bytes = 8}});
  EXPECT_THAT(RawClient(port()).post("/v1/messages", kWhole).read_to_end(),
              AllOf(StartsWith("HTTP/1.1 413"), HasSubstr(R"("type":"request_too_large")")));
  EXPECT_THAT(post(kWhole), AllOf(StartsWith("HTTP/1.1 413"), HasSubstr(R"("object":"error")")));
}

TEST_F(Serving, WorksInTokenIdsWithoutATokenizer) {
  load();
  script_.force_reply(3, {7, 9});
  EXPECT_THAT(
      post(R"({"prompt": [1, 2, 3], "stop_token_ids": [9], "return_token_ids": true})"),
      HasSubstr(R"("finish_reason":"stop","matched_stop":9,"prompt_token_ids":[1,2,3],"token_ids":[7,9])"));
  EXPECT_THAT(post(R"({"prompt": [1, 2], "max_tokens": 0, "echo": true, "logprobs": 1})"),
              HasSubstr(R"("tokens":["token_id:1","token_id:2"],"token_logprobs":[null,-)"));
  EXPECT_THAT(post(R"({"prompt": "text"})"), AllOf(StartsWith("HTTP/1.1 400"), HasSubstr("tokenizer")));
}

}  // namespace
}  // namespace katydid::server
