#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "cli/command.h"
#include "katydid/engine.h"

namespace katydid::cli {

// The flags that shape a reply in the terminal.
class ReplyFlags {
 public:
  void add_to(Command command);

  // The model's recommended values, with the flags applied.
  SamplingParameters sampling(const Engine& engine, const EngineOptions& options) const;
  // The prompt for the reply to `turns`, after the system message if there is one.
  std::vector<int32_t> chat_prompt(const Engine& engine, const std::vector<ChatMessage>& turns) const;
  // The name of a flag that was given and means something only in a chat, or null.
  const char* chat_only_flag() const;

 private:
  std::vector<std::function<void(SamplingParameters&)>> changes_;
  std::optional<std::string> system_;
  std::string template_variables_;
};

// Prints a reply as it comes, then a newline, and returns all of it. Ctrl-C ends it with kAbort.
Event print_reply(Engine& engine, Request request);

// Typed or piped text without a byte-order mark, carriage returns before newlines, or one last newline.
std::string plain_input(std::string text);

}  // namespace katydid::cli
