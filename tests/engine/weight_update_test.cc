#include <future>

#include "base/format.h"
#include "tests/engine/on_device.h"
#include "tests/engine/tiny_engine.h"
#include "tests/support/errors.h"
#include "tests/support/expected.h"
#include "tests/support/scripted_backend.h"

namespace katydid::testing {
namespace {

// Two checkpoints of one model, in which every tensor differs.
struct Checkpoints {
  explicit Checkpoints(std::string_view name = "llama_biases")
      : recipe(read_seeded_checkpoint(
            repository_path(formatted("tests/oracle/expected/seeded/{}.json", name)))) {
    recipe.write(before.path());
    for (SeededTensor& tensor : recipe.tensors) tensor.seed += 1000;
    recipe.write(after.path());
  }

  static EngineOptions options(const TemporaryFolder& folder, Device device = Device::kCpu) {
    return {.model = folder.path().string(),
            .skip_tokenizer = true,
            .device = device,
            .threads = 1,
            .context_length = 64,
            .max_total_tokens = 1024,
            .max_running_requests = 4,
            .page_size = 16};
  }

  WeightUpdate update(bool abort_requests = false) const {
    return {after.path().string(), "second", abort_requests};
  }

  SeededCheckpoint recipe;  // of `after`
  TemporaryFolder before;
  TemporaryFolder after;
};

// Long enough to leave pages in the prefix cache.
Request request() {
  Request request = seeded_request(1, 40, 12);
  for (int32_t& token : request.prompt) token %= 50;
  return request;
}

std::vector<PositionLogprobs> reply_of(Engine& engine) { return engine.generate(request()).front().logprobs; }

std::vector<PositionLogprobs> fresh_reply(const EngineOptions& options) {
  Engine engine(options);
  return reply_of(engine);
}

using WeightUpdateOnDevice = EngineOnDevice;
KATYDID_ON_BACKENDS(WeightUpdateOnDevice, engine_devices());

TEST_P(WeightUpdateOnDevice, GivesTheRepliesOfAFreshStart) {
  for (const std::string_view name :
       {"llama_biases", "gpt2_original", "fp8_block_qwen3_moe", "fp8_compressed_channel",
        "fp8_at_load_qwen2_moe", "glm_kernel_sizes"}) {
    SCOPED_TRACE(name);
    const Checkpoints checkpoints(name);
    const auto options = [&](const TemporaryFolder& folder) {
      EngineOptions chosen = Checkpoints::options(folder, device());
      if (name.starts_with("fp8_at_load")) chosen.quantization = "fp8";
      return chosen;
    };
    Engine engine(options(checkpoints.before));
    const std::vector<PositionLogprobs> old_reply = reply_of(engine);
    engine.update_weights(checkpoints.update());
    const Event reply = engine.generate(request()).front();
    EXPECT_EQ(reply.cached_tokens, 0);
    EXPECT_EQ(reply.weight_version, "second");
    EXPECT_NE(reply.logprobs, old_reply);
    EXPECT_EQ(reply.logprobs, fresh_reply(options(checkpoints.after)));
  }
}

TEST_P(WeightUpdateOnDevice, BringsTheScalesOfAnFp8Cache) {
  Checkpoints checkpoints("llama_defaults");
  checkpoints.recipe.write(checkpoints.before.path());
  // So small that many values saturate.
  checkpoints.recipe.tensors.push_back({"model.layers.0.self_attn.kv_scale", {}, 0, 0.001F, 0});
  checkpoints.recipe.write(checkpoints.after.path());
  const auto options = [&](const TemporaryFolder& folder) {
    EngineOptions chosen = Checkpoints::options(folder, device());
    chosen.kv_cache_type = CacheType::kFloat8;
    return chosen;
  };
  Engine engine(options(checkpoints.before));
  const std::vector<PositionLogprobs> old_reply = reply_of(engine);
  engine.update_weights(checkpoints.update());
  const std::vector<PositionLogprobs> new_reply = reply_of(engine);
  EXPECT_NE(new_reply, old_reply);
  EXPECT_EQ(new_reply, fresh_reply(options(checkpoints.after)));
  engine.update_weights({checkpoints.before.path().string()});
  EXPECT_EQ(reply_of(engine), old_reply);
}

TEST(WeightUpdates, AFailureLeavesTheOldWeightsAndRequestsAlone) {
  Checkpoints checkpoints;
  Engine engine(Checkpoints::options(checkpoints.before));
  const std::vector<PositionLogprobs> old_reply = reply_of(engine);
  EngineSeam::set_pause(engine, Pause::kInPlace);
  const Submission waiting(engine, request());
  const auto expect_refusal = [&](const SeededCheckpoint& recipe, const std::string& complaint) {
    const TemporaryFolder folder;
    recipe.write(folder.path());
    const WeightUpdate update{folder.path().string(), "bad", true};
    EXPECT_FAILS_WITH(engine.update_weights(update), complaint);
  };
  SeededCheckpoint spoilt = checkpoints.recipe;
  const std::string last = spoilt.tensors.back().name;
  ++spoilt.tensors.back().shape[0];
  expect_refusal(spoilt, last);
  spoilt.tensors.pop_back();
  expect_refusal(spoilt, last);
  for (const char* setting : {R"("rms_norm_eps": 0.125)", R"("hidden_act": "gelu_new")",
                              R"("rope_parameters": {"rope_theta": 77})"}) {
    spoilt = checkpoints.recipe;
    spoilt.config.insert(spoilt.config.size() - 1, formatted(",{}", setting));
    expect_refusal(spoilt, "in its settings");
  }
  EngineSeam::set_pause(engine, Pause::kNone);
  EXPECT_EQ(waiting.whole().logprobs, old_reply);
  EXPECT_EQ(waiting.whole().weight_version, "default");
}

TEST(WeightUpdates, AWeightCannotChangeItsQuantisation) {
  Checkpoints checkpoints("fp8_compressed_channel");
  std::erase_if(checkpoints.recipe.tensors,
                [](const SeededTensor& tensor) { return tensor.name.ends_with("_scale"); });
  for (SeededTensor& tensor : checkpoints.recipe.tensors) tensor.type.reset();
  checkpoints.recipe.write(checkpoints.after.path());
  Engine engine(Checkpoints::options(checkpoints.before));
  EXPECT_FAILS_WITH(engine.update_weights(checkpoints.update()), "is not quantised as");
}

TEST(WeightUpdates, StartedRequestsFinishOnTheOldWeightsAndQueuedOnesGetTheNew) {
  const Checkpoints checkpoints;
  EngineOptions options = Checkpoints::options(checkpoints.before);
  options.max_running_requests = 1;
  const auto old_reply = fresh_reply(options);
  const auto new_reply = fresh_reply(Checkpoints::options(checkpoints.after));
  DeviceScript script;
  Engine engine = script.start(options);
  script.allow_steps(2);
  const Submission started(engine, request());
  started.events(1);
  std::vector<Submission> queued;
  for (int count = 0; count < 3; ++count) queued.emplace_back(engine, request());
  std::future<void> update =
      std::async(std::launch::async, [&] { engine.update_weights(checkpoints.update()); });
  EXPECT_EQ(update.wait_for(std::chrono::milliseconds(300)), std::future_status::timeout);
  script.resume();
  update.get();
  EXPECT_EQ(started.whole().logprobs, old_reply);
  // However late the update came, no reply mixes the two.
  for (const Submission& submission : queued) {
    EXPECT_EQ(submission.whole().logprobs,
              submission.whole().weight_version == "second" ? new_reply : old_reply);
  }
  EXPECT_EQ(reply_of(engine), new_reply);
}

TEST(WeightUpdates, APausedEngineAbortsOrRecomputesItsRequests) {
  const Checkpoints checkpoints;
  for (const bool abort_requests : {false, true}) {
    DeviceScript script;
    Engine engine = script.start(Checkpoints::options(checkpoints.before));
    script.allow_steps(2);
    const Submission started(engine, request());
    started.events(2);
    EngineSeam::set_pause(engine, Pause::kInPlace);
    script.resume();
    engine.update_weights(checkpoints.update(abort_requests));
    EXPECT_EQ(engine.statistics().used_tokens + engine.statistics().evictable_tokens, 0);
    EngineSeam::set_pause(engine, Pause::kNone);
    EXPECT_EQ(started.whole().finish_reason, abort_requests ? FinishReason::kAbort : FinishReason::kLength);
    EXPECT_EQ(started.whole().weight_version, abort_requests ? "default" : "second");
  }
}

}  // namespace
}  // namespace katydid::testing
