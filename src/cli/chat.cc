#include <unistd.h>

#include <iostream>
#include <memory>

#include "base/error.h"
#include "cli/commands.h"
#include "cli/engine_flags.h"
#include "cli/replies.h"

namespace katydid::cli {
namespace {

// A terminal drops whatever is typed or pasted into a line beyond this.
constexpr size_t kTerminalLineBytes = 4095;

struct ChatFlags {
  EngineFlags engine;
  ReplyFlags reply;
};

std::optional<std::string> read_line(bool interactive) {
  if (interactive) std::cerr << "\n> " << std::flush;
  std::string line;
  if (std::getline(std::cin, line)) return plain_input(line + '\n');
  if (interactive) std::cerr << '\n';
  return std::nullopt;
}

void chat(const ChatFlags& flags) {
  Engine engine = flags.engine.start();
  if (!engine.info().has_chat_template) {
    fail("this model has no chat template; give one with --chat-template, or use katydid generate");
  }
  const SamplingParameters sampling = flags.reply.sampling(engine, flags.engine.options());
  const std::shared_ptr<const Adapter> adapter = sole_adapter(engine);
  // A bad flag should be told now, not after the first message has been typed.
  engine.validate({.prompt = {0}, .sampling = sampling});

  const bool interactive = isatty(STDIN_FILENO) != 0;
  if (interactive) std::cerr << "Ctrl-C stops a reply, /clear starts afresh, and /exit or Ctrl-D leaves.\n";
  std::vector<ChatMessage> turns;
  while (const std::optional<std::string> line = read_line(interactive)) {
    if (line == "/exit") return;
    if (line == "/clear") turns.clear();
    if (line == "/clear" || line->find_first_not_of(" \t") == std::string::npos) continue;
    if (interactive && line->size() >= kTerminalLineBytes) {
      std::cerr << "The terminal cut that line short, so it was dropped; pipe long text to katydid generate "
                   "--chat.\n";
      continue;
    }
    turns.push_back({"user", *line});
    try {
      const Event reply = print_reply(
          engine,
          {.prompt = flags.reply.chat_prompt(engine, turns), .sampling = sampling, .adapter = adapter});
      turns.push_back({"assistant", reply.text});
      if (reply.finish_reason == FinishReason::kLength) {
        std::cerr << (sampling.max_tokens ? "(cut off by --max-tokens)\n"
                                          : "(the context is full; /clear starts afresh)\n");
      }
    } catch (const InvalidRequest& error) {
      if (!interactive) throw;
      turns.pop_back();
      std::cerr << error.what() << "\nThat message was dropped; /clear drops the earlier ones too.\n";
    }
  }
}

}  // namespace

void add_chat(Command parent) {
  Command command = parent.add_command("chat", "Chat with a model in the terminal");
  const auto flags = std::make_shared<ChatFlags>();
  flags->reply.add_to(command);
  flags->engine.add_to(command);
  command.set_action([flags] { flags->engine.run([&] { chat(*flags); }); });
}

}  // namespace katydid::cli
