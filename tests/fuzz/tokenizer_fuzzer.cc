// Input: a text, and optionally tokenizer.json and the files that go with it. A text alone goes to the
// tokenizers that seeds.py has trained, none of which loses anything.

#include <array>
#include <cctype>
#include <optional>

#include "tests/fuzz/harness.h"
#include "tests/support/files.h"
#include "text/detokenizer.h"
#include "text/tokenizer/tokenizer.h"
#include "text/unicode.h"

namespace katydid::fuzz {
namespace {

constexpr std::array kFiles = {"tokenizer.json", "tokenizer_config.json", "special_tokens_map.json",
                               "added_tokens.json"};

bool is_utf8(std::string_view text) { return unicode::find_invalid(text) == std::string_view::npos; }

std::vector<Tokenizer> load_all(const char* folder) {
  std::vector<Tokenizer> tokenizers;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) tokenizers.emplace_back(entry.path());
  return tokenizers;
}

void check_decoding(const Tokenizer& tokenizer, const std::vector<int32_t>& ids, bool skip_special_tokens) {
  Detokenizer detokenizer(tokenizer, skip_special_tokens);
  std::string streamed;
  for (size_t index = 0; index <= ids.size(); ++index) {
    const std::string piece = index < ids.size() ? detokenizer.push(ids[index]) : detokenizer.finish();
    require(is_utf8(piece), "every piece of decoded text is UTF-8");
    streamed += piece;
  }
  require(streamed == tokenizer.decode(ids, skip_special_tokens), "streaming gives what decoding gives");
}

// Takes the text's bytes as ids, some of them outside the vocabulary.
void check_any_ids(const Tokenizer& tokenizer, std::string_view text) {
  std::vector<int32_t> ids;
  int64_t id = 0;
  for (const unsigned char byte : text) {
    id = (id * 256 + byte) % (tokenizer.vocabulary_size() + 2);
    ids.push_back(static_cast<int32_t>(id - 1));
  }
  check_decoding(tokenizer, ids, text.size() % 2 == 0);
}

void check_round_trip(const std::vector<Tokenizer>& tokenizers, std::string_view text) {
  const Tokenizer& tokenizer = tokenizers.at(text.size() % tokenizers.size());
  check_any_ids(tokenizer, text);
  std::vector<int32_t> ids;
  const bool encoded = accepts([&] { ids = tokenizer.encode(text, false); });
  require(encoded == is_utf8(text), "all UTF-8 is encoded, and nothing else");
  require(!encoded || tokenizer.decode(ids, false) == text, "decoding undoes encoding");
}

void check_trained(std::string_view text) {
  static const std::vector<Tokenizer> byte_level = load_all("byte_level");
  static const std::vector<Tokenizer> sentence_piece = load_all("sentence_piece");
  const TimeLimit limit(1);
  check_round_trip(byte_level, text);
  // SentencePiece cannot tell these from its own marks.
  if (!text.starts_with(' ') && text.find("▁") == text.npos && text.find("<0x") == text.npos) {
    check_round_trip(sentence_piece, text);
  }
}

// Tables are as long as the largest id, which may be 16 million. That is allowed, but too slow to try often.
bool may_hold_a_huge_id(std::string_view file) {
  size_t digits = 0;
  for (const unsigned char letter : file) {
    if (std::isdigit(letter) == 0 && digits >= 5 && digits <= 8) return true;
    digits = std::isdigit(letter) == 0 ? 0 : digits + 1;
  }
  return false;
}

}  // namespace

void test_input(std::string_view input) {
  const std::vector<std::string_view> texts = sections(input, 1 + kFiles.size());
  if (!texts[1].starts_with('{')) return check_trained(input);
  if (may_hold_a_huge_id(texts[1])) return;

  const TimeLimit limit(2);
  const testing::TemporaryFolder folder;
  for (size_t index = 0; index < kFiles.size(); ++index) {
    if (!texts[index + 1].empty()) folder.write(kFiles[index], texts[index + 1]);
  }
  std::optional<Tokenizer> tokenizer;
  if (!accepts([&] { tokenizer.emplace(folder.path()); })) return;
  check_any_ids(*tokenizer, texts[0]);

  std::vector<int32_t> ids;
  if (!accepts([&] { ids = tokenizer->encode(texts[0], true); })) return;
  require(ids == tokenizer->encode(texts[0], true), "what the tokenizer remembers changes nothing");
  const size_t most = tokenizer->encode("", true).size() + texts[0].size() % 16;
  require(tokenizer->encode_within(texts[0], most).size() <= most, "a text is cut to its limit");
  accepts([&] {
    const Tokenizer::Pair pair = tokenizer->encode_pair(texts[0], texts[0], most);
    const int32_t second = pair.second_type_from.value_or(0);
    require(second >= 0 && second <= std::ssize(pair.ids), "the second text begins inside the pair");
    ids.insert(ids.end(), pair.ids.begin(), pair.ids.end());
  });
  for (const auto special : {tokenizer->bos_id(), tokenizer->eos_id()}) ids.push_back(special.value_or(0));
  for (const int32_t id : ids)
    require(id >= 0 && id < tokenizer->vocabulary_size(), "ids are in the vocabulary");
  check_decoding(*tokenizer, ids, false);
}

}  // namespace katydid::fuzz
