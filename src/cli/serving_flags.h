#pragma once

#include "cli/command.h"
#include "server/protocol.h"

namespace katydid::cli {

// The flags of every command that answers API requests.
void add_serving_flags(Command command, server::ServingOptions& options);
// Those that matter only where requests come and go, and can be streamed.
void add_live_serving_flags(Command command, server::ServingOptions& options);

}  // namespace katydid::cli
