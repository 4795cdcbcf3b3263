#include <sys/resource.h>

#include <chrono>
#include <memory>
#include <thread>

#include "base/error.h"
#include "base/log.h"
#include "cli/commands.h"
#include "cli/engine_flags.h"
#include "cli/signals.h"
#include "server/server.h"

namespace katydid::cli {
namespace {

// Shorter than the ten seconds after which a container is killed.
constexpr auto kDrainTime = std::chrono::seconds(5);

struct ServeFlags {
  EngineFlags engine;
  server::ServerOptions server;
};

// Every stream holds a descriptor, and the usual soft limit is 1024.
void raise_descriptor_limit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

void serve(ServeFlags& flags) {
  const std::string model = flags.engine.options().model;
  std::string& name = flags.server.serving.model_name;
  if (name.empty()) name = model;
  raise_descriptor_limit();
  // A closed log pipe is no reason to stop serving.
  std::signal(SIGPIPE, SIG_IGN);
  // Loading leaves nothing to wind down. The handlers are explicit because a container's first process gets
  // no default ones.
  for (const int signal : {SIGINT, SIGTERM}) std::signal(signal, [](int) { _exit(0); });

  auto server = std::make_unique<server::Server>(flags.server);
  Engine engine = flags.engine.start();
  const SignalCatcher interrupt(SIGINT);
  const SignalCatcher terminate(SIGTERM);
  server->start(std::move(engine));
  log_message(LogLevel::kInfo, "serving {} at {}", name, server->url());

  while (!interrupt.caught() && !terminate.caught()) {
    // A failed device does not recover within a process, and a supervisor restarts only one that has ended.
    if (const std::optional<std::string> failure = server->failure()) throw Error(*failure);
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
  }
  log_line(LogLevel::kInfo, "shutting down");
  if (terminate.caught()) server->drain(kDrainTime);
  server.reset();
}

}  // namespace

void add_serve(Command parent) {
  Command command = parent.add_command("serve", "Serve a model over OpenAI's HTTP API");
  const auto flags = std::make_shared<ServeFlags>();
  server::ServerOptions& options = flags->server;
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
  command.add_text("--served-model-name", "NAME", "The model's name in the API", options.serving.model_name);
  command.add_value("--max-queued-requests", "N", "Answer 503 while this many sequences wait",
                    [&options](const Argument& value) { options.max_queued_requests = value.integer(1); });
  command.add_value("--sampling-defaults,--generation-config", "SOURCE",
                    "model (default) reads generation_config.json for chat; openai does not",
                    [&options](const Argument& value) {
                      value.require_one_of({"model", "openai", "auto", "vllm"});
                      options.serving.model_sampling_defaults = value.text == "model" || value.text == "auto";
                    });
  add_template_variables_flag(command, options.serving.default_template_variables);
  flags->engine.add_to(command);
  command.set_action([flags] { serve(*flags); });
}

}  // namespace katydid::cli
