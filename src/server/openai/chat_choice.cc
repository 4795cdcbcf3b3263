#include "server/openai/chat_choice.h"

#include <utility>

#include "base/json.h"
#include "server/reply_syntax.h"

namespace katydid::server::openai {

using Kind = OutputPiece::Kind;

ChatChoice::ChatChoice(const AnswerFormat& format, const Engine& engine)
    : format_(format), engine_(engine), parser_(format.syntax), reasoning_(format.syntax) {}

Json ChatChoice::deltas(const Event& event) {
  Json deltas = Json::array();
  const auto release_reasoning = [&] {
    if (!held_reasoning_.empty())
      deltas.push_back({{"reasoning_content", std::exchange(held_reasoning_, {})}});
  };
  for (const OutputPiece& piece : read(event)) {
    if (piece.kind == Kind::kReasoning) {
      held_reasoning_ += piece.text;
      continue;
    }
    release_reasoning();
    if (piece.kind == Kind::kContent) {
      deltas.push_back({{"content", piece.text}});
      continue;
    }
    Json call = piece.kind == Kind::kCall ? call_json(piece.text, "")
                                          : Json{{"function", {{"arguments", piece.text}}}};
    call["index"] = piece.call;
    deltas.push_back({{"tool_calls", Json::array({std::move(call)})}});
  }
  if (format_.stream_reasoning || !parser_.in_reasoning() || event.finish_reason != FinishReason::kNone) {
    release_reasoning();
  }
  return deltas;
}

Json ChatChoice::message(const Event& whole) {
  ParsedOutput output;
  for (const OutputPiece& piece : read(whole)) output.add(piece);
  Json calls;
  for (const FunctionCall& call : output.calls) calls.push_back(call_json(call.name, call.arguments));
  return {{"role", "assistant"},
          {"content", output.content.empty() && has_calls() ? Json() : Json(output.content)},
          {"reasoning_content", output.reasoning.empty() ? Json() : Json(output.reasoning)},
          {"tool_calls", std::move(calls)}};
}

std::vector<OutputPiece> ChatChoice::read(const Event& event) {
  reasoning_.add(event.tokens, engine_);
  std::vector<OutputPiece> pieces = parser_.push(event.text, event.finish_reason != FinishReason::kNone);
  if (!format_.parallel_tool_calls)
    std::erase_if(pieces, [](const OutputPiece& piece) { return piece.call > 0; });
  return pieces;
}

Json ChatChoice::call_json(const std::string& name, const std::string& arguments) const {
  return {{"id", new_call_id(format_.syntax.get())},
          {"type", "function"},
          {"function", {{"name", name}, {"arguments", arguments}}}};
}

}  // namespace katydid::server::openai
