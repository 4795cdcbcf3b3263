#pragma once

#include "bench/dsa/run.h"

// Both are for a backend from make_cuda_backend.

namespace katydid::bench {

// The protocol of aiconfigurator's decode tables: a call is one graph, and after 8 eager calls and 3 replays,
// 10 replays run between two events. Several calls take turns, and are all replayed before the timing.
CallTimer replay_timer(const Backend& backend);

// Launches as a server does for a prompt: once to warm up, and then twice between two events.
CallTimer eager_timer(const Backend& backend);

}  // namespace katydid::bench
