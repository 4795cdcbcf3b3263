#include <sys/resource.h>

#include <chrono>
#include <memory>
#include <thread>

#include "base/error.h"
#include "base/log.h"
#include "cli/commands.h"
#include "cli/engine_flags.h"
#include "cli/serving_flags.h"
#include "cli/signals.h"
#include "parallel/processes.h"
#include "server/server.h"

namespace katydid::cli {
namespace {

constexpr auto kLoadLogPeriod = std::chrono::seconds(10);

struct ServeFlags {
  EngineFlags engine;
  server::ServerOptions server;
  bool logs_load = true;
};

// Every stream holds a descriptor, and the usual soft limit is 1024.
void raise_descriptor_limit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

void serve(ServeFlags& flags) {
  flags.server.engine = flags.engine.options();
  std::string& name = flags.server.serving.model_name;
  if (name.empty()) name = flags.server.engine.model;
  raise_descriptor_limit();
  // A closed log pipe is no reason to stop serving.
  std::signal(SIGPIPE, SIG_IGN);
  // Loading leaves nothing to wind down. The handlers are explicit because a container's first process gets
  // no default ones.
  // Under a launcher that leaves the others behind, which is no success.
  Processes* const processes = flags.engine.processes();
  const auto leave = processes != nullptr ? +[](int number) { _exit(128 + number); } : +[](int) { _exit(0); };
  for (const int signal : {SIGINT, SIGTERM}) std::signal(signal, leave);

  auto server = std::make_unique<server::Server>(flags.server);
  Engine engine = flags.engine.start();
  const SignalCatcher interrupt(SIGINT);
  const SignalCatcher terminate(SIGTERM);
  server->start(std::move(engine));
  log_message(LogLevel::kInfo, "serving {} at {}", name, server->url());

  // A failed device does not recover within a process, and a supervisor restarts only one that has ended.
  const auto end_if_failed = [&] {
    const std::optional<std::string> failure = server->failure();
    if (!failure) return;
    linger_after_failure(flags.server.engine);
    throw Error(*failure);
  };
  auto logged_at = std::chrono::steady_clock::now();
  while (!interrupt.caught() && !terminate.caught()) {
    end_if_failed();
    if (const auto now = std::chrono::steady_clock::now();
        flags.logs_load && now - logged_at >= kLoadLogPeriod) {
      logged_at = now;
      server->log_load();
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
  }
  if (terminate.caught()) {
    if (processes != nullptr) processes->suspect_loss();
    // How long that may take is for the supervisor to decide, with a second signal.
    log_line(LogLevel::kInfo, "finishing the open requests; another signal ends them at once");
    server->drain();
  }
  end_if_failed();
  log_line(LogLevel::kInfo, "shutting down");
  server.reset();
}

}  // namespace

void add_serve(Command parent) {
  Command command = parent.add_command("serve", "Serve a model over OpenAI's HTTP API");
  const auto flags = std::make_shared<ServeFlags>();
  server::ServerOptions& options = flags->server;
  command.add_config_flag();
  command.begin_group("Server");
  command.add_text("--host", "ADDRESS", "Where to listen (default 127.0.0.1)", options.http.host);
  command.add_value("--port", "N", "Default 30000; 0 takes any free port", [&options](const Argument& value) {
    options.http.port = static_cast<int>(value.integer(0, 65535));
  });
  command.add_value("--api-key", "KEY", "Require 'Authorization: Bearer KEY'",
                    [&options](const Argument& value) {
                      // An unset variable in a launch script must not leave the server open.
                      if (value.text.empty()) fail("--api-key is empty");
                      options.api_key = value.text;
                    });
  command.add_value("--admin-api-key", "KEY", "The only key that flushes, aborts and pauses",
                    [&options](const Argument& value) {
                      if (value.text.empty()) fail("--admin-api-key is empty");
                      options.admin_api_key = value.text;
                    });
  add_live_serving_flags(command, options.serving);
  command.add_value("--max-queued-requests", "N", "Answer 503 while this many sequences wait",
                    [&options](const Argument& value) { options.max_queued_requests = value.integer(1); });
  command.add_switch("--disable-log-stats", "Leave out the periodic line of load", flags->logs_load, false);
  add_serving_flags(command, options.serving);
  flags->engine.add_to(command);
  command.set_action([flags] { flags->engine.run([&] { serve(*flags); }); });
}

}  // namespace katydid::cli
