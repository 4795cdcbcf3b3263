#include "base/format.h"
#include "engine/seam.h"
#include "ops/forwarding_backend.h"
#include "tests/engine/tiny_engine.h"
#include "tests/engine/tiny_families.h"
#include "tests/support/errors.h"

namespace katydid::testing {
namespace {

using LatentEngineTest = TinyEngineTest;

TEST_F(LatentEngineTest, RepliesDoNotDependOnChunksPagesOrCachedPrefixes) {
  options_.json_model_override_args = kSparseModel;
  const std::vector<Request> requests{seeded_request(0, 70, 12), seeded_request(0, 45, 12),
                                      seeded_request(1, 9, 12)};
  std::vector<Event> first_replies;
  for (const CacheType type : {CacheType::kAuto, CacheType::kFloat8}) {
    EngineOptions options = options_;
    options.kv_cache_type = type;
    options.prefix_cache = false;
    std::vector<Event> cold;
    {
      Engine engine(options);
      for (const Request& request : requests) cold.push_back(engine.generate(request).front());
    }
    first_replies.push_back(cold.front());
    options.prefix_cache = true;
    for (const auto& [chunk, page] : {std::pair{7, 1}, {16, 4}, {50, 32}}) {
      options.chunked_prefill_size = chunk;
      options.page_size = page;
      Engine engine(options);
      for (const bool warm : {false, true}) {
        SCOPED_TRACE(formatted("chunks of {}, warm {}", chunk, warm));
        const std::vector<Event> replies = generate_together(engine, requests);
        EXPECT_TRUE(!warm || replies.front().cached_tokens >= 64);
        for (size_t index = 0; index < cold.size(); ++index) {
          ASSERT_EQ(replies[index].logprobs.size(), 12);
          EXPECT_TRUE(replies[index].logprobs == cold[index].logprobs);
        }
      }
    }
  }
  EXPECT_FALSE(first_replies[0].logprobs == first_replies[1].logprobs) << "the cache's type took effect";
}

TEST_F(LatentEngineTest, DeterminismIsRefusedOnAGpuAlone) {
  struct ClaimsToBeAGpu final : ForwardingBackend {
    using ForwardingBackend::ForwardingBackend;
    bool is_gpu() const override { return true; }
  };
  options_.json_model_override_args = kSparseModel;
  options_.deterministic = true;
  EXPECT_NO_THROW(const Engine engine(options_));
  const auto wrap = [](std::unique_ptr<Backend> cpu) -> std::unique_ptr<Backend> {
    return std::make_unique<ClaimsToBeAGpu>(std::move(cpu));
  };
  EXPECT_FAILS_WITH(EngineSeam::start(options_, wrap), "--enable-deterministic-inference is not supported");
}

TEST_F(LatentEngineTest, DeepseekV32ChatsWithNoTemplateOfItsOwn) {
  folder_.write("tokenizer_config.json", "{}");
  options_.json_model_override_args = kSparseModel;
  EXPECT_FALSE(Engine(options_).info().has_chat_template);
  std::string& overrides = options_.json_model_override_args;
  overrides.replace(overrides.find("GlmMoeDsa"), 9, R"(DeepseekV32)");
  overrides.insert(1, R"("n_group": 1, "topk_group": 1,)");
  EXPECT_THAT(Engine(options_).render_chat({.messages = R"([{"role": "user", "content": "Hi"}])"}),
              ::testing::EndsWith("<｜User｜>Hi<｜Assistant｜></think>"));
}

}  // namespace
}  // namespace katydid::testing
