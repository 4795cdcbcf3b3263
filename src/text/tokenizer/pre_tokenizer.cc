#include "text/tokenizer/pre_tokenizer.h"

#include "text/tokenizer/bert_text.h"
#include "text/tokenizer/byte_level.h"
#include "text/tokenizer/pattern.h"
#include "text/unicode.h"

namespace katydid {
namespace {

using Sink = PreTokenizer::Sink;
using Step = PreTokenizer::Step;

// Each step calls the next, so their number bounds the stack.
constexpr size_t kMaxSteps = 256;

// What becomes of a delimiter.
enum class Behavior : uint8_t { kRemoved, kIsolated, kMergedWithPrevious, kMergedWithNext, kContiguous };

Behavior read_behavior(const Setting& setting) {
  const std::string& name = setting.text();
  if (name == "Removed") return Behavior::kRemoved;
  if (name == "Isolated") return Behavior::kIsolated;
  if (name == "MergedWithPrevious") return Behavior::kMergedWithPrevious;
  if (name == "MergedWithNext") return Behavior::kMergedWithNext;
  if (name == "Contiguous") return Behavior::kContiguous;
  setting.refuse_as_unsupported();
}

// Takes a piece as successive spans, each a delimiter or not, and emits the words that they join into.
class SpanJoiner {
 public:
  SpanJoiner(TextPiece piece, Behavior behavior, const Sink& sink)
      : piece_(piece), behavior_(behavior), sink_(sink) {}

  size_t end() const { return end_; }

  void add(size_t end, bool delimiter) {
    if (!joins_previous(delimiter)) flush();
    end_ = end;
    previous_delimiter_ = delimiter;
    if (delimiter && behavior_ == Behavior::kRemoved) begin_ = end;
  }

  void flush() {
    if (begin_ < end_) sink_(piece_.slice(begin_, end_));
    begin_ = end_;
  }

 private:
  bool joins_previous(bool delimiter) const {
    if (behavior_ == Behavior::kMergedWithPrevious) return delimiter && !previous_delimiter_;
    if (behavior_ == Behavior::kMergedWithNext) return !delimiter && previous_delimiter_;
    return behavior_ == Behavior::kContiguous && delimiter == previous_delimiter_;
  }

  TextPiece piece_;
  Behavior behavior_;
  const Sink& sink_;
  size_t begin_ = 0;
  size_t end_ = 0;
  bool previous_delimiter_ = false;
};

// With `invert`, the delimiters are what lies between the matches.
Step split_step(Pattern pattern, Behavior behavior, bool invert = false) {
  return [pattern = std::move(pattern), behavior, invert](TextPiece piece, const Sink& sink) {
    SpanJoiner joiner(piece, behavior, sink);
    pattern.for_each_match(piece.text, [&joiner, invert](size_t begin, size_t end) {
      if (joiner.end() < begin) joiner.add(begin, invert);
      joiner.add(end, !invert);
    });
    if (joiner.end() < piece.text.size()) joiner.add(piece.text.size(), invert);
    joiner.flush();
  };
}

void add_byte_level(const Setting& step, std::vector<Step>& steps) {
  if (step["add_prefix_space"].flag(true)) {
    steps.emplace_back([](TextPiece piece, const Sink& sink) {
      sink({(piece.text.starts_with(' ') ? "" : " ") + std::string(piece.text), piece.at_start});
    });
  }
  if (step["use_regex"].flag(true)) {
    constexpr std::string_view kWord =
        R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
    steps.push_back(split_step(Pattern::regex(kWord), Behavior::kIsolated));
  }
  steps.emplace_back([](TextPiece piece, const Sink& sink) {
    std::string spelling;
    append_byte_level(spelling, piece.text);
    sink({spelling, piece.at_start});
  });
}

void add_metaspace(const Setting& step, std::vector<Step>& steps) {
  const Metaspace metaspace(step);
  steps.emplace_back([metaspace, space = Pattern::literal(" ")](TextPiece piece, const Sink& sink) {
    std::string text = space.replace(piece.text, metaspace.marker);
    const bool prepend = metaspace.prepend == Metaspace::Prepend::kAlways ||
                         (metaspace.prepend == Metaspace::Prepend::kFirst && piece.at_start);
    if (prepend && !text.starts_with(metaspace.marker)) text.insert(0, metaspace.marker);
    sink({text, piece.at_start});
  });
  if (step["split"].flag(true)) {
    steps.push_back(split_step(Pattern::literal(metaspace.marker), Behavior::kMergedWithNext));
  }
}

void split_as_bert(TextPiece piece, const Sink& sink) {
  size_t begin = 0;
  for (size_t offset = 0; offset < piece.text.size();) {
    const auto [code, size] = unicode::character_at(piece.text, offset);
    const bool punctuation = is_bert_punctuation(code);
    if (punctuation || unicode::leading_space(piece.text.substr(offset, size)) > 0) {
      if (begin < offset) sink(piece.slice(begin, offset));
      if (punctuation) sink(piece.slice(offset, offset + size));
      begin = offset + size;
    }
    offset += size;
  }
  if (begin < piece.text.size()) sink(piece.slice(begin, piece.text.size()));
}

Step read_split(const Setting& step) {
  const std::string type = step["type"].text();
  if (type == "Split") {
    return split_step(Pattern(step["pattern"]), read_behavior(step["behavior"]), step["invert"].flag(false));
  }
  if (type == "BertPreTokenizer") return split_as_bert;
  if (type == "Digits") {
    return split_step(Pattern::regex(R"(\p{N})"),
                      step["individual_digits"].flag(false) ? Behavior::kIsolated : Behavior::kContiguous);
  }
  if (type == "Punctuation") {
    return split_step(Pattern::regex(R"([\p{P}$+<=>^`|~])"),
                      step["behavior"] ? read_behavior(step["behavior"]) : Behavior::kIsolated);
  }
  if (type == "Whitespace") {
    return split_step(Pattern::regex(R"([\w\u200C\u200D]+|[^\w\u200C\u200D\s]+)"), Behavior::kRemoved, true);
  }
  if (type == "WhitespaceSplit") return split_step(Pattern::regex(R"(\s+)"), Behavior::kRemoved);
  if (type == "CharDelimiterSplit") {
    return split_step(Pattern::literal(step["delimiter"].character()), Behavior::kRemoved);
  }
  step["type"].refuse_as_unsupported();
}

}  // namespace

Metaspace::Metaspace(const Setting& step) : marker(step["replacement"].character()) {
  const Setting scheme = step["prepend_scheme"];
  if (!step["add_prefix_space"].flag(true) || (scheme && scheme.text() == "never")) {
    prepend = Prepend::kNever;
  } else if (scheme && scheme.text() == "first") {
    prepend = Prepend::kFirst;
  } else if (scheme && scheme.text() != "always") {
    scheme.refuse_as_unsupported();
  }
}

PreTokenizer::PreTokenizer(const Setting& setting) {
  for (const Setting& step : setting.steps("pretokenizers")) {
    if (step["type"].text() == "ByteLevel") {
      add_byte_level(step, steps_);
    } else if (step["type"].text() == "Metaspace") {
      add_metaspace(step, steps_);
    } else {
      steps_.push_back(read_split(step));
    }
    if (steps_.size() > kMaxSteps) setting.refuse("has too many steps");
  }
}

void PreTokenizer::split(TextPiece piece, const Sink& sink) const {
  if (!piece.text.empty()) split_from(0, piece, sink);
}

void PreTokenizer::split_from(size_t step, TextPiece piece, const Sink& sink) const {
  if (step + 1 < steps_.size()) {
    const auto next = [&](TextPiece part) { split_from(step + 1, part, sink); };
    steps_[step](piece, std::cref(next));
  } else if (step < steps_.size()) {
    steps_[step](piece, sink);
  } else {
    sink(piece);
  }
}

}  // namespace katydid
