#include "text/output/output_parser.h"

#include <algorithm>
#include <span>
#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "text/output/formats.h"
#include "text/output/markers.h"

namespace katydid {
namespace {

using Kind = OutputPiece::Kind;
using Layout = CallShape::Layout;

constexpr std::string_view kBrace[] = {"{"};
constexpr std::string_view kArgumentsKeys[] = {"\"~,~\"arguments\"~:~", "\"~,~\"parameters\"~:~"};

// Follows JSON text just closely enough to know where its objects end.
struct JsonNesting {
  int64_t depth = 0;
  bool in_string = false;
  bool escaped = false;

  void push(char byte) {
    if (in_string) {
      in_string = escaped || byte != '"';
      escaped = !escaped && byte == '\\';
    } else {
      in_string = byte == '"';
      if (byte == '{' || byte == '[') ++depth;
      if (byte == '}' || byte == ']') --depth;
    }
  }
};

// The length of the text without a last character that is unfinished.
size_t whole_characters(std::string_view text) {
  for (size_t back = 1; back <= std::min<size_t>(3, text.size()); ++back) {
    const auto byte = static_cast<unsigned char>(text[text.size() - back]);
    if (byte < 0x80) break;
    if (byte < 0xC0) continue;
    const size_t length = 2 + static_cast<size_t>(byte >= 0xE0) + static_cast<size_t>(byte >= 0xF0);
    return length > back ? text.size() - back : text.size();
  }
  return text.size();
}

Json parse_or_null(std::string_view text) {
  try {
    return parse_json(text, "a call");
  } catch (const Error&) {
    return nullptr;
  }
}

}  // namespace

// Each state's method reads from the start of the unread text. It returns without effect if the reader is
// left waiting, and so no decision depends on where the text was cut.
class OutputParser::Machine {
 public:
  explicit Machine(std::shared_ptr<const OutputSyntax> syntax)
      : syntax_(syntax ? std::move(syntax) : std::make_shared<OutputSyntax>()),
        in_reasoning_(syntax_->reasoning != nullptr && syntax_->starts_in_reasoning) {
    const auto add = [&](const Markers& some) { openers_.insert(openers_.end(), some.begin(), some.end()); };
    for (const CallShape& shape : shapes()) add(shape.open);
    if (syntax_->reasoning == nullptr) return;
    add(syntax_->reasoning->frames.reasoning);
    add(syntax_->reasoning->frames.dropped);
  }

  std::vector<OutputPiece> push(std::string_view text, bool last) {
    unread_ += text;
    rest_ = std::string_view(unread_).substr(0, last ? unread_.size() : whole_characters(unread_));
    last_ = last;
    size_t consumed = 0;
    while (!rest_.empty()) {
      MarkerReader reader(rest_, last);
      (this->*state_)(reader);
      if (reader.waiting()) break;
      rest_.remove_prefix(reader.position());
      consumed += reader.position();
    }
    unread_.erase(0, consumed);
    if (last) finish();
    return std::exchange(pieces_, {});
  }

  int32_t call_count() const { return call_count_; }
  bool in_reasoning() const { return in_reasoning_; }

 private:
  using State = void (Machine::*)(MarkerReader&);

  std::span<const CallShape> shapes() const {
    if (syntax_->calls == nullptr) return {};
    return syntax_->calls->shapes;
  }

  void read_start(MarkerReader& reader) {
    if (syntax_->reasoning != nullptr) {
      MarkerReader ahead = reader;
      const bool opens = ahead.take("~") && ahead.take(syntax_->reasoning->open);
      if (opens || ahead.waiting()) reader = ahead;
      if (reader.waiting()) return;
      in_reasoning_ = in_reasoning_ || opens;
    }
    state_ = in_reasoning_ ? &Machine::read_reasoning : &Machine::read_boundary;
    trim_start_ = in_reasoning_;
  }

  void read_reasoning(MarkerReader& reader) {
    if (reader.take(syntax_->reasoning->close)) {
      in_reasoning_ = false;
      trim_start_ = true;
      spaces_.clear();
      state_ = &Machine::read_boundary;
    } else {
      add_prose(Kind::kReasoning, reader.take_until({&syntax_->reasoning->close, 1}));
    }
  }

  // Before the content and after each call, where more can stand than in the middle of a text.
  void read_boundary(MarkerReader& reader) {
    if (syntax_->calls == nullptr) {
      state_ = &Machine::read_content;
      return;
    }
    if (const std::string_view gap = take_whitespace(reader); !gap.empty()) {
      if (call_count_ == 0) add_prose(Kind::kContent, gap);
      return;
    }
    if (call_count_ > 0) {
      if (reader.take_any(shape_->close) || reader.waiting() || take_cut_marker(reader, shape_->close))
        return;
      if (try_call(reader, *shape_, shape_->reopen)) return;
    }
    for (const CallShape& shape : shapes()) {
      if (try_call(reader, shape, shape.first_open) || (shape.bare && try_call(reader, shape, {""}))) return;
    }
    state_ = &Machine::read_content;
  }

  void read_content(MarkerReader& reader) {
    const std::string_view text = reader.take_until(openers_);
    if (!text.empty() || reader.waiting()) return add_prose(Kind::kContent, text);
    for (const CallShape& shape : shapes()) {
      if (try_call(reader, shape, shape.open)) return;
    }
    if (syntax_->reasoning != nullptr && try_frame(reader, syntax_->reasoning->frames)) return;
    add_prose(Kind::kContent, take_bytes(reader, 1));
  }

  // False if it is certain that none comes next.
  bool try_frame(MarkerReader& reader, const MessageFrames& frames) {
    if (reader.take_any(frames.reasoning)) {
      in_reasoning_ = trim_start_ = true;
      spaces_ = has_reasoning_ ? "\n" : "";
      state_ = &Machine::read_reasoning;
    } else if (reader.take_any(frames.dropped)) {
      state_ = &Machine::read_boundary;
    }
    return reader.position() > 0 || reader.waiting();
  }

  // False if it is certain that no call of this shape comes next.
  bool try_call(MarkerReader& reader, const CallShape& shape, const Markers& openers) {
    MarkerReader ahead = reader;
    if (!ahead.take_any(openers) && !ahead.waiting()) return false;
    const bool marked = ahead.position() > 0;
    const bool is_object = shape.layout == Layout::kObject;
    if (is_object && !(ahead.take("~") && ahead.sees(kBrace)) && !ahead.waiting()) return false;
    const MarkerReader at_object = ahead;
    const std::string_view name = is_object ? take_object_head(ahead) : take_head(ahead, shape);
    if (ahead.waiting()) {
      reader = ahead;
      return true;
    }
    if (name.empty() ? !is_object : !marked && !syntax_->functions.has(name)) return false;

    shape_ = &shape;
    nesting_ = {};
    if (name.empty()) {
      reader = at_object;
      held_ = rest_.substr(0, reader.position());
      object_start_ = held_.size();
      state_ = &Machine::read_whole_object;
    } else {
      reader = ahead;
      begin_call(name);
      state_ =
          shape.layout == Layout::kTagged ? &Machine::read_between_arguments : &Machine::read_json_arguments;
    }
    return true;
  }

  // These two read up to a call's arguments, and return its name or nothing.
  static std::string_view take_object_head(MarkerReader& reader) {
    if (!reader.take("{~\"name\"~:~\"")) return {};
    const std::string_view name = reader.take_name();
    return reader.take_any(kArgumentsKeys) && reader.sees(kBrace) ? name : "";
  }

  static std::string_view take_head(MarkerReader& reader, const CallShape& shape) {
    const std::string_view name = reader.take_name();
    if (!shape.id_open.empty() && reader.take(shape.id_open)) reader.take_name();
    if (name.empty() || !reader.take_any(shape.name_close) || !reader.take("~")) return {};
    if (shape.layout == Layout::kJson) return reader.sees(kBrace) ? name : "";
    return reader.sees(shape.key_open) || reader.sees(shape.close) ? name : "";
  }

  void read_json_arguments(MarkerReader& reader) {
    const auto [text, ended] = take_json(reader);
    emit(Kind::kArguments, text);
    if (!ended) return;
    nesting_ = {.depth = 1};
    state_ = shape_->layout == Layout::kObject ? &Machine::read_object_tail : &Machine::read_boundary;
  }

  void read_object_tail(MarkerReader& reader) {
    if (take_json(reader).second) state_ = &Machine::read_boundary;
  }

  // An object that does not begin with the name and then the arguments cannot be passed on as it comes.
  void read_whole_object(MarkerReader& reader) {
    const auto [text, ended] = take_json(reader);
    held_ += text;
    if (!ended) return;
    Json object = parse_or_null(std::string_view(held_).substr(object_start_));
    const bool has_arguments = object.contains("arguments") || object.contains("parameters");
    const Json name = object["name"];
    Json arguments = object[object.contains("arguments") ? "arguments" : "parameters"];
    if (arguments.is_null()) arguments = Json::object();
    if (arguments.is_string()) arguments = parse_or_null(arguments.get<std::string>());
    const std::string function = name.is_string() ? name.get<std::string>() : "";
    const bool marked = object_start_ > 0;
    if (!function.empty() && arguments.is_object() &&
        (marked || (has_arguments && syntax_->functions.has(function)))) {
      begin_call(function);
      emit(Kind::kArguments, json_text(arguments));
      state_ = &Machine::read_boundary;
    } else {
      add_prose(Kind::kContent, held_);
      state_ = &Machine::read_content;
    }
  }

  void read_between_arguments(MarkerReader& reader) {
    if (reader.take_any(shape_->close)) {
      close_arguments();
    } else if (reader.take_any(shape_->key_open)) {
      held_.clear();
      state_ = &Machine::read_key;
    } else if (!reader.waiting()) {
      take_bytes(reader, 1);
    }
  }

  void read_key(MarkerReader& reader) {
    if (reader.take_any(shape_->string_key_close)) {
      value_types_ = kStringType;
    } else if (reader.take_any(shape_->json_key_close)) {
      value_types_ = 0;
    } else if (reader.take_any(shape_->key_close)) {
      value_types_ = syntax_->functions.of(function_, trim_whitespace(held_));
    } else {
      if (!reader.waiting()) held_ += take_bytes(reader, 1);
      return;
    }
    emit(Kind::kArguments, (has_argument_ ? "," : "{") + json_text(trim_whitespace(held_)) +
                               (value_types_ == kStringType ? ":\"" : ":"));
    has_argument_ = true;
    held_.clear();
    state_ = &Machine::read_value;
  }

  // A string, which may be a whole file, is passed on as it comes. Other types show only at their end.
  void read_value(MarkerReader& reader) {
    if (reader.take_any(shape_->value_close)) {
      emit(Kind::kArguments, value_types_ == kStringType ? "\"" : typed_value(held_, value_types_));
      state_ = &Machine::read_between_arguments;
    } else if (const std::string_view text = reader.take_until(shape_->value_close);
               value_types_ == kStringType) {
      const std::string quoted = json_text(text);
      emit(Kind::kArguments, std::string_view(quoted).substr(1, quoted.size() - 2));
    } else {
      held_ += text;
    }
  }

  void finish() {
    if (state_ == &Machine::read_whole_object) add_prose(Kind::kContent, held_);
    if (state_ == &Machine::read_between_arguments) close_arguments();
    if (state_ == &Machine::read_key && !has_argument_) emit(Kind::kArguments, "{");
    if (!in_reasoning_ && call_count_ == 0) emit(Kind::kContent, spaces_);
    spaces_.clear();
    state_ = &Machine::read_content;
  }

  void begin_call(std::string_view name) {
    function_ = name;
    has_argument_ = false;
    ++call_count_;
    emit(Kind::kCall, name);
    if (!has_content_) spaces_.clear();
  }

  void close_arguments() {
    emit(Kind::kArguments, has_argument_ ? "}" : "{}");
    state_ = &Machine::read_boundary;
  }

  // Reads on in an object, and says whether it has ended: by itself, or at a marker if a brace is missing.
  std::pair<std::string_view, bool> take_json(MarkerReader& reader) {
    size_t length = 0;
    bool ended = false;
    while (length < rest_.size() && !ended) {
      const char byte = rest_[length];
      if (!nesting_.in_string && byte != ']') {
        MarkerReader ahead(rest_.substr(length), last_);
        ended = ahead.sees(shape_->close);
        if (ahead.waiting() && length == 0) reader = ahead;
        if (ended || ahead.waiting()) break;
      }
      nesting_.push(byte);
      ++length;
      ended = nesting_.depth == 0;
    }
    return {take_bytes(reader, length), ended};
  }

  // A closing marker that the end of the reply cut short is no content.
  bool take_cut_marker(MarkerReader& reader, const Markers& markers) const {
    MarkerReader unfinished(rest_, false);
    unfinished.take_any(markers);
    return last_ && unfinished.waiting() && !take_bytes(reader, rest_.size()).empty();
  }

  std::string_view take_whitespace(MarkerReader& reader) const {
    return take_bytes(reader, std::min(rest_.find_first_not_of(kOutputWhitespace), rest_.size()));
  }

  std::string_view take_bytes(MarkerReader& reader, size_t count) const {
    reader.skip(count);
    return rest_.substr(0, count);
  }

  // The whitespace that sets markers apart is no part of the text, so it waits for a word to follow it.
  void add_prose(Kind kind, std::string_view text) {
    if (trim_start_) text.remove_prefix(std::min(text.find_first_not_of(kOutputWhitespace), text.size()));
    const bool marker_may_follow = kind == Kind::kReasoning || syntax_->calls != nullptr;
    const size_t length = marker_may_follow ? text.find_last_not_of(kOutputWhitespace) + 1 : text.size();
    if (length > 0) {
      emit(kind, std::exchange(spaces_, {}).append(text.substr(0, length)));
      trim_start_ = false;
      (kind == Kind::kContent ? has_content_ : has_reasoning_) = true;
    }
    spaces_ += text.substr(length);
  }

  void emit(Kind kind, std::string_view text) {
    if (text.empty()) return;
    if (kind == Kind::kCall || pieces_.empty() || pieces_.back().kind != kind) {
      const bool of_call = kind == Kind::kCall || kind == Kind::kArguments;
      pieces_.push_back({.kind = kind, .call = of_call ? call_count_ - 1 : 0});
    }
    pieces_.back().text += text;
  }

  const std::shared_ptr<const OutputSyntax> syntax_;
  Markers openers_;
  State state_ = &Machine::read_start;
  std::string unread_;
  std::string_view rest_;  // of `unread_`, during a push
  bool last_ = false;
  std::vector<OutputPiece> pieces_;

  bool in_reasoning_;
  bool trim_start_ = false;
  bool has_reasoning_ = false;
  bool has_content_ = false;
  std::string spaces_;

  int32_t call_count_ = 0;
  const CallShape* shape_ = nullptr;
  std::string function_;
  JsonNesting nesting_;
  std::string held_;  // a key, a value, or an object with the marker before it
  size_t object_start_ = 0;
  bool has_argument_ = false;
  JsonTypes value_types_ = 0;
};

OutputParser::OutputParser(std::shared_ptr<const OutputSyntax> syntax)
    : machine_(std::make_unique<Machine>(std::move(syntax))) {}

OutputParser::~OutputParser() = default;
OutputParser::OutputParser(OutputParser&&) noexcept = default;
OutputParser& OutputParser::operator=(OutputParser&&) noexcept = default;

std::vector<OutputPiece> OutputParser::push(std::string_view text, bool last) {
  return machine_->push(text, last);
}

int32_t OutputParser::call_count() const { return machine_->call_count(); }

bool OutputParser::in_reasoning() const { return machine_->in_reasoning(); }

void ParsedOutput::add(const OutputPiece& piece) {
  if (piece.kind == Kind::kReasoning) reasoning += piece.text;
  if (piece.kind == Kind::kContent) content += piece.text;
  if (piece.kind == Kind::kCall) calls.push_back({.name = piece.text});
  if (piece.kind == Kind::kArguments) calls.at(piece.call).arguments += piece.text;
}

ParsedOutput parse_output(std::shared_ptr<const OutputSyntax> syntax, std::string_view text) {
  ParsedOutput output;
  for (const OutputPiece& piece : OutputParser(std::move(syntax)).push(text, true)) output.add(piece);
  return output;
}

}  // namespace katydid
