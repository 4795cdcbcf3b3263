#include "text/tokenizer/tokenizer.h"

#include <thread>

#include "base/format.h"
#include "base/json.h"
#include "tests/support/errors.h"
#include "tests/support/files.h"
#include "text/detokenizer.h"
#include "text/stop_matcher.h"
#include "text/tokenizer/byte_level.h"

namespace katydid {
namespace {

using ::testing::ElementsAre;
using Ids = std::vector<int32_t>;

// In both test vocabularies a byte's id is its value, and these follow.
constexpr int32_t kSpace = 256;
constexpr int32_t kA = 257;
constexpr int32_t kDoubleA = 258;
constexpr int32_t kSpaceA = 259;
constexpr int32_t kBos = 260;

Json fallback_file() {
  Json file = Json::parse(R"({
    "added_tokens": [{"id": 260, "content": "<s>", "special": true}],
    "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false},
    "post_processor": {"type": "TemplateProcessing", "special_tokens": {"<s>": {"ids": [260]}},
                       "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}]},
    "decoder": {"type": "Sequence", "decoders": [
      {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"},
      {"type": "Fuse"}, {"type": "Strip", "content": " ", "start": 1, "stop": 0}]},
    "model": {"type": "BPE", "byte_fallback": true, "merges": ["a a", ["▁", "a"]],
              "vocab": {"▁": 256, "a": 257, "aa": 258, "▁a": 259}}})");
  for (int byte = 0; byte < 256; ++byte) file["model"]["vocab"][formatted("<0x{:02X}>", byte)] = byte;
  return file;
}

Json byte_level_file() {
  Json file = Json::parse(R"({
    "normalizer": {"type": "NFC"},
    "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false},
    "decoder": {"type": "ByteLevel"},
    "model": {"type": "BPE", "merges": ["Ġ Ġ"], "vocab": {"ĠĠ": 256}}})");
  for (int byte = 0; byte < 256; ++byte) {
    std::string spelling;
    append_byte_level(spelling, std::string(1, static_cast<char>(byte)));
    file["model"]["vocab"][spelling] = byte;
  }
  return file;
}

Tokenizer load(const Json& file) {
  const testing::TemporaryFolder folder;
  folder.write("tokenizer.json", file.dump());
  return Tokenizer(folder.path());
}

std::string repeated(std::string_view unit, size_t count) {
  std::string text;
  while (count-- > 0) text += unit;
  return text;
}

TEST(Tokenizer, GivesOneBosToPlainAndTemplatedPrompts) {
  const Tokenizer tokenizer = load(fallback_file());
  EXPECT_THAT(tokenizer.encode("a aaa\n", true), ElementsAre(kBos, kSpaceA, kSpace, kDoubleA, kA, '\n'));
  EXPECT_THAT(tokenizer.encode("<s>a", false), ElementsAre(kBos, kA));
  EXPECT_THAT(tokenizer.encode("", true), ElementsAre(kBos));
}

TEST(Tokenizer, DescribesItsTokens) {
  const testing::TemporaryFolder folder;
  folder.write("tokenizer.json", "\xEF\xBB\xBF" + fallback_file().dump(1) + "\r\n");
  folder.write("tokenizer_config.json", "\xEF\xBB\xBF{\"bos_token\": {\"content\": \"<s>\"}}\r\n");
  const Tokenizer tokenizer(folder.path());
  EXPECT_EQ(tokenizer.vocabulary_size(), kBos + 1);
  EXPECT_EQ(tokenizer.bos_id(), kBos);
  EXPECT_EQ(tokenizer.eos_id(), std::nullopt);
  EXPECT_EQ(tokenizer.find_token("▁a"), kSpaceA);
  EXPECT_EQ(tokenizer.find_token("b"), std::nullopt);
  EXPECT_EQ(tokenizer.token_bytes(kSpaceA), " a");
  EXPECT_EQ(tokenizer.token_bytes(0xF0), "\xF0");
  EXPECT_TRUE(tokenizer.is_special(kBos));
  EXPECT_FALSE(tokenizer.is_special(kA));
  for (const int32_t outside : {-1, kBos + 1, INT32_MAX}) {
    EXPECT_EQ(tokenizer.token_bytes(outside), "");
    EXPECT_FALSE(tokenizer.is_special(outside));
    EXPECT_EQ(tokenizer.decode(Ids{outside, kSpaceA, 0xC3, outside, 0xA9}, false), "aé");
  }
}

TEST(Tokenizer, RefusesTextThatIsNotUtf8) {
  const Tokenizer tokenizer = load(byte_level_file());
  for (const std::string bad : {"\x80", "\xC0\x80", "\xE2\x82", "\xED\xA0\x80", "\xF4\x90\x80\x80", "\xFF"}) {
    EXPECT_FAILS_WITH(tokenizer.encode("é" + bad, false), "not valid UTF-8");
    EXPECT_FAILS_WITH(tokenizer.encode("é" + bad + "x", false), "at offset 2");
  }
}

TEST(Tokenizer, NamesWhatItCannotLoad) {
  struct Case {
    const char* pointer;
    const char* value;
    const char* message;
  };
  const Case cases[] = {
      {"/normalizer", R"({"type": "Precompiled"})", R"(tokenizer.json: normalizer.type is "Precompiled")"},
      {"/pre_tokenizer", R"({"type": "Sequence", "pretokenizers": [{"type": "UnicodeScripts"}]})",
       R"(pre_tokenizer.pretokenizers[0].type is "UnicodeScripts")"},
      {"/pre_tokenizer", R"({"type": "Split", "pattern": {"Regex": "(a"}, "behavior": "Isolated"})",
       "pre_tokenizer.pattern.Regex is not supported: missing closing parenthesis"},
      {"/pre_tokenizer", R"({"type": "Split", "pattern": {"Regex": "[a&&b]"}, "behavior": "Isolated"})",
       "&&"},
      {"/pre_tokenizer", R"({"type": "Split", "pattern": {"Regex": "a{1,3}+"}, "behavior": "Isolated"})",
       "{1,3}+"},
      {"/pre_tokenizer/prepend_scheme", R"("last")", R"(prepend_scheme is "last")"},
      {"/pre_tokenizer/replacement", R"("")", "replacement must be one character"},
      {"/post_processor/type", R"("Other")", R"(post_processor.type is "Other")"},
      {"/post_processor/special_tokens/<s>/ids/0", "999", "999, which is not in the vocabulary"},
      {"/decoder/decoders/0/type", R"("CTC")", R"(decoder.decoders[0].type is "CTC")"},
      {"/decoder/decoders/3/type", R"("Replace")", "decoder.decoders[3] is Replace"},
      {"/model", "null", "model is missing"},
      {"/model", R"({"vocab": [["a", 0.5]]})", "model is Unigram"},
      {"/model/type", R"("WordLevel")", R"(model.type is "WordLevel")"},
      {"/model/dropout", "0.1", "model.dropout"},
      {"/model/end_of_word_suffix", R"("</w>")", "model.end_of_word_suffix"},
      {"/model/vocab", "{}", "model.vocab"},
      {"/model/vocab/a", "-1", R"(model.vocab must give "a" an id)"},
      {"/model/vocab/a", "4000000000", R"(model.vocab must give "a" an id)"},
      {"/model/merges/0", R"("a b")", R"(model.merges needs the token "b")"},
      {"/model/merges/1", R"(["a"])", "model.merges[1] must be a pair"},
      {"/model/merges/1", "7", "model.merges[1] must be a pair"},
      {"/added_tokens/0/content", "7", "added_tokens[0].content must be a string"},
      {"", "[]", "tokenizer.json must hold a JSON object"},
  };
  const Json sound = fallback_file();
  for (const Case& fault : cases) {
    Json file = sound;
    file[Json::json_pointer(fault.pointer)] = Json::parse(fault.value);
    EXPECT_FAILS_WITH(load(file), fault.message);
  }
}

Tokenizer splitting_at(const char* expression) {
  Json file = fallback_file();
  file["pre_tokenizer"] = {{"type", "Split"}, {"pattern", {{"Regex", expression}}}, {"behavior", "Isolated"}};
  return load(file);
}

TEST(Tokenizer, RefusesAnExpressionThatCouldSplitACharacter) {
  EXPECT_FAILS_WITH(splitting_at(R"(\C)"), R"(the escape \C)");
  EXPECT_FAILS_WITH(splitting_at(R"(\u1}\C?)"), "without four digits");
  EXPECT_FAILS_WITH(splitting_at(R"((?#\p{)\C|})"), "an escape inside");
}

TEST(Tokenizer, StopsExponentialBacktracking) {
  EXPECT_FAILS_WITH(splitting_at("(a+)+b").encode(repeated("a", 28) + "!b", false), "match limit exceeded");
}

TEST(Tokenizer, NamesAMissingOrDamagedFile) {
  const testing::TemporaryFolder folder;
  EXPECT_FAILS_WITH(Tokenizer{folder.path()}, "tokenizer.json: No such file");
  folder.write("vocab.json", "{}");
  EXPECT_FAILS_WITH(Tokenizer{folder.path()}, "has vocab.json but no tokenizer.json");
  folder.write("tokenizer.model", "");
  EXPECT_FAILS_WITH(Tokenizer{folder.path()}, "has tokenizer.model but no tokenizer.json");
  folder.write("tokenizer.json", "version https://git-lfs.github.com/spec/v1\n");
  EXPECT_FAILS_WITH(Tokenizer{folder.path()}, "Git LFS pointer");
  folder.write("tokenizer.json", fallback_file().dump().substr(0, 1000));
  EXPECT_FAILS_WITH(Tokenizer{folder.path()}, "tokenizer.json is not valid JSON");
  folder.write("tokenizer.json", fallback_file().dump());
  folder.write("tokenizer_config.json", R"({"eos_token": 2})");
  EXPECT_FAILS_WITH(Tokenizer{folder.path()}, "tokenizer_config.json: eos_token");
}

// Quadratic work at these sizes would never end.
TEST(Tokenizer, TakesMegabyteRuns) {
  constexpr size_t kCount = 1 << 20;
  const Tokenizer byte_level = load(byte_level_file());
  EXPECT_EQ(byte_level.encode(repeated(" ", kCount), false), Ids(kCount / 2, 256));
  EXPECT_EQ(byte_level.decode(byte_level.encode(repeated("\u0307\u0323", kCount / 4), false), false),
            repeated("\u0323", kCount / 4) + repeated("\u0307", kCount / 4));
  EXPECT_EQ(load(fallback_file()).encode(repeated("a", kCount), false).size(), 1 + kCount / 2);

  Json file = byte_level_file();
  file["added_tokens"] = Json::parse(R"([{"content": "\n", "lstrip": true, "rstrip": true}])");
  EXPECT_EQ(load(file).encode(repeated("\n", kCount), false).size(), 1);
}

TEST(Tokenizer, ServesManyThreads) {
  const std::string text = repeated("größe  < 5 🦩\n", 300);
  const Ids expected = load(byte_level_file()).encode(text, true);
  const Tokenizer tokenizer = load(byte_level_file());
  std::vector<std::jthread> threads(4);
  for (auto& thread : threads)
    thread = std::jthread([&] { EXPECT_EQ(tokenizer.encode(text, true), expected); });
}

TEST(Detokenizer, GivesEachCharacterWholeAsSoonAsItIsComplete) {
  const std::vector<std::string> characters = {"🦩", " ", "鱻", " ", "𝄞", "\n"};
  for (const Json& file : {fallback_file(), byte_level_file()}) {
    Detokenizer detokenizer(load(file), true);
    for (const std::string& character : characters) {
      for (size_t index = 0; index < character.size(); ++index) {
        EXPECT_EQ(detokenizer.push(character[index] & 0xFF), index + 1 == character.size() ? character : "");
      }
    }
    EXPECT_EQ(detokenizer.finish(), "");
  }
}

TEST(Detokenizer, StreamsAndStopsAlikeForEveryCutIntoTokens) {
  const std::string text = "🦩 鱻 𝄞";
  Json file = byte_level_file();
  Json& vocabulary = file["model"]["vocab"];
  std::vector<Ids> id_of(text.size(), Ids(text.size() + 1));
  for (size_t begin = 0; begin < text.size(); ++begin) {
    for (size_t end = begin + 1; end <= text.size(); ++end) {
      std::string spelling;
      append_byte_level(spelling, text.substr(begin, end - begin));
      id_of[begin][end] = vocabulary.emplace(spelling, vocabulary.size()).first->get<int32_t>();
    }
  }
  const Tokenizer tokenizer = load(file);
  for (unsigned cuts = 1U << (text.size() - 1); cuts < 1U << text.size(); ++cuts) {
    Detokenizer detokenizer(tokenizer, true);
    StopMatcher matcher({"鱻 𝄞", "鱼"});
    std::string whole;
    std::string sent;
    for (size_t begin = 0, end = 1; end <= text.size(); ++end) {
      if ((cuts >> (end - 1) & 1) == 0) continue;
      const std::string piece = detokenizer.push(id_of[begin][end]);
      whole += piece;
      ASSERT_NE(text[whole.size()] & 0xC0, 0x80) << "a piece ends inside a character";
      sent += matcher.push(piece);
      begin = end;
    }
    ASSERT_EQ(whole + detokenizer.finish(), text);
    ASSERT_EQ(sent + matcher.finish(), "🦩 ");
  }
}

TEST(Detokenizer, ReplacesOnlyTheBytesThatFormNoCharacter) {
  const Ids ids = {'\n', 0x80, 0xC3, 0xA9, 0xE9, 0xB1, 'x', 0xF0, 0x9F};
  for (const auto& [file, expected] :
       {std::pair(byte_level_file(), "\n�é�x�"), {fallback_file(), "\n�é��x��"}}) {
    const Tokenizer tokenizer = load(file);
    Detokenizer detokenizer(tokenizer, true);
    std::string text;
    for (const int32_t id : ids) text += detokenizer.push(id);
    EXPECT_EQ(text + detokenizer.finish(), expected);
    EXPECT_EQ(tokenizer.decode(ids, true), expected);
  }
}

TEST(Detokenizer, ContinuesAPrompt) {
  Json metaspace_file = fallback_file();
  metaspace_file["decoder"] = metaspace_file["pre_tokenizer"];
  for (const Json& file : {fallback_file(), metaspace_file}) {
    const Tokenizer tokenizer = load(file);
    EXPECT_EQ(Detokenizer(tokenizer, true).push(kSpaceA), "a");
    EXPECT_EQ(Detokenizer(tokenizer, true, Ids{kBos}).push(kSpaceA), "a");
    EXPECT_EQ(Detokenizer(tokenizer, false, Ids{kBos}).push(kSpaceA), " a");
    EXPECT_EQ(Detokenizer(tokenizer, true, Ids{kA, kBos}).push(kSpaceA), " a");
    EXPECT_EQ(Detokenizer(tokenizer, true, Ids{kA}).push(kBos), "");
  }
  EXPECT_EQ(Detokenizer(load(byte_level_file()), true, Ids{'a', 0xC3}).push(0xA9), "é");
}

}  // namespace
}  // namespace katydid
