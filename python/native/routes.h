#pragma once

#include <string_view>

#include "server/protocol.h"

namespace katydid::python {

// The server's protocol for "generate", "chat" or "embed", but for one thing: it refuses the fields that the
// server would ignore, as Python refuses an argument that it does not know.
const server::Protocol& strict_protocol(std::string_view name);

}  // namespace katydid::python
