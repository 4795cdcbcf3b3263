#include "server/constraint_fields.h"

#include <algorithm>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/json.h"

namespace katydid::server {
namespace {

using Kind = Constraint::Kind;

constexpr std::pair<std::string_view, Kind> kConstraintFields[] = {{"json_schema", Kind::kJsonSchema},
                                                                   {"regex", Kind::kRegex},
                                                                   {"ebnf", Kind::kEbnf},
                                                                   {"structural_tag", Kind::kStructuralTag}};

std::optional<Constraint> read_response_format(const Field& format) {
  if (format.is_blank()) return std::nullopt;
  const std::optional<std::string> type = format["type"].string();
  if (type == "text") return std::nullopt;
  if (type == "json_object") return Constraint{Kind::kJsonSchema, R"({"type":"object"})", format.name()};
  if (type == "structural_tag")
    return Constraint{Kind::kStructuralTag, json_text(format.json()), format.name()};
  if (type != "json_schema") format["type"].reject_as_not("text, json_object, json_schema or structural_tag");
  const Field schema = format["json_schema"] ? format["json_schema"]["schema"] : format["schema"];
  if (schema.object() == nullptr) format["json_schema"]["schema"].reject_as_not("an object");
  return Constraint{Kind::kJsonSchema, json_text(schema.json()), format.name()};
}

std::string function_name(const Field& tool) {
  const Field name = tool["function"]["name"];
  if (!name.string()) name.reject_as_not("a string");
  return *name.string();
}

}  // namespace

std::shared_ptr<const Constraint> read_constraint(const Field& fields) {
  std::optional<Constraint> found = read_response_format(fields["response_format"]);
  for (const auto& [name, kind] : kConstraintFields) {
    const Field field = fields[name];
    if (field.is_blank()) continue;
    if (found) reject(field.name(), "{} and {} cannot both be given", field.name(), found->name);
    const bool is_json =
        (kind == Kind::kJsonSchema || kind == Kind::kStructuralTag) && field.json().is_object();
    found = {kind, is_json ? json_text(field.json()) : *field.string(), field.name()};
  }
  return found ? std::make_shared<Constraint>(*std::move(found)) : nullptr;
}

void refuse_constraints(const Field& fields) {
  if (const auto constraint = read_constraint(fields)) {
    reject(constraint->name, "{} is not supported here; /generate takes it in sampling_params",
           constraint->name);
  }
}

ReplyDemands read_demands(const Field& body, const Constraint* content) {
  ReplyDemands demands{.content = content,
                       .parallel_calls = body["parallel_tool_calls"].boolean().value_or(true)};
  const Field choice = body.first_of({"tool_choice", "function_call"});
  std::optional<std::set<std::string>> allowed;
  if (choice && choice.json().is_object() && choice["type"].string() == "allowed_tools") {
    const Field mode = choice["allowed_tools"]["mode"];
    if (mode.string() != "auto" && mode.string() != "required") mode.reject_as_not("auto or required");
    demands.must_call = mode.string() == "required";
    allowed.emplace();
    for (const Field& tool : choice["allowed_tools"]["tools"].elements())
      allowed->insert(function_name(tool));
  } else if (choice && choice.json().is_object()) {
    demands.must_call = true;
    demands.parallel_calls = false;
    allowed = {function_name(choice)};
  } else if (choice && choice.json() != "auto") {
    if (choice.json() == "none") return demands;
    if (choice.json() != "required") choice.reject_as_not("none, auto, required or an object");
    demands.must_call = true;
  }
  if (demands.must_call && content != nullptr) {
    reject(choice.name(), "{} forces a call, which leaves no reply for {} to constrain", choice.name(),
           content->name);
  }

  const bool restricted = demands.must_call || allowed;
  std::set<std::string> missing = allowed.value_or(std::set<std::string>());
  for (const Field& tool : body["tools"].elements()) {
    std::string name = function_name(tool);
    if (allowed && missing.erase(name) == 0) continue;
    const bool strict = tool["function"]["strict"].boolean().value_or(false);
    demands.functions.push_back(
        {std::move(name), tool["function"]["parameters"].object(), strict || demands.must_call});
  }
  if (!missing.empty()) {
    reject(choice.name(), "{} names {}, which is not among the tools", choice.name(),
           missing.begin()->substr(0, 64));
  }
  if (restricted && demands.functions.empty())
    reject(choice.name(), "{} needs at least one tool", choice.name());
  if (!restricted && content == nullptr &&
      std::ranges::none_of(demands.functions, &ReplyDemands::Function::enforced)) {
    demands.functions.clear();
  }
  return demands;
}

}  // namespace katydid::server
