#pragma once

#include "server/protocol.h"

// Anthropic's Messages API.
namespace katydid::server::anthropic {

extern const Protocol kMessages;
extern const Protocol kCountTokens;

HttpResponse error_response(const Failure& failure);

}  // namespace katydid::server::anthropic
