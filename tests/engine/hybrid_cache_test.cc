// The prefix cache on models with recurrent layers or sliding windows.

#include <algorithm>

#include "backends/cuda/cuda_backend.h"
#include "base/format.h"
#include "tests/engine/tiny_engine.h"
#include "tests/engine/tiny_families.h"
#include "tests/support/scripted_backend.h"

namespace katydid::testing {
namespace {

struct Hybrid {
  std::string name;
  Device device;
  std::string_view model;
  Speculation speculation;

  friend std::ostream& operator<<(std::ostream& out, const Hybrid& hybrid) { return out << hybrid.name; }
};

std::vector<Hybrid> hybrids() {
  std::vector<Hybrid> all;
  for (const auto& [place, device] : {std::pair{"cpu", Device::kCpu}, {"cuda", Device::kCuda}}) {
    all.push_back({formatted("{}_recurrent", place), device, kRecurrentModel, Speculation::kNone});
    all.push_back({formatted("{}_recurrent_nextn", place), device, kRecurrentModel, Speculation::kNextN});
    all.push_back({formatted("{}_window", place), device, kWindowModel, Speculation::kNone});
    all.push_back({formatted("{}_window_ngram", place), device, kWindowModel, Speculation::kNgram});
  }
  return all;
}

void append(std::vector<int32_t>& tokens, std::span<const int32_t> more) {
  tokens.insert(tokens.end(), more.begin(), more.end());
}

class HybridCacheTest : public TinyEngineTest, public ::testing::WithParamInterface<Hybrid> {
 protected:
  void SetUp() override {
    const std::optional<std::string> obstacle =
        GetParam().device == Device::kCuda ? cuda_obstacle() : std::nullopt;
    if (obstacle) GTEST_SKIP() << *obstacle;
    options_.device = GetParam().device;
    options_.deterministic = true;
    options_.json_model_override_args = GetParam().model;
    options_.page_size = 16;
    options_.max_running_requests = 8;
    options_.chunked_prefill_size = 128;
    EngineOptions plain = options_;
    plain.prefix_cache = false;
    plain.window_cache_ratio = 1;
    cold_.emplace(plain);

    options_.speculation = GetParam().speculation;
    // Far too few to keep everything.
    options_.recurrent_states = 6;
    options_.window_cache_ratio = 0.04;
  }

  // Checks the reply against that of an engine with no cache and no drafts.
  Event generate(Engine& engine, const Request& request) {
    const Event reply = engine.generate(request).front();
    EXPECT_EQ(reply.completion_tokens, request.sampling.max_tokens);
    EXPECT_TRUE(reply.logprobs == cold_->generate(request).front().logprobs);
    return reply;
  }

  // The template opens each reply's reasoning, and may drop that from earlier turns.
  void chat(bool drops_reasoning) {
    DeviceScript script;
    Engine engine = script.start(options_, /*free_drafts=*/true);
    const std::vector<int32_t> opening = byte_tokens("<think>\n");
    std::vector<int32_t> history = seeded_request(0, 500, 0).prompt;
    std::vector<int32_t> last;
    for (int32_t turn = 1; turn <= 3; ++turn) {
      SCOPED_TRACE(turn);
      Request request = seeded_request(turn, 30 + turn, 100);
      request.sampling.logit_bias = {{'a', 7}};
      append(history, request.prompt);
      request.prompt = history;
      append(request.prompt, opening);
      const Event reply = generate(engine, request);
      const int64_t shared = std::ranges::mismatch(last, request.prompt).in1 - last.begin();
      EXPECT_GE(reply.cached_tokens, shared - 16 - 1);
      EXPECT_EQ(shared > 500, turn > 1);

      last = request.prompt;
      append(last, reply.tokens);
      if (!drops_reasoning) append(history, opening);
      append(history, std::span(reply.tokens).subspan(drops_reasoning ? 70 : 0));
    }
    EXPECT_EQ(engine.statistics().accepted_tokens > 0, options_.speculation != Speculation::kNone);
  }

  std::optional<Engine> cold_;
};

INSTANTIATE_TEST_SUITE_P(, HybridCacheTest, ::testing::ValuesIn(hybrids()),
                         ::testing::PrintToStringParamName());

TEST_P(HybridCacheTest, AChatReusesItsReplies) { chat(false); }

TEST_P(HybridCacheTest, AChatThatDropsReasoningReusesItsPrompts) { chat(true); }

TEST_P(HybridCacheTest, ASystemPromptIsReusedOnceTwoRequestsHavePartedAtItsEnd) {
  Engine engine = EngineSeam::start(options_, nullptr, /*free_drafts=*/true);
  for (int32_t user = 1; user <= 8; ++user) {
    Request request = seeded_request(0, 600, 40);
    append(request.prompt, seeded_request(user, 300, 0).prompt);
    const Event reply = generate(engine, request);
    EXPECT_GE(reply.cached_tokens, user > 2 ? 592 : 0) << user;
  }
}

TEST_P(HybridCacheTest, ChoicesShareTheirPrompt) {
  options_.recurrent_states = 12;
  Engine engine = EngineSeam::start(options_, nullptr, /*free_drafts=*/true);
  Request request = seeded_request(0, 300, 30);
  request.n = 8;
  const std::vector<Event> replies = engine.generate(request);
  const std::vector<Event> expected = cold_->generate(request);
  for (size_t choice = 0; choice < replies.size(); ++choice) {
    EXPECT_TRUE(replies[choice].logprobs == expected[choice].logprobs) << choice;
    EXPECT_EQ(replies[choice].cached_tokens, choice == 0 ? 0 : 288) << choice;
  }
}

}  // namespace
}  // namespace katydid::testing
