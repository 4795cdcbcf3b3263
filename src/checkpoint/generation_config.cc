#include "checkpoint/generation_config.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "base/log.h"

namespace katydid {
namespace {

void add_end_tokens(const Config& config, std::vector<int32_t>& ids) {
  for (const int32_t id : config.get<std::vector<int32_t>>("eos_token_id", {})) {
    // Some converters write -1 for "none".
    if (id >= 0 && std::find(ids.begin(), ids.end(), id) == ids.end()) ids.push_back(id);
  }
}

std::optional<float> find_between(const Config& config, std::string_view key, float lowest, float highest) {
  const std::optional<float> value = config.find<float>(key);
  if (value && (*value < lowest || *value > highest)) {
    config.refuse(key, formatted("must be from {} to {}, not {}", lowest, highest, *value));
  }
  return value;
}

// Settings that change what transformers generates, and that no request here can ask for.
void warn_of_unused(const Config& config) {
  constexpr std::pair<const char*, double> kNeutralNumbers[] = {
      {"num_beams", 1},  {"no_repeat_ngram_size", 0}, {"typical_p", 1},  {"epsilon_cutoff", 0},
      {"eta_cutoff", 0}, {"min_new_tokens", 0},       {"min_length", 0}, {"guidance_scale", 1}};
  std::string unused;
  const auto add = [&](const char* key) { unused += formatted("{}{}", unused.empty() ? "" : ", ", key); };
  for (const auto& [key, neutral] : kNeutralNumbers) {
    if (config.get<double>(key, neutral) != neutral) add(key);
  }
  for (const char* key : {"bad_words_ids", "begin_suppress_tokens", "forced_bos_token_id",
                          "forced_eos_token_id", "sequence_bias", "stop_strings", "suppress_tokens"}) {
    if (config.has(key)) add(key);
  }
  if (!unused.empty()) log_message(LogLevel::kWarning, "{}: not applying {}", config.source(), unused);
}

}  // namespace

GenerationConfig read_generation_config(const std::filesystem::path& folder, const Config& model_config) {
  const std::filesystem::path path = folder / "generation_config.json";
  // A link whose target is gone is reported, since going on without the file would change the answers.
  std::error_code ignored;
  const bool present = std::filesystem::exists(std::filesystem::symlink_status(path, ignored));
  const Config config = present ? Config::from_file(path) : Config::from_text("{}");

  warn_of_unused(config);

  GenerationConfig result;
  add_end_tokens(config, result.eos_token_ids);
  add_end_tokens(model_config, result.eos_token_ids);
  if (const auto text = model_config.section("text_config")) add_end_tokens(*text, result.eos_token_ids);

  result.temperature = find_between(config, "temperature", 0, std::numeric_limits<float>::max());
  if (config.get<int32_t>("top_k", 0) > 0) result.top_k = config.size("top_k");
  result.top_p = find_between(config, "top_p", 0, 1);
  if (result.top_p == 0.0F) {  // keeps the likeliest token alone
    result.top_p.reset();
    result.top_k = 1;
  }
  result.min_p = find_between(config, "min_p", 0, 1);
  if (config.has("repetition_penalty")) {
    result.repetition_penalty = static_cast<float>(config.positive("repetition_penalty"));
  }
  result.presence_penalty = find_between(config, "presence_penalty", -2, 2);
  result.frequency_penalty = find_between(config, "frequency_penalty", -2, 2);
  return result;
}

}  // namespace katydid
