#include "models/model.h"

#include <gtest/gtest.h>

#include <cmath>
#include <cstring>
#include <numeric>

#include "base/format.h"
#include "checkpoint/safetensors.h"
#include "models/loader.h"
#include "ops/forwarding_backend.h"
#include "ops/reference/reference_backend.h"
#include "tests/models/model_driver.h"
#include "tests/models/seeded_models.h"
#include "tests/support/errors.h"
#include "tests/support/expected.h"
#include "tests/support/files.h"
#include "tests/support/safetensors_writer.h"

namespace katydid::testing {
namespace {

using ::testing::ContainsRegex;
using ::testing::ElementsAre;
using ::testing::ThrowsMessage;

TEST(ModelConfig, RefusesWhatItCannotHonourByName) {
  const std::pair<const char*, const char*> cases[] = {
      {R"({"architectures": ["RobertaModel"]})", "architectures names RobertaModel"},
      {R"({"architectures": null, "model_type": "roberta"})", "model_type names roberta"},
      {R"({"architectures": [], "model_type": null})", "architectures is missing"},
      {R"({"quantization_config": {"quant_method": "hqq"}})", "quantization_config asks for hqq"},
      {R"({"is_causal": false})", "is_causal"},
      {R"({"per_layer_config": {"1": {"sliding_window": 4}}})", "per_layer_config is not supported"},
      {R"({"hidden_act": "relu2"})", "hidden_act is relu2"},
      {R"({"rope_scaling": {"type": "dynamic", "factor": 2}})", "rope_scaling.type is dynamic"},
      {R"({"rope_parameters": {"rope_type": "longrope"}})", "rope_parameters.long_factor is missing"},
      {R"({"rope_scaling": {"factor": 2}})", "rope_scaling.rope_type is missing"},
      {R"({"rope_scaling": {"rope_type": "llama3", "factor": 8}})", "low_freq_factor is missing"},
      {R"({"rope_scaling": {"rope_type": "linear", "factor": 0}})", "rope_scaling.factor"},
      {R"({"rope_parameters": {"full_attention": {"rope_theta": 5}}})", "rope_parameters.full_attention"},
      {R"({"rope_parameters": {"partial_rotary_factor": 0.5}})", "partial_rotary_factor"},
      {R"({"rope_theta": 1})", "rope_theta"},
      {R"({"head_dim": 20})", "head_dim 20"},
      {R"({"head_dim": 512})", "head_dim 512"},
      {R"({"num_attention_heads": 128})", "hidden_size 64 over num_attention_heads 128"},
      {R"({"num_attention_heads": 16000000, "head_dim": 256})", "is too large"},
      {R"({"num_key_value_heads": 3})", "num_attention_heads 4 is not a multiple of num_key_value_heads 3"},
      {R"({"num_hidden_layers": 1000000})", "num_hidden_layers must be at most"},
      {R"({"intermediate_size": 2000000000})", "intermediate_size must be at most"},
      {R"({"layer_types": ["full_attention"]})", "layer_types is shorter"},
      {R"({"layer_types": ["full_attention", "linear_attention"]})", "layer_types has linear_attention"},
      {R"({"layer_types": ["full_attention", "sliding_attention"]})", "no sliding_window"},
  };
  for (const auto& one : cases) {
    EXPECT_FAILS_WITH(const Model model(config_of("llama_defaults", one.first)), one.second) << one.first;
  }
}

// The sizes are those of transformers' own default models, at two bytes an element in a matrix and four in a
// vector.
TEST(ModelConfig, DefaultsAreThoseOfTransformers) {
  const std::tuple<const char*, int64_t, int32_t> cases[] = {
      {"gpt2", 249122304, 1024},         {"llama", 13477363712, 2048},      {"mistral", 14483996672, 131072},
      {"qwen2", 24101011456, 32768},     {"qwen3", 24099471360, 32768},     {"mixtral", 93406117888, 131072},
      {"qwen2_moe", 28632064000, 32768}, {"qwen3_moe", 30701670400, 32768},
  };
  for (const auto& [type, bytes, positions] : cases) {
    const Model model(Config::from_text(formatted(R"({{"model_type": "{}"}})", type)));
    EXPECT_EQ(static_cast<int64_t>(model.weight_bytes(0)), bytes) << type;
    EXPECT_EQ(model.facts().context_limit, positions) << type;
  }
}

TEST(ModelFacts, LayersDeclareTheirState) {
  const Model model(config_of("qwen2_window"));
  EXPECT_THAT(model.facts().states, ElementsAre(LayerState{StateKind::kPagedKeyValue, 64, 0},
                                                LayerState{StateKind::kSlidingWindow, 64, 16}));
  EXPECT_EQ(model.facts().state_bytes_per_token(), 128);
  EXPECT_THAT(model.facts().attention_shapes, ElementsAre(AttentionShape{7, 1, 16}));
  EXPECT_EQ(Model(config_of("llama_defaults",
                            R"({"architectures": ["MistralForCausalLM"], "num_key_value_heads": 2})"))
                .facts()
                .states[0]
                .window,
            4096);
}

TEST(ModelFacts, ScalingExtendsTheContextButLearnedPositionsEndIt) {
  EXPECT_EQ(Model(config_of("qwen2_yarn")).facts().context_limit, 128);
  EXPECT_EQ(Model(config_of("llama_linear")).facts().context_limit, 96);
  EXPECT_EQ(Model(config_of("llama_yarn_options")).facts().context_limit, 128);
  EXPECT_FAILS_WITH(ModelDriver(make_reference_backend(), config_of("gpt2_original"), nullptr, 1, 97),
                    "96 positions");
}

TEST(ModelMemory, LayersShareTheirScratch) {
  const auto arena = [](int32_t layers, int32_t logit_rows) {
    return Model(config_of("llama_defaults", formatted(R"({{"num_hidden_layers": {}}})", layers)))
        .activation_bytes({.tokens = 64, .logit_rows = logit_rows}, *make_reference_backend());
  };
  EXPECT_EQ(arena(1, 1), arena(50, 1));
  EXPECT_GT(arena(1, 64), 64 * 251 * sizeof(float));
}

TEST(ModelLoading, NamesTheTensorFileAndSettingOfAWrongShape) {
  EXPECT_THAT(
      [] { logits_of(seeded("llama_biases"), R"({"num_key_value_heads": 2})"); },
      ThrowsMessage<Error>(ContainsRegex(
          R"(of-00003.safetensors: model.layers.0.self_attn.k_proj.weight has shape \[64, 64\], but .*config.json.* )"
          R"(calls for \[128, 64\] \(num_key_value_heads 2 times head_dim 64; hidden_size 64\))")));
  EXPECT_FAILS_WITH(logits_of(seeded("gpt2_original"), R"({"n_inner": 100})"),
                    "[64, 100] (n_inner 100; n_embd 64)");
}

TEST(ModelLoading, RefusesMissingAndUnusedWeights) {
  EXPECT_FAILS_WITH(logits_of(seeded("llama_defaults"), R"({"mlp_bias": true})"),
                    "no tensor model.layers.0.mlp.gate_proj.bias");
  EXPECT_FAILS_WITH(logits_of(seeded("llama_defaults"), R"({"num_hidden_layers": 3})"),
                    "num_hidden_layers 3");
  EXPECT_FAILS_WITH(logits_of(seeded("qwen3_defaults"), R"({"tie_word_embeddings": false})"),
                    "no tensor lm_head.weight");
  EXPECT_FAILS_WITH(logits_of(seeded("llama_biases"), R"({"mlp_bias": false})"),
                    "holds model.layers.0.mlp.down_proj.bias");
  for (const char* family : {"llama_defaults", "gpt2_original"}) {
    SeededCheckpoint checkpoint = seeded(family);
    checkpoint.tensors.push_back({"lm_head.bias", {251}});
    EXPECT_FAILS_WITH(logits_of(checkpoint), "holds lm_head.bias");
  }
}

TEST(ModelLoading, RefusesQuantisedTensors) {
  const TemporaryFolder folder;
  SafetensorsWriter()
      .add_raw("model.embed_tokens.weight", "I8", {2}, "ab")
      .write(folder.path() / "model.safetensors");
  Safetensors tensors(folder.path());
  EXPECT_FAILS_WITH(logits_with(config_of("llama_defaults"), &tensors), "I8");
}

TEST(ModelLoading, IgnoresAHeadThatTrainingAdded) {
  SeededCheckpoint checkpoint = seeded("llama_defaults");
  checkpoint.tensors.push_back({"v_head.summary.weight", {1, 64}});
  EXPECT_EQ(logits_of(checkpoint), logits_of(seeded("llama_defaults")));
}

TEST(ModelLoading, DropsLayersOnlyWhenAskedTo) {
  SeededCheckpoint checkpoint = seeded("llama_defaults");
  const std::vector<float> shortened = logits_of(checkpoint, R"({"num_hidden_layers": 1})");
  const std::string setting = R"("num_hidden_layers":2)";
  checkpoint.config.replace(checkpoint.config.find(setting), setting.size(), R"("num_hidden_layers":1)");
  EXPECT_FAILS_WITH(logits_of(checkpoint), "has num_hidden_layers 1");
  EXPECT_FAILS_WITH(logits_of(checkpoint, R"({"rope_theta": 5})"), "has num_hidden_layers 1");
  std::erase_if(checkpoint.tensors,
                [](const SeededTensor& tensor) { return tensor.name.starts_with("model.layers.1."); });
  EXPECT_EQ(logits_of(checkpoint), shortened);
}

TEST(ModelLoading, TakesTiedEmbeddingsUnderEitherNameOrBoth) {
  SeededCheckpoint checkpoint = seeded("qwen3_defaults");
  const std::vector<float> expected = logits_of(checkpoint);
  SeededTensor head = checkpoint.tensors.front();
  head.name = "lm_head.weight";
  checkpoint.tensors.push_back(head);
  EXPECT_EQ(logits_of(checkpoint), expected);

  ++checkpoint.tensors.front().seed;
  EXPECT_FAILS_WITH(logits_of(checkpoint), "tie_word_embeddings");

  checkpoint.tensors.erase(checkpoint.tensors.begin());
  EXPECT_EQ(logits_of(checkpoint), expected);
}

// A GPU reads weights from their files, and not through the mapping.
TEST(ModelLoading, EveryStoredPartKnowsItsPlaceInItsFile) {
  class Reader final : public ForwardingBackend {
   public:
    using ForwardingBackend::ForwardingBackend;

    std::unique_ptr<Weight> pack(const HostWeight& weight) override {
      for (const HostMatrix& part : weight.parts) {
        uint64_t read = 0;
        part.mapping.copy(&read, part.data, sizeof read);
        EXPECT_EQ(std::memcmp(&read, part.data, sizeof read), 0);
        ++(part.mapping.descriptor >= 0 ? from_files : from_memory);
      }
      return ForwardingBackend::pack(weight);
    }

    int32_t from_files = 0;
    int32_t from_memory = 0;
  };
  for (const std::string_view name : {"gpt2_original", "fp8_block_fused", "fp8_block_glm"}) {
    SeededCheckpoint checkpoint = seeded(name);
    checkpoint.shards = 3;
    const TemporaryFolder folder;
    checkpoint.write(folder.path());
    Safetensors tensors(folder.path());
    Reader backend(make_reference_backend());
    Model(config_of(name)).load(&tensors, backend, 8);
    EXPECT_GT(backend.from_files, 0);
    EXPECT_EQ(backend.from_memory > 0, name == "fp8_block_glm") << "only widened weights are copies";
  }
}

TEST(ModelLoading, DummyWeightsAreRepeatableAndKeepLogitsNearOne) {
  for (const char* family : {"llama_biases", "qwen3_defaults", "gpt2_original"}) {
    const Config config = config_of(family, R"({"num_hidden_layers": 12})");
    const std::vector<float> logits = logits_with(config, nullptr);
    EXPECT_EQ(logits, logits_with(config, nullptr));
    const double squares = std::inner_product(logits.begin(), logits.end(), logits.begin(), 0.0);
    EXPECT_NEAR(std::sqrt(squares / static_cast<double>(logits.size())), 1, 0.25) << family;
  }
}

TEST(Rope, AnOverrideWinsInEitherForm) {
  const auto rope = [](std::string_view text, std::string_view overrides = {}) {
    return read_rope(Config::from_text(text).overridden(overrides), 16, 100).frequencies;
  };
  const std::string old_form = R"({"rope_theta": 500, "rope_scaling": {"type": "linear", "factor": 2}})";
  const std::string new_form = R"({"rope_parameters": {"rope_type": "default", "rope_theta": 500}})";
  EXPECT_EQ(rope(new_form, R"({"rope_scaling": {"type": "linear", "factor": 2}})"), rope(old_form));
  EXPECT_EQ(rope(old_form, R"({"rope_parameters": {"rope_type": "default"}})"), rope(new_form));
  EXPECT_EQ(rope(old_form, R"({"rope_scaling": null})"), rope(new_form));
  EXPECT_EQ(rope(new_form, R"({"rope_theta": 70})"), rope(R"({"rope_theta": 70})"));
}

TEST(Rope, TheTableIsExactAtEveryPosition) {
  constexpr int32_t kContext = 131072 + 5;
  const auto backend = make_reference_backend();
  Parameters parameters;
  ModelFacts facts;
  const Rope rope{.frequencies = {1, 0.003F}, .magnitude = 1.5};
  const RotaryTable* table = Loader(parameters, facts).rotary_table(rope);
  parameters.load(nullptr, *backend, kContext);
  const float* entry = address_of(table);
  for (int32_t position = 0; position < kContext; ++position) {
    for (const double frequency : rope.frequencies) {
      ASSERT_NEAR(*entry++, 1.5 * std::cos(position * frequency), 1e-7) << position;
      ASSERT_NEAR(*entry++, 1.5 * std::sin(position * frequency), 1e-7) << position;
    }
  }
}

TEST(Shard, DividesByWholeUnits) {
  const auto shares = [](const Extent& extent, Shard shard, int32_t ranks) {
    std::string text;
    for (int32_t index = 0; index < ranks; ++index) {
      const Range range = share_of(extent, shard, {index, ranks});
      text += formatted("{}+{} ", range.first, range.size);
    }
    return text;
  };
  EXPECT_EQ(shares({32, "", 8}, Shard::kHeads, 2), "0+16 16+16 ");
  EXPECT_EQ(shares({16, "", 8}, Shard::kHeads, 4), "0+8 0+8 8+8 8+8 ");
  EXPECT_EQ(shares({10}, Shard::kVocabulary, 3), "0+4 4+4 8+2 ");
  EXPECT_EQ(shares({50257}, Shard::kVocabulary, 2), "0+25216 25216+25041 ");
  EXPECT_EQ(shares({10}, Shard::kReplicated, 2), "0+10 0+10 ");
  EXPECT_FAILS_WITH(shares({24, "three heads", 8}, Shard::kHeads, 2),
                    "three heads cannot be divided among 2");
  EXPECT_FAILS_WITH(shares({16, "two heads", 8}, Shard::kInput, 4), "two heads");
  EXPECT_FAILS_WITH(shares({10, "intermediate_size 10"}, Shard::kOutput, 4), "intermediate_size 10");
}

// What one rank computes of the module "layer", which has 4 inputs and two sections of 4 outputs, given that
// rank's share of the inputs 1, 2, 3 and 4.
std::vector<float> rank_outputs(Safetensors* tensors, const LinearForm& form, Rank rank) {
  const auto backend = make_reference_backend();
  Parameters parameters;
  ModelFacts facts{.placement = {{rank.count}, rank.index}};
  const Projection layer = Loader(parameters, facts).linear({{"layer", {4, "", 2}, 2}}, {4}, form);
  parameters.load(tensors, *backend, 1);

  const Weight* weight = layer.weight->packed.get();
  std::vector<float> inputs(weight->columns);
  std::iota(inputs.begin(), inputs.end(),
            1 + (form.shard == Shard::kInput ? rank.index * weight->columns : 0));
  std::vector<float> outputs(weight->rows);
  backend->reserve({.tokens = 1, .slots = 1, .logit_rows = 1, .context = 1, .page_size = 1, .vocabulary = 1});
  backend->launch({.sequences = {{.new_tokens = 1}}, .tokens = {0}, .pages = {0}}, [&](const StepShape&) {
    backend->run(Linear{.input = {inputs.data(), DType::kFloat32, 1, weight->columns},
                        .weight = weight,
                        .bias = address_of(layer.bias),
                        .out = {outputs.data(), DType::kFloat32, 1, weight->rows}});
  });
  return outputs;
}

TEST(Shard, TheRanksTogetherComputeTheWhole) {
  for (const bool transposed : {false, true}) {
    const TemporaryFolder folder;
    SeededCheckpoint{
        .tensors = {{"layer.weight", {transposed ? 4 : 8, transposed ? 8 : 4}}, {"layer.bias", {8}, 1}}}
        .write(folder.path());
    Safetensors stored(folder.path());
    for (Safetensors* tensors : {&stored, static_cast<Safetensors*>(nullptr)}) {
      const auto outputs = [&](Shard shard, Rank rank) {
        return rank_outputs(tensors, {.shard = shard, .bias = true, .transposed = transposed}, rank);
      };
      const std::vector<float> whole = outputs(Shard::kReplicated, {1, 2});
      EXPECT_THAT(outputs(Shard::kHeads, {0, 2}), ElementsAre(whole[0], whole[1], whole[4], whole[5]));
      EXPECT_THAT(outputs(Shard::kHeads, {1, 2}), ElementsAre(whole[2], whole[3], whole[6], whole[7]));
      const std::vector<float> first = outputs(Shard::kInput, {0, 2});
      const std::vector<float> second = outputs(Shard::kInput, {1, 2});
      for (size_t index = 0; index < whole.size(); ++index)
        EXPECT_NEAR(first[index] + second[index], whole[index], 1e-5);
    }
  }
}

}  // namespace
}  // namespace katydid::testing
