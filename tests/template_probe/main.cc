// Renders the JSON requests on its standard input, one a line, and answers each with a line of JSON.
// A request has a "source" and "variables", for the Jinja engine alone, or a "folder", "messages" and
// any of ChatTemplate's options. An answer has the "text", or an "error" and perhaps the "field" at fault.

#include <iostream>
#include <string>

#include "base/error.h"
#include "base/json.h"
#include "text/chat_template.h"
#include "text/jinja/template.h"

namespace katydid {
namespace {

std::string render(Json request) {
  if (request.contains("source")) {
    const jinja::Template program(request["source"].get<std::string>(), "source");
    return program.render(jinja::Value::from_json(request["variables"]).dict());
  }
  const auto chat =
      ChatTemplate::load(request["folder"].get<std::string>(), request.value("replacement", ""));
  if (!chat) fail("no template");
  const Json tools = request["tools"];
  const Json variables = request["variables"];
  return chat->render(request["messages"],
                      {.tools = &tools,
                       .variables = &variables,
                       .add_generation_prompt = request.value("add_generation_prompt", false),
                       .continue_final_message = request.value("continue_final_message", false)});
}

Json answer(const std::string& line) {
  try {
    return {{"text", render(parse_json(line, "the request"))}};
  } catch (const InvalidRequest& error) {
    return {{"error", error.what()}, {"field", error.field()}};
  } catch (const Error& error) {
    return {{"error", error.what()}};
  }
}

}  // namespace
}  // namespace katydid

int main() {
  for (std::string line; std::getline(std::cin, line);) {
    std::cout << katydid::json_text(katydid::answer(line)) << '\n' << std::flush;
  }
}
