#pragma once

#include <cstdint>
#include <memory>

#include "server/http.h"
#include "server/protocol.h"

namespace katydid::server {
class Dispatcher;
struct ServerOptions;
}  // namespace katydid::server

// SGLang's own API.
namespace katydid::server::native {

extern const Protocol kGenerate;
extern const Protocol kScore;

// One request to a route that generates nothing.
struct Call {
  HttpRequest request;
  std::shared_ptr<HttpReply> reply;
  Dispatcher& dispatcher;
  const ServerOptions& options;
  int port = 0;
  double startup_seconds = 0;
};

// Runs on the I/O thread, and answers then or later. May throw InvalidRequest in place of answering.
using Action = void (*)(Call& call);
// Turns what `action` throws into an answer.
void perform(Action action, Call& call);

// No context length bounds the text that an action is given, and a token takes many times more memory.
inline constexpr size_t kMaxTextBytes = size_t{8} << 20;

// For actions. No body is the same as an empty object.
Json read_body(const Call& call, size_t limit);
void answer(const Call& call, const Json& body);
void on_worker(Action action, Call& call);

void model_info(Call& call);
void server_info(Call& call);
void loads(Call& call);
void load(Call& call);
void tokenize(Call& call);
void detokenize(Call& call);
void parse_function_call(Call& call);
void separate_reasoning(Call& call);

void flush_cache(Call& call);
void abort_request(Call& call);
void pause_generation(Call& call);
void continue_generation(Call& call);
void update_weights_from_disk(Call& call);
void load_lora_adapter(Call& call);
void unload_lora_adapter(Call& call);

}  // namespace katydid::server::native
