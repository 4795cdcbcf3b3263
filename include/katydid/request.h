#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

namespace katydid {

class Adapter;  // katydid/adapters.h

// A form that the text of a reply must have.
struct Constraint {
  enum class Kind : uint8_t { kJsonSchema, kRegex, kEbnf, kStructuralTag };

  Kind kind = Kind::kJsonSchema;
  std::string source;
  std::string name = "constraint";  // what errors call it
};

// How tokens are chosen, and when to stop. The defaults change nothing about the model's distribution.
struct SamplingParameters {
  // When unset, generation runs until the context is full. 0 only reads the prompt.
  std::optional<int32_t> max_tokens;
  // No stop takes effect until this many tokens have been generated.
  int32_t min_tokens = 0;

  float temperature = 1;         // 0 is greedy
  int32_t top_k = 0;             // 0 and -1 are off
  float top_p = 1;               // in (0, 1]
  float min_p = 0;               // in [0, 1]
  float repetition_penalty = 1;  // in (0, 2]; counts the prompt too
  float frequency_penalty = 0;   // in [-2, 2]
  float presence_penalty = 0;    // in [-2, 2]
  std::map<int32_t, float> logit_bias;
  // The same seed gives the same draws. Each choice of a request has draws of its own.
  std::optional<uint64_t> seed;
  // A reply ends once its constraint allows nothing more, whatever min_tokens and ignore_eos say.
  std::shared_ptr<const Constraint> constraint;

  std::vector<std::string> stop;
  // Regular expressions in PCRE2's dialect, searched for in the reply so far after each token. A match is
  // treated as a stop string is. One that needs too much work ends the request with an error.
  std::vector<std::string> stop_regex;
  std::vector<int32_t> stop_token_ids;
  // Generates on past the model's end-of-sequence tokens. The stops above still apply.
  bool ignore_eos = false;
  // Keeps the stop string, or the stop token's text, at the end of the text.
  bool keep_stop_text = false;
  bool skip_special_tokens = true;
  // Special tokens that stay in the text all the same, such as those that mark a function call.
  std::vector<int32_t> kept_special_tokens;
};

struct Request {
  std::vector<int32_t> prompt;
  SamplingParameters sampling;
  // How many choices to generate.
  int32_t n = 1;
  // When set, each generated token comes with its log-probability and this many of the likeliest tokens.
  std::optional<int32_t> logprobs;
  // The same for each prompt token but the first. Such a prompt is computed afresh, whatever is cached.
  std::optional<int32_t> prompt_logprobs;
  // Wherever either of those gives log-probabilities, it gives these tokens' too.
  std::vector<int32_t> listed_tokens;
  // Requests share cached prefixes only with those that have the same salt.
  std::string cache_salt;
  // Higher ones leave the queue first, and are the last to be preempted when the KV cache is full.
  int64_t priority = 0;

  // Asks for Event::pooled in place of tokens, as every request must of a model that does not generate.
  bool pool = false;
  // Where the prompt is a pair of texts, the position of the second, whose tokens have type 1.
  std::optional<int32_t> second_text;

  // A LoRA adapter that the engine has loaded; see Engine::adapter. Null for the model alone.
  std::shared_ptr<const Adapter> adapter;
};

struct TokenLogprob {
  int32_t token = 0;
  float logprob = 0;

  bool operator==(const TokenLogprob&) const = default;
};

// The model's own log-probabilities at one position, before penalties, biases and temperature.
struct PositionLogprobs {
  int32_t token = 0;
  float logprob = 0;
  std::vector<TokenLogprob> top;     // likeliest first
  std::vector<TokenLogprob> listed;  // those of Request::listed_tokens

  bool operator==(const PositionLogprobs&) const = default;
};

enum class FinishReason : uint8_t {
  kNone,    // more is to come
  kStop,    // a stop string, a stop token or the end of the sequence
  kLength,  // max_tokens, or a full context
  kAbort,
  kError,
};

// What is new in one choice of a request. Every choice ends with exactly one event that has a finish reason.
struct Event {
  int32_t choice = 0;
  // A token that ends the choice is included.
  std::vector<int32_t> tokens;
  // Valid UTF-8. It can lag behind the tokens, while a character is incomplete or a stop string may be
  // forming.
  std::string text;
  // One for each of `tokens`, when asked for.
  std::vector<PositionLogprobs> logprobs;
  // When asked for, all in each choice's first event: entry i is for prompt token i + 1.
  std::vector<PositionLogprobs> prompt_logprobs;
  // For Request::pool: the prompt's embedding, or its score for each label.
  std::vector<float> pooled;

  FinishReason finish_reason = FinishReason::kNone;
  // With kStop, the token, the string or the regular expression.
  std::variant<std::monostate, int32_t, std::string> matched_stop;
  // With kError, the cause.
  std::string error;
  // Whether every choice has now finished, so that no event follows.
  bool last = false;

  // This choice's counts so far.
  int32_t prompt_tokens = 0;
  int32_t cached_tokens = 0;  // of the prompt, taken from the prefix cache
  int32_t completion_tokens = 0;
  int32_t preemptions = 0;    // how often it had to give up its part of the KV cache
  int32_t verifications = 0;  // steps in which it had drafts
  int32_t drafted_tokens = 0;
  int32_t accepted_tokens = 0;  // of those drafted
  // How long it waited for its first step.
  double queue_seconds = 0;
  // Of the weights in use; see Engine::update_weights.
  std::string weight_version;

  // Adds a later event of the same choice, so that this one stands for both.
  void append(Event later);
};

}  // namespace katydid
