// The guesses of NEXTN and EAGLE3 heads, as an engine makes them, against tests/oracle/drafts.py.

#include <algorithm>
#include <deque>
#include <numeric>

#include "base/format.h"
#include "base/json.h"
#include "base/log.h"
#include "base/random.h"
#include "engine/seam.h"
#include "models/drafts/draft_facts.h"
#include "ops/forwarding_backend.h"
#include "tests/engine/on_device.h"
#include "tests/support/errors.h"
#include "tests/support/expected.h"
#include "tests/support/files.h"
#include "tests/support/safetensors_writer.h"

namespace katydid::testing {
namespace {

struct Guess {
  int32_t length = 0;  // of the sequence that the chain goes on from
  int32_t round = 0;
  ScoredToken drawn;
};

// Makes the model's reply the given one, and notes what the draft network draws.
class DraftTap final : public ForwardingBackend {
 public:
  DraftTap(std::unique_ptr<Backend> device, const std::vector<int32_t>& tokens, std::vector<Guess>& guesses)
      : ForwardingBackend(std::move(device)), tokens_(tokens), guesses_(guesses) {}

  void launch(const Batch& batch, const Forward& forward) override {
    Batch& copy = batches_.emplace_back(batch);
    for (SamplingRow& row : copy.sampling) row.top_logprobs = 0;
    ForwardingBackend::launch(copy, forward);
  }

  StepResult collect() override {
    StepResult result = ForwardingBackend::collect();
    const Batch batch = std::move(batches_.front());
    batches_.pop_front();
    if (batch.program == kDraftProgram) {
      guesses_.push_back({batch.sampling.at(0).position - round_, round_, result.chosen.at(0)});
      ++round_;
      return result;
    }
    round_ = 0;
    for (size_t row = 0; row < batch.sampling.size(); ++row)
      result.chosen[row].token = tokens_.at(batch.sampling[row].position);
    return result;
  }

 private:
  const std::vector<int32_t>& tokens_;
  std::vector<Guess>& guesses_;
  std::deque<Batch> batches_;
  int32_t round_ = 0;
};

class DraftHeadTest : public EngineOnDevice {
 protected:
  DraftHeadTest() { set_log_level("error"); }
  ~DraftHeadTest() override { set_log_level("info"); }

  void write(std::string_view name) {
    const std::filesystem::path file =
        repository_path(formatted("tests/oracle/expected/drafts/{}.json", name));
    read_seeded_checkpoint(file).write(folder_.path());
    expected_ = read_json_file(file);
    options_ = {.model = folder_.path().string(),
                .skip_tokenizer = true,
                .device = device(),
                .threads = 1,
                .context_length = 64,
                .max_total_tokens = 1024,
                .max_running_requests = 4,
                .overlap = false,
                .speculation = Speculation::kNextN,
                .draft_tokens = 3};
    if (!expected_.contains("draft_config")) return;
    options_.speculation = Speculation::kEagle3;
    options_.draft_model = draft_folder_.path().string();
    write_eagle3(1);
  }

  // Its token i is the model's 2 * i + first_token.
  void write_eagle3(int64_t first_token) {
    draft_folder_.write("config.json", json_text(expected_.at("draft_config")));
    SafetensorsWriter writer;
    uint64_t seed = 0;
    for (const Json& tensor : expected_.at("draft_tensors")) {
      const auto shape = tensor.at("shape").get<std::vector<int64_t>>();
      std::vector<float> values(shape[0] * (shape.size() > 1 ? shape[1] : 1));
      for (size_t index = 0; index < values.size(); ++index) {
        values[index] =
            tensor.at("mean").get<float>() + tensor.at("amplitude").get<float>() * random_signed(seed, index);
      }
      writer.add(tensor.at("name").get<std::string>(), DType::kBFloat16, shape, values);
      ++seed;
    }
    std::vector<int64_t> offsets(expected_.at("draft_config").at("draft_vocab_size").get<size_t>());
    std::iota(offsets.begin(), offsets.end(), first_token);
    writer.add_raw("d2t", "I64", {std::ssize(offsets)},
                   {reinterpret_cast<const char*>(offsets.data()), offsets.size() * sizeof(int64_t)});
    writer.add_raw("t2d", "BOOL", {251}, std::string(251, '\0'));
    writer.write(draft_folder_.path() / "model.safetensors");
  }

  // Cold, from the cache and with its weights read again, with the prompt whole and in chunks that straddle
  // pages.
  void check(std::string_view name, int32_t attention_groups = 1) {
    write(name);
    options_.tp_size = attention_groups;
    options_.dp_attention = true;
    options_.stall_seconds = 600;
    const auto tokens = expected_.at("tokens").get<std::vector<int32_t>>();
    const auto prompt = expected_.at("prompt").get<int32_t>();
    const Request request{.prompt = {tokens.begin(), tokens.begin() + prompt},
                          .sampling = {.max_tokens = static_cast<int32_t>(tokens.size()) - prompt,
                                       .temperature = 0,
                                       .ignore_eos = true}};
    for (const auto& [chunk, page] : {std::pair{64, 8}, {7, 4}, {3, 1}}) {
      options_.chunked_prefill_size = chunk;
      options_.page_size = page;
      std::vector<Guess> guesses;
      bool first_rank = true;
      const auto wrap = [&](std::unique_ptr<Backend> device) -> std::unique_ptr<Backend> {
        if (!std::exchange(first_rank, false)) return device;
        return std::make_unique<DraftTap>(std::move(device), tokens, guesses);
      };
      Engine engine = EngineSeam::start(options_, wrap, /*free_drafts=*/true);
      for (const std::string_view pass : {"cold", "warm", "updated"}) {
        SCOPED_TRACE(formatted("pages of {}, {}", page, pass));
        if (pass == "updated") engine.update_weights({.model = options_.model});
        const Event reply = engine.generate(request).front();
        EXPECT_EQ(reply.cached_tokens > 0, pass == "warm");
        EXPECT_GE(reply.accepted_tokens, 8);
        compare(std::exchange(guesses, {}), prompt);
        if (attention_groups == 1) continue;
        // Another prompt takes the same pages of the other group.
        Request other = request;
        std::ranges::reverse(other.prompt);
        engine.generate(other);
        guesses.clear();
      }
    }
  }

  // A near tie may fall the other way, and the rest of that chain then means nothing.
  void compare(const std::vector<Guess>& guesses, int32_t prompt) const {
    const double allowed = kAllowance * expected_.at("bfloat16_error").get<double>();
    size_t same = 0;
    bool parted = false;
    for (const auto& [length, round, drawn] : guesses) {
      if (parted && round > 0) continue;
      const Json& chain = expected_.at("chains").at(length - prompt - 1);
      EXPECT_NEAR(drawn.logprob, chain.at("logprobs").at(round).get<double>(), allowed)
          << length << " " << round;
      const int32_t token = options_.draft_model.empty() ? drawn.token : 2 * drawn.token + 1;
      parted = token != chain.at("drafts").at(round).get<int32_t>();
      if (!parted) ++same;
    }
    EXPECT_GE(guesses.size(), 30);
    EXPECT_GE(same, guesses.size() * 3 / 4);
  }

  TemporaryFolder folder_;
  TemporaryFolder draft_folder_;
  Json expected_;
  EngineOptions options_;
};

KATYDID_ON_BACKENDS(DraftHeadTest, engine_devices());

TEST_P(DraftHeadTest, DeepseekV3) { check("deepseek_v3"); }
TEST_P(DraftHeadTest, Glm5) { check("glm"); }
TEST_P(DraftHeadTest, Qwen35) { check("qwen3_5"); }
TEST_P(DraftHeadTest, Eagle3) { check("eagle3"); }

TEST_P(DraftHeadTest, InTwoAttentionGroups) {
  if (device() != Device::kCpu) GTEST_SKIP() << "that would need two GPUs";
  for (const std::string_view name : {"deepseek_v3", "qwen3_5", "eagle3"}) check(name, 2);
}

TEST_P(DraftHeadTest, AMapThatLeavesTheVocabularyIsRefused) {
  write("eagle3");
  write_eagle3(100);
  EXPECT_FAILS_WITH(const Engine engine(options_), "d2t takes the draft's token 76 out");
}

}  // namespace
}  // namespace katydid::testing
