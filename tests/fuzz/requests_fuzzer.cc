// Input: two bytes that choose the route and the model's format for calls, and a body. It goes to
// the real dispatcher and engine, over dummy weights and with no socket.

#include <algorithm>
#include <future>
#include <iterator>

#include "base/json.h"
#include "base/log.h"
#include "server/anthropic/anthropic.h"
#include "server/dispatcher.h"
#include "server/native/native.h"
#include "server/openai/openai.h"
#include "server/pooling/pooling.h"
#include "server/reply_syntax.h"
#include "server/request_fields.h"
#include "server/responses/responses.h"
#include "server/server.h"
#include "tests/fuzz/harness.h"
#include "text/output/formats.h"

namespace katydid::fuzz {
namespace {

using namespace server;

// In the order of ROUTES in seeds.py.
constexpr const Protocol* kProtocols[] = {
    &openai::kChat,         &openai::kCompletions, &native::kGenerate,       &native::kScore,
    &responses::kResponses, &anthropic::kMessages, &anthropic::kCountTokens, &pooling::kEmbeddings,
    &pooling::kEncode,      &pooling::kRerank};
constexpr native::Action kActions[] = {native::tokenize, native::detokenize, native::abort_request,
                                       native::parse_function_call, native::separate_reasoning};

constexpr int32_t kMostTokens = 6;
constexpr int64_t kMostChoices = 4;

// What the input under way has chosen. A Protocol's functions can be told in no other way.
const Protocol* chosen_protocol = nullptr;
ServingOptions chosen_options;

// Reads as the route does, and then cuts the work down.
Job read_small_job(const Json& body, const Engine& engine, const ServingOptions& /*options*/) {
  Job job = chosen_protocol->read(body, engine, chosen_options);
  int64_t choices = 0;
  for (Request& request : job.requests) {
    SamplingParameters& sampling = request.sampling;
    require(request.n > 0 && std::ssize(request.prompt) <= engine.info().context_length, "a request fits");
    choices += request.n;
    sampling.max_tokens = std::min(sampling.max_tokens.value_or(1), kMostTokens);
    sampling.min_tokens = std::min(sampling.min_tokens, *sampling.max_tokens);
  }
  require(job.answer || (choices > 0 && choices <= kMaxJobChoices), "a job has choices, but not too many");
  if (choices > kMostChoices) job.answer = HttpResponse{.body = "{}"};
  return job;
}

constexpr Protocol kSmallJobs = {read_small_job,
                                 [](const Failure& failure) { return chosen_protocol->refuse(failure); }};

class CheckedReply final : public HttpReply {
 public:
  void wait() { ended_.get_future().wait(); }

  void send(const HttpResponse& response) override {
    // A constraint or a stop_regex that is too slow to follow is the one failure that a request may cause.
    const auto says = [&](const char* words) { return response.body.find(words) != std::string::npos; };
    require(response.status < 500 || says("too complex") || says("too costly"), response.body);
    if (response.status != 200) check_refusal(Error(response.body));
    require(response.body.empty() || Json::accept(response.body), "an answer is JSON");
    ended_.set_value();
  }

  void stream(std::string_view events) override {
    require(events.empty() || events.ends_with("\n\n"), "events are sent whole");
    for (size_t end = 0; (end = events.find('\n')) != events.npos; events.remove_prefix(end + 1)) {
      const std::string_view line = events.substr(0, end);
      require(line.empty() || line.starts_with("event: ") || line == "data: [DONE]" ||
                  (line.starts_with("data: ") && Json::accept(line.substr(6))),
              "a stream's data is JSON");
    }
  }

  void end_stream(std::string_view last_events) override {
    stream(last_events);
    ended_.set_value();
  }

  void on_disconnect(std::function<void()> /*callback*/) override {}

 private:
  std::promise<void> ended_;  // setting it twice throws
};

// Never destroyed, since its threads would outlive the statics that they use.
Dispatcher& start_dispatcher(const char* model, bool is_embedding = false) {
  set_log_level("error");
  EngineOptions options{.model = model,
                        .load_format = LoadFormat::kDummy,
                        .device = Device::kCpu,
                        .threads = 1,
                        .max_total_tokens = 4096};
  options.is_embedding = is_embedding;
  return *new Dispatcher(Engine(options), {}, std::nullopt);
}

std::vector<ServingOptions> options_for_each_format(const Engine& engine) {
  std::vector<ServingOptions> options;
  for (const CallFormat& format : call_formats()) {
    options.push_back(with_reply_formats({.model_name = "dummy",
                                          .reasoning_parser = "qwen3",
                                          .tool_call_parser = std::string(format.names.front()),
                                          .priority_scheduling = true,
                                          .low_priority_values_first = options.size() % 2 == 1,
                                          .incremental_streaming = options.size() % 2 == 1},
                                         engine));
  }
  return options;
}

}  // namespace

void test_input(std::string_view input) {
  static const ServerOptions server_options;
  static Dispatcher& dispatcher = start_dispatcher("./model");
  static Dispatcher& embedder = start_dispatcher("./model", true);
  static Dispatcher& reranker = start_dispatcher("./reranker");
  static const std::vector<ServingOptions> formats = options_for_each_format(dispatcher.engine());
  const std::vector<std::string_view> texts = sections(input, 2);
  if (texts[0].size() != 2) return;

  // A constraint may take 10 s to compile, and a job may have several.
  const TimeLimit limit(12 * kMostChoices);
  const size_t route = static_cast<unsigned char>(input[0]) % (std::size(kProtocols) + std::size(kActions));
  const std::string body(texts[1]);
  const auto reply = std::make_shared<CheckedReply>();
  if (route < std::size(kProtocols)) {
    chosen_protocol = kProtocols[route];
    chosen_options = formats[static_cast<unsigned char>(input[1]) % formats.size()];
    chosen_options.response_store = std::make_shared<responses::Store>();
    const bool embeds = chosen_protocol == &pooling::kEmbeddings || chosen_protocol == &pooling::kEncode;
    Dispatcher& other = chosen_protocol == &pooling::kRerank ? reranker : dispatcher;
    (embeds ? embedder : other).dispatch(kSmallJobs, body, reply);
  } else {
    native::Call call{{.body = body}, reply, dispatcher, server_options};
    native::perform(kActions[route - std::size(kProtocols)], call);
  }
  reply->wait();
}

}  // namespace katydid::fuzz
