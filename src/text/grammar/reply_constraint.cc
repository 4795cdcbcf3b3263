#include "text/grammar/reply_constraint.h"

#include <algorithm>
#include <set>
#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "text/grammar/patterns.h"
#include "text/grammar/schema.h"
#include "text/grammar/supervision.h"
#include "text/grammar/translation.h"
#include "text/output/markers.h"

namespace katydid {
namespace {

constexpr double kMaxSeconds = 0.5;

// These make the "formats" of xgrammar's structural tags.

Json joined(const char* type, std::vector<Json> elements) {
  if (elements.empty()) return {{"type", "const_string"}, {"value", ""}};
  return elements.size() == 1 ? std::move(elements[0])
                              : Json{{"type", type}, {"elements", std::move(elements)}};
}

Json sequence(std::vector<Json> elements) { return joined("sequence", std::move(elements)); }
Json any_of(std::vector<Json> elements) { return joined("or", std::move(elements)); }
Json literal(std::string_view text) { return {{"type", "const_string"}, {"value", text}}; }
Json regex(std::string_view pattern) { return {{"type", "regex"}, {"pattern", pattern}}; }
Json optional(Json content) { return {{"type", "optional"}, {"content", std::move(content)}}; }
Json text_without(const Json& excluded) { return {{"type", "any_text"}, {"excludes", excluded}}; }
Json json_value(Json schema) { return {{"type", "json_schema"}, {"json_schema", std::move(schema)}}; }

// Of a CallSpelling.
Json marker(std::string_view spelling) {
  std::vector<Json> parts;
  while (!spelling.empty()) {
    const size_t length = std::max<size_t>(1, std::min(spelling.find('~'), spelling.size()));
    parts.push_back(spelling.front() == '~' ? optional(literal("\n")) : literal(spelling.substr(0, length)));
    spelling.remove_prefix(length);
  }
  return sequence(std::move(parts));
}

Json any_marker(const Markers& spellings) {
  std::vector<Json> options;
  for (const std::string_view spelling : spellings) options.push_back(marker(spelling));
  return any_of(std::move(options));
}

// Writes the arguments of a format that has a tag for each, and no quotes around a string.
class TaggedArguments {
 public:
  TaggedArguments(const CallSpelling& spelling, const Json& schema) : spelling_(spelling), root_(schema) {}

  Json all() {
    std::vector<Json> options;
    for (const Json* object : alternatives(root_)) options.push_back(arguments(*object));
    return any_of(std::move(options));
  }

 private:
  // The parts that a value may fit, none of which is a choice or a reference.
  std::vector<const Json*> alternatives(const Json& schema) const {
    std::vector<const Json*> found;
    std::set<const Json*> seen;
    for (std::vector<const Json*> left = {&schema}; !left.empty();) {
      const Json& part = referent(*left.back(), root_);
      left.pop_back();
      if (!seen.insert(&part).second) continue;
      if (!part.contains("anyOf")) {
        found.push_back(&part);
        continue;
      }
      for (const Json& option : part["anyOf"]) left.push_back(&option);
    }
    return found;
  }

  Json arguments(const Json& object) {
    for (const char* keyword :
         {"enum", "patternProperties", "propertyNames", "minProperties", "maxProperties"}) {
      if (object.contains(keyword))
        fail("{} cannot be enforced on the arguments in this model's format", keyword);
    }
    std::vector<Json> parts;
    const Json& required = object["required"];
    for (const auto& [key, schema] : object["properties"].items()) {
      if (key.empty() || trim_whitespace(key) != key || key.find_first_of("<>\"") != std::string::npos) {
        fail("the name {} cannot be written in this model's format", json_text(key));
      }
      Json argument = sequence({marker(spelling_.key_open), literal(key), value(schema)});
      const bool needed = std::find(required.begin(), required.end(), key) != required.end();
      parts.push_back(needed ? std::move(argument) : optional(std::move(argument)));
    }
    if (const Json& rest = object["additionalProperties"]; parts.empty() && rest != false) {
      parts.push_back(
          {{"type", "star"},
           {"content", sequence({marker(spelling_.key_open), regex("[A-Za-z0-9_$.-]+"), value(rest)})}});
    }
    return sequence(std::move(parts));
  }

  // From the end of the key on.
  Json value(const Json& schema) {
    std::vector<Json> strings;
    std::vector<Json> others;
    for (const Json* part : alternatives(schema)) {
      Supervision::check();
      if (part->contains("enum")) {
        for (const Json& each : (*part)["enum"]) {
          if (each.is_string()) strings.push_back(literal(each.get<std::string>()));
          if (!each.is_string()) others.push_back(literal(json_text(each)));
        }
        continue;
      }
      if (part->value("type", "string") == "string") strings.push_back(bare_string(*part));
      if (part->value("type", "") != "string") others.push_back(json_value(enforceable_schema(*part, root_)));
      if (spelling_.python_booleans && part->value("type", "") == "boolean")
        others.push_back(regex("True|False"));
    }
    std::vector<Json> options;
    if (!strings.empty()) {
      const std::string_view close = spelling_.string_key_close;
      options.push_back(
          sequence({marker(close.empty() ? spelling_.key_close : close), any_of(std::move(strings))}));
    }
    if (!others.empty())
      options.push_back(sequence({marker(spelling_.key_close), any_of(std::move(others))}));
    return sequence({any_of(std::move(options)), marker(spelling_.value_close)});
  }

  // It must not run over its closing tag.
  Json bare_string(const Json& schema) const {
    if (schema.contains("pattern")) return regex(narrowed(schema["pattern"].get<std::string>(), "<"));
    if (schema.contains("maxLength")) {
      return regex(formatted("[^<]{{{},{}}}", schema.value("minLength", 0), schema.value("maxLength", 0)));
    }
    std::string close(trim_whitespace(spelling_.value_close));
    std::erase(close, '~');
    Json text = text_without(Json::array({close}));
    if (!schema.contains("minLength")) return text;
    return sequence({regex(formatted("[^<]{{{}}}", schema.value("minLength", 0))), std::move(text)});
  }

  const CallSpelling& spelling_;
  const Json& root_;
};

Json call(const ReplyDemands::Function& function, const CallSpelling& spelling) {
  const std::string written = function.name + '"';
  if (function.name.empty() || MarkerReader(written, true).take_name() != function.name) {
    fail("that name cannot be written in a call");
  }
  Json schema = {{"type", "object"}};
  if (function.enforced && function.parameters == nullptr) schema["properties"] = Json::object();
  if (function.enforced && function.parameters != nullptr) {
    if (json_text(*function.parameters).size() > kMaxConstraintBytes) {
      fail("its schema may have at most {}", formatted_bytes(kMaxConstraintBytes));
    }
    schema["$ref"] = "#";
  }
  schema = enforceable_schema(schema, function.parameters != nullptr ? *function.parameters : schema);
  return sequence({literal(function.name), any_marker(spelling.name_close),
                   spelling.key_open.empty() ? json_value(schema) : TaggedArguments(spelling, schema).all()});
}

Json calls(const ReplyDemands& demands) {
  std::vector<Json> spellings;
  for (const CallSpelling& spelling : demands.call_format->spellings) {
    std::vector<Json> functions;
    for (const ReplyDemands::Function& function : demands.functions) {
      try {
        functions.push_back(call(function, spelling));
      } catch (const Error& error) {
        reject("tools", "tools: the function {}: {}", function.name.substr(0, 64), error.what());
      }
    }
    Json one =
        sequence({marker(spelling.call_open), any_of(std::move(functions)), marker(spelling.call_close)});
    if (demands.parallel_calls && !demands.call_format->one_call) {
      one = {
          {"type", "tags_with_separator"},
          {"tags", Json::array({{{"type", "tag"}, {"begin", ""}, {"content", std::move(one)}, {"end", ""}}})},
          {"separator", spelling.separator},
          {"at_least_one", true}};
    }
    spellings.push_back(sequence({any_marker(spelling.open), std::move(one), any_marker(spelling.close)}));
  }
  return any_of(std::move(spellings));
}

// Text in which the parser finds no call, and then perhaps calls.
Json text_and_calls(const ReplyDemands& demands) {
  std::set<std::string_view> openings;
  bool bare = false;
  for (const CallShape& shape : demands.call_format->shapes) {
    bare = bare || shape.bare;
    for (const std::string_view open : shape.open) openings.insert(open.substr(0, open.find('~')));
  }
  if (!bare) return sequence({text_without(openings), optional(calls(demands))});
  return any_of({calls(demands), sequence({regex(R"([^{<\s])"), text_without(openings)})});
}

// The last of a run of messages, or a remark and then a call.
Json framed_answer(const ReplyDemands& demands, const ReasoningFormat& format) {
  const MessageFrames& frames = format.frames;
  std::set<std::string_view> framing;
  for (const std::string_view dropped : frames.dropped) framing.insert(dropped.substr(0, dropped.find('*')));
  Json text = demands.content != nullptr ? as_format(*demands.content) : text_without(framing);
  text = sequence({any_marker(frames.answer), std::move(text)});
  if (demands.functions.empty()) return text;
  if (demands.content != nullptr) return any_of({std::move(text), calls(demands)});
  Json remark =
      sequence({literal(frames.remark), text_without(framing), literal(format.close), literal(frames.next)});
  return any_of({std::move(text), sequence({optional(std::move(remark)), calls(demands)})});
}

Json answer(const ReplyDemands& demands) {
  if (demands.must_call) return calls(demands);
  if (demands.reasoning != nullptr && demands.reasoning->frames.present())
    return framed_answer(demands, *demands.reasoning);
  if (demands.content == nullptr) return text_and_calls(demands);
  Json content = as_format(*demands.content);
  return demands.functions.empty() ? content : any_of({std::move(content), calls(demands)});
}

Json reasoning(const ReasoningFormat& format, bool started) {
  Json rest = sequence({text_without(Json::array({format.close})), literal(format.close),
                        format.frames.present() ? literal(format.frames.next) : regex("\\n{0,2}")});
  return started ? rest : optional(sequence({marker("~"), literal(format.open), std::move(rest)}));
}

}  // namespace

Constraint reply_constraint(const ReplyDemands& demands) {
  if (demands.functions.empty() && demands.reasoning == nullptr) return *demands.content;
  const std::string name = demands.content != nullptr ? demands.content->name : "tools";
  try {
    const Supervision supervision(kMaxSeconds);
    Json format = answer(demands);
    if (demands.reasoning != nullptr) {
      format = sequence({reasoning(*demands.reasoning, demands.starts_in_reasoning), std::move(format)});
    }
    return {Constraint::Kind::kStructuralTag, json_text({{"format", std::move(format)}}), name};
  } catch (const InvalidRequest&) {
    throw;
  } catch (const Error& error) {
    reject(name, "{}: {}", name, error.what());
  }
}

}  // namespace katydid
