// Which of a checkpoint's scales reach the attention of a model with an FP8 cache.

#include <gmock/gmock.h>

#include <cmath>
#include <utility>

#include "checkpoint/safetensors.h"
#include "ops/forwarding_backend.h"
#include "ops/reference/reference_backend.h"
#include "tests/models/model_driver.h"
#include "tests/models/seeded_models.h"
#include "tests/support/errors.h"
#include "tests/support/files.h"

namespace katydid::testing {
namespace {

using Scales = std::vector<std::pair<float, float>>;  // of keys and values, for each layer

class ScaleWatcher final : public ForwardingBackend {
 public:
  explicit ScaleWatcher(Scales& seen) : ForwardingBackend(make_reference_backend()), seen_(seen) {}

  using ForwardingBackend::run;
  void run(const Attention& op) override {
    EXPECT_TRUE(op.shape.float8_cache);
    seen_.emplace_back(op.key_scale, op.value_scale);
    ForwardingBackend::run(op);
  }

 private:
  Scales& seen_;
};

// With these tensors added to the second layer's attention.
Scales scales_with(const std::vector<std::pair<std::string, float>>& added,
                   const std::vector<int64_t>& shape = {}, float spread = 0) {
  SeededCheckpoint checkpoint = seeded("llama_defaults");
  for (const auto& [name, value] : added) {
    checkpoint.tensors.push_back(
        {"model.layers.1.self_attn." + name, shape, 0, value, spread, DType::kFloat32});
  }
  const TemporaryFolder folder;
  checkpoint.write(folder.path());
  Safetensors tensors(folder.path());
  Scales seen;
  const std::vector<int32_t> tokens{3, 1, 4};
  ModelDriver(std::make_unique<ScaleWatcher>(seen), config_of("llama_defaults"), &tensors, 1, 8,
              {.method = "modelopt", .float8_cache = true})
      .feed({{.tokens = tokens}});
  return seen;
}

TEST(CacheScales, AreReadAsEachMakerSpellsThem) {
  EXPECT_EQ(scales_with({}), (Scales{{1, 1}, {1, 1}}));
  for (const auto& [key, value] :
       {std::pair("k_proj.k_scale", "v_proj.v_scale"), std::pair("k_scale", "v_scale"),
        std::pair("attn.k_scale", "attn.v_scale"), std::pair("k_proj.output_scale", "v_proj.output_scale")}) {
    EXPECT_EQ(scales_with({{key, 0.5}, {value, 3}}), (Scales{{1, 1}, {0.5, 3}})) << key;
  }
  EXPECT_EQ(scales_with({{"kv_scale", 0.25}}, {1}), (Scales{{1, 1}, {0.25, 0.25}}));
  EXPECT_EQ(scales_with({{"k_proj.k_scale", 0.5}, {"k_proj.k_bias", 7}, {"v_proj.v_scale", 3}}).back(),
            std::pair(1.0F, 3.0F));
}

TEST(CacheScales, OfSeveralHeadsGiveWayToTheLargest) {
  const float largest = std::max({random_signed(0, 0), random_signed(0, 1), random_signed(0, 2)});
  EXPECT_FLOAT_EQ(scales_with({{"k_scale", 2}}, {3, 1, 1}, 1).back().first, 2 + largest);
}

TEST(CacheScales, MustBePositiveAndFinite) {
  for (const float scale : {0.0F, -1.0F, 1e-40F, INFINITY, NAN}) {
    EXPECT_FAILS_WITH(scales_with({{"v_scale", scale}}), "self_attn.v_scale holds a scale of") << scale;
  }
  EXPECT_FAILS_WITH(scales_with({{"v_scale", 1}}, {0}), "self_attn.v_scale holds no scale");
}

TEST(Float8Cache, HalvesTheStateAndNeedsHeadsOfSixteenChannels) {
  for (const char* name : {"llama_defaults", "gpt2_original", "mistral_window"}) {
    const Config config = config_of(name, R"({"head_dim": 16})");
    EXPECT_EQ(2 * Model(config, {.float8_cache = true}).facts().state_bytes_per_token(),
              Model(config).facts().state_bytes_per_token());
  }
  EXPECT_FAILS_WITH(
      const Model model(config_of("llama_defaults", R"({"head_dim": 24})"), {.float8_cache = true}),
      "--kv-cache-dtype fp8_e4m3 needs heads of a multiple of 16 channels, not head_dim 24");
}

}  // namespace
}  // namespace katydid::testing
