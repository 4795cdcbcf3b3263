#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "server/http.h"
#include "server/protocol.h"

// OpenAI's API, with the extensions that SGLang and vLLM add to it.
namespace katydid::server::openai {

extern const Protocol kChat;
extern const Protocol kCompletions;

// The text that a chat request's messages come to. Throws InvalidRequest.
std::string chat_prompt(const Json& body, const Engine& engine, const ServingOptions& options);

struct ServedModel {
  std::string name;
  int64_t created = 0;
  int32_t context_length = 0;
  std::vector<std::shared_ptr<const Adapter>> adapters;
};

HttpResponse model_list(const ServedModel& model);
// A 404 unless `wanted` is the model's name, or an adapter's.
HttpResponse model_card(const ServedModel& model, const std::string& wanted);

HttpResponse error_response(const Failure& failure);

}  // namespace katydid::server::openai
