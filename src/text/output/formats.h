#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/json_fwd.h"
#include "text/output/argument_types.h"

namespace katydid {

// Alternatives, of which the first that fits is taken. In a marker, ~ stands for any whitespace or none,
// and * for any short text; see MarkerReader::take.
using Markers = std::vector<std::string_view>;

// One way to write a call.
struct CallShape {
  enum class Layout : uint8_t {
    kObject,  // open {"name": ..., "arguments": {...}}
    kJson,    // open NAME name_close {...}
    kTagged,  // open NAME name_close, then for each argument: key_open KEY key_close VALUE value_close
  };

  Layout layout = Layout::kObject;
  Markers open;
  // These open a call only straight after another.
  Markers reopen;
  // These open one only where a reply or one of its messages starts.
  Markers first_open;
  // Whether a call may be the reply's first words, or follow another, with no marker at all. It must then
  // name one of the request's functions, to tell it from an answer in JSON.
  bool bare = false;
  // Between this and name_close stands an id, which is dropped.
  std::string_view id_open;
  Markers name_close = {""};

  Markers key_open;
  Markers key_close;         // the schema gives the value's type
  Markers string_key_close;  // the value is a string
  Markers json_key_close;    // the value is JSON
  Markers value_close;

  // Any of these may follow a call, and the first to come ends it.
  Markers close;
};

// One way to write calls exactly as a template does, for a grammar to insist on. Here ~ is an optional line
// break.
//
//   open, then for each call and with `separator` between: call_open NAME name_close ARGUMENTS call_close;
//   close
struct CallSpelling {
  Markers open;
  std::string_view call_open;
  Markers name_close;
  // The arguments are a JSON object, unless each is: key_open KEY key_close VALUE value_close.
  std::string_view key_open;
  std::string_view key_close;
  std::string_view string_key_close;  // where that differs
  std::string_view value_close;
  bool python_booleans = false;  // whether VALUE may also be True or False
  std::string_view call_close;
  std::string_view separator;
  Markers close;
};

struct CallFormat {
  std::vector<std::string_view> names;  // for --tool-call-parser; the first is the one reported
  std::vector<CallShape> shapes;
  std::vector<CallSpelling> spellings;
  // Whether the model's template takes only ids of nine letters and digits.
  bool short_ids = false;
  bool one_call = false;  // a call ends the model's turn

  Markers markers() const;
};

// For a reply that is a run of messages, whose headers say what each is. Any other reply has none of these.
struct MessageFrames {
  Markers reasoning;  // headers that begin reasoning, wherever they come
  Markers dropped;    // all else that is not a message's text, unless it opens a call

  // Exactly as the model writes them, for a grammar to insist on.
  std::string_view next;  // from the end of a message to the header of the next
  Markers answer;
  std::string_view remark;  // the header of text that comes before a call

  bool present() const { return !answer.empty(); }
};

struct ReasoningFormat {
  std::vector<std::string_view> names;  // for --reasoning-parser
  std::string_view open;
  std::string_view close;
  // Whether a reply begins as reasoning even if nobody writes `open`.
  bool implied = false;
  MessageFrames frames;

  Markers markers() const;
  // Whether the reply to `prompt` begins inside the reasoning.
  bool is_open_after(std::string_view prompt) const;
};

struct OutputSyntax {
  const ReasoningFormat* reasoning = nullptr;
  bool starts_in_reasoning = false;
  const CallFormat* calls = nullptr;
  ArgumentTypes functions;
};

const std::vector<CallFormat>& call_formats();
const std::vector<ReasoningFormat>& reasoning_formats();

// Null for an unknown name.
const CallFormat* find_call_format(std::string_view name);
const ReasoningFormat* find_reasoning_format(std::string_view name);

// Renders messages, tools (or null) and template variables with a model's chat template, and gives nothing if
// the template refuses them. The prompt for the assistant's turn is added unless the assistant spoke last.
using TemplateTrial =
    std::function<std::optional<std::string>(const Json& messages, const Json& tools, const Json& variables)>;

// These go by what a template writes, not by how its source is worded. Null if no format fits.
const CallFormat* recognize_call_format(const TemplateTrial& trial);
const ReasoningFormat* recognize_reasoning_format(const TemplateTrial& trial);

}  // namespace katydid
