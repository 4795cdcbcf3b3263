#include <cmath>
#include <map>

#include "backends/cuda/cuda_backend.h"
#include "base/format.h"
#include "tests/engine/tiny_engine.h"
#include "tests/engine/tiny_families.h"
#include "tests/support/errors.h"
#include "tests/support/scripted_backend.h"

namespace katydid::testing {
namespace {

constexpr std::string_view kDraftSizes = R"("vocab_size": 258, "hidden_size": 64, "intermediate_size": 128,
  "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64)";

constexpr int32_t kLongRequests = 3;

// Between them these use every part of the sampler, and every way to end. Those with a strong bias repeat
// themselves.
std::vector<Request> varied_requests() {
  std::vector<Request> requests;
  for (int32_t index = 0; index < 12; ++index) {
    Request& request = requests.emplace_back(seeded_request(index % 4, 30 + 5 * index, 50));
    for (int32_t& token : request.prompt) token %= 128;  // so that it ends with a whole character
    SamplingParameters& sampling = request.sampling;
    if (index % 4 == 0) sampling.temperature = 0;
    if (index % 4 == 1) sampling.top_p = 0.9F;
    if (index % 4 == 2) sampling.top_k = 60;
    if (index % 2 == 1) sampling.frequency_penalty = 0.1F;
    if (index % 3 == 0) sampling.repetition_penalty = 1.1F;
    if (index % 3 != 1) sampling.logit_bias = {{'a', 12}, {'b', 11}, {'c', 10}};
    if (index == 2) sampling.stop_token_ids = {'c'};
    if (index == 3) sampling.stop = {"aba"};
    if (index == 2 || index == 3) sampling.min_tokens = 25;
    if (index == 7) request.prompt_logprobs = 1;
    if (index < 9) continue;
    sampling.ignore_eos = false;
    sampling.constraint = std::make_shared<Constraint>(
        Constraint{Constraint::Kind::kRegex, "([a-c]{2}[a-z]-){9,11}!", "shape"});
  }
  // These start together in a small pool, and outgrow it.
  for (int32_t index = 0; index < kLongRequests; ++index)
    requests.emplace_back(seeded_request(11 + index, 8, 140)).priority = 1;
  return requests;
}

void expect_same(const std::vector<Event>& replies, const std::vector<Event>& expected) {
  for (size_t index = 0; index < expected.size(); ++index) {
    SCOPED_TRACE(index);
    ASSERT_NE(expected[index].finish_reason, FinishReason::kError) << expected[index].error;
    EXPECT_EQ(replies[index].tokens, expected[index].tokens) << replies[index].error;
    EXPECT_EQ(replies[index].text, expected[index].text);
    EXPECT_EQ(replies[index].finish_reason, expected[index].finish_reason);
    EXPECT_TRUE(replies[index].logprobs == expected[index].logprobs);
    EXPECT_TRUE(replies[index].prompt_logprobs == expected[index].prompt_logprobs);
  }
}

class SpeculationTest : public TinyEngineTest {
 protected:
  // A draft model of one layer, which is the model's first as far as dummy weights go.
  void speculate(Speculation kind, std::string_view members = "") {
    options_.speculation = kind;
    if (kind != Speculation::kEagle3 && kind != Speculation::kStandalone) return;
    const char* own = kind == Speculation::kEagle3
                          ? R"("architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": 200,
                               "eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 1]})"
                          : R"("architectures": ["LlamaForCausalLM"])";
    draft_folder_.write("config.json", formatted("{{{}, {}{}}}", own, kDraftSizes, members));
    options_.draft_model = draft_folder_.path().string();
  }

  TemporaryFolder draft_folder_;
};

struct Pairing {
  std::string name;
  Device device;
  std::string_view model;
  Speculation kind;

  friend std::ostream& operator<<(std::ostream& out, const Pairing& pairing) { return out << pairing.name; }
};

std::vector<Pairing> pairings() {
  std::vector<Pairing> all;
  for (const auto& [place, device] : {std::pair{"cpu", Device::kCpu}, {"cuda", Device::kCuda}}) {
    for (const auto& [state, model] : {std::pair{"paged", kPagedModel},
                                       {"window", kWindowModel},
                                       {"recurrent", kRecurrentModel},
                                       {"sparse", kSparseModel}}) {
      // A GPU does not repeat latent attention's sums exactly.
      if (device == Device::kCuda && model == kSparseModel) continue;
      for (const auto& [drafter, kind] : {std::pair{"ngram", Speculation::kNgram},
                                          {"nextn", Speculation::kNextN},
                                          {"eagle3", Speculation::kEagle3},
                                          {"standalone", Speculation::kStandalone}}) {
        if (kind == Speculation::kNextN && (model == kPagedModel || model == kWindowModel)) continue;
        all.push_back({formatted("{}_{}_{}", place, state, drafter), device, model, kind});
      }
    }
  }
  return all;
}

class EveryDrafterTest : public SpeculationTest, public ::testing::WithParamInterface<Pairing> {
 protected:
  void SetUp() override {
    const std::optional<std::string> obstacle =
        GetParam().device == Device::kCuda ? cuda_obstacle() : std::nullopt;
    if (obstacle) GTEST_SKIP() << *obstacle;
    options_.device = GetParam().device;
    options_.deterministic = true;
    options_.json_model_override_args = GetParam().model;
    options_.max_running_requests = 16;
    options_.context_length = 512;
    options_.window_cache_ratio = 0.5;
  }
};

INSTANTIATE_TEST_SUITE_P(, EveryDrafterTest, ::testing::ValuesIn(pairings()),
                         ::testing::PrintToStringParamName());

TEST_P(EveryDrafterTest, ChangesNoReplyColdWarmOrPreempted) {
  std::vector<Request> requests = varied_requests();
  options_.prefix_cache = false;
  std::vector<Event> plain;
  std::vector<Request> follow_ups = requests;
  std::vector<Event> plain_follow_ups;
  {
    Engine engine(options_);
    plain = generate_together(engine, requests);
    for (size_t index = 0; index < requests.size(); ++index) {
      std::vector<int32_t>& prompt = follow_ups[index].prompt;
      prompt.insert(prompt.end(), plain[index].tokens.begin(), plain[index].tokens.end());
      prompt.push_back('?');
    }
    plain_follow_ups = generate_together(engine, follow_ups);
  }

  speculate(GetParam().kind);
  for (const auto& [crowded, cached] : {std::pair{false, true}, {true, false}, {true, true}}) {
    SCOPED_TRACE(formatted("in a small pool: {}, with the cache: {}", crowded, cached));
    options_.prefix_cache = cached;
    options_.page_size = crowded ? 4 : 16;
    options_.max_total_tokens = crowded ? 340 : 8192;
    DeviceScript script;
    Engine engine = script.start(options_, /*free_drafts=*/true);
    expect_same(generate_together(engine, requests, &script), plain);
    if (crowded) {
      // Among the others, whether the long ones start together depends on which arrive before the first step.
      expect_same(generate_together(engine, {requests.end() - kLongRequests, requests.end()}, &script),
                  {plain.end() - kLongRequests, plain.end()});
    }
    const Statistics statistics = engine.statistics();
    EXPECT_GT(statistics.accepted_tokens, GetParam().kind == Speculation::kEagle3 ? 0 : 20);
    EXPECT_GT(statistics.drafted_tokens, statistics.accepted_tokens + 20);
    EXPECT_EQ(statistics.preemptions > 0, crowded);
    if (crowded) continue;
    const std::vector<Event> replies = generate_together(engine, follow_ups);
    expect_same(replies, plain_follow_ups);
    for (const size_t index : {0, 1, 5, 8})
      EXPECT_GE(replies[index].cached_tokens, replies[index].prompt_tokens - 18);
  }
}

TEST_F(SpeculationTest, AModelThatDraftsForItselfIsAlwaysRightEvenWhenSampling) {
  options_.speculation = Speculation::kStandalone;
  options_.draft_model = options_.model;
  options_.draft_tokens = 4;
  Engine engine = EngineSeam::start(options_, nullptr, /*free_drafts=*/true);
  EXPECT_EQ(engine.info().draft_tokens, 4);
  const Event reply = engine.generate(seeded_request(1, 300, 41)).front();
  EXPECT_EQ(reply.verifications, 8);
  EXPECT_EQ(reply.drafted_tokens, 32);
  EXPECT_EQ(reply.accepted_tokens, 32);
  EXPECT_EQ(engine.statistics().steps, 2 + 8);
  EXPECT_EQ(engine.statistics().verifications, 8);
}

// Over four likely tokens, the second and third of a reply against their exact joint distribution.
TEST_F(SpeculationTest, SampledRepliesHaveTheModelsDistribution) {
  constexpr int32_t kSamples = 4000;
  const std::vector<int32_t> letters = byte_tokens("abcd");
  Request request{.prompt = byte_tokens("abcdabdcacbdacdbadbcadcbaabbccdda"),
                  .sampling = {.max_tokens = 1, .ignore_eos = true},
                  .logprobs = 0,
                  .listed_tokens = letters};
  for (const int32_t letter : letters) request.sampling.logit_bias[letter] = 40;

  std::map<std::vector<int32_t>, double> chances;
  Engine plain(options_);
  const std::function<void(std::vector<int32_t>, double)> spread = [&](std::vector<int32_t> reply,
                                                                       double chance) {
    if (reply.size() == 3) {
      chances[{reply[1], reply[2]}] += chance;
      return;
    }
    Request next = request;
    next.prompt.insert(next.prompt.end(), reply.begin(), reply.end());
    const auto listed = plain.generate(next).front().logprobs.at(0).listed;
    double total = 0;
    for (const auto& scored : listed) total += std::exp(scored.logprob);
    reply.emplace_back();
    for (const auto& scored : listed) {
      reply.back() = scored.token;
      spread(reply, chance * std::exp(scored.logprob) / total);
    }
  };
  spread({}, 1);

  request.sampling.max_tokens = 4;
  request.logprobs.reset();
  request.n = kSamples / 4;
  for (const Speculation kind : {Speculation::kNgram, Speculation::kStandalone}) {
    speculate(kind);
    Engine engine = EngineSeam::start(options_, nullptr, /*free_drafts=*/true);
    std::map<std::vector<int32_t>, int32_t> counts;
    for (uint64_t seed = 0; seed < 4; ++seed) {
      request.sampling.seed = seed;
      for (const Event& reply : engine.generate(request)) ++counts[{reply.tokens.at(1), reply.tokens.at(2)}];
    }
    double statistic = 0;
    for (const auto& [pair, chance] : chances)
      statistic += std::pow(counts[pair] - kSamples * chance, 2) / (kSamples * chance);
    EXPECT_LT(statistic, 37.7) << "chi-squared with 15 degrees of freedom, at one in a thousand";
    EXPECT_GT(engine.statistics().verifications, kSamples / 4);
    EXPECT_GT(engine.statistics().accepted_tokens, kind == Speculation::kNgram ? kSamples / 20 : 0);
  }
}

TEST_F(SpeculationTest, NgramsCopyInFewStepsAndLeaveOtherTextAlone) {
  options_.speculation = Speculation::kNgram;
  DeviceScript script;
  Engine engine = script.start(options_);
  Request request = seeded_request(1, 200, 200);
  std::vector<int32_t> edited = request.prompt;
  edited[60] = edited[130] = kBos;
  script.force_reply(200, edited);
  const Event copy = engine.generate(request).front();
  EXPECT_EQ(copy.tokens, edited);
  EXPECT_GT(copy.accepted_tokens, 150);

  script.force_reply(200, seeded_request(2, 200, 0).prompt);
  EXPECT_EQ(engine.generate(request).front().drafted_tokens, 0);
}

TEST_F(SpeculationTest, ADraftThatCannotGoWithTheModelIsRefusedAtStart) {
  const auto start = [&] { const Engine engine(options_); };
  options_.speculation = Speculation::kStandalone;
  EXPECT_FAILS_WITH(start(), "STANDALONE needs --speculative-draft-model-path");
  options_.speculation = Speculation::kNextN;
  EXPECT_FAILS_WITH(start(), "NEXTN needs a multi-token prediction layer");

  speculate(Speculation::kStandalone, R"(, "vocab_size": 300)");
  EXPECT_FAILS_WITH(start(), "its vocab_size is 300, and the model's is 258");
  speculate(Speculation::kStandalone, R"(, "architectures": ["Qwen3_5ForCausalLM"])");
  EXPECT_FAILS_WITH(start(), "recurrent layers are not supported in a draft");
  speculate(Speculation::kStandalone);
  draft_folder_.write("tokenizer.json",
                      R"({"model": {"type": "BPE", "merges": [], "vocab": {"a": 0, "b": 1}}})");
  EXPECT_FAILS_WITH(start(), "has another tokenizer than the model");
  std::filesystem::remove(draft_folder_.path() / "tokenizer.json");

  speculate(Speculation::kEagle3, R"(, "hidden_size": 128)");
  EXPECT_FAILS_WITH(start(), "this EAGLE3 head was trained for another");
  speculate(Speculation::kEagle3, R"(, "eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 2]})");
  EXPECT_FAILS_WITH(start(), "must list some of the model's 2 layers");
  options_.draft_model = options_.model;
  EXPECT_FAILS_WITH(start(), "must be 1 in an EAGLE3 head");

  options_.speculation = Speculation::kNgram;
  EXPECT_FAILS_WITH(start(), "--speculative-draft-model-path needs --speculative-algorithm EAGLE3");
  options_.draft_model.clear();
  options_.is_embedding = true;
  EXPECT_FAILS_WITH(start(), "--speculative-algorithm needs a model that generates");
}

}  // namespace
}  // namespace katydid::testing
