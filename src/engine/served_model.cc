#include "engine/served_model.h"

#include <algorithm>
#include <future>

#include "base/log.h"
#include "checkpoint/config.h"
#include "checkpoint/generation_config.h"
#include "checkpoint/hub.h"
#include "engine/ranks/layout.h"
#include "engine/speculation/settings.h"

namespace katydid {
namespace {

// Dummy weights need only config.json.
bool wants_tokenizer(const EngineOptions& options, const std::filesystem::path& model_folder) {
  if (options.skip_tokenizer) return false;
  return options.load_format != LoadFormat::kDummy || !options.tokenizer_path.empty() ||
         !options.chat_template.empty() || std::filesystem::exists(model_folder / "tokenizer.json");
}

std::filesystem::path text_folder(const EngineOptions& options, const std::filesystem::path& model_folder) {
  if (options.tokenizer_path.empty() || options.tokenizer_path == options.model) return model_folder;
  return resolve_checkpoint(
      {.model = options.tokenizer_path, .weights = false, .download_dir = options.download_dir});
}

SamplingParameters recommended_sampling(const GenerationConfig& generation) {
  SamplingParameters sampling;
  sampling.temperature = generation.temperature.value_or(sampling.temperature);
  sampling.top_k = generation.top_k.value_or(sampling.top_k);
  sampling.top_p = generation.top_p.value_or(sampling.top_p);
  sampling.min_p = generation.min_p.value_or(sampling.min_p);
  sampling.repetition_penalty = generation.repetition_penalty.value_or(sampling.repetition_penalty);
  sampling.frequency_penalty = generation.frequency_penalty.value_or(sampling.frequency_penalty);
  sampling.presence_penalty = generation.presence_penalty.value_or(sampling.presence_penalty);
  return sampling;
}

// Chat models often name the token that ends a turn in the tokenizer's files alone.
std::vector<int32_t> end_tokens(const GenerationConfig& generation, const ServedModel& served) {
  std::vector<int32_t> tokens = generation.eos_token_ids;
  const std::optional<int32_t> own = served.tokenizer ? served.tokenizer->eos_id() : std::nullopt;
  if (own && std::find(tokens.begin(), tokens.end(), *own) == tokens.end()) tokens.push_back(*own);
  std::erase_if(tokens, [&](int32_t token) { return token < 0 || token >= served.facts().vocabulary; });
  return tokens;
}

void log_layout(const Ranks& ranks) {
  const EngineOptions& options = ranks.first().options;
  if (all_ranks_of(options) == 1) return;
  const std::string spread = ranks.processes() == 1
                                 ? "one process"
                                 : formatted("{} processes on {} machine{}", ranks.processes(),
                                             ranks.machines(), ranks.machines() == 1 ? "" : "s");
  log_message(LogLevel::kInfo, "layout: {}, in {}; the figures below are for each rank",
              describe_layout(options), spread);
}

}  // namespace

ServedModel::ServedModel(const EngineOptions& options, const EngineSeam::WrapBackend& wrap,
                         Processes* processes)
    : ranks(options, wrap, processes), adapters(ranks.first()) {
  const std::filesystem::path& folder = ranks.files().folder;
  const GenerationConfig generation =
      read_generation_config(folder, read_model_config(folder, options.json_model_override_args));
  // Should the weights fail, this future's destructor waits for the thread.
  std::future<void> text;
  if (wants_tokenizer(options, folder)) {
    const std::filesystem::path source = text_folder(options, folder);
    chat_template = ChatTemplate::load(source, options.chat_template, facts().architecture);
    text = std::async(std::launch::async, [this, source, draft_folder = ranks.files().draft_folder] {
      tokenizer.emplace(source);
      if (!draft_folder.empty()) check_draft_tokenizer(*tokenizer, draft_folder);
    });
  }
  ranks.load_weights();
  if (text.valid()) text.get();
  ranks.timer().end("rest of the tokenizer");

  info = ranks.first().info;
  info.has_tokenizer = tokenizer.has_value();
  info.has_chat_template = chat_template.has_value();
  info.eos_tokens = end_tokens(generation, *this);
  info.default_sampling = recommended_sampling(generation);
  info.max_running_requests *= replicas_of(options);
  log_layout(ranks);
  ranks.first().log_plan();
  ranks.prepare_steps();
}

}  // namespace katydid
