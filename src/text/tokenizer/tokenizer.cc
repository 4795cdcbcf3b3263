#include "text/tokenizer/tokenizer.h"

#include <algorithm>
#include <variant>

#include "base/error.h"
#include "text/tokenizer/added_tokens.h"
#include "text/tokenizer/bpe.h"
#include "text/tokenizer/decoder.h"
#include "text/tokenizer/normalizer.h"
#include "text/tokenizer/post_processor.h"
#include "text/tokenizer/pre_tokenizer.h"
#include "text/tokenizer/token_config.h"
#include "text/tokenizer/tokenizer_file.h"
#include "text/tokenizer/word_piece.h"
#include "text/unicode.h"

namespace katydid {
namespace {

std::variant<Bpe, WordPiece> read_model(const TokenizerFile& file) {
  const Setting model = file.root["model"];
  if (!model) model.refuse("is missing");
  // Older files leave the type to be told from the fields.
  if (model["type"] ? model["type"].text() == "WordPiece" : model.has("max_input_chars_per_word")) {
    return WordPiece(model, file.vocabulary);
  }
  if (model["type"]) {
    if (model["type"].text() != "BPE") model["type"].refuse_as_unsupported();
  } else if (!model.has("merges")) {
    const char* type = model["vocab"].is_list() ? "Unigram" : "WordLevel";
    model.refuse(formatted("is {}, which is not supported", type));
  }
  return Bpe(model, file.vocabulary, file.merges);
}

std::vector<AddedToken> with_spellings(std::vector<AddedToken> tokens, const Normalizer& normalizer) {
  for (AddedToken& token : tokens) {
    if (!token.normalized) continue;
    Normalizer::Text text = {token.content, false};
    normalizer.apply(text);
    token.spelling = std::move(text.text);
  }
  return tokens;
}

TokenDecoder read_decoder(const TokenizerFile& file, const std::vector<AddedToken>& added_tokens) {
  std::vector<std::string_view> spellings = file.vocabulary.spellings();
  for (const AddedToken& token : added_tokens) {
    spellings.resize(std::max<size_t>(spellings.size(), token.id + 1));
    spellings[token.id] = token.spelling;
  }
  std::vector<bool> special(spellings.size());
  for (const AddedToken& token : added_tokens) special[token.id] = token.special;
  return {file.root["decoder"], spellings, std::move(special)};
}

}  // namespace

struct Tokenizer::Pipeline {
  explicit Pipeline(const std::filesystem::path& folder)
      : file(read_tokenizer_file(folder)),
        model(read_model(file)),
        normalizer(file.root["normalizer"]),
        pre_tokenizer(file.root["pre_tokenizer"]),
        config(folder, file),
        added_tokens(with_spellings(config.added_tokens(), normalizer)),
        decoder(read_decoder(file, added_tokens)),
        post_processor(file.root["post_processor"], decoder.size()) {
    file.merges = {};
    for (const AddedToken& token : added_tokens) {
      (token.normalized ? normalized_tokens : raw_tokens)
          .add(token, token.special && config.splits_special_tokens());
    }
  }

  void encode(std::string_view text, std::vector<int32_t>& ids) const {
    const PreTokenizer::Sink encode_word = [&](TextPiece word) {
      std::visit([&](const auto& cutter) { cutter.encode(word.text, ids); }, model);
    };
    const PreTokenizer::Sink encode_words = [&](TextPiece piece) { pre_tokenizer.split(piece, encode_word); };
    raw_tokens.split({text, true}, ids, [&](TextPiece piece) {
      Normalizer::Text normalized = {std::string(piece.text), piece.at_start};
      normalizer.apply(normalized);
      normalized_tokens.split({normalized.text, normalized.at_start}, ids, encode_words);
    });
  }

  TokenizerFile file;
  std::variant<Bpe, WordPiece> model;
  Normalizer normalizer;
  PreTokenizer pre_tokenizer;
  TokenConfig config;
  std::vector<AddedToken> added_tokens;
  TokenDecoder decoder;
  PostProcessor post_processor;
  AddedTokenFinder raw_tokens;
  AddedTokenFinder normalized_tokens;
};

Tokenizer::Tokenizer(const std::filesystem::path& folder) : pipeline_(std::make_shared<Pipeline>(folder)) {}

std::vector<int32_t> Tokenizer::encode(std::string_view text, bool add_special_tokens) const {
  if (const size_t offset = unicode::find_invalid(text); offset != std::string_view::npos) {
    fail("the text is not valid UTF-8: byte 0x{:02X} at offset {}", text[offset] & 0xFF, offset);
  }
  const PostProcessor& frame = pipeline_->post_processor;
  std::vector<int32_t> ids;
  if (add_special_tokens) ids = frame.before;
  pipeline_->encode(text, ids);
  if (add_special_tokens) ids.insert(ids.end(), frame.after.begin(), frame.after.end());
  return ids;
}

std::vector<int32_t> Tokenizer::encode_within(std::string_view text, size_t limit) const {
  const PostProcessor& frame = pipeline_->post_processor;
  std::vector<int32_t> ids = encode(text, true);
  if (ids.size() <= limit || limit < frame.before.size() + frame.after.size()) return ids;
  ids.resize(limit - frame.after.size());
  ids.insert(ids.end(), frame.after.begin(), frame.after.end());
  return ids;
}

Tokenizer::Pair Tokenizer::encode_pair(std::string_view first, std::string_view second, size_t limit) const {
  const std::optional<PostProcessor::PairFrame>& frame = pipeline_->post_processor.pair;
  if (!frame) fail("the tokenizer's post_processor.pair is missing, or of a form that is not supported");
  std::vector<int32_t> left = encode(first, false);
  std::vector<int32_t> right = encode(second, false);
  const size_t room =
      limit - std::min(limit, frame->before.size() + frame->between.size() + frame->after.size());
  if (left.size() + right.size() > room) {
    const bool left_is_longer = left.size() > right.size();
    std::vector<int32_t>& shorter = left_is_longer ? right : left;
    shorter.resize(std::min(shorter.size(), room / 2));
    (left_is_longer ? left : right).resize(room - shorter.size());
  }

  Pair pair{frame->before};
  const auto add = [&](const std::vector<int32_t>& ids) {
    pair.ids.insert(pair.ids.end(), ids.begin(), ids.end());
  };
  add(left);
  add(frame->between);
  if (frame->second_type_lead)
    pair.second_type_from = static_cast<int32_t>(pair.ids.size()) - *frame->second_type_lead;
  add(right);
  add(frame->after);
  return pair;
}

std::string Tokenizer::decode(std::span<const int32_t> ids, bool skip_special_tokens) const {
  std::string text;
  TokenDecoder::State state;
  for (const int32_t id : ids) decoder().push(id, skip_special_tokens, state, text);
  decoder().finish(state, text);
  return text;
}

std::string_view Tokenizer::token_bytes(int32_t id) const { return decoder().bytes(id); }

std::optional<int32_t> Tokenizer::find_token(std::string_view spelling) const {
  return pipeline_->config.find(spelling);
}

bool Tokenizer::is_special(int32_t id) const { return decoder().is_special(id); }

int32_t Tokenizer::vocabulary_size() const { return decoder().size(); }

std::optional<int32_t> Tokenizer::bos_id() const { return pipeline_->config.bos_id(); }

std::optional<int32_t> Tokenizer::eos_id() const { return pipeline_->config.eos_id(); }

const TokenDecoder& Tokenizer::decoder() const { return pipeline_->decoder; }

}  // namespace katydid
