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
};

// Runs on the I/O thread, and answers then or later. May throw InvalidRequest in place of answering.
using Action = void (*)(Call& call);
// Turns what `action` throws into an answer.
void perform(Action action, Call& call);

void model_info(Call& call);
void server_info(Call& call);
void loads(Call& call);
void load(Call& call);
void tokenize(Call& call);
void detokenize(Call& call);

void flush_cache(Call& call);
void abort_request(Call& call);
void pause_generation(Call& call);
void continue_generation(Call& call);
void update_weights_from_disk(Call& call);

}  // namespace katydid::server::native
