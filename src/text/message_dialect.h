#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "text/jinja/value.h"

namespace katydid {

// OpenAI's protocol allows several spellings of a message, and a template knows only some of them. This
// learns which by rendering sample conversations, and respells the others.
class MessageDialect {
 public:
  // Gives a conversation's prompt, or nothing if the template fails on it.
  using Trial = std::function<std::optional<std::string>(const jinja::List& messages)>;

  explicit MessageDialect(const Trial& trial);

  // Leaves alone whatever the template understands. Throws InvalidRequest for a malformed message.
  jinja::List adapt(const jinja::Value& messages) const;

 private:
  enum Role : uint8_t { kUser, kSystem, kDeveloper, kAssistant, kTool, kRoleCount };

  struct ContentForms {
    bool text = true;
    bool parts = false;
  };

  void learn_content(Role role, const Trial& trial);
  void learn_tool_calls(const Trial& trial);
  jinja::List sample_around(Role role, const jinja::Value& content) const;
  jinja::Value adapt_message(const jinja::Value& message, size_t index) const;
  static jinja::Value adapt_content(const jinja::Value& content, ContentForms forms, size_t index);
  jinja::Value adapt_call(const jinja::Value& call) const;

  std::array<ContentForms, kRoleCount> content_;
  bool arguments_as_text_ = false;
  bool reasoning_as_thinking_ = false;  // the template knows the reasoning behind a call by that name alone
  // Whether a message that calls tools may have null for its content, or no content at all.
  bool takes_null_content_ = false;
  bool takes_missing_content_ = false;
};

// A message's member, or an undefined value if it has none of that name.
jinja::Value member_of(const jinja::Value& object, const char* name);
jinja::Value with_member(const jinja::Value& object, const char* name, jinja::Value value);

}  // namespace katydid
