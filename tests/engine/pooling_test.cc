// Seeded encoders and a pooled decoder, through the whole engine. They agree with transformers as the models
// that generate do: see tests/models/agreement_test.cc.

#include <algorithm>
#include <cmath>
#include <iostream>

#include "base/format.h"
#include "base/json.h"
#include "tests/engine/on_device.h"
#include "tests/engine/tiny_engine.h"
#include "tests/support/errors.h"
#include "tests/support/expected.h"

namespace katydid::testing {
namespace {

class PooledModel {
 public:
  explicit PooledModel(std::string_view name)
      : file_(repository_path(formatted("tests/oracle/expected/pooled/{}.json", name))),
        expected_(read_json_file(file_)) {
    read_seeded_checkpoint(file_).write(folder.path());
    if (expected_.at("pooling") == "mean") set_pooling(R"({"pooling_mode_mean_tokens": true})");
  }

  void set_pooling(std::string_view config, std::string_view last_module = "Normalize") const {
    std::filesystem::create_directory(folder.path() / "1_Pooling");
    folder.write("1_Pooling/config.json", config);
    folder.write("modules.json",
                 formatted(R"([{{"type": "sentence_transformers.models.Transformer", "path": ""}},
        {{"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"}},
        {{"type": "sentence_transformers.models.{}", "path": "2"}}])",
                           last_module));
  }

  EngineOptions options(Device device = Device::kCpu) const {
    return {.model = folder.path().string(), .skip_tokenizer = true, .device = device, .threads = 2};
  }

  std::vector<Request> requests() const {
    std::vector<Request> list;
    for (const Json& sequence : expected_.at("sequences")) {
      list.push_back({.prompt = sequence.at("tokens").get<std::vector<int32_t>>(), .pool = true});
      if (sequence.contains("second_text"))
        list.back().second_text = sequence.at("second_text").get<int32_t>();
    }
    return list;
  }

  // The greater of our two errors, each as a multiple of that of transformers' BF16 run.
  double error_of(const std::vector<Event>& replies) const {
    double squares = 0;
    double largest = 0;
    double count = 0;
    for (size_t index = 0; index < replies.size(); ++index) {
      const auto wanted = expected_.at("sequences").at(index).at("pooled").get<std::vector<double>>();
      if (replies[index].pooled.size() != wanted.size()) return INFINITY;
      for (size_t column = 0; column < wanted.size(); ++column, ++count) {
        const double error = replies[index].pooled[column] - wanted[column];
        squares += error * error;
        largest = std::max(largest, std::abs(error));
      }
    }
    const Json& theirs = expected_.at("bfloat16_error");
    return std::max(std::sqrt(squares / count) / theirs.at("root_mean_square").get<double>(),
                    largest / theirs.at("largest").get<double>());
  }

  TemporaryFolder folder;

 private:
  std::filesystem::path file_;
  Json expected_;
};

constexpr const char* kModels[] = {"bert_mean", "bert_first", "bert_classifier", "qwen3_last"};

using PooledAgreement = EngineOnDevice;
KATYDID_ON_BACKENDS(PooledAgreement, engine_devices());

TEST_P(PooledAgreement, TogetherAndAlone) {
  for (const char* name : kModels) {
    const PooledModel model(name);
    Engine engine(model.options(device()));
    const double together = model.error_of(generate_together(engine, model.requests()));
    std::vector<Event> replies;
    for (const Request& request : model.requests()) replies.push_back(engine.generate(request).front());
    std::cout << formatted("{}: {:.2f} and {:.2f} times BF16's error\n", name, together,
                           model.error_of(replies));
    EXPECT_LE(together, kAllowance) << name;
    EXPECT_LE(model.error_of(replies), kAllowance) << name;
  }
}

TEST(PooledModels, TheComparisonNoticesTheWrongPoolingOrTokenTypes) {
  const PooledModel embedder("bert_mean");
  embedder.set_pooling(R"({"pooling_mode": "cls"})");
  Engine first_token(embedder.options());
  EXPECT_GT(embedder.error_of(generate_together(first_token, embedder.requests())), kAllowance);

  const PooledModel classifier("bert_classifier");
  Engine engine(classifier.options());
  std::vector<Request> untyped = classifier.requests();
  for (Request& request : untyped) request.second_text.reset();
  EXPECT_GT(classifier.error_of(generate_together(engine, untyped)), kAllowance);
}

TEST(PooledModels, AnEncodersInputIsNeverChunkedCachedOrPreempted) {
  const PooledModel model("bert_mean");
  std::vector<Request> requests;
  for (int round = 0; round < 8; ++round) {
    for (Request request : model.requests()) {
      request.prompt.back() = round;  // so that only the ends differ
      requests.push_back(request);
    }
  }
  Engine roomy(model.options());
  EngineOptions tight = model.options();
  tight.chunked_prefill_size = 16;
  tight.max_total_tokens = 256;
  Engine engine(tight);
  const std::vector<Event> replies = generate_together(engine, requests);
  for (size_t index = 0; index < requests.size(); ++index) {
    EXPECT_EQ(replies[index].pooled, roomy.generate(requests[index]).front().pooled) << index;
  }
  const Statistics after = engine.statistics();
  EXPECT_EQ(after.cached_tokens + after.preemptions + after.used_tokens + after.evictable_tokens, 0);
}

TEST(PooledModels, ADecodersInputMayBeChunkedAndCached) {
  const PooledModel model("qwen3_last");
  EngineOptions options = model.options();
  options.chunked_prefill_size = 7;
  Engine engine(options);
  for (int round = 0; round < 2; ++round)
    EXPECT_LE(model.error_of(generate_together(engine, model.requests())), kAllowance);
  EXPECT_GT(engine.statistics().cached_tokens, 0);
}

TEST(PooledModels, RefusesWhatItCannotHonour) {
  const PooledModel encoder("bert_mean");
  Engine engine(encoder.options());
  EXPECT_FAILS_WITH(engine.generate({.prompt = {1}}), "generates no text");
  const Request too_long{.prompt = std::vector(201, 1), .pool = true};
  EXPECT_FAILS_WITH(engine.generate(too_long), "201 tokens");
  encoder.set_pooling(R"({"pooling_mode_max_tokens": true})");
  EXPECT_FAILS_WITH(Engine{encoder.options()}, "pooling_mode_max_tokens");
  encoder.set_pooling(R"({"pooling_mode": "mean"})", "Dense");
  EXPECT_FAILS_WITH(Engine{encoder.options()}, "Dense");

  const PooledModel decoder("qwen3_last");
  decoder.set_pooling(R"({"pooling_mode": "mean"})");
  EXPECT_FAILS_WITH(Engine{decoder.options()}, "last token");
}

}  // namespace
}  // namespace katydid::testing
