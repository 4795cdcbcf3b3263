#pragma once

#include <functional>
#include <memory>

#include "katydid/options.h"

namespace katydid {
class Processes;
class RankHealth;
}  // namespace katydid

namespace katydid::cli {

// Runs a command that starts an engine. Where a launcher has started several processes, `lead` runs in the
// first alone and is given them all, and the others lend it their ranks until it returns. Otherwise it is
// given null. A failure in any process ends them all with its message.
void run_on_ranks(const EngineOptions& options, const std::function<void(Processes*)>& lead);

// For as long as a server should go on answering 503 once its ranks have failed.
void linger_after_failure(const EngineOptions& options);

// For an engine with several ranks, one of which may be stuck for good and so keep the engine from being
// destroyed: ends the process shortly after a failure, if nothing else has by then.
void exit_after_failure(const EngineOptions& options, std::shared_ptr<RankHealth> health);

}  // namespace katydid::cli
