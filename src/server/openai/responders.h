#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "katydid/engine.h"
#include "server/protocol.h"
#include "text/output/output_parser.h"

namespace katydid::server::openai {

// What a request says about the form of its answer.
struct AnswerFormat {
  struct Prompt {
    std::vector<int32_t> tokens;
    std::string text;  // for `echo`
  };

  std::string id;  // empty for a random one
  std::string model;
  int32_t choices_per_prompt = 1;
  bool logprobs = false;
  bool echo = false;
  bool return_token_ids = false;
  bool tokens_as_ids = false;  // log-probabilities name a token "token_id:7"
  bool skip_special_tokens = true;
  bool include_usage = false;
  bool continuous_usage = false;
  std::shared_ptr<const OutputSyntax> syntax;
  bool stream_reasoning = true;
  bool parallel_tool_calls = true;
  std::vector<Prompt> prompts;  // kept only for `echo` and `return_token_ids`
};

using MakeResponder = std::function<std::unique_ptr<Responder>(AnswerFormat, const Engine&)>;

// Reads a chat request that is to be answered in some form of the caller's.
Job read_chat_for(const Json& json, const Engine& engine, const ServingOptions& options,
                  const MakeResponder& make_responder);

std::unique_ptr<Responder> chat_responder(AnswerFormat format, const Engine& engine);
std::unique_ptr<Responder> completion_responder(AnswerFormat format, const Engine& engine);

}  // namespace katydid::server::openai
