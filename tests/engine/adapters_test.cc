// LoRA adapters, through the engine. tests/end_to_end/test_lora.py has the flags, the routes and bad files.

#include "katydid/adapters.h"

#include <gmock/gmock.h>

#include <cmath>
#include <filesystem>

#include "base/format.h"
#include "base/json.h"
#include "tests/engine/divisible_models.h"
#include "tests/engine/on_device.h"
#include "tests/engine/tiny_engine.h"
#include "tests/support/errors.h"
#include "tests/support/expected.h"
#include "tests/support/scripted_backend.h"

namespace katydid::testing {
namespace {

namespace fs = std::filesystem;

std::vector<float> scores_of(Engine& engine, const std::vector<int32_t>& tokens, const std::string& adapter) {
  const Request request{.prompt = tokens,
                        .sampling = {.max_tokens = 0},
                        .prompt_logprobs = 0,
                        .adapter = engine.adapter(adapter)};
  const std::vector<Event> reply = engine.generate(request);
  std::vector<float> scores;
  for (const PositionLogprobs& position : reply.front().prompt_logprobs) scores.push_back(position.logprob);
  return scores;
}

// The root mean square of their differences.
double distance(const std::vector<float>& left, const std::vector<float>& right) {
  double squares = 0;
  for (size_t index = 0; index < left.size(); ++index) squares += std::pow(left[index] - right.at(index), 2);
  return std::sqrt(squares / static_cast<double>(right.size()));
}

// With dummy weights, on a device that is made to repeat its bits.
class AdaptersTest : public TinyEngineTest, public ::testing::WithParamInterface<BackendChoice> {
 protected:
  void SetUp() override {
    if (on_gpu()) prepare_cuda_for_ranks();
    if (const std::optional<std::string> obstacle = GetParam().obstacle()) GTEST_SKIP() << *obstacle;
    folder_.write("config.json", kDivisibleModel);
    options_.device = on_gpu() ? Device::kCuda : Device::kCpu;
    options_.deterministic = true;
    options_.max_running_requests = 16;
    options_.chunked_prefill_size = 48;
    options_.page_size = 16;
    options_.gpu_step = 0;
    options_.stall_seconds = 600;
    options_.adapters = adapters_;
    adapters_->sources = {
        dummy("a", R"("r": 16, "lora_alpha": 96, "target_modules": "all-linear")"),
        dummy("b", R"("r": 5, "lora_alpha": 50, "target_modules": ["q_proj", "o_proj"])"),
        dummy("c", R"("r": 24, "lora_alpha": 192, "target_modules": ["up_proj", "down_proj"])")};
  }

  static bool on_gpu() { return GetParam().cuda.has_value(); }

  AdapterSource dummy(const std::string& name, std::string_view settings) const {
    fs::create_directory(folder_.path() / name);
    folder_.write(name + "/adapter_config.json", formatted("{{{}}}", settings));
    return {name, folder_.path() / name};
  }

  static Request request_for(const Engine& engine, const std::string& adapter, int32_t tokens = 12) {
    Request request = seeded_request(1, 40, tokens);
    request.adapter = engine.adapter(adapter);
    return request;
  }

  // One prompt and seed for the model alone and for each adapter, twice over.
  static std::vector<Request> mixed_requests(const Engine& engine) {
    std::vector<Request> requests;
    for (const int32_t tokens : {20, 9}) {
      for (const char* name : {"", "a", "b", "c"}) requests.push_back(request_for(engine, name, tokens));
    }
    requests[5].sampling.logit_bias = {{'a', 30}};  // which repeats enough for NGRAM
    return requests;
  }

  // Each from an engine that has no other adapter, and nothing cached.
  std::vector<Event> separate_replies() const {
    std::vector<Event> replies(8);
    for (size_t index = 0; index < 4; ++index) {
      AdapterOptions one{.slots = 1};
      if (index > 0) one.sources = {adapters_->sources[index - 1]};
      EngineOptions options = options_;
      options.prefix_cache = false;
      // A GPU rounds gates and ups before it multiplies them only where it has room for adapters.
      options.adapters = index > 0 || on_gpu() ? std::make_shared<AdapterOptions>(one) : nullptr;
      Engine engine(options);
      for (const size_t own : {index, index + 4})
        replies[own] = engine.generate(mixed_requests(engine)[own]).front();
    }
    return replies;
  }

  static void expect_same_bits(const std::vector<Event>& replies, const std::vector<Event>& expected) {
    for (size_t index = 0; index < expected.size(); ++index)
      EXPECT_TRUE(replies[index].logprobs == expected[index].logprobs) << "request " << index;
  }

  std::shared_ptr<AdapterOptions> adapters_ = std::make_shared<AdapterOptions>();
};
KATYDID_ON_BACKENDS(AdaptersTest, engine_devices());

TEST_P(AdaptersTest, AgreeWithPeft) {
  options_.load_format = LoadFormat::kSafetensors;
  options_.skip_tokenizer = true;
  options_.deterministic = false;
  for (const auto& file : fs::directory_iterator(repository_path("tests/oracle/expected/adapters"))) {
    SCOPED_TRACE(file.path().stem());
    const Json expected = read_json_file(file.path());
    const TemporaryFolder model;
    const TemporaryFolder adapter;
    read_seeded_checkpoint(repository_path(formatted("tests/oracle/expected/seeded/{}.json",
                                                     expected["base"].get<std::string>())))
        .write(model.path());
    read_seeded_checkpoint(file.path()).write(adapter.path());
    fs::rename(adapter.path() / "config.json", adapter.path() / "adapter_config.json");
    fs::rename(adapter.path() / "model.safetensors", adapter.path() / "adapter_model.safetensors");
    options_.model = model.path();
    adapters_->sources = {{"tuned", adapter.path()}};
    const auto tokens = expected["sequences"][0]["tokens"].get<std::vector<int32_t>>();
    const auto logprobs = expected["sequences"][0]["logprobs"].get<std::vector<float>>();
    const double allowed = kAllowance * expected["bfloat16_error"].get<double>();
    const bool one_head = file.path().stem() == "gpt2";
    for (options_.tp_size = 1; options_.tp_size <= (on_gpu() || one_head ? 1 : 2); ++options_.tp_size) {
      Engine engine(options_);
      const double error = distance(scores_of(engine, tokens, "tuned"), logprobs);
      RecordProperty(formatted("{}_on_{}", file.path().stem().string(), options_.tp_size),
                     formatted("{:.4f}", error / allowed));
      EXPECT_LT(error, allowed) << options_.tp_size << " ranks";
      EXPECT_GT(distance(scores_of(engine, tokens, ""), logprobs), 3 * allowed);
    }
  }
}

TEST_P(AdaptersTest, AMixedBatchEqualsTheSeparateRuns) {
  const std::vector<Event> expected = separate_replies();
  for (size_t index = 1; index < 4; ++index) {
    for (size_t other = 0; other < index; ++other)
      EXPECT_FALSE(expected[index].logprobs == expected[other].logprobs);
  }
  // With fewer slots than adapters they take turns, and with a small cache requests are preempted.
  for (const auto& [slots, cache] : {std::pair(8, 8192), {2, 8192}, {1, 8192}, {2, 160}}) {
    SCOPED_TRACE(formatted("{} slots and {} tokens", slots, cache));
    adapters_->slots = slots;
    options_.max_total_tokens = cache;
    DeviceScript script;
    Engine engine = script.start(options_);
    expect_same_bits(generate_together(engine, mixed_requests(engine), &script), expected);
    if (slots == 8) {
      EXPECT_LT(engine.statistics().steps, 40);
    }
    expect_same_bits(generate_together(engine, mixed_requests(engine), &script), expected);
  }
}

TEST_P(AdaptersTest, DraftsChangeNothing) {
  const std::vector<Event> expected = separate_replies();
  adapters_->slots = 2;
  for (const Speculation speculation : {Speculation::kNgram, Speculation::kStandalone}) {
    options_.speculation = speculation;
    if (speculation == Speculation::kStandalone) options_.draft_model = options_.model;
    Engine engine = EngineSeam::start(options_, nullptr, /*free_drafts=*/true);
    expect_same_bits(generate_together(engine, mixed_requests(engine)), expected);
    EXPECT_GT(engine.statistics().accepted_tokens, 0);
  }
}

TEST_P(AdaptersTest, RanksAndQuantisedWeightsKeepWhatAnAdapterDoes) {
  options_.deterministic = false;
  const std::vector<int32_t> tokens = seeded_request(3, 120, 0).prompt;
  const auto check = [&](const EngineOptions& options, double share) {
    Engine plain(options_);
    Engine engine(options);
    for (const char* name : {"a", "b", "c"}) {
      const std::vector<float> expected = scores_of(plain, tokens, name);
      EXPECT_LT(distance(scores_of(engine, tokens, name), expected),
                share * distance(scores_of(engine, tokens, ""), expected))
          << name;
    }
  };
  for (const auto& [method, share] : {std::pair("int8", 0.1), {"fp8", 0.4}, {"int4", 0.6}}) {
    SCOPED_TRACE(method);
    EngineOptions options = options_;
    options.quantization = method;
    check(options, share);
  }
  for (const auto& [ranks, copies, groups] :
       {std::tuple(2, 1, false), {2, 2, true}, {1, 2, false}, {4, 2, true}, {4, 1, false}}) {
    if (on_gpu() && ranks == 4) continue;
    SCOPED_TRACE(formatted("--tp {} --dp {}", ranks, copies));
    EngineOptions options = options_;
    options.tp_size = ranks;
    options.dp_size = copies;
    options.dp_attention = groups;
    check(options, on_gpu() ? 0.1 : 0.01);
  }
}

TEST_P(AdaptersTest, EachLoadHasItsOwnPrefixes) {
  Engine engine(options_);
  const auto reply = [&](const std::string& name) {
    return engine.generate(request_for(engine, name)).front();
  };
  for (const char* name : {"", "a", "b"}) {
    EXPECT_EQ(reply(name).cached_tokens, 0);
    EXPECT_EQ(reply(name).cached_tokens, 32);
  }
  Request salted = request_for(engine, "");
  salted.cache_salt = "1:";
  EXPECT_EQ(engine.generate(salted).front().cached_tokens, 0);

  engine.unload_adapter("a");
  EXPECT_EQ(engine.adapter("a"), nullptr);
  engine.load_adapter({"a", adapters_->sources[1].path});
  const Event replaced = reply("a");
  EXPECT_EQ(replaced.cached_tokens, 0);
  EXPECT_TRUE(replaced.logprobs == reply("b").logprobs);
}

TEST_P(AdaptersTest, RequestsOutliveAnUnloadAndThenItsMemoryIsFreed) {
  adapters_->slots = 1;
  DeviceScript script;
  Engine engine = script.start(options_);
  const Event expected = engine.generate(request_for(engine, "a")).front();
  const std::weak_ptr<const Adapter> adapter = engine.adapter("a");
  script.allow_steps(3);
  const Submission running(engine, request_for(engine, "a"));
  running.events(1);
  const Submission other(engine, request_for(engine, "b"));
  const Submission waiting(engine, request_for(engine, "a"));
  engine.unload_adapter("a");
  engine.load_adapter({"a", adapters_->sources[2].path});
  script.resume();
  EXPECT_TRUE(running.whole().logprobs == expected.logprobs);
  EXPECT_TRUE(waiting.whole().logprobs == expected.logprobs);
  EXPECT_TRUE(eventually([&] { return adapter.expired(); }));
}

TEST_P(AdaptersTest, OneThatWaitsForASlotHoldsUpNobodyAndDoesNotStarve) {
  adapters_->slots = 2;
  adapters_->sources[0].pinned = true;
  DeviceScript script;
  Engine engine = script.start(options_);
  const auto unshared = [&](const std::string& name, int32_t tokens) {
    Request request = request_for(engine, name, tokens);
    request.cache_salt = name + std::to_string(tokens);
    return request;
  };
  engine.generate(request_for(engine, "a"));
  std::vector<std::string> order;
  std::mutex mutex;
  const std::function<void(const std::string&, int32_t)> submit = [&](const std::string& name,
                                                                      int32_t tokens) {
    engine.submit(unshared(name, tokens), [&, label = formatted("{}{}", name, tokens)](const Event& event) {
      if (!event.last) return;
      if (label == "a4") submit("b", 6);  // after c has claimed b's slot
      const std::lock_guard lock(mutex);
      order.push_back(label);
    });
  };
  script.stall();
  for (const auto& [name, tokens] : {std::pair("b", 40), {"c", 3}, {"b", 2}, {"a", 4}, {"", 5}})
    submit(name, tokens);
  script.resume();
  ASSERT_TRUE(eventually([&] {
    const std::lock_guard lock(mutex);
    return order.size() == 6;
  }));
  EXPECT_THAT(order, ::testing::ElementsAre("b2", "a4", "5", "b40", "c3", "b6"));
}

TEST_P(AdaptersTest, AnotherEnginesAdapterIsRefused) {
  const Engine other(options_);
  options_.adapters = nullptr;
  Engine engine(options_);
  EXPECT_FAILS_WITH(engine.generate(request_for(other, "a")), "not loaded by this engine");
  EXPECT_FAILS_WITH(engine.load_adapter(adapters_->sources[0]), "--enable-lora");
}

}  // namespace
}  // namespace katydid::testing
