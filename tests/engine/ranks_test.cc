// Several ranks in one process, against one rank. tests/end_to_end/test_ranks.py does the same under mpirun.

#include <gmock/gmock.h>

#include <cmath>
#include <future>
#include <regex>

#include "base/format.h"
#include "engine/ranks/layout.h"
#include "engine/seam.h"
#include "tests/engine/divisible_models.h"
#include "tests/engine/on_device.h"
#include "tests/engine/tiny_engine.h"
#include "tests/engine/tiny_families.h"
#include "tests/support/expected.h"

namespace katydid::testing {
namespace {

struct Split {
  int32_t tp_size = 1;
  int32_t ep_size = 1;
  int32_t dp_size = 1;
  bool dp_attention = false;
  Speculation speculation = Speculation::kNone;
  bool on_gpu_too = false;
};

constexpr Split kSplits[] = {
    {.tp_size = 2, .speculation = Speculation::kNone, .on_gpu_too = true},
    {.tp_size = 2, .speculation = Speculation::kStandalone},
    {.tp_size = 4, .speculation = Speculation::kNgram, .on_gpu_too = true},
    {.tp_size = 2, .ep_size = 2, .speculation = Speculation::kNgram},
    {.tp_size = 4, .ep_size = 2, .speculation = Speculation::kStandalone},
    {.tp_size = 4, .ep_size = 4, .speculation = Speculation::kNgram},
    {.tp_size = 2,
     .ep_size = 2,
     .dp_size = 2,
     .dp_attention = true,
     .speculation = Speculation::kStandalone,
     .on_gpu_too = true},
    {.tp_size = 4, .dp_size = 2, .dp_attention = true, .speculation = Speculation::kNgram},
    {.tp_size = 4, .ep_size = 4, .dp_size = 4, .dp_attention = true, .speculation = Speculation::kStandalone},
    {.dp_size = 2, .speculation = Speculation::kNgram},
    {.tp_size = 2, .dp_size = 2, .speculation = Speculation::kStandalone},
};

constexpr const char* kPattern = "([a-f][0-9]-){6}!";

// Two prompts of each theme, which share a prefix.
std::vector<Request> workload() {
  std::vector<Request> requests;
  requests.reserve(6);
  for (int32_t index = 0; index < 6; ++index)
    requests.push_back(seeded_request(index % 3, 30 + 7 * index, 20));
  requests[0].sampling.temperature = 0;
  requests[1].sampling.logit_bias = {{'a', 30}, {'b', 28}};  // which repeats enough for NGRAM
  requests[2].sampling.frequency_penalty = 1;
  requests[3].prompt_logprobs = 0;
  requests[4].sampling.top_p = 0.8F;
  requests[5].prompt.back() = ' ';
  requests[5].sampling.constraint = std::make_shared<Constraint>(Constraint::Kind::kRegex, kPattern);
  return requests;
}

std::vector<float> reported_logprobs(const std::vector<Event>& replies) {
  std::vector<float> logprobs;
  for (const Event& reply : replies) {
    for (const PositionLogprobs& position : reply.prompt_logprobs) logprobs.push_back(position.logprob);
    for (const PositionLogprobs& position : reply.logprobs) logprobs.push_back(position.logprob);
  }
  return logprobs;
}

// What `engine` makes of the same tokens.
std::vector<float> scored_logprobs(Engine& engine, const std::vector<Request>& requests,
                                   const std::vector<Event>& replies) {
  std::vector<float> logprobs;
  for (size_t index = 0; index < replies.size(); ++index) {
    const Event& reply = replies[index];
    Request request{.prompt = requests[index].prompt, .sampling = {.max_tokens = 0}, .prompt_logprobs = 0};
    request.prompt.insert(request.prompt.end(), reply.tokens.begin(), reply.tokens.end());
    const std::vector<PositionLogprobs> scores = engine.generate(request).front().prompt_logprobs;
    for (const PositionLogprobs& position :
         std::span(scores).last(reply.prompt_logprobs.size() + reply.tokens.size()))
      logprobs.push_back(position.logprob);
  }
  return logprobs;
}

double mean_difference(const std::vector<float>& left, const std::vector<float>& right) {
  double sum = 0;
  for (size_t index = 0; index < left.size(); ++index) sum += std::abs(left[index] - right.at(index));
  return sum / static_cast<double>(left.size());
}

class RanksTest : public TinyEngineTest, public ::testing::WithParamInterface<BackendChoice> {
 protected:
  void SetUp() override {
    if (on_gpu()) prepare_cuda_for_ranks();
    if (const std::optional<std::string> obstacle = GetParam().obstacle()) GTEST_SKIP() << *obstacle;
    folder_.write("config.json", kDivisibleModel);
    options_.max_running_requests = 8;
    options_.chunked_prefill_size = 48;
    options_.page_size = 8;
    options_.gpu_step = 0;
    options_.stall_seconds = on_gpu() ? 60 : 600;
  }

  static bool on_gpu() { return GetParam().cuda.has_value(); }

  void check(std::string_view model, bool has_experts) {
    options_.json_model_override_args = model;
    Engine exact(options_);
    const std::vector<Event> expected = generate_together(exact, requests_);
    if (on_gpu()) options_.device = Device::kCuda;
    for (const Split& split : kSplits) {
      if ((on_gpu() && !split.on_gpu_too) || (!has_experts && split.ep_size > 1 && !split.dp_attention))
        continue;
      EngineOptions options = options_;
      options.tp_size = split.tp_size;
      options.ep_size = has_experts ? split.ep_size : 1;
      options.dp_size = split.dp_size;
      options.dp_attention = split.dp_attention;
      options.speculation = split.speculation;
      if (split.speculation == Speculation::kStandalone) options.draft_model = options.model;
      SCOPED_TRACE(describe_layout(options));
      for (const std::vector<Event>& replies : cold_and_warm_replies(options)) {
        if (on_gpu()) {
          expect_as_near_as_one_gpu(replies, exact);
        } else {
          expect_same(replies, expected);
        }
      }
    }
  }

 private:
  std::vector<std::vector<Event>> cold_and_warm_replies(const EngineOptions& options) const {
    Engine engine = EngineSeam::start(options, nullptr, /*free_drafts=*/true);
    std::promise<RequestId> id;
    std::promise<FinishReason> end;
    id.set_value(
        engine.submit(seeded_request(9, 20, 4000), [&, own = id.get_future().share()](const Event& event) {
          if (event.completion_tokens == 5) engine.abort(own.get());
          if (event.last) end.set_value(event.finish_reason);
        }));
    const std::vector<Event> cold = generate_together(engine, requests_);
    EXPECT_EQ(end.get_future().get(), FinishReason::kAbort);

    // One at a time, so that load sends none away from its prefix.
    std::vector<Event> warm;
    warm.reserve(requests_.size());
    EXPECT_TRUE(eventually([&] { return engine.statistics().used_tokens == 0; }));
    const Statistics before = engine.statistics();
    for (const Request& request : requests_) warm.push_back(engine.generate(request).front());
    const Statistics after = engine.statistics();
    EXPECT_GT(after.cached_tokens - before.cached_tokens, (after.prompt_tokens - before.prompt_tokens) / 2);
    EXPECT_EQ(engine.statistics().accepted_tokens > 0, options.speculation != Speculation::kNone);
    EXPECT_TRUE(std::regex_match(cold.back().text, std::regex(kPattern))) << cold.back().text;
    EXPECT_TRUE(engine.healthy());
    return {cold, warm};
  }

  // Sums are made in another order, which now and then moves an FP16 key or value by one place.
  static void expect_same(const std::vector<Event>& replies, const std::vector<Event>& expected) {
    for (size_t index = 0; index < replies.size(); ++index)
      ASSERT_EQ(replies[index].tokens, expected[index].tokens);
    EXPECT_THAT(reported_logprobs(replies),
                ::testing::Pointwise(::testing::FloatNear(1e-3), reported_logprobs(expected)));
  }

  // In BF16 a near tie can fall either way, so all three score the tokens that the ranks drew.
  void expect_as_near_as_one_gpu(const std::vector<Event>& replies, Engine& exact) const {
    for (const Event& reply : replies) ASSERT_GE(reply.tokens.size(), 19) << reply.error;
    Engine single(options_);
    const std::vector<float> truth = scored_logprobs(exact, requests_, replies);
    EXPECT_LE(mean_difference(reported_logprobs(replies), truth),
              kAllowance * mean_difference(scored_logprobs(single, requests_, replies), truth));
  }

  const std::vector<Request> requests_ = workload();
};

KATYDID_ON_BACKENDS(RanksTest, engine_devices());

TEST_P(RanksTest, AgreeOnADenseModel) { check(kPagedModel, false); }
TEST_P(RanksTest, AgreeOnAModelWithAWindow) { check(kWindowModel, false); }
TEST_P(RanksTest, AgreeOnAMixtureOfExperts) { check(kDivisibleMixture, true); }
TEST_P(RanksTest, AgreeOnSparseAttention) { check(kDivisibleSparseModel, true); }
TEST_P(RanksTest, AgreeOnAHybridModel) { check(kDivisibleHybrid, true); }

}  // namespace
}  // namespace katydid::testing
