#include <unistd.h>

#include <algorithm>
#include <iostream>
#include <iterator>
#include <memory>

#include "base/error.h"
#include "cli/commands.h"
#include "cli/engine_flags.h"
#include "cli/replies.h"

namespace katydid::cli {
namespace {

// A model that only continues text may never stop by itself.
constexpr int64_t kDefaultRawTokens = 128;

struct GenerateFlags {
  EngineFlags engine;
  ReplyFlags reply;
  std::optional<std::string> prompt;
  bool chat = false;
};

std::string read_prompt(const GenerateFlags& flags) {
  if (flags.prompt && flags.prompt != "-") return *flags.prompt;
  if (isatty(STDIN_FILENO) != 0) std::cerr << "Type the prompt, then Ctrl-D.\n";
  return plain_input({std::istreambuf_iterator<char>(std::cin), {}});
}

void generate(const GenerateFlags& flags) {
  if (const char* flag = flags.reply.chat_only_flag(); flag && !flags.chat) fail("{} needs --chat", flag);
  const std::string prompt = read_prompt(flags);
  if (!flags.engine.options().chat_template.empty() && !flags.chat) fail("--chat-template needs --chat");
  Engine engine = flags.engine.start();
  Request request{
      .prompt = flags.chat ? flags.reply.chat_prompt(engine, {{"user", prompt}}) : engine.tokenize(prompt),
      .sampling = flags.reply.sampling(engine, flags.engine.options()),
      .adapter = sole_adapter(engine)};
  const EngineInfo& info = engine.info();
  const int64_t room =
      std::min<int64_t>(info.context_length, info.max_total_tokens) - std::ssize(request.prompt);
  if (!flags.chat && !request.sampling.max_tokens && room > kDefaultRawTokens) {
    request.sampling.max_tokens = kDefaultRawTokens;
  }
  if (print_reply(engine, std::move(request)).finish_reason == FinishReason::kAbort) fail("interrupted");
}

}  // namespace

void add_generate(Command parent) {
  Command command = parent.add_command("generate", "Print a model's reply to one prompt");
  const auto flags = std::make_shared<GenerateFlags>();
  command.add_switch("--chat", "Send the prompt as a user's message, instead of continuing it", flags->chat);
  flags->reply.add_to(command);
  flags->engine.add_to(command);
  const auto set_prompt = [&prompt = flags->prompt](const Argument& value) {
    if (prompt) fail("two prompts were given");
    prompt = value.text;
  };
  command.add_value("PROMPT", "", "Read from standard input when absent or -", set_prompt);
  command.add_value("--prompt", "TEXT", "In place of the positional argument", set_prompt);
  command.set_action([flags] {
    if (!flags->prompt) flags->prompt = flags->engine.take_spare_positional();
    flags->engine.run([&] { generate(*flags); });
  });
}

}  // namespace katydid::cli
