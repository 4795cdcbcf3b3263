#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace katydid {

// Something new in a model's reply. Reasoning comes first, unless the reply is a run of messages; content and
// calls may then alternate.
struct OutputPiece {
  enum class Kind : uint8_t {
    kReasoning,
    kContent,
    kCall,       // a call begins, and `text` is the function's whole name
    kArguments,  // more of the JSON text of the call that began last
  };

  Kind kind = Kind::kContent;
  std::string text;  // never empty, and never part of a character
  int32_t call = 0;  // for kCall and kArguments: counts the reply's calls from 0

  bool operator==(const OutputPiece&) const = default;
};

struct FunctionCall {
  std::string name;
  // The text of a JSON object, "{}" at the least. It may be unfinished if the reply was cut short, and
  // malformed if the model wrote it so.
  std::string arguments;

  bool operator==(const FunctionCall&) const = default;
};

// A reply's pieces, put together.
struct ParsedOutput {
  std::string reasoning;
  std::string content;
  std::vector<FunctionCall> calls;

  void add(const OutputPiece& piece);
  bool operator==(const ParsedOutput&) const = default;
};

// What to look for in the replies to one request; see text/output/formats.h.
struct OutputSyntax;

// Splits one choice's text into reasoning, content and function calls as it arrives. The pieces add up to the
// same result however the text is cut. No text makes it throw: what is not a call is content.
class OutputParser {
 public:
  // With no syntax, everything is content.
  explicit OutputParser(std::shared_ptr<const OutputSyntax> syntax = nullptr);
  ~OutputParser();
  OutputParser(OutputParser&&) noexcept;
  OutputParser& operator=(OutputParser&&) noexcept;

  // Text that may turn out to be a marker is held back, until `last` says that no more will come.
  std::vector<OutputPiece> push(std::string_view text, bool last = false);

  // How many calls have begun. A reply that has any, and stopped of itself, ends "tool_calls".
  int32_t call_count() const;
  // Whether the text so far ends inside the reasoning.
  bool in_reasoning() const;

 private:
  class Machine;
  std::unique_ptr<Machine> machine_;
};

ParsedOutput parse_output(std::shared_ptr<const OutputSyntax> syntax, std::string_view text);

}  // namespace katydid
