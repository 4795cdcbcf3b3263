#include "cli/replies.h"

#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <memory>
#include <mutex>
#include <tuple>
#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "cli/engine_flags.h"
#include "cli/signals.h"

namespace katydid::cli {
namespace {

struct Inbox {
  std::mutex mutex;
  std::condition_variable changed;
  std::vector<Event> events;

  void put(Event event) {
    const std::lock_guard lock(mutex);
    events.push_back(std::move(event));
    changed.notify_one();
  }

  // Gives up after a moment, so that the caller can look for a signal.
  std::vector<Event> take() {
    std::unique_lock lock(mutex);
    changed.wait_for(lock, std::chrono::milliseconds(50), [this] { return !events.empty(); });
    return std::exchange(events, {});
  }
};

void print(const std::string& text) {
  std::fwrite(text.data(), 1, text.size(), stdout);
  if (std::fflush(stdout) != 0) fail("cannot write to standard output");
}

}  // namespace

void ReplyFlags::add_to(Command command) {
  using Sampling = SamplingParameters;
  command.begin_group("Reply");
  command.add_value("--system", "TEXT", "The system message of a chat",
                    [this](const Argument& value) { system_ = value.text; });
  add_template_variables_flag(command, template_variables_);
  command.add_value("--max-tokens,--max-new-tokens", "N", "The longest reply", [this](const Argument& value) {
    changes_.emplace_back([count = value.integer(0)](Sampling& sampling) { sampling.max_tokens = count; });
  });
  const std::tuple<const char*, const char*, float Sampling::*> numbers[] = {
      {"--temperature", "0 is greedy", &Sampling::temperature},
      {"--top-p", "Draw from the likeliest tokens that hold this much probability", &Sampling::top_p},
      {"--min-p", "Drop tokens below this share of the likeliest's probability", &Sampling::min_p},
      {"--repetition-penalty", "1 is off", &Sampling::repetition_penalty},
      {"--frequency-penalty", "0 is off", &Sampling::frequency_penalty},
      {"--presence-penalty", "0 is off", &Sampling::presence_penalty},
  };
  for (const auto& [name, help, field] : numbers) {
    command.add_value(name, "X", help, [this, member = field](const Argument& value) {
      changes_.emplace_back([member, number = static_cast<float>(value.number())](Sampling& sampling) {
        sampling.*member = number;
      });
    });
  }
  command.add_value(
      "--top-k", "N", "Draw from this many of the likeliest tokens", [this](const Argument& value) {
        changes_.emplace_back([count = static_cast<int32_t>(value.integer(-1))](Sampling& sampling) {
          sampling.top_k = count;
        });
      });
  command.add_value(
      "--stop", "TEXT", "End the reply before this; may be repeated", [this](const Argument& value) {
        changes_.emplace_back([text = value.text](Sampling& sampling) { sampling.stop.push_back(text); });
      });
  command.add_switch("--ignore-eos", "Go on past the end-of-sequence token", [this] {
    changes_.emplace_back([](Sampling& sampling) { sampling.ignore_eos = true; });
  });
}

SamplingParameters ReplyFlags::sampling(const Engine& engine, const EngineOptions& options) const {
  SamplingParameters sampling = engine.info().default_sampling;
  sampling.seed = options.seed;
  for (const auto& change : changes_) change(sampling);
  return sampling;
}

std::vector<int32_t> ReplyFlags::chat_prompt(const Engine& engine,
                                             const std::vector<ChatMessage>& turns) const {
  Json messages = Json::array();
  if (system_) messages.push_back({{"role", "system"}, {"content", *system_}});
  for (const ChatMessage& turn : turns) messages.push_back({{"role", turn.role}, {"content", turn.content}});
  return engine.tokenize_chat(
      Conversation{.messages = json_text(messages), .variables = template_variables_});
}

const char* ReplyFlags::chat_only_flag() const {
  if (system_) return "--system";
  return template_variables_.empty() ? nullptr : "--default-chat-template-kwargs";
}

Event print_reply(Engine& engine, Request request) {
  const SignalCatcher interrupt(SIGINT);
  const auto inbox = std::make_shared<Inbox>();
  const RequestId id =
      engine.submit(std::move(request), [inbox](Event event) { inbox->put(std::move(event)); });
  Event reply;
  while (reply.finish_reason == FinishReason::kNone) {
    if (interrupt.caught()) engine.abort(id);
    for (Event& event : inbox->take()) {
      print(event.text);
      reply.append(std::move(event));
    }
  }
  print("\n");
  if (reply.finish_reason == FinishReason::kError) throw Error(reply.error);
  return reply;
}

std::string plain_input(std::string text) {
  if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
  std::string plain;
  for (const char letter : text) {
    if (letter == '\n' && plain.ends_with('\r')) plain.pop_back();
    plain += letter;
  }
  if (plain.ends_with('\n')) plain.pop_back();
  return plain;
}

}  // namespace katydid::cli
