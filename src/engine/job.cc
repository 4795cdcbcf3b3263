#include "engine/job.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <set>
#include <span>
#include <utility>

#include "base/error.h"

namespace katydid {
namespace {

// Every byte of every reply is run past each stop string, on a thread that all requests share.
constexpr size_t kMaxStopStrings = 256;
constexpr size_t kMaxStopBytes = 16384;
constexpr size_t kMaxCompiledStopBytes = 128 << 10;
// These are copied for each prompt, and a salt is also hashed while scheduling and kept with its prefixes.
constexpr size_t kMaxStopTokens = 1024;
constexpr size_t kMaxSaltBytes = 4096;
// Dividing by less would only overflow.
constexpr float kLowestTemperature = 1e-6F;

int32_t longest_sequence(const EngineInfo& limits) {
  return static_cast<int32_t>(std::min<int64_t>(limits.context_length, limits.max_total_tokens));
}

std::set<int32_t> stop_tokens(const SamplingParameters& sampling, const EngineInfo& limits) {
  std::set<int32_t> tokens(sampling.stop_token_ids.begin(), sampling.stop_token_ids.end());
  if (!sampling.ignore_eos) tokens.insert(limits.eos_tokens.begin(), limits.eos_tokens.end());
  return tokens;
}

std::vector<LogitEdit> logit_edits(const Request& request, const EngineInfo& limits) {
  std::map<int32_t, LogitEdit> by_token;
  for (const auto& [token, bias] : request.sampling.logit_bias) by_token[token].bias = bias;
  // A constraint's masks see to min_tokens themselves.
  if (request.sampling.min_tokens > 0 && !request.sampling.constraint) {
    for (const int32_t token : stop_tokens(request.sampling, limits)) {
      by_token[token].banned_before =
          static_cast<int32_t>(request.prompt.size()) + request.sampling.min_tokens;
    }
  }
  std::vector<LogitEdit> edits;
  edits.reserve(by_token.size());
  for (const auto& [token, edit] : by_token) edits.push_back({token, edit.bias, edit.banned_before});
  return edits;
}

void require(bool holds, const char* field, std::string_view expected, const auto& value) {
  if (!holds) reject(field, "{} must be {}, but is {}", field, expected, value);
}

void check_token(const char* field, int32_t token, const EngineInfo& limits) {
  if (token >= 0 && token < limits.vocabulary_size) return;
  reject(field, "{} holds the token id {}, but this model's ids run from 0 to {}", field, token,
         limits.vocabulary_size - 1);
}

void check_lengths(const Request& request, const EngineInfo& limits) {
  const SamplingParameters& sampling = request.sampling;
  if (request.prompt.empty()) reject("prompt", "prompt is empty");
  const int32_t max_tokens = sampling.max_tokens.value_or(1);
  require(max_tokens >= 0, "max_tokens", "at least 0", max_tokens);
  require(sampling.min_tokens >= 0, "min_tokens", "at least 0", sampling.min_tokens);

  const int64_t prompt = std::ssize(request.prompt);
  const int64_t room = longest_sequence(limits) - prompt;
  const auto limit = [&] {
    return limits.context_length <= limits.max_total_tokens
               ? formatted("the maximum context length is {} tokens", limits.context_length)
               : formatted("the KV cache holds {} tokens (--max-total-tokens)", limits.max_total_tokens);
  };
  if (room < std::min(max_tokens, 1)) {
    reject("prompt", "prompt has {} tokens and leaves no room for a reply: {}", prompt, limit());
  }
  if (max_tokens > room) {
    reject("max_tokens", "max_tokens is {}, but a prompt of {} tokens leaves room for {}: {}", max_tokens,
           prompt, room, limit());
  }
  const int64_t most = sampling.max_tokens ? max_tokens : room;
  require(sampling.min_tokens <= most, "min_tokens", formatted("at most the reply's limit of {}", most),
          sampling.min_tokens);
}

// Each comparison is written so that a NaN fails it.
void check_distribution(const SamplingParameters& sampling) {
  require(sampling.temperature >= 0 && std::isfinite(sampling.temperature), "temperature",
          "finite and at least 0", sampling.temperature);
  require(sampling.top_k >= -1, "top_k", "at least 1, or 0 or -1 for no limit", sampling.top_k);
  require(sampling.top_p > 0 && sampling.top_p <= 1, "top_p", "above 0 and at most 1", sampling.top_p);
  require(sampling.min_p >= 0 && sampling.min_p <= 1, "min_p", "from 0 to 1", sampling.min_p);
  require(sampling.repetition_penalty > 0 && sampling.repetition_penalty <= 2, "repetition_penalty",
          "above 0 and at most 2", sampling.repetition_penalty);
  require(std::abs(sampling.frequency_penalty) <= 2, "frequency_penalty", "from -2 to 2",
          sampling.frequency_penalty);
  require(std::abs(sampling.presence_penalty) <= 2, "presence_penalty", "from -2 to 2",
          sampling.presence_penalty);
}

void check_stop_strings(const char* field, const std::vector<std::string>& stops, const EngineInfo& limits) {
  size_t bytes = 0;
  for (const std::string& stop : stops) bytes += stop.size();
  if (bytes > 0 && !limits.has_tokenizer) {
    reject(field, "{} needs a tokenizer, and none was loaded; use stop_token_ids", field);
  }
  if (stops.size() > kMaxStopStrings || bytes > kMaxStopBytes) {
    reject(field, "{} may hold {} strings and {} bytes in all, but has {} and {}", field, kMaxStopStrings,
           kMaxStopBytes, stops.size(), bytes);
  }
}

std::vector<StopPattern> compile_stop_patterns(const SamplingParameters& sampling) {
  std::vector<StopPattern> patterns;
  size_t bytes = 0;
  for (const std::string& source : sampling.stop_regex) {
    try {
      if (!source.empty()) bytes += patterns.emplace_back(source).compiled_bytes();
    } catch (const Error& error) {
      reject("stop_regex", "stop_regex {} is not a valid regular expression: {}", source, error.what());
    }
    if (bytes > kMaxCompiledStopBytes) {
      reject("stop_regex", "stop_regex may compile to {}; repeat its groups fewer times",
             formatted_bytes(kMaxCompiledStopBytes));
    }
  }
  return patterns;
}

void check_edits(const Request& request, const EngineInfo& limits) {
  const SamplingParameters& sampling = request.sampling;
  require(sampling.stop_token_ids.size() <= kMaxStopTokens, "stop_token_ids",
          formatted("at most {} ids long", kMaxStopTokens), sampling.stop_token_ids.size());
  for (const int32_t token : sampling.stop_token_ids) check_token("stop_token_ids", token, limits);
  for (const auto& [token, bias] : sampling.logit_bias) {
    check_token("logit_bias", token, limits);
    require(std::isfinite(bias), "logit_bias", "finite", bias);
  }
  if (const size_t edits = logit_edits(request, limits).size(); edits > kMaxLogitEdits) {
    reject(sampling.logit_bias.size() >= sampling.stop_token_ids.size() ? "logit_bias" : "stop_token_ids",
           "logit_bias, with the stop_token_ids that min_tokens holds back, may name {} tokens, but names {}",
           kMaxLogitEdits, edits);
  }
}

void check_constraint(const SamplingParameters& sampling, const EngineInfo& limits) {
  if (!sampling.constraint) return;
  const std::string& name = sampling.constraint->name;
  if (!limits.has_tokenizer) reject(name, "{} needs a tokenizer, and none was loaded", name);
  if (limits.eos_tokens.empty() && sampling.stop_token_ids.empty()) {
    reject(name, "{} needs stop_token_ids to end the reply with, as this model has no end-of-sequence token",
           name);
  }
}

void check_logprobs(const char* field, std::optional<int32_t> count, const EngineInfo& limits) {
  const int32_t most = std::min(kMaxTopLogprobs, limits.vocabulary_size);
  if (count) require(*count >= 0 && *count <= most, field, formatted("from 0 to {}", most), *count);
}

void check_task(const Request& request, const EngineInfo& limits) {
  if (request.pool && limits.task == Task::kGenerate) {
    reject("model",
           "this model generates text, and gives neither embeddings nor scores; for its embeddings, start it "
           "with --is-embedding");
  }
  if (!request.pool && limits.task != Task::kGenerate) {
    reject("model", "this model gives {}, and generates no text",
           limits.task == Task::kEmbed ? "embeddings" : "scores");
  }
  if (request.second_text) {
    require(limits.task == Task::kScore && *request.second_text >= 0, "second_text",
            "a position in a pair of texts, for a model that scores", *request.second_text);
  }
}

void check_pooling(const Request& request, const EngineInfo& limits) {
  require(request.n == 1, "n", "1 where nothing is generated", request.n);
  if (request.logprobs || request.prompt_logprobs) reject("logprobs", "logprobs need a model that generates");
  if (request.prompt.empty()) reject("prompt", "prompt is empty");
  if (std::ssize(request.prompt) > longest_sequence(limits)) {
    reject("prompt",
           "prompt has {} tokens, but the maximum context length is {} tokens; --allow-auto-truncate cuts "
           "texts to fit",
           request.prompt.size(), longest_sequence(limits));
  }
}

}  // namespace

void validate_request(const Request& request, const EngineInfo& limits) {
  require(request.n >= 1 && request.n <= kMaxChoices, "n", formatted("from 1 to {}", kMaxChoices), request.n);
  check_task(request, limits);
  if (request.pool) {
    check_pooling(request, limits);
  } else {
    check_lengths(request, limits);
  }
  for (const int32_t token : request.prompt) check_token("prompt", token, limits);
  check_distribution(request.sampling);
  check_stop_strings("stop", request.sampling.stop, limits);
  check_stop_strings("stop_regex", request.sampling.stop_regex, limits);
  compile_stop_patterns(request.sampling);
  check_edits(request, limits);
  check_constraint(request.sampling, limits);
  check_logprobs("logprobs", request.logprobs, limits);
  check_logprobs("prompt_logprobs", request.prompt_logprobs, limits);
  require(request.listed_tokens.size() <= kMaxListedTokens, "listed_tokens",
          formatted("at most {} ids long", kMaxListedTokens), request.listed_tokens.size());
  for (const int32_t token : request.listed_tokens) check_token("listed_tokens", token, limits);
  require(request.cache_salt.size() <= kMaxSaltBytes, "cache_salt",
          formatted("at most {} bytes long", kMaxSaltBytes), request.cache_salt.size());
}

Job make_job(RequestId id, Request request, const EngineInfo& limits, uint64_t spare_seed,
             std::shared_ptr<const Grammar> grammar) {
  if (request.pool) request.sampling = {.max_tokens = 0};
  Job job{.id = id, .request = std::move(request)};
  const SamplingParameters& sampling = job.request.sampling;
  job.final_length =
      sampling.max_tokens ? job.prompt_length() + *sampling.max_tokens : longest_sequence(limits);
  job.edits = logit_edits(job.request, limits);
  const std::set<int32_t> stops = stop_tokens(sampling, limits);
  job.stop_tokens.assign(stops.begin(), stops.end());
  job.stop_patterns = compile_stop_patterns(sampling);
  if (grammar) {
    std::vector<int32_t>& kept = job.request.sampling.kept_special_tokens;
    kept.insert(kept.end(), grammar->special_tokens().begin(), grammar->special_tokens().end());
    job.grammar = std::move(grammar);
    std::ranges::copy_if(limits.eos_tokens, std::back_inserter(job.end_tokens),
                         [&](int32_t token) { return token >= 0 && token < limits.vocabulary_size; });
  }

  const bool greedy = sampling.temperature < kLowestTemperature || sampling.top_k == 1;
  job.sampling = {
      .seed = sampling.seed.value_or(spare_seed),
      .temperature = greedy ? 0 : sampling.temperature,
      .top_k = sampling.top_k > 0 && sampling.top_k < limits.vocabulary_size ? sampling.top_k : 0,
      .top_p = sampling.top_p,
      .min_p = sampling.min_p,
      .repetition_penalty = sampling.repetition_penalty,
      .frequency_penalty = sampling.frequency_penalty,
      .presence_penalty = sampling.presence_penalty,
      .edit_count = static_cast<int32_t>(job.edits.size()),
      .top_logprobs = job.request.logprobs.value_or(-1),
      .listed_count = job.request.logprobs ? static_cast<int32_t>(job.request.listed_tokens.size()) : 0,
  };
  return job;
}

}  // namespace katydid
