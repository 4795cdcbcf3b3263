#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/json_fwd.h"
#include "katydid/engine.h"
#include "server/openai/responders.h"
#include "server/reasoning_counter.h"
#include "text/output/output_parser.h"

namespace katydid::server::openai {

// Turns one choice's text into a chat message, with its reasoning and calls set apart.
class ChatChoice {
 public:
  // Both must outlive it.
  ChatChoice(const AnswerFormat& format, const Engine& engine);

  // Use one or the other: an array of deltas for each event of a stream, or the message for a whole choice.
  Json deltas(const Event& event);
  Json message(const Event& whole);
  // Or this, for an API that has messages of another form.
  std::vector<OutputPiece> read(const Event& event);

  bool has_calls() const { return parser_.call_count() > 0; }
  int64_t reasoning_tokens() const { return reasoning_.count(); }

 private:
  Json call_json(const std::string& name, const std::string& arguments) const;

  const AnswerFormat& format_;
  const Engine& engine_;
  OutputParser parser_;
  std::string held_reasoning_;
  ReasoningCounter reasoning_;
};

}  // namespace katydid::server::openai
