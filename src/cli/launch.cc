#include "cli/launch.h"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <thread>
#include <utility>

#include "base/log.h"
#include "cli/signals.h"
#include "engine/ranks/layout.h"
#include "engine/ranks/ranks.h"
#include "parallel/processes.h"

namespace katydid::cli {
namespace {

// It comes out of the half of the watchdog's time that is left once a rank has been given up.
std::chrono::duration<double> lingering_time(const EngineOptions& options) {
  return std::chrono::duration<double>(std::min(options.stall_seconds / 8, 1.0));
}

void follow(const EngineOptions& options, Processes& processes) {
  // A supervisor signals every process, and the first needs the others to finish its open requests.
  const SignalCatcher interrupt(SIGINT);
  const SignalCatcher terminate(SIGTERM);
  log_message(LogLevel::kInfo, "{} (pid {}) follows {}", processes.name(processes.index()), getpid(),
              processes.name(0));
  try {
    Ranks::follow(options, processes);
  } catch (const std::exception&) {
    // A launcher may kill the rest when one ends, and the first has clients to tell.
    std::this_thread::sleep_for(2 * lingering_time(options));
    throw;
  }
  processes.close();
}

}  // namespace

void run_on_ranks(const EngineOptions& options, const std::function<void(Processes*)>& lead) {
  check_options(options);
  const std::optional<Launcher> launcher = find_launcher();
  // The tasks of a Slurm job need have nothing to do with each other.
  if (!launcher || (launcher->kind == Launcher::Kind::kSlurm && all_ranks_of(options) == 1))
    return lead(nullptr);
  check_processes(options, launcher->processes, launcher->name());

  std::signal(SIGPIPE, SIG_IGN);
  const std::shared_ptr<RankHealth> health = make_rank_health(options);
  exit_after_failure(options, health);
  Processes processes(start_mpi(*launcher), health);
  if (processes.index() != 0) return follow(options, processes);
  log_message(LogLevel::kInfo, "{} (pid {}) leads", processes.name(0), getpid());
  try {
    lead(&processes);
  } catch (const std::exception& error) {
    health->fail(error.what());
    throw;
  }
  Ranks::release_followers(processes);
  processes.close();
}

void linger_after_failure(const EngineOptions& options) {
  if (all_ranks_of(options) > 1) std::this_thread::sleep_for(lingering_time(options));
}

void exit_after_failure(const EngineOptions& options, std::shared_ptr<RankHealth> health) {
  std::thread([health = std::move(health), grace = 3 * lingering_time(options)] {
    const std::string reason = health->await_failure();
    std::this_thread::sleep_for(grace);
    std::fprintf(stderr, "katydid: %s\n", reason.c_str());
    _exit(1);
  }).detach();
}

}  // namespace katydid::cli
