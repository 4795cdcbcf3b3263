#pragma once

#include <initializer_list>
#include <map>
#include <string>
#include <string_view>
#include <utility>

#include "base/json.h"
#include "server/fields.h"
#include "server/openai/responders.h"
#include "server/protocol.h"

namespace katydid::server {

// A request of another API, restated for the chat route so that one reader serves them all.
class ChatRequest {
 public:
  // Pairs of a chat field and what the client's API calls it.
  using Names = std::initializer_list<std::pair<std::string_view, std::string_view>>;

  // Starts from `body` without its conversation and tools. Sampling fields and extensions carry over.
  explicit ChatRequest(const Field& body);

  Json& operator[](const char* key) { return body_[key]; }

  // What one role adds without another in between makes one message.
  void add_text(const std::string& role, const std::string& text);
  void add_reasoning(const std::string& text);
  void add_call(const std::string& id, const std::string& name, const std::string& arguments);
  void add_result(const std::string& call_id, const std::string& text);
  // Messages that an earlier request ended up with.
  void add_messages(const Json& messages);
  // `schema` is the member of `tool` that describes the arguments.
  void add_tool(const Field& tool, std::string_view schema);
  // An object with a type, and for json_schema a schema beside it. Does nothing for an absent one.
  void set_format(const Field& format);

  Json& messages() { return body_["messages"]; }
  const Json& body() const { return body_; }

  // Throws InvalidRequest under the client's names.
  Job read(const Engine& engine, const ServingOptions& options, Names names,
           const openai::MakeResponder& make_responder) const;

 private:
  Json& open_message(const std::string& role);

  Json body_;
  std::map<std::string, std::string> called_;  // function names by call id
};

// These refuse an absent field too.
std::string required_string(const Field& field);
// A string, or the `text` of an array of parts whose types are all among `types`, with a line to each.
std::string joined_text(const Field& content, std::initializer_list<std::string_view> types);

// Refuses those of the fields that ask for anything.
void refuse_fields(const Field& parent, std::initializer_list<std::string_view> names);
// Refuses the value of a field that chooses among kinds of things.
[[noreturn]] void refuse_kind(const Field& kind);

}  // namespace katydid::server
