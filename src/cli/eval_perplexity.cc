#include <algorithm>
#include <cmath>
#include <cstdio>
#include <deque>
#include <future>
#include <memory>

#include "base/error.h"
#include "base/file.h"
#include "base/json.h"
#include "checkpoint/hub/progress.h"
#include "cli/commands.h"
#include "cli/engine_flags.h"
#include "cli/replies.h"
#include "text/unicode.h"

namespace katydid::cli {
namespace {

constexpr int32_t kDefaultWindow = 2048;
// Enough to fill any step.
constexpr int64_t kTokensInFlight = 1 << 16;

struct PerplexityFlags {
  EngineFlags engine;
  std::string text;
  std::optional<int32_t> window;
  std::optional<int32_t> most_windows;
  bool json = false;
};

using Window = std::vector<int32_t>;

std::string read_text(const std::string& path) {
  if (path.empty()) fail("name a file of text with --text");
  std::string text = plain_input(read_text_file(path));
  if (const size_t offset = unicode::find_invalid(text); offset != std::string::npos) {
    fail("{}: line {} is not UTF-8", path, 1 + std::count(text.data(), text.data() + offset, '\n'));
  }
  if (text.empty()) fail("{} is empty", path);
  return text;
}

// What the tokenizer puts before any text, such as BOS.
Window opening_tokens(const Engine& engine) {
  Window tokens = engine.tokenize("a");
  tokens.erase(std::ranges::search(tokens, engine.tokenize("a", false)).begin(), tokens.end());
  return tokens;
}

// The last may be shorter, and is left out if it has no second token to score.
std::vector<Window> cut_windows(const Engine& engine, const std::string& text, int32_t length) {
  const Window opening = opening_tokens(engine);
  const int64_t step = length - std::ssize(opening);
  if (step < 1) fail("--window must be more than the {} tokens that open each text", opening.size());
  const std::vector<int32_t> tokens = engine.tokenize(text, false);
  std::vector<Window> windows;
  for (int64_t first = 0; first < std::ssize(tokens); first += step) {
    Window window = opening;
    window.insert(window.end(), tokens.begin() + first,
                  tokens.begin() + std::min(first + step, std::ssize(tokens)));
    if (window.size() > 1) windows.push_back(std::move(window));
  }
  return windows;
}

std::future<Event> submit(Engine& engine, const Window& window) {
  const auto whole = std::make_shared<std::promise<Event>>();
  engine.submit({.prompt = window,
                 .sampling = {.max_tokens = 0},
                 .prompt_logprobs = 0,
                 .adapter = sole_adapter(engine)},
                [whole, reply = Event()](Event event) mutable {
                  const bool last = event.last;
                  reply.append(std::move(event));
                  if (last) whole->set_value(std::move(reply));
                });
  return whole->get_future();
}

struct Score {
  double loss = 0;  // the sum of minus the log-probabilities
  int64_t tokens = 0;
};

// Only the text counts, however many tokens open a window.
Score score(Engine& engine, const std::vector<Window>& windows) {
  const size_t unscored = std::max<size_t>(opening_tokens(engine).size(), 1);
  const size_t ahead = 1 + kTokensInFlight / windows.front().size();
  Progress progress("Scoring", 0, windows.size(), true, "windows");
  std::deque<std::future<Event>> replies;
  Score total;
  for (size_t index = 0; index < windows.size(); ++index) {
    while (replies.size() <= ahead && index + replies.size() < windows.size()) {
      replies.push_back(submit(engine, windows[index + replies.size()]));
    }
    const Event reply = replies.front().get();
    replies.pop_front();
    if (reply.finish_reason == FinishReason::kError) fail("window {}: {}", index + 1, reply.error);
    KATYDID_CHECK(reply.prompt_logprobs.size() + 1 == windows[index].size());
    for (size_t token = unscored; token < windows[index].size(); ++token, ++total.tokens) {
      total.loss -= reply.prompt_logprobs[token - 1].logprob;
    }
    progress.advance(1);
  }
  return total;
}

void evaluate(const PerplexityFlags& flags) {
  const std::string text = read_text(flags.text);
  Engine engine = flags.engine.start();
  const EngineInfo& info = engine.info();
  if (info.task != Task::kGenerate) fail("only a model that generates has a perplexity");
  const auto longest = static_cast<int32_t>(std::min<int64_t>(info.context_length, info.max_total_tokens));
  const int32_t length = flags.window.value_or(std::min(kDefaultWindow, longest));
  if (length > longest) {
    fail("--window is {}, but {} is {}", length,
         longest == info.context_length ? "--context-length" : "--max-total-tokens", longest);
  }
  if (length < 2) fail("a window needs two tokens, and the context has room for {}", length);
  std::vector<Window> windows = cut_windows(engine, text, length);
  if (windows.empty())
    fail("{} is too short: its first token cannot be scored, and it has no other", flags.text);
  windows.resize(std::min<size_t>(windows.size(), flags.most_windows.value_or(INT32_MAX)));

  const Score total = score(engine, windows);
  const double loss = total.loss / static_cast<double>(total.tokens);
  const std::string result =
      flags.json ? json_text({{"perplexity", std::exp(loss)},
                              {"loss", loss},
                              {"tokens", total.tokens},
                              {"windows", windows.size()},
                              {"window", length},
                              {"device", info.device}})
                 : formatted("perplexity {:.4f} over {} tokens, in {} window{} of up to {}", std::exp(loss),
                             total.tokens, windows.size(), windows.size() == 1 ? "" : "s", length);
  std::puts(result.c_str());
}

}  // namespace

void add_eval_perplexity(Command parent) {
  Command command = parent.add_command("perplexity", "Measure how well a model predicts a text");
  const auto flags = std::make_shared<PerplexityFlags>();
  command.begin_group("Text");
  command.add_text("--text", "FILE", "In UTF-8; required", flags->text);
  command.add_count("--window", "Tokens scored together (default 2048, or the context)", flags->window, 2);
  command.add_count("--max-windows", "Score only this many, from the start", flags->most_windows);
  command.add_switch("--json", "Print one JSON object", flags->json);
  flags->engine.add_to(command);
  command.set_action([flags] { flags->engine.run([&] { evaluate(*flags); }); });
}

}  // namespace katydid::cli
