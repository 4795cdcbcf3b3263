#include "checkpoint/config.h"

#include <cmath>

#include "base/log.h"
#include "checkpoint/generation_config.h"
#include "tests/support/errors.h"
#include "tests/support/files.h"

namespace katydid {
namespace {

using ::testing::ElementsAre;
using testing::TemporaryFolder;

TEST(Config, ReadsEachType) {
  const Config config = Config::from_text(R"({"flag": true, "old_flag": 0, "size": 4096.0, "theta": 10000,
      "large": 9223372036854775807, "name": "silu", "ids": [1, 2.0], "id": 7, "window": null})");
  EXPECT_TRUE(config.get<bool>("flag"));
  EXPECT_FALSE(config.get("old_flag", true));
  EXPECT_EQ(config.size("size"), 4096);
  EXPECT_EQ(config.positive("theta"), 10000.0);
  EXPECT_EQ(config.get<int64_t>("large"), INT64_MAX);
  EXPECT_EQ(config.get<std::string>("name"), "silu");
  EXPECT_THAT(config.get<std::vector<int32_t>>("ids"), ElementsAre(1, 2));
  EXPECT_THAT(config.get<std::vector<int32_t>>("id"), ElementsAre(7));
}

TEST(Config, NullIsAbsent) {
  const Config config = Config::from_text(R"({"window": null, "size": 1})");
  EXPECT_FALSE(config.has("window"));
  EXPECT_FALSE(config.section("window"));
  EXPECT_EQ(config.size("window", 5), 5);
  EXPECT_TRUE(config.is_null("window"));
  EXPECT_FALSE(config.is_null("other"));
  EXPECT_THAT(config.keys(), ElementsAre("size"));
  EXPECT_FAILS_WITH(config.size("window"), "config.json: window is missing");
}

TEST(Config, ReadsPythonsSpecialFloats) {
  const Config config = Config::from_text(
      R"({"text": "a \" NaN \\", "range": [-Infinity, Infinity], "new": {"__float__": "Infinity"}, "bad": NaN})");
  EXPECT_EQ(config.get<std::string>("text"), "a \" NaN \\");
  EXPECT_THAT(config.get<std::vector<float>>("range"), ElementsAre(-INFINITY, INFINITY));
  EXPECT_EQ(config.get<float>("new"), INFINITY);
  EXPECT_FAILS_WITH(config.get<float>("bad"), "bad must be a number, not \"NaN\"");
  EXPECT_FAILS_WITH(config.positive("new"), "new must be finite");
  EXPECT_FAILS_WITH(config.size("new"), "new is out of range");
}

TEST(Config, ErrorsNameFileAndKey) {
  const Config config = *Config::from_text(R"({"rope": {"text": "8", "half": 1.5, "zero": 0, "ids": [1, "x"],
      "wide": 2147483648, "low": -2147483649, "huge": 1e300}})",
                                           "a.json")
                             .section("rope");
  EXPECT_FAILS_WITH(config.size("text"), "a.json: rope.text must be an integer, not \"8\"");
  EXPECT_FAILS_WITH(config.size("half"), "rope.half must be an integer, not 1.5");
  EXPECT_FAILS_WITH(config.size("zero", 1), "rope.zero must be at least 1");
  EXPECT_FAILS_WITH(config.size("wide"), "rope.wide is out of range");
  EXPECT_FAILS_WITH(config.size("low"), "rope.low is out of range");
  EXPECT_FAILS_WITH(config.get<float>("huge"), "rope.huge is out of range");
  EXPECT_FAILS_WITH(config.get<bool>("text"), "rope.text must be true or false");
  EXPECT_FAILS_WITH(config.get<std::string>("zero"), "rope.zero must be a string");
  EXPECT_FAILS_WITH(config.get<std::vector<int32_t>>("ids"), "rope.ids[1] must be an integer");
  EXPECT_FAILS_WITH(config.section("ids"), "rope.ids must be an object");
}

TEST(Config, ReadsFilesAsPeopleSaveThem) {
  const TemporaryFolder folder;
  EXPECT_FAILS_WITH(read_model_config(folder.path()), "config.json: No such file");
  folder.write("config.json", "\xEF\xBB\xBF\r\n{\r\n  \"size\": 3\r\n}\r\n\r\n");
  EXPECT_EQ(read_model_config(folder.path()).size("size"), 3);
  for (const char* text : {"", R"({"size": )", R"({"size": "\)"}) {
    folder.write("config.json", text);
    EXPECT_FAILS_WITH(read_model_config(folder.path()), "config.json is not valid JSON");
  }
}

TEST(Config, MergesOverrides) {
  const Config original = Config::from_text(R"({"layers": 32, "window": 8, "text_config": {"a": 1, "b": 2},
      "rope_scaling": {"rope_type": "llama3", "factor": 8}})");
  const Config config = original.overridden(
      R"({"layers": 2, "window": null, "text_config": {"b": 3}, "rope_scaling": {"type": "linear"}})");
  EXPECT_EQ(config.size("layers"), 2);
  EXPECT_EQ(original.size("layers"), 32);
  EXPECT_TRUE(config.is_null("window"));
  EXPECT_EQ(config.section("text_config")->size("a"), 1);
  EXPECT_EQ(config.section("text_config")->size("b"), 3);
  EXPECT_THAT(config.section("rope_scaling")->keys(), ElementsAre("type"));
  EXPECT_EQ(original.overridden(" ").source(), "config.json");
  EXPECT_FAILS_WITH(config.size("window"), "config.json (with --json-model-override-args): window");
  EXPECT_FAILS_WITH(original.overridden("{a: 1}"), "--json-model-override-args is not valid JSON");
  EXPECT_FAILS_WITH(original.overridden("[]"), "--json-model-override-args must hold a JSON object");
}

TEST(GenerationConfig, MergesEndTokensAndKeepsDefaultsOptional) {
  const TemporaryFolder folder;
  const Config model = Config::from_text(R"({"eos_token_id": 2})");
  EXPECT_THAT(read_generation_config(folder.path(), model).eos_token_ids, ElementsAre(2));

  folder.write("generation_config.json",
               R"({"eos_token_id": [9, -1, 9], "temperature": 0.5, "top_k": 0, "top_p": null})");
  const GenerationConfig config = read_generation_config(folder.path(), model);
  EXPECT_THAT(config.eos_token_ids, ElementsAre(9, 2));
  EXPECT_EQ(config.temperature, 0.5F);
  EXPECT_FALSE(config.top_k || config.top_p || config.min_p || config.repetition_penalty);

  folder.write("generation_config.json", R"({"top_p": 0})");
  EXPECT_EQ(read_generation_config(folder.path(), model).top_k, 1);
  folder.write("generation_config.json", R"({"top_p": 90})");
  EXPECT_FAILS_WITH(read_generation_config(folder.path(), model), "generation_config.json: top_p must be");
}

TEST(GenerationConfig, WarnsOfSettingsThatItDoesNotApply) {
  const TemporaryFolder folder;
  const auto log_of = [&](std::string_view settings) {
    folder.write("generation_config.json", settings);
    set_log_level("info");
    ::testing::internal::CaptureStderr();
    read_generation_config(folder.path(), Config::from_text("{}"));
    return ::testing::internal::GetCapturedStderr();
  };
  EXPECT_EQ(log_of(R"({"num_beams": 1, "typical_p": 1.0, "bad_words_ids": null, "top_k": 5})"), "");
  EXPECT_THAT(
      log_of(R"({"no_repeat_ngram_size": 3, "suppress_tokens": [7]})"),
      ::testing::HasSubstr("generation_config.json: not applying no_repeat_ngram_size, suppress_tokens"));
}

}  // namespace
}  // namespace katydid
