// Several ranks on threads, against one rank and against transformers. On a GPU they share it.

#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <future>
#include <set>

#include "base/format.h"
#include "base/json.h"
#include "checkpoint/safetensors.h"
#include "models/adapters/adapter_slots.h"
#include "models/declaration.h"
#include "models/drafts/draft_source.h"
#include "models/layouts.h"
#include "models/parameters.h"
#include "parallel/thread_communicator.h"
#include "tests/backends/backends.h"
#include "tests/models/model_driver.h"
#include "tests/models/random_checkpoint.h"
#include "tests/models/relative_error.h"
#include "tests/models/seeded_models.h"
#include "tests/support/errors.h"
#include "tests/support/files.h"

namespace katydid::testing {
namespace {

namespace fs = std::filesystem;
using Piece = ModelDriver::Piece;
using Script = std::function<std::vector<float>(ModelDriver&)>;

constexpr int32_t kSequences = 3;
constexpr double kPatienceSeconds = 120;
// On the CPU only the order of FP32 sums differs, though that now and then moves a key or a value to the next
// FP16 number, which is 1e-3 away, or the input of a 4-bit weight by one part in 127.
constexpr double kSumsBound = 1e-3;
constexpr double kCodesBound = 2.0 / 127;

BackendChoice one_cpu_thread() { return {.name = "cpu", .cpu = CpuOptions{.threads = 1}}; }

struct Subject {
  Config config;
  fs::path folder;  // empty for dummy weights
  Quantization quantization = read_quantization(config, folder);
  DraftSource draft;
  PoolingSettings pooling;
  int32_t context = 32;

  std::vector<Layout> layouts() const {
    const LayoutSearch search{config, quantization, pooling, &draft};
    std::vector<Layout> all = search.valid_layouts(2);
    for (const Layout& layout : search.valid_layouts(4)) all.push_back(layout);
    return all;
  }
};

// What the script gives on rank 0. Expects the same bits of every other.
std::vector<float> run_ranks(BackendChoice backend, const Subject& subject, const Layout& layout,
                             const Script& script) {
  if (backend.cuda) backend.cuda->sharers = layout.ranks;
  const auto communicators = make_thread_communicators(layout.ranks, kPatienceSeconds);
  const auto run_rank = [&](int32_t rank) {
    Communicator& ranks = *communicators[rank];
    try {
      std::optional<Safetensors> tensors;
      if (!subject.folder.empty()) tensors.emplace(subject.folder);
      ModelDriver driver(backend.make(), subject.config, tensors ? &*tensors : nullptr, kSequences,
                         subject.context, subject.quantization,
                         {.placement = {layout, rank},
                          .ranks = layout.ranks > 1 ? &ranks : nullptr,
                          .draft = &subject.draft,
                          .pooling = subject.pooling});
      // Ranks that share a GPU must not take or free memory while another waits in a step.
      ranks.gather_from_all(rank);
      std::vector<float> values = script(driver);
      ranks.gather_from_all(rank);
      return values;
    } catch (const Error& error) {
      ranks.abort(error.what());
      throw;
    }
  };
  std::vector<std::future<std::vector<float>>> results(layout.ranks);
  for (int32_t rank = 0; rank < layout.ranks; ++rank)
    results[rank] = std::async(std::launch::async, run_rank, rank);
  const std::vector<float> first = results.front().get();
  for (int32_t rank = 1; rank < layout.ranks; ++rank)
    EXPECT_TRUE(results[rank].get() == first) << "rank " << rank;
  return first;
}

// Prompts in uneven chunks, and then decoding, with steps that leave each attention group idle.
std::vector<float> converse(ModelDriver& driver) {
  const std::vector<std::array<int32_t, kSequences>> steps{
      {9, 0, 3}, {10, 18, 1}, {0, 1, 0}, {1, 0, 0}, {1, 1, 1}};
  const ModelFacts& facts = driver.model().facts();
  std::vector<int32_t> tokens(64);
  for (size_t i = 0; i < tokens.size(); ++i)
    tokens[i] = static_cast<int32_t>(random_bits(7, i) % facts.vocabulary);
  std::vector<float> all;
  std::array<int32_t, kSequences> done{};
  const auto step = [&](const std::array<int32_t, kSequences>& sizes, int32_t program) {
    std::vector<Piece> pieces;
    for (int32_t index = 0; index < kSequences; ++index) {
      if (sizes[index] == 0) continue;
      pieces.push_back(
          {index, done[index], std::span(tokens).subspan(11 * index + done[index], sizes[index])});
      done[index] += sizes[index];
    }
    const std::vector<float> logits = driver.logits(pieces, program);
    all.insert(all.end(), logits.begin(), logits.end());
  };
  for (const auto& sizes : steps) step(sizes, 0);
  if (!facts.draft) return all;
  all.clear();  // so that the model's many logits hide no fault in the draft's
  step({1, 1, 1}, kDraftProgram);
  step({0, 1, 0}, kDraftProgram);
  return all;
}

// Returns how many layouts there are.
size_t expect_every_layout_agrees(const Subject& subject, double bound = kSumsBound,
                                  const Script& script = converse) {
  const std::vector<float> expected = run_ranks(one_cpu_thread(), subject, {}, script);
  const std::vector<Layout> layouts = subject.layouts();
  for (const Layout& layout : layouts) {
    SCOPED_TRACE(flags_of(layout));
    EXPECT_LT(relative_error(run_ranks(one_cpu_thread(), subject, layout, script), expected), bound);
  }
  return layouts.size();
}

// Of 2 and 4 ranks, where everything can be divided.
constexpr size_t kDenseLayouts = 2 + 3;
constexpr size_t kExpertLayouts = 2 * 2 + 3 * 3;

std::set<fs::path> expected_files(std::string_view kind) {
  return {fs::directory_iterator(repository_path(formatted("tests/oracle/expected/{}", kind))), {}};
}

TEST(Ranks, AgreeOnEverySeededCheckpoint) {
  size_t layouts = 0;
  for (const fs::path& file : expected_files("seeded")) {
    SCOPED_TRACE(file.stem().string());
    const TemporaryFolder folder;
    read_seeded_checkpoint(file).write(folder.path());
    layouts += expect_every_layout_agrees({read_model_config(folder.path()), folder.path()});
  }
  EXPECT_GT(layouts, 250);
}

// Those that follow are for what the seeded checkpoints are too small to divide.

constexpr std::string_view kMixture =
    R"({"architectures": ["Qwen2MoeForCausalLM"], "hidden_size": 64, "vocab_size": 500, "num_hidden_layers": 2,
        "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "intermediate_size": 384,
        "mlp_only_layers": [0], "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128,
        "shared_expert_intermediate_size": 128})";
constexpr std::string_view kWholeBlocks =
    R"({"num_hidden_layers": 1, "mlp_only_layers": [], "head_dim": 128, "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512})";
constexpr std::string_view kBlockScales = R"("quant_method": "fp8", "weight_block_size": [128, 128])";

Config quantised(const Config& config, std::string_view settings) {
  return config.overridden(formatted(R"({{"quantization_config": {{{}}}}})", settings));
}

std::string compressed(std::string_view weights) {
  return formatted(R"("quant_method": "compressed-tensors", "config_groups": {{"a": {{"targets": ["Linear"],
                      "weights": {{{}}}}}}})",
                   weights);
}

size_t expect_random_checkpoint_agrees(const Config& config, double bound = kSumsBound) {
  const TemporaryFolder folder;
  write_random_checkpoint(config, folder.path());
  return expect_every_layout_agrees({config, folder.path()}, bound);
}

struct PackedFormatCase {
  std::string settings;
  double bound = 0;
};

// A quarter of the dense MLP is a group and a half, and a head is half a group.
std::vector<PackedFormatCase> packed_formats() {
  return {
      {R"("quant_method": "gptq", "bits": 4, "group_size": 64)", kCodesBound},
      {R"("quant_method": "gptq", "bits": 8, "group_size": -1)", kSumsBound},
      {R"("quant_method": "gptq", "bits": 8, "group_size": 64)", kSumsBound},
      {R"("quant_method": "awq", "group_size": 64)", kCodesBound},
      {R"("quant_algo": "NVFP4", "ignore": ["lm_head"])", kCodesBound},
      {R"("quant_algo": "MXFP8", "ignore": ["lm_head"])", kSumsBound},
      {compressed(R"("num_bits": 4, "strategy": "group", "group_size": 64, "symmetric": false)"),
       kCodesBound},
      {compressed(R"("num_bits": 8, "strategy": "channel")"), kSumsBound},
      {compressed(R"("num_bits": 4, "type": "float", "group_size": 16)"), kCodesBound},
  };
}

TEST(Ranks, AgreeOnPackedCheckpoints) {
  for (const auto& [settings, bound] : packed_formats()) {
    SCOPED_TRACE(settings);
    EXPECT_EQ(expect_random_checkpoint_agrees(quantised(Config::from_text(kMixture), settings), bound),
              kExpertLayouts);
  }
}

constexpr std::string_view kDense =
    R"({"architectures": ["LlamaForCausalLM"], "hidden_size": 128, "vocab_size": 500, "num_hidden_layers": 2,
        "num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 384, "mlp_bias": true})";
constexpr std::string_view kActOrder =
    R"("quant_method": "gptq", "group_size": 64, "desc_act": true, "bits": )";

// On the reference, since the CPU rounds the inputs of o_proj only while that has codes.
TEST(Ranks, AgreeOnActOrder) {
  // Several ranks round o_proj to BF16, which moves a weight by up to this.
  constexpr double kWidenedBound = 1.0 / 256;
  const Config dense = Config::from_text(kDense);
  const std::string bytes = formatted("{}8", kActOrder);
  const std::vector<std::pair<Config, double>> cases{
      {quantised(dense, formatted("{}4", kActOrder)), kWidenedBound},
      {quantised(dense,
                 compressed(R"("num_bits": 4, "strategy": "group", "group_size": 64, "actorder": "group")")),
       kWidenedBound},
      {quantised(dense, bytes), kWidenedBound},
      {quantised(dense, bytes + R"(, "dynamic": {"-:.*attn": {}})"), kSumsBound},
      {quantised(dense, bytes + R"(, "dynamic": {"-:.*(attn|gate|up).*": {}})"), kSumsBound},
      {quantised(dense, bytes + R"(, "dynamic": {"-:.*(attn|gate).*": {}})"), kWidenedBound},
      {quantised(dense.overridden(R"({"architectures": ["Phi3ForCausalLM"], "pad_token_id": 0})"), bytes),
       kWidenedBound},
  };
  const BackendChoice reference{.name = "reference"};
  for (size_t index = 0; index < cases.size(); ++index) {
    const auto& [config, bound] = cases[index];
    const TemporaryFolder folder;
    write_random_checkpoint(config, folder.path());
    const Subject subject{config, folder.path()};
    const std::vector<float> expected = run_ranks(reference, subject, {}, converse);
    for (const Layout& layout : {Layout{2}, Layout{4, 1, 2}})
      EXPECT_LT(relative_error(run_ranks(reference, subject, layout, converse), expected), bound) << index;
  }
}

TEST(Ranks, KeepTheCodesOfAnMlpInActOrder) {
  const Config config = quantised(Config::from_text(kDense), formatted("{}4", kActOrder));
  const Declaration model = declare_model(config, read_quantization(config), {}, nullptr, {{2}});
  for (const Matrix& matrix : model.parameters->matrices) {
    const std::string& module = matrix.sources.front().module;
    if (matrix.spans_vocabulary()) continue;
    EXPECT_EQ(matrix.codes.present(), !module.ends_with("o_proj")) << module;
    EXPECT_EQ(matrix.reordered, !matrix.feeds_residual) << module;
  }
}

TEST(Ranks, RefuseAdaptersForAnMlpInActOrder) {
  const Config config = quantised(Config::from_text(kDense), formatted("{}4", kActOrder));
  const auto bytes_for = [&](int32_t ranks, const std::string& target) {
    const Declaration model = declare_model(config, read_quantization(config), {}, nullptr, {{ranks}});
    std::vector<const Matrix*> matrices;
    for (const Matrix& matrix : model.parameters->matrices) {
      if (!matrix.spans_vocabulary()) matrices.push_back(&matrix);
    }
    return AdapterSlots({1, 8, {target}}, *model.parameters, matrices).bytes();
  };
  for (const char* target : {"up_proj", "down_proj"}) {
    EXPECT_FAILS_WITH(bytes_for(2, target), "leave them out with --lora-target-modules");
    EXPECT_GT(bytes_for(1, target), 0U);
  }
  for (const char* target : {"q_proj", "o_proj"}) EXPECT_GT(bytes_for(2, target), 0U);
}

// As AWQ checkpoints of DeepSeek are: q_a_proj has codes, and the module that runs with it has not.
TEST(Ranks, AgreeWhereOnlyPartOfAWeightIsPacked) {
  const Config config =
      quantised(config_of("deepseek_v3_yarn", R"({"intermediate_size": 128, "v_head_dim": 32})"),
                R"("quant_method": "awq", "group_size": 32, "modules_to_not_convert": ["kv_a_proj"])");
  ASSERT_EQ(read_quantization(config).scheme_of("model.layers.0.self_attn.kv_a_proj_with_mqa"), nullptr);
  EXPECT_EQ(expect_random_checkpoint_agrees(config, kCodesBound), kExpertLayouts);
}

TEST(Ranks, AgreeOnEachLayoutOfFloat8Scales) {
  // With a head that is FP8 too.
  const Config config = Config::from_text(kMixture).overridden(R"({"vocab_size": 496})");
  for (const char* strategy : {"tensor", "channel"}) {
    const std::string settings = compressed(formatted(R"("type": "float", "strategy": "{}")", strategy));
    EXPECT_EQ(expect_random_checkpoint_agrees(quantised(config, settings)), kExpertLayouts);
  }
  // A quarter of each expert lies within one block, and a quarter of the shared one is two blocks.
  const Config blocks =
      config.overridden(kWholeBlocks)
          .overridden(R"({"moe_intermediate_size": 256, "shared_expert_intermediate_size": 1024})");
  EXPECT_EQ(expect_random_checkpoint_agrees(quantised(blocks, kBlockScales)), kExpertLayouts);
}

TEST(Ranks, AgreeOnWhatIsQuantisedAtLoad) {
  for (const std::string_view requested : {"fp8", "int8", "int4"}) {
    SCOPED_TRACE(requested);
    // Other cuts would move the blocks, and so round the weights differently.
    const Config config = Config::from_text(kMixture).overridden(requested == "fp8" ? kWholeBlocks : "");
    const TemporaryFolder folder;
    write_random_checkpoint(config, folder.path());
    EXPECT_EQ(expect_every_layout_agrees({config, folder.path(), read_quantization(config, {}, requested)},
                                         requested == "int4" ? kCodesBound : kSumsBound),
              kExpertLayouts);
  }
}

TEST(Ranks, AgreeOnMxfp4CutBetweenBlocks) {
  SeededCheckpoint checkpoint = seeded("gpt_oss_mxfp4");
  for (SeededTensor& tensor : checkpoint.tensors) {
    if (tensor.name.find("gate_up_proj") != std::string::npos) tensor.shape[1] = 2 * 128;
    if (tensor.name.find("down_proj") != std::string::npos && tensor.shape.size() > 2)
      tensor.shape[2] = 128 / 32;
  }
  const TemporaryFolder folder;
  checkpoint.write(folder.path());
  const Config config = read_model_config(folder.path(), R"({"intermediate_size": 128})");
  // Its six experts make one group or two.
  for (const fs::path& weights : {folder.path(), fs::path()})
    EXPECT_EQ(expect_every_layout_agrees({config, weights}), 2 * kDenseLayouts);
}

TEST(Ranks, AgreeOnDummyWeights) {
  const Config mixture = Config::from_text(kMixture);
  EXPECT_EQ(expect_every_layout_agrees({config_of("deepseek_v32_yarn")}), kExpertLayouts);
  EXPECT_EQ(expect_every_layout_agrees({quantised(mixture, R"("quant_method": "fp8")")}), kExpertLayouts);
  EXPECT_EQ(expect_every_layout_agrees({quantised(mixture, R"("quant_method": "awq", "group_size": 32)")},
                                       kCodesBound),
            kExpertLayouts);
}

TEST(Ranks, AgreeOnEncodersAndPooling) {
  const std::vector<int32_t> tokens{3, 1, 4, 1, 5, 9, 2, 6};
  const Script whole_prompts = [&](ModelDriver& driver) {
    return driver.logits(
        {{0, 0, tokens}, {1, 0, std::span(tokens).last(3)}, {2, 0, std::span(tokens).first(5)}});
  };
  for (const fs::path& file : expected_files("pooled")) {
    SCOPED_TRACE(file.stem().string());
    const Config config =
        Config::from_text(read_seeded_checkpoint(file).config).overridden(R"({"num_attention_heads": 4})");
    const TemporaryFolder folder;
    write_random_checkpoint(config, folder.path());
    Subject subject{config, folder.path()};
    if (file.stem() == "bert_mean") subject.pooling.pooling = Pooling::kMean;
    EXPECT_EQ(expect_every_layout_agrees(subject, kSumsBound, whole_prompts), kDenseLayouts);
  }
}

TEST(Ranks, AgreeOnEveryDraftNetwork) {
  for (const fs::path& file : expected_files("drafts")) {
    SCOPED_TRACE(file.stem().string());
    const TemporaryFolder folder;
    read_seeded_checkpoint(file).write(folder.path());
    Subject subject{read_model_config(folder.path()), folder.path()};
    subject.draft.kind = Speculation::kNextN;
    if (const Json json = read_json_file(file); json.contains("draft_config"))
      subject.draft = {Speculation::kEagle3, Config::from_text(json_text(json.at("draft_config")))};
    EXPECT_GE(expect_every_layout_agrees(subject), kDenseLayouts);
  }
  // A dense draft that is wider than its model.
  Subject subject{config_of("deepseek_v3_halves")};
  subject.draft = {Speculation::kStandalone, config_of("mistral_no_window")};
  EXPECT_EQ(expect_every_layout_agrees(subject), kExpertLayouts);
}

TEST(Ranks, AgreeAfterAReload) {
  const Config config =
      quantised(Config::from_text(kMixture), R"("quant_method": "gptq", "bits": 8, "group_size": 64)");
  const TemporaryFolder first;
  const TemporaryFolder second;
  write_random_checkpoint(config, first.path());
  write_random_checkpoint(config, second.path(), 1);
  const Script reloading = [&](ModelDriver& driver) {
    Safetensors tensors(second.path());
    driver.reload(tensors);
    return converse(driver);
  };
  const auto run = [&](const TemporaryFolder& folder, const Script& script) {
    return run_ranks(one_cpu_thread(), {config, folder.path()}, {4, 2, 2}, script);
  };
  const std::vector<float> reloaded = run(first, reloading);
  EXPECT_TRUE(reloaded == run(second, converse));
  EXPECT_FALSE(reloaded == run(first, converse));
}

// Each prompt in two chunks, and then one step of decoding as a server takes it. Gives the logits of the
// prompts that `Expected` has, less those, and then FP32's lead for each token that we chose otherwise.
std::vector<float> errors_against(const Expected& expected, ModelDriver& driver) {
  const auto sequence = [&](int32_t index) -> const ExpectedSequence& {
    return expected.sequences[index % expected.sequences.size()];
  };
  const auto pieces_of = [&](int32_t step) {
    std::vector<Piece> pieces;
    for (int32_t index = 0; index < kSequences; ++index) {
      const int32_t prompt = sequence(index).prompt_size();
      const std::array borders{0, prompt / 2, prompt - 1, prompt};
      pieces.push_back({index, borders[step],
                        std::span(sequence(index).tokens).first(borders[step + 1]).subspan(borders[step])});
    }
    return pieces;
  };
  const size_t vocabulary = driver.model().facts().vocabulary;
  std::vector<float> errors;
  for (const int32_t step : {0, 1}) {
    const std::vector<float> logits = driver.logits(pieces_of(step));
    size_t row = 0;
    for (const Piece& piece : pieces_of(step)) {
      for (size_t offset = 0; offset < piece.tokens.size() * kSamplesPerPosition; ++offset) {
        const size_t sample = size_t{kSamplesPerPosition} * piece.first + offset;
        const size_t token = random_bits(piece.sequence % expected.sequences.size(), sample) % vocabulary;
        errors.push_back(logits[(row + offset / kSamplesPerPosition) * vocabulary + token] -
                         sequence(piece.sequence).logits.at(sample));
      }
      row += piece.tokens.size();
    }
  }
  driver.warm_up();
  const std::vector<ScoredToken> chosen = driver.choose(pieces_of(2));
  for (int32_t index = 0; index < kSequences; ++index)
    errors.push_back(chosen[index].token == sequence(index).choices[0] ? 0 : sequence(index).leads[0]);
  return errors;
}

std::vector<BackendChoice> with_shared_gpu() {
  return {one_cpu_thread(), {.name = "cuda", .cuda = CudaOptions{.max_graph_batch = 4}}};
}

using RanksOnDevice = BackendTest;
KATYDID_ON_BACKENDS(RanksOnDevice, with_shared_gpu());

TEST_P(RanksOnDevice, AgreeWithTransformers) {
  const bool float8_input = takes_float8_input(*GetParam().make());
  for (const auto& [name, layout] : std::vector<std::pair<std::string_view, Layout>>{
           {"llama_biases", {4}},
           {"gpt2_unscaled", {2}},
           {"gemma3_text", {4, 1, 2}},
           {"gpt_oss_mxfp4", {2, 2, 1}},
           {"qwen2_moe_shared", {4, 2, 4}},
           {"qwen3_next", {4, 4, 2}},
           {"glm_kernel_sizes", {2, 1, 1}},
           {"fp8_deepseek_v32_kernel_sizes", {4, 1, 4}},
       }) {
    SCOPED_TRACE(formatted("{} with {}", name, flags_of(layout)));
    const Expected expected =
        read_expected(repository_path(formatted("tests/oracle/expected/seeded/{}.json", name)), float8_input);
    const TemporaryFolder folder;
    seeded(name).write(folder.path());
    Subject subject{read_model_config(folder.path()), folder.path()};
    for (const ExpectedSequence& sequence : expected.sequences)
      subject.context = std::max(subject.context, sequence.prompt_size());
    const std::vector<float> results = run_ranks(
        GetParam(), subject, layout, [&](ModelDriver& driver) { return errors_against(expected, driver); });

    // Sparse attention selects for itself here, so its worst logit only says which token it happened to swap.
    const LogitError& usual = expected.selection ? expected.selection->error : expected.bfloat16_error;
    const std::span errors = std::span(results).first(results.size() - kSequences);
    double squares = 0;
    for (const float error : errors) {
      squares += error * error / static_cast<double>(errors.size());
      ASSERT_TRUE(expected.selection || std::abs(error) <= kAllowance * usual.largest) << error;
    }
    EXPECT_LE(std::sqrt(squares), kAllowance * usual.root_mean_square);
    for (const float lead : std::span(results).last(kSequences))
      EXPECT_LE(lead, kAllowance * (expected.selection ? expected.selection->lead_error
                                                       : expected.bfloat16_lead_error));
  }
}

// Several ranks may lose twice what one loses. Every expert is chosen, so that no near tie can outweigh that.
TEST_P(RanksOnDevice, AgreeWithTheReferenceOnPackedCheckpoints) {
  const Config mixture = Config::from_text(kMixture).overridden(R"({"num_experts_per_tok": 4})");
  std::vector<std::pair<Config, Layout>> cases{
      {quantised(Config::from_text(kDense), formatted("{}4", kActOrder)), {2}}};
  for (const PackedFormatCase& format : packed_formats())
    cases.emplace_back(quantised(mixture, format.settings),
                       cases.size() % 2 == 0 ? Layout{2} : Layout{4, 2, 2});
  for (size_t index = 0; index < cases.size(); ++index) {
    const auto& [config, layout] = cases[index];
    const TemporaryFolder folder;
    write_random_checkpoint(config, folder.path());
    const Subject subject{config, folder.path()};
    const std::vector<float> expected = run_ranks({.name = "reference"}, subject, {}, converse);
    const double alone = relative_error(run_ranks(GetParam(), subject, {}, converse), expected);
    EXPECT_LT(relative_error(run_ranks(GetParam(), subject, layout, converse), expected), 2 * alone) << index;
  }
}

TEST(Layouts, RanksDivideTheWeightsAndTheCache) {
  const Config config =
      Config::from_text(R"({"architectures": ["DeepseekV32ForCausalLM"], "num_hidden_layers": 5})");
  const Model whole(config);
  const auto share = [&](const Layout& layout, int32_t rank) {
    const Model model(config, {}, {}, nullptr, {layout, rank});
    EXPECT_EQ(model.facts().latent_shape->heads, 128 / 8 * layout.attention_groups);
    return static_cast<double>(model.weight_bytes(1)) / static_cast<double>(whole.weight_bytes(1));
  };
  EXPECT_NEAR(share({8}, 0), 1.0 / 8, 0.01);
  EXPECT_NEAR(share({8, 8}, 7), share({8}, 0), 0.001);
  EXPECT_GT(share({8, 8, 8}, 0), share({8}, 0) + 0.02);

  const auto token_bytes = [](int32_t ranks) {
    return Model(config_of("qwen3_defaults"), {}, {}, nullptr, {{ranks}}).facts().state_bytes_per_token();
  };
  EXPECT_EQ(token_bytes(2), token_bytes(1) / 2);
  EXPECT_EQ(token_bytes(4), token_bytes(2));  // there are only two heads
}

TEST(Layouts, AreRefusedAlikeOnEveryRankWithTheSizesThatWork) {
  const auto expect_refusal = [](const Config& config, const Layout& layout, const std::string& message) {
    for (int32_t rank = 0; rank < layout.ranks; ++rank)
      EXPECT_FAILS_WITH(Model(config, read_quantization(config), {}, nullptr, {layout, rank}), message);
  };
  const Config mixture = Config::from_text(kMixture);
  expect_refusal(
      mixture, {8},
      "--tp-size 8 does not suit this model: num_attention_heads 4 times head_dim 32 cannot be divided "
      "among 8 ranks by whole heads. With --tp-size 8, --ep-size can be 1, 2 or 4, and --dp-size with "
      "--enable-dp-attention 2, 4 or 8. By itself, --tp-size can be 1, 2 or 4");
  expect_refusal(mixture, {8, 8, 2}, "num_experts 4 cannot be divided into 8 groups");
  expect_refusal(mixture, {4, 3}, "--ep-size must divide --tp-size");
  expect_refusal(mixture, {3, 1, 3}, "128 cannot be divided among 3 ranks. By itself");
  expect_refusal(config_of("llama_defaults"), {2, 2},
                 "it has no experts. With --tp-size 2, --ep-size can be 1,");
  // Only the second rank's cut is at fault.
  expect_refusal(quantised(mixture.overridden(kWholeBlocks).overridden(R"({"moe_intermediate_size": 384})"),
                           kBlockScales),
                 {2},
                 "inside a block of 128 that shares an FP8 scale. With --tp-size 2, --ep-size can be 2,");
  expect_refusal(config_of("fp8_tensor"), {2}, "FP8 weights need a multiple of 16 on each, and not 72");
  expect_refusal(config_of("gpt_oss_mxfp4"), {2}, "MXFP4 weights need a multiple of 32 on each, and not 48");
  expect_refusal(quantised(mixture.overridden(R"({"intermediate_size": 320})"), R"("quant_method": "awq")"),
                 {4}, "quantised weights need a multiple of 32 on each, and not 80");
}

}  // namespace
}  // namespace katydid::testing
