#include "text/grammar/translation.h"

#include <xgrammar/xgrammar.h>

#include <charconv>
#include <variant>

#include "base/error.h"
#include "base/json.h"
#include "text/grammar/patterns.h"
#include "text/grammar/schema.h"
#include "text/unicode.h"

namespace katydid {
namespace {

using Kind = Constraint::Kind;

// Between two JSON tokens. Enough to indent, and too little for a model to lose its way in.
constexpr int kMaxWhitespace = 20;
// From here on, xgrammar makes a rule of what a pattern repeats.
constexpr int64_t kLargeRepeat = 128;

xgrammar::Grammar schema_grammar(const Json& schema) {
  return xgrammar::Grammar::FromJSONSchema(json_text(schema), /*any_whitespace=*/true, std::nullopt,
                                           std::nullopt, /*strict_mode=*/true, kMaxWhitespace);
}

bool repeats_often(std::string_view pattern) {
  while (!pattern.empty()) {
    const std::string_view piece = take_piece(pattern);
    for (size_t at = 0; piece.front() == '{' && at < piece.size(); ++at) {
      int64_t count = 0;
      std::from_chars(piece.data() + at, piece.data() + piece.size(), count);
      if (count >= kLargeRepeat) return true;
    }
  }
  return false;
}

bool matches_what_json_escapes(std::string_view pattern) {
  std::string characters = "a";
  while (!pattern.empty()) {
    const std::string_view piece = take_piece(pattern);
    if (piece.find_first_of("[\\\"") == 0) characters.append("|").append(piece);
  }
  const xgrammar::TokenizerInfo no_tokens(std::vector<std::string>{});
  xgrammar::GrammarMatcher matcher(xgrammar::GrammarCompiler(no_tokens, 1, false).CompileRegex(characters));
  for (char byte = 0; byte <= '\\'; ++byte) {
    if ((byte < ' ' || byte == '"' || byte == '\\') && matcher.AcceptString({byte})) return true;
  }
  return false;
}

// xgrammar keeps a pattern from breaking its JSON string only as far as it makes one automaton of it.
std::string safe_pattern(const std::string& pattern) {
  try {
    const bool large = repeats_often(pattern);
    std::string safe = large ? narrowed(pattern, R"(\u0000-\u001f"\\)") : pattern;
    const std::string ebnf = schema_grammar({{"type", "string"}, {"pattern", safe}}).ToString();
    if ((large || ebnf.find("Regex(") == std::string::npos) && matches_what_json_escapes(safe)) {
      fail("it matches characters that JSON escapes");
    }
    return safe;
  } catch (const std::exception& error) {
    fail("the pattern {} cannot be enforced: {}", pattern.substr(0, 200), error.what());
  }
}

void make_patterns_safe(Json& part) {
  if (!part.is_structured()) return;
  for (const auto& [key, value] : part.items()) {
    if (key == "enum" && value.is_array()) continue;
    if (key == "pattern" && value.is_string()) value = safe_pattern(value);
    if (key == "patternProperties" && part.value("type", Json()) == "object") {
      value = Json::object({{safe_pattern(value.begin().key()), value.front()}});
    }
    make_patterns_safe(value);
  }
}

Json checked_schema(const Json& schema) {
  Json enforceable = enforceable_schema(schema, schema);
  make_patterns_safe(enforceable);
  return enforceable;
}

// Gives the schemas and regular expressions inside a format the care that they get on their own.
void prepare_format(Json& format, std::set<int64_t>& token_ids) {
  if (!format.is_structured()) return;
  if (format.contains("json_schema")) {
    format["json_schema"] = checked_schema(format["json_schema"]);
    if (format["max_whitespace_cnt"].is_null()) format["max_whitespace_cnt"] = kMaxWhitespace;
    return;
  }
  for (const auto& [key, value] : format.items()) {
    if (key == "pattern" && value.is_string()) value = plain_regex(value.get<std::string>());
    if (key == "token" || key == "trigger_tokens") {
      for (const Json& token : value) {
        if (token.is_number_integer()) token_ids.insert(token.get<int64_t>());
      }
    }
    prepare_format(value, token_ids);
  }
}

Json format_of_tag(const Json& tag) {
  if (tag.contains("format")) return tag["format"];
  if (!tag.contains("structures") || !tag["structures"].is_array() || !tag.contains("triggers")) {
    fail("a structural tag needs either format, or structures and triggers");
  }
  Json tags = Json::array();
  for (const Json& structure : tag["structures"]) {
    if (!structure.contains("begin") || !structure.contains("end"))
      fail("each structure needs begin and end");
    const Json schema = structure.value("schema", Json());
    tags.push_back(
        {{"type", "tag"},
         {"begin", structure["begin"]},
         {"content", {{"type", "json_schema"}, {"json_schema", schema.is_null() ? Json(true) : schema}}},
         {"end", structure["end"]}});
  }
  return {{"type", "triggered_tags"},
          {"triggers", tag["triggers"]},
          {"tags", std::move(tags)},
          {"at_least_one", tag.value("at_least_one", Json(false))}};
}

// The grammar as text that reads back as the same grammar, but for one repair.
std::string printed(const xgrammar::Grammar& grammar) {
  // xgrammar lets a string of bounded length hold control characters, which JSON forbids.
  constexpr std::string_view kLoose = R"([^\"\\\r\n])";
  constexpr std::string_view kStrict = R"([^\0-\u001f\"\\])";
  const std::string text = grammar.ToString();
  std::string ebnf;
  for (std::string_view rest = text; !rest.empty();) {
    const bool loose = rest.starts_with(kLoose);
    const std::string_view piece = rest.substr(0, loose ? kLoose.size() : 1 + size_t{rest.front() == '\\'});
    // It writes two digits after \x, but reads as many as follow.
    ebnf += piece == "\\x" ? "\\u00" : loose ? kStrict : piece;
    rest.remove_prefix(piece.size());
  }
  return ebnf;
}

}  // namespace

Json as_format(const Constraint& constraint) {
  if (constraint.source.size() > kMaxConstraintBytes) {
    fail("it has {}, but a constraint may have {}", formatted_bytes(constraint.source.size()),
         formatted_bytes(kMaxConstraintBytes));
  }
  if (unicode::find_invalid(constraint.source) != std::string::npos ||
      constraint.source.find('\0') != std::string::npos) {
    fail("it must be valid UTF-8, with no NUL");
  }
  switch (constraint.kind) {
    case Kind::kJsonSchema:
      return {{"type", "json_schema"}, {"json_schema", parse_json(constraint.source, "the schema")}};
    case Kind::kRegex:
      return {{"type", "regex"}, {"pattern", constraint.source}};
    case Kind::kEbnf: {
      constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
      const size_t start = constraint.source.starts_with(kByteOrderMark) ? kByteOrderMark.size() : 0;
      return {{"type", "grammar"}, {"grammar", constraint.source.substr(start)}};
    }
    default:
      return format_of_tag(parse_json(constraint.source, "the structural tag"));
  }
}

Translation translate(const Constraint& constraint, const xgrammar::TokenizerInfo& vocabulary) {
  Translation translation;
  Json format = as_format(constraint);
  prepare_format(format, translation.token_ids);
  translation.text = json_text({{"type", "structural_tag"}, {"format", format}});

  // A grammar's own root is quicker to follow than the same rule inside a tag.
  if (constraint.kind == Kind::kEbnf) {
    translation.ebnf = format["grammar"];
  } else if (constraint.kind == Kind::kRegex) {
    translation.ebnf = printed(xgrammar::Grammar::FromRegex(format["pattern"]));
  } else if (constraint.kind == Kind::kJsonSchema) {
    translation.ebnf = printed(schema_grammar(format["json_schema"]));
  } else {
    const auto result = xgrammar::Grammar::FromStructuralTag(translation.text, vocabulary);
    if (const auto* error = std::get_if<xgrammar::StructuralTagError>(&result)) {
      std::visit([](const std::exception& cause) { throw Error(cause.what()); }, *error);
    }
    translation.ebnf = printed(std::get<xgrammar::Grammar>(result));
  }
  return translation;
}

}  // namespace katydid
