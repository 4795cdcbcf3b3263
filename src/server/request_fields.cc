#include "server/request_fields.h"

#include <algorithm>
#include <charconv>
#include <random>
#include <string_view>

#include "base/error.h"
#include "base/json.h"
#include "engine/job.h"
#include "server/constraint_fields.h"

namespace katydid::server {
namespace {

constexpr size_t kMaxLabelBytes = 1024;
// Objects keep their order, so finding a member is a linear search and merging two of them is quadratic.
constexpr size_t kMaxMembers = 16384;
// Far above any real text's average, so that a hopeless prompt is refused without the cost of tokenizing it.
constexpr size_t kMaxBytesPerToken = 256;

constexpr std::string_view kUnsupportedFields[] = {
    // Other servers' constraints.
    "grammar", "structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar",
    "bad_words", "allowed_token_ids",
    // Other ways to decode.
    "use_beam_search", "custom_logit_processor", "logits_processors", "thinking_token_budget",
    "max_thinking_tokens", "repetition_detection",
    // Other inputs.
    "suffix", "truncate_prompt_tokens", "chat_template", "functions", "prompt_embeds", "input_embeds",
    "image_data", "audio_data", "video_data", "web_search_options", "session_params",
    // Other outputs.
    "audio", "prompt_logprobs", "return_hidden_states", "return_routed_experts", "return_meta_info",
    "logprob_token_ids", "token_ids_logprob"};

std::map<int32_t, float> read_logit_bias(const Field& field) {
  std::map<int32_t, float> biases;
  if (field.object() == nullptr) return biases;
  for (const auto& [key, value] : field.json().get_ref<const Json::object_t&>()) {
    int32_t token = 0;
    const auto [end, error] = std::from_chars(key.data(), key.data() + key.size(), token);
    if (error != std::errc() || end != key.data() + key.size()) {
      reject(field.name(), "logit_bias must have token ids as keys, not \"{}\"", key.substr(0, 40));
    }
    if (!value.is_number()) reject(field.name(), "logit_bias must give a number for token {}", token);
    biases[token] = value.get<float>();
  }
  return biases;
}

bool has_wide_object(const Json& value) {
  if (value.is_object() && value.size() > kMaxMembers) return true;
  return value.is_structured() && std::any_of(value.begin(), value.end(), has_wide_object);
}

void refuse_wide_objects(const Json& body) {
  if (!body.is_object()) return;
  if (body.size() > kMaxMembers) reject("", "the request's body may have at most {} members", kMaxMembers);
  for (const auto& [key, value] : body.get_ref<const Json::object_t&>()) {
    if (!has_wide_object(value)) continue;
    const std::string name = key.substr(0, 64);
    reject(name, "an object in {} has more than {} members", name, kMaxMembers);
  }
}

}  // namespace

Json parse_body(const std::string& body) {
  Json json;
  try {
    json = parse_json(body, "the request's body");
  } catch (const Error& error) {
    throw InvalidRequest("", error.what());
  }
  refuse_wide_objects(json);
  return json;
}

void refuse_unsupported_fields(const Field& fields, std::string_view supported) {
  for (const std::string_view name : kUnsupportedFields) {
    const Field field = fields[name];
    if (!field.is_blank() && name != supported) reject(field.name(), "{} is not supported", field.name());
  }
}

std::optional<std::string> read_label(const Field& field) {
  std::optional<std::string> label = field.string();
  if (label && label->size() > kMaxLabelBytes) {
    reject(field.name(), "{} must be at most {} bytes long, but is {}", field.name(), kMaxLabelBytes,
           label->size());
  }
  return label;
}

std::string random_name() {
  thread_local std::mt19937_64 random(uint64_t{std::random_device()()} << 32 | std::random_device()());
  return formatted("{:016x}{:016x}", random(), random());
}

std::string read_cache_salt(const Field& salt, const Field& extra_key) {
  const std::string text = read_label(salt).value_or("");
  const std::optional<std::string> key = read_label(extra_key);
  return key ? json_text(Json::array({text, *key})) : text;
}

int64_t read_priority(const Field& field, const ServingOptions& options) {
  if (!options.priority_scheduling) return 0;
  const int64_t priority = field.integer().value_or(0);
  return options.low_priority_values_first ? -priority : priority;
}

SamplingParameters read_sampling_fields(const Field& fields, SamplingParameters sampling) {
  const auto read_number = [&](std::string_view name, float& value) {
    value = fields[name].number().value_or(value);
  };
  read_number("temperature", sampling.temperature);
  read_number("top_p", sampling.top_p);
  read_number("min_p", sampling.min_p);
  read_number("repetition_penalty", sampling.repetition_penalty);
  read_number("frequency_penalty", sampling.frequency_penalty);
  read_number("presence_penalty", sampling.presence_penalty);
  sampling.top_k = fields["top_k"].integer().value_or(sampling.top_k);
  sampling.logit_bias = read_logit_bias(fields["logit_bias"]);

  sampling.seed = fields.first_of({"seed", "sampling_seed"}).bits();
  // Many clients send -1 to mean that there is no seed.
  if (sampling.seed == ~uint64_t{0}) sampling.seed.reset();

  sampling.constraint = read_constraint(fields);
  sampling.stop = fields["stop"].strings();
  std::erase(sampling.stop, "");
  sampling.stop_regex = fields["stop_regex"].strings();
  sampling.stop_token_ids = fields["stop_token_ids"].integers();
  sampling.ignore_eos = fields["ignore_eos"].boolean().value_or(false);
  sampling.keep_stop_text = fields["no_stop_trim"].boolean().value_or(false) ||
                            fields["include_stop_str_in_output"].boolean().value_or(false);
  sampling.skip_special_tokens = fields["skip_special_tokens"].boolean().value_or(true);
  return sampling;
}

std::vector<int32_t> tokenize_prompt(const Engine& engine, const std::string& text, const std::string& name,
                                     bool add_special_tokens) {
  const int32_t context = engine.info().context_length;
  if (text.size() > static_cast<size_t>(context) * kMaxBytesPerToken) {
    reject(name, "{} is {} of text, which cannot fit the context length of {} tokens", name,
           formatted_bytes(text.size()), context);
  }
  return engine.tokenize(text, add_special_tokens);
}

void fit_default_limit(Request& request, const EngineInfo& info) {
  std::optional<int32_t>& limit = request.sampling.max_tokens;
  if (!limit) return;
  limit = std::max(*limit, request.sampling.min_tokens);
  if (std::ssize(request.prompt) + *limit > std::min<int64_t>(info.context_length, info.max_total_tokens))
    limit.reset();
}

void validate_as_named(const Engine& engine, const Request& request, const ClientNames& names) {
  try {
    validate_request(request, engine.info());
  } catch (const InvalidRequest& error) {
    const auto found = names.find(error.field());
    if (found == names.end() || found->second == error.field()) throw;
    const std::string_view message = error.what();
    const std::string& name = found->second;
    if (error.field() != "prompt" && message.starts_with(error.field() + " ")) {
      reject(name, "{}{}", name, message.substr(error.field().size()));
    }
    reject(name, "{}: {}", name, message);
  }
}

}  // namespace katydid::server
