#include <algorithm>
#include <cmath>

#include "backends/cuda/cuda_backend.h"
#include "tests/engine/tiny_engine.h"
#include "tests/support/scripted_backend.h"

namespace katydid::testing {
namespace {

// Between them these use every part of the sampler. The last is the youngest, and so the first to be
// preempted.
std::vector<Request> sixteen_requests() {
  std::vector<Request> requests;
  for (int32_t index = 0; index < 16; ++index) {
    Request& request = requests.emplace_back(seeded_request(index % 6, 33 + 5 * index, 60));
    SamplingParameters& sampling = request.sampling;
    if (index % 4 == 0) sampling.temperature = 0;
    if (index % 4 == 1) sampling.top_p = 0.8F;
    if (index % 4 == 2) sampling.top_k = 20;
    if (index % 4 == 3) sampling.min_p = 0.1F;
    if (index % 2 == 1) sampling.frequency_penalty = 1.5F;
    if (index % 3 == 0) sampling.repetition_penalty = 1.5F;
    if (index % 5 == 0) sampling.presence_penalty = -1;
    if (index % 3 != 1) sampling.logit_bias = {{index, 4}};
    if (index % 7 == 0) request.prompt_logprobs = 2;
  }
  return requests;
}

class RepeatabilityTest : public TinyEngineTest {
 protected:
  // Each request alone, in one chunk, with nothing cached.
  void SetUp() override {
    EngineOptions plain = options_;
    plain.prefix_cache = false;
    Engine engine(plain);
    for (const Request& request : requests_) cold_.push_back(engine.generate(request).front());
  }

  void expect_as_cold(const std::vector<Event>& replies) const {
    for (size_t index = 0; index < cold_.size(); ++index) {
      SCOPED_TRACE(index);
      ASSERT_EQ(replies[index].logprobs.size(), 60);
      EXPECT_EQ(replies[index].tokens, cold_[index].tokens);
      EXPECT_EQ(replies[index].text, cold_[index].text);
      EXPECT_TRUE(replies[index].logprobs == cold_[index].logprobs);
      EXPECT_TRUE(replies[index].prompt_logprobs == cold_[index].prompt_logprobs);
    }
  }

  Statistics expect_as_cold_together() {
    DeviceScript script;
    Engine engine = script.start(options_);
    expect_as_cold(generate_together(engine, requests_, &script));
    return engine.statistics();
  }

  const std::vector<Request> requests_ = sixteen_requests();
  std::vector<Event> cold_;
};

TEST_F(RepeatabilityTest, AmongFifteenOthersWithAndWithoutOverlap) {
  for (const bool overlap : {false, true}) {
    options_.overlap = overlap;
    EXPECT_LT(expect_as_cold_together().steps, 100) << "they ran together";
  }
}

TEST_F(RepeatabilityTest, FromThePrefixCache) {
  Engine engine(options_);
  generate_together(engine, requests_);
  const std::vector<Event> warm = generate_together(engine, requests_);
  expect_as_cold(warm);
  for (size_t index = 0; index < warm.size(); ++index) {
    const int32_t whole_pages = (warm[index].prompt_tokens - 1) / 16 * 16;
    EXPECT_EQ(warm[index].cached_tokens, requests_[index].prompt_logprobs ? 0 : whole_pages);
  }
}

TEST_F(RepeatabilityTest, InAnyChunkAndPageSize) {
  for (const auto& [chunk, page] : {std::pair{1, 16}, {7, 1}, {16, 4}, {50, 64}}) {
    SCOPED_TRACE(chunk);
    options_.chunked_prefill_size = chunk;
    options_.page_size = page;
    expect_as_cold_together();
  }
}

TEST_F(RepeatabilityTest, AfterPreemption) {
  options_.max_total_tokens = 400;
  options_.page_size = 4;
  options_.schedule_policy = SchedulePolicy::kArrival;  // which shares the least, and so preempts the most
  for (const auto& [overlap, prefix_cache] : {std::pair{true, true}, {true, false}, {false, true}}) {
    options_.overlap = overlap;
    options_.prefix_cache = prefix_cache;
    EXPECT_GE(expect_as_cold_together().preemptions, 3);
  }
}

TEST_F(RepeatabilityTest, ScoringAReplyGivesTheLogprobsThatItWasDrawnWith) {
  Engine engine(options_);
  Request request = requests_[1];
  request.prompt.insert(request.prompt.end(), cold_[1].tokens.begin(), cold_[1].tokens.end());
  request.sampling.max_tokens = 0;
  request.prompt_logprobs = request.logprobs;
  const Event scored = engine.generate(request).front();
  EXPECT_EQ(scored.finish_reason, FinishReason::kLength);
  EXPECT_TRUE(scored.tokens.empty());
  ASSERT_EQ(scored.prompt_logprobs.size(), request.prompt.size() - 1);
  EXPECT_TRUE(
      std::equal(scored.prompt_logprobs.end() - 60, scored.prompt_logprobs.end(), cold_[1].logprobs.begin()));
}

// The CPU with every activation rounded to BF16: a measure of the error that the type itself brings.
class RoundingBackend final : public ForwardingBackend {
 public:
  using ForwardingBackend::ForwardingBackend;
  using ForwardingBackend::run;

  void run(const Embed& op) override { run_and_round(op); }
  void run(const Attention& op) override { run_and_round(op); }
  void run(const Linear& op) override {
    ForwardingBackend::run(op);
    if (op.out.columns != vocabulary_) round(op.out);
  }
  void run(const AddNorm& op) override {
    run_and_round(op);
    round(op.residual);
  }
  void reserve(const Capacity& capacity) override {
    vocabulary_ = capacity.vocabulary;
    ForwardingBackend::reserve(capacity);
  }

 private:
  void run_and_round(const auto& op) {
    ForwardingBackend::run(op);
    round(op.out);
  }

  static void round(const Tensor& tensor) {
    for (float& value : std::span(tensor.as<float>(), tensor.elements())) {
      value = widen_bfloat16(narrow_to_bfloat16(value));
    }
  }

  int32_t vocabulary_ = 0;
};

// A GPU's tokens may differ from the CPU's, so the CPU scores the GPU's own.
class TeacherForcingTest : public TinyEngineTest {
 protected:
  struct Errors {
    double root_mean_square = 0;
    double largest = 0;
  };

  static std::vector<float> score(Engine engine, const std::vector<Request>& requests,
                                  const std::vector<Event>& replies) {
    std::vector<float> logprobs;
    for (size_t index = 0; index < requests.size(); ++index) {
      const std::vector<int32_t>& reply = replies[index].tokens;
      Request request{.prompt = requests[index].prompt, .sampling = {.max_tokens = 0}, .prompt_logprobs = 0};
      request.prompt.insert(request.prompt.end(), reply.begin(), reply.end());
      const Event scored = engine.generate(request).front();
      const size_t unreported = requests[index].prompt_logprobs ? 0 : requests[index].prompt.size() - 1;
      for (const PositionLogprobs& position : std::span(scored.prompt_logprobs).subspan(unreported)) {
        logprobs.push_back(position.logprob);
      }
    }
    return logprobs;
  }

  static Errors compare(const std::vector<float>& actual, const std::vector<float>& exact) {
    EXPECT_EQ(actual.size(), exact.size());
    Errors errors;
    double squares = 0;
    for (size_t index = 0; index < actual.size(); ++index) {
      const double error = std::abs(actual[index] - exact.at(index));
      squares += error * error;
      errors.largest = std::max(errors.largest, error);
    }
    errors.root_mean_square = std::sqrt(squares / static_cast<double>(actual.size()));
    return errors;
  }

  ::testing::AssertionResult within_bfloat16_error(const std::vector<Request>& requests,
                                                   const std::vector<Event>& replies) const {
    std::vector<float> reported;
    for (const Event& reply : replies) {
      EXPECT_EQ(reply.finish_reason, FinishReason::kLength) << reply.error;
      for (const PositionLogprobs& position : reply.prompt_logprobs) reported.push_back(position.logprob);
      for (const PositionLogprobs& position : reply.logprobs) reported.push_back(position.logprob);
    }
    const auto rounding = [](std::unique_ptr<Backend> cpu) -> std::unique_ptr<Backend> {
      return std::make_unique<RoundingBackend>(std::move(cpu));
    };
    const std::vector<float> exact = score(Engine(cpu_options_), requests, replies);
    const Errors allowed =
        compare(score(EngineSeam::start(cpu_options_, rounding), requests, replies), exact);
    const Errors actual = compare(reported, exact);
    // The largest of many errors varies more from run to run than their mean does.
    const bool within =
        actual.root_mean_square <= 2 * allowed.root_mean_square && actual.largest <= 3 * allowed.largest;
    return ::testing::AssertionResult(within)
           << "the error is " << actual.root_mean_square << ", and at most " << actual.largest
           << "; that of BF16 rounding is " << allowed.root_mean_square << ", and at most "
           << allowed.largest;
  }

  const EngineOptions cpu_options_ = options_;
  const std::vector<Request> requests_ = sixteen_requests();
};

TEST_F(TeacherForcingTest, NoticesOneWrongTokenInOneContext) {
  Engine engine(options_);
  const std::vector<Event> replies = generate_together(engine, requests_);
  EXPECT_TRUE(within_bfloat16_error(requests_, replies));
  std::vector<Request> altered = requests_;
  altered[5].prompt[10] ^= 1;
  EXPECT_FALSE(within_bfloat16_error(altered, replies));
}

class cuda_EngineTest : public TeacherForcingTest {  // NOLINT(readability-identifier-naming): for the filter
 protected:
  void SetUp() override {
    if (const std::optional<std::string> obstacle = cuda_obstacle()) GTEST_SKIP() << *obstacle;
    options_.device = Device::kCuda;
    options_.max_running_requests = 16;
  }

  // Runs every request twice, so that the second time finds whatever the first left in the cache.
  Statistics expect_agreement() {
    DeviceScript script;
    Engine engine = script.start(options_);
    EXPECT_TRUE(engine.info().on_gpu);
    for (int32_t round = 0; round < 2; ++round) {
      EXPECT_TRUE(within_bfloat16_error(requests_, generate_together(engine, requests_, &script)));
    }
    return engine.statistics();
  }
};

TEST_F(cuda_EngineTest, AgreesWithTheCpuWithGraphsAndThePrefixCache) {
  EXPECT_GT(expect_agreement().cached_tokens, 0);
}

TEST_F(cuda_EngineTest, AgreesWithTheCpuWithoutGraphsOrOverlap) {
  options_.max_graph_batch = 0;
  options_.overlap = false;
  expect_agreement();
}

TEST_F(cuda_EngineTest, AgreesWithTheCpuWhenOnlySmallBatchesHaveGraphs) {
  options_.max_graph_batch = 4;
  options_.chunked_prefill_size = 23;
  expect_agreement();
}

TEST_F(cuda_EngineTest, AgreesWithTheCpuAfterPreemption) {
  options_.max_total_tokens = 512;
  options_.page_size = 16;
  EXPECT_GT(expect_agreement().preemptions, 0);
}

TEST_F(cuda_EngineTest, StartsWithNothingButDefaults) {
  Engine engine({.model = options_.model, .load_format = LoadFormat::kDummy});
  EXPECT_TRUE(engine.info().on_gpu);
  EXPECT_TRUE(within_bfloat16_error(requests_, generate_together(engine, requests_)));
}

}  // namespace
}  // namespace katydid::testing
