#include "engine/speculation/settings.h"

#include "base/error.h"
#include "text/tokenizer/tokenizer.h"

namespace katydid {
namespace {

// How many rows take as long to multiply as the weights take to read.
constexpr double kGpuFixedRows = 128;
constexpr double kCpuFixedRows = 6;
// Further rows go to further experts, whose weights must then be read too.
constexpr double kExpertsFixedShare = 0.125;
// A GPU idles while the host reads a step and makes the next, and between a drafter's small kernels. The
// first lasts about as long as reading this many weights, and so does the rest of a step's overhead.
constexpr double kPauseWeights = 1e9;
constexpr double kLeastRoundCost = 0.03;

// Models of one series often differ in a few special tokens.
constexpr int32_t kTokensPerDifference = 100;

}  // namespace

const char* name_of(Speculation speculation) {
  constexpr const char* kNames[] = {"", "NGRAM", "NEXTN", "EAGLE3", "STANDALONE"};
  return kNames[static_cast<size_t>(speculation)];
}

void check_speculation(const EngineOptions& options) {
  const Speculation kind = options.speculation;
  const bool needs_model = kind == Speculation::kEagle3 || kind == Speculation::kStandalone;
  if (needs_model && options.draft_model.empty()) {
    fail("--speculative-algorithm {} needs --speculative-draft-model-path", name_of(kind));
  }
  if (!needs_model && !options.draft_model.empty() &&
      !(kind == Speculation::kNextN && options.draft_model == options.model)) {
    fail("--speculative-draft-model-path needs --speculative-algorithm EAGLE3 or STANDALONE");
  }
  if (options.draft_tokens && (*options.draft_tokens < 1 || *options.draft_tokens > kMaxDraftTokens)) {
    fail("--speculative-num-steps must be from 1 to {}, but is {}", kMaxDraftTokens, *options.draft_tokens);
  }
}

int32_t choose_draft_tokens(const EngineOptions& options) {
  if (options.speculation == Speculation::kNone) return 0;
  return options.draft_tokens.value_or(options.speculation == Speculation::kNgram ? 7 : 3);
}

DraftCosts draft_costs(const ModelFacts& facts, bool on_gpu, bool overlap) {
  const double rows = on_gpu ? kGpuFixedRows : kCpuFixedRows;
  return {.fixed_rows = facts.experts_per_token > 0 ? std::max(rows * kExpertsFixedShare, 2.0) : rows,
          .round = facts.draft ? kLeastRoundCost + facts.draft->relative_cost : 0,
          .pause = overlap ? kPauseWeights / (kPauseWeights + static_cast<double>(facts.active_weights)) : 0};
}

DraftSource read_draft_source(const EngineOptions& options, const std::filesystem::path& folder) {
  DraftSource source{.kind = options.speculation};
  if (folder.empty()) return source;
  source.config = read_model_config(folder);
  source.quantization = read_quantization(*source.config, folder, "");
  source.quantization.float8_cache = options.kv_cache_type == CacheType::kFloat8;
  return source;
}

void check_draft_tokenizer(const Tokenizer& tokenizer, const std::filesystem::path& folder) {
  if (!std::filesystem::exists(folder / "tokenizer.json")) return;
  const Tokenizer draft(folder);
  int32_t different = 0;
  for (int32_t token = 0; token < tokenizer.vocabulary_size(); ++token) {
    if (tokenizer.token_bytes(token) != draft.token_bytes(token)) ++different;
  }
  if (different > tokenizer.vocabulary_size() / kTokensPerDifference) {
    fail("--speculative-draft-model-path has another tokenizer than the model: {} of {} tokens differ in {}",
         different, tokenizer.vocabulary_size(), (folder / "tokenizer.json").string());
  }
}

}  // namespace katydid
