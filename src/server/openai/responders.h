#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "katydid/engine.h"
#include "server/protocol.h"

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
  std::vector<Prompt> prompts;  // kept only for `echo` and `return_token_ids`
};

std::unique_ptr<Responder> chat_responder(AnswerFormat format, const Engine& engine);
std::unique_ptr<Responder> completion_responder(AnswerFormat format, const Engine& engine);

}  // namespace katydid::server::openai
