// Input: two bytes that choose the formats and then a model's reply, and optionally an object with the
// request's tools.

#include <algorithm>
#include <random>

#include "base/json.h"
#include "tests/fuzz/harness.h"
#include "text/output/formats.h"
#include "text/output/output_parser.h"
#include "text/unicode.h"

namespace katydid::fuzz {
namespace {

using Syntax = std::shared_ptr<const OutputSyntax>;

// Null is one of the choices.
template <typename Format>
const Format* chosen(const std::vector<Format>& formats, size_t choice) {
  choice %= formats.size() + 1;
  return choice < formats.size() ? &formats[choice] : nullptr;
}

Syntax read_syntax(unsigned char calls, unsigned char reasoning, std::string_view request) {
  static const ArgumentTypes saved(read_json_file("tools.json"));
  OutputSyntax syntax{.reasoning = chosen(reasoning_formats(), reasoning / 2),
                      .starts_in_reasoning = reasoning % 2 == 1,
                      .calls = chosen(call_formats(), calls),
                      .functions = saved};
  Json parsed;
  if (!request.empty() && accepts([&] { parsed = parse_json(request, "tools"); }) &&
      parsed.contains("tools")) {
    syntax.functions = ArgumentTypes(parsed["tools"]);
  }
  return std::make_shared<OutputSyntax>(std::move(syntax));
}

ParsedOutput parse_in_pieces(const Syntax& syntax, std::string_view text, size_t longest) {
  std::minstd_rand random(text.size());
  OutputParser parser(syntax);
  ParsedOutput output;
  for (bool last = false; !last;) {
    const size_t length = std::min(1 + random() % longest, text.size());
    last = length == text.size() && (text.empty() || random() % 2 == 0);
    for (const OutputPiece& piece : parser.push(text.substr(0, length), last)) {
      using Kind = OutputPiece::Kind;
      require(!piece.text.empty(), "no piece is empty");
      require(unicode::find_invalid(piece.text) == std::string_view::npos, "a piece is whole characters");
      const bool framed = syntax->reasoning != nullptr && syntax->reasoning->frames.present();
      require(piece.kind != Kind::kReasoning || framed || (output.content.empty() && output.calls.empty()),
              "reasoning comes first");
      output.add(piece);
      require(piece.kind < Kind::kCall || piece.call + 1 == std::ssize(output.calls),
              "a piece belongs to the call that began last");
    }
    text.remove_prefix(length);
  }
  require(parser.call_count() == std::ssize(output.calls), "the calls are counted");
  return output;
}

// The detokenizer gives the parser nothing but UTF-8.
std::string without_invalid_bytes(std::string_view bytes) {
  std::string text;
  while (!bytes.empty()) {
    const auto [kind, size] = unicode::scan_prefix(bytes);
    if (kind == unicode::Prefix::Kind::kCharacter) text += bytes.substr(0, size);
    bytes.remove_prefix(size);
  }
  return text;
}

}  // namespace

void test_input(std::string_view input) {
  if (input.size() < 2) return;
  const TimeLimit limit(2);
  const std::vector<std::string_view> texts = sections(input.substr(2), 2);
  const Syntax syntax = read_syntax(input[0], input[1], texts[1]);
  const std::string reply = without_invalid_bytes(texts[0]);

  const ParsedOutput whole = parse_output(syntax, reply);
  for (const size_t longest : {1, 7, 100}) {
    require(parse_in_pieces(syntax, reply, longest) == whole, "every way of cutting gives one result");
  }
  for (const FunctionCall& call : whole.calls)
    require(call.arguments.starts_with('{'), "arguments are an object");
  if (syntax->reasoning == nullptr && whole.calls.empty()) {
    require(whole.content == reply, "what is not a call is content");
  }
}

}  // namespace katydid::fuzz
