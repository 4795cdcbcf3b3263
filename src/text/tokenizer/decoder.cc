#include "text/tokenizer/decoder.h"

#include <charconv>
#include <functional>
#include <utility>

#include "base/format.h"
#include "text/tokenizer/byte_level.h"
#include "text/tokenizer/pattern.h"
#include "text/tokenizer/pre_tokenizer.h"
#include "text/tokenizer/setting.h"
#include "text/unicode.h"

namespace katydid {
namespace {

using Step = std::function<void(std::string& token, bool opens_text)>;

// Turns "<0x0A>" into that byte.
void resolve_byte_token(std::string& token, bool /*opens_text*/) {
  if (token.size() != 6 || !token.starts_with("<0x") || !token.ends_with('>')) return;
  unsigned byte = 0;
  if (std::from_chars(&token[3], &token[5], byte, 16).ptr == &token[5])
    token.assign(1, static_cast<char>(byte));
}

Step strip_step(const Setting& step) {
  return [character = step["content"].character(), start = step["start"].count(),
          stop = step["stop"].count()](std::string& token, bool) {
    for (int count = 0; count < start && token.starts_with(character); ++count)
      token.erase(0, character.size());
    for (int count = 0; count < stop && token.ends_with(character); ++count) {
      token.resize(token.size() - character.size());
    }
  };
}

Step metaspace_step(const Metaspace& metaspace) {
  return [marker = Pattern::literal(metaspace.marker),
          prepends = metaspace.prepend != Metaspace::Prepend::kNever](std::string& token, bool opens_text) {
    token = marker.replace(token, opens_text && prepends ? "" : " ");
  };
}

Step word_piece_step(const Setting& step) {
  return [prefix = step["prefix"].text(), cleans = step["cleanup"].flag(true)](std::string& token,
                                                                               bool opens_text) {
    if (!opens_text) token = token.starts_with(prefix) ? token.substr(prefix.size()) : " " + token;
    if (!cleans) return;
    constexpr std::pair<std::string_view, std::string_view> kCleanings[] = {
        {" .", "."},   {" ?", "?"},           {" !", "!"},   {" ,", ","},     {" ' ", "'"},   {" n't", "n't"},
        {" 'm", "'m"}, {" do not", " don't"}, {" 's", "'s"}, {" 've", "'ve"}, {" 're", "'re"}};
    for (const auto& [dirty, clean] : kCleanings) {
      if (token.find(dirty) != std::string::npos)
        token = Pattern::literal(std::string(dirty)).replace(token, clean);
    }
  };
}

// A decoder's steps, sorted into those that act on each token and the strip of the whole text.
struct Plan {
  explicit Plan(const Setting& setting) {
    if (!setting) {
      steps.emplace_back([](std::string& token, bool opens_text) { token.insert(0, opens_text ? "" : " "); });
      opening_differs = true;
    }
    for (const Setting& step : setting.steps("decoders")) add(step);
  }

  void add(const Setting& step) {
    const std::string type = step["type"].text();
    if (type == "Fuse") {
      fused = true;
    } else if (type == "Strip" && fused && strip_count == 0) {
      if (step["stop"].count() != 0) step["stop"].refuse_as_unsupported();
      strip_character = step["content"].character();
      strip_count = step["start"].count();
    } else if (fused || (byte_fallback && type != "Metaspace")) {
      step.refuse(formatted("is {}, which is not supported after a step that joins tokens", type));
    } else if (type == "ByteLevel") {
      steps.emplace_back([](std::string& token, bool) { token = from_byte_level(token); });
      fused = true;
    } else if (type == "ByteFallback") {
      steps.emplace_back(resolve_byte_token);
      byte_fallback = true;
    } else if (type == "Replace") {
      steps.emplace_back([pattern = Pattern(step["pattern"]), content = step["content"].text()](
                             std::string& token, bool) { token = pattern.replace(token, content); });
    } else if (type == "Metaspace") {
      steps.push_back(metaspace_step(Metaspace(step)));
      opening_differs = true;
    } else if (type == "WordPiece") {
      steps.push_back(word_piece_step(step));
      opening_differs = true;
    } else if (type == "Strip") {
      steps.push_back(strip_step(step));
    } else {
      step["type"].refuse_as_unsupported();
    }
  }

  StringList apply(std::span<const std::string_view> spellings, bool opens_text) const {
    StringList result;
    std::string token;
    for (const std::string_view spelling : spellings) {
      token = spelling;
      for (const Step& step : steps) step(token, opens_text);
      result.push_back(token);
    }
    return result;
  }

  std::vector<Step> steps;
  bool opening_differs = false;
  bool byte_fallback = false;
  bool fused = false;
  std::string strip_character;
  size_t strip_count = 0;
};

}  // namespace

TokenDecoder::TokenDecoder(const Setting& setting, std::span<const std::string_view> spellings,
                           std::vector<bool> special)
    : special_(std::move(special)) {
  const Plan plan(setting);
  for (const std::string_view spelling : spellings) used_.push_back(!spelling.empty());
  bytes_ = plan.apply(spellings, false);
  if (plan.opening_differs) opening_bytes_ = plan.apply(spellings, true);
  byte_fallback_ = plan.byte_fallback;
  strip_character_ = plan.strip_character;
  strip_count_ = plan.strip_count;
}

void TokenDecoder::push(int32_t id, bool skip_special_tokens, State& state, std::string& text) const {
  if (!is_used(id) || (skip_special_tokens && special_[id])) return;
  const bool opens_text = !std::exchange(state.started, true);
  state.unfinished += opens_text && opening_bytes_.size() > 0 ? opening_bytes_[id] : bytes_[id];
  std::string_view rest = state.unfinished;
  while (!rest.empty()) {
    const auto [kind, size] = unicode::scan_prefix(rest);
    if (kind == unicode::Prefix::Kind::kUnfinished) break;
    if (kind == unicode::Prefix::Kind::kCharacter) {
      emit(rest.substr(0, size), state, text);
    } else {
      emit_invalid(size, state, text);
    }
    rest.remove_prefix(size);
  }
  state.unfinished.erase(0, state.unfinished.size() - rest.size());
}

void TokenDecoder::finish(State& state, std::string& text) const {
  if (!state.unfinished.empty()) emit_invalid(state.unfinished.size(), state, text);
  state.unfinished.clear();
}

void TokenDecoder::emit(std::string_view character, State& state, std::string& text) const {
  if (state.stripped < strip_count_ && character == strip_character_) {
    ++state.stripped;
    return;
  }
  state.stripped = strip_count_;
  text += character;
}

// Byte fallback marks every bad byte, and byte-level decoding each broken character.
void TokenDecoder::emit_invalid(size_t byte_count, State& state, std::string& text) const {
  for (size_t count = byte_fallback_ ? byte_count : 1; count > 0; --count) {
    emit(unicode::kReplacementCharacter, state, text);
  }
}

}  // namespace katydid
