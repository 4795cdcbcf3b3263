#include "text/tokenizer/normalizer.h"

#include "text/tokenizer/bert_text.h"
#include "text/tokenizer/byte_level.h"
#include "text/tokenizer/pattern.h"
#include "text/unicode.h"

namespace katydid {
namespace {

using Text = Normalizer::Text;
using Step = std::function<void(Text&)>;

Step replace_step(Pattern pattern, std::string content) {
  return [pattern = std::move(pattern), content = std::move(content)](Text& input) {
    std::string result;
    size_t done = 0;
    pattern.for_each_match(input.text, [&](size_t begin, size_t end) {
      // A replacement counts as standing where the last character of its match stood.
      if (begin == 0 && end > 0 && (content.empty() || end > unicode::character_at(input.text, 0).size)) {
        input.at_start = false;
      }
      result.append(input.text, done, begin - done).append(content);
      done = end;
    });
    input.text = result.append(input.text, done);
  };
}

Step strip_step(bool left, bool right) {
  return [left, right](Text& input) {
    if (right) input.text.resize(input.text.size() - unicode::trailing_space(input.text));
    const size_t leading = left ? unicode::leading_space(input.text) : 0;
    input.text.erase(0, leading);
    if (leading > 0) input.at_start = false;
  };
}

Step form_step(unicode::Form form) {
  return [form](Text& input) { input.text = unicode::normalized(input.text, form); };
}

Step read_step(const Setting& step) {
  const std::string type = step["type"].text();
  if (type == "NFC") return form_step(unicode::Form::kNfc);
  if (type == "NFD") return form_step(unicode::Form::kNfd);
  if (type == "NFKC") return form_step(unicode::Form::kNfkc);
  if (type == "NFKD") return form_step(unicode::Form::kNfkd);
  if (type == "Lowercase") return [](Text& input) { input.text = unicode::lowercase(input.text); };
  if (type == "Replace") return replace_step(Pattern(step["pattern"]), step["content"].text());
  if (type == "StripAccents") return replace_step(Pattern::regex(R"(\p{M})"), "");
  if (type == "Strip") return strip_step(step["strip_left"].flag(true), step["strip_right"].flag(true));
  if (type == "BertNormalizer") {
    return [bert = BertNormalizer(step)](Text& input) { input.text = bert.apply(input.text); };
  }
  if (type == "Prepend") {
    return [prefix = step["prepend"].text()](Text& input) {
      if (!input.text.empty()) input.text.insert(0, prefix);
    };
  }
  if (type == "ByteLevel") {
    return [](Text& input) { append_byte_level(input.text, std::exchange(input.text, {})); };
  }
  step["type"].refuse_as_unsupported();
}

}  // namespace

Normalizer::Normalizer(const Setting& setting) {
  for (const Setting& step : setting.steps("normalizers")) steps_.push_back(read_step(step));
}

void Normalizer::apply(Text& text) const {
  for (const Step& step : steps_) step(text);
}

}  // namespace katydid
