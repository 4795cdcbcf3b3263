#include "cli/speculation_flags.h"

#include <algorithm>
#include <cctype>
#include <map>

#include "base/error.h"
#include "base/log.h"
#include "checkpoint/config.h"
#include "ops/batch.h"

namespace katydid::cli {
namespace {

// These tune SGLang's own search for drafts, or its kernels.
constexpr const char* kHarmlessValues =
    "--speculative-attention-mode,--speculative-draft-attention-backend,--speculative-moe-runner-backend,"
    "--speculative-token-map,--speculative-ngram-min-match-window-size,--speculative-ngram-max-match-window-"
    "size,"
    "--speculative-ngram-min-bfs-breadth,--speculative-ngram-max-bfs-breadth,--speculative-ngram-match-type,"
    "--speculative-ngram-branch-length,--speculative-ngram-capacity";

}  // namespace

void SpeculationFlags::add_to(Command command) {
  command.begin_group("Speculation");
  command.add_value("--speculative-algorithm,--speculative-algo", "NAME",
                    "NGRAM, NEXTN, EAGLE3 or STANDALONE", [this](Argument value) {
                      for (char& letter : value.text)
                        letter = static_cast<char>(std::toupper(static_cast<unsigned char>(letter)));
                      value.require_one_of({"NGRAM", "NEXTN", "EAGLE", "EAGLE3", "STANDALONE"});
                      choose(value.text);
                    });
  command.add_text("--speculative-draft-model-path,--speculative-draft-model", "MODEL",
                   "The draft for EAGLE3 or STANDALONE", model_);
  command.add_text("--speculative-draft-model-revision", "NAME", "Its branch, tag or commit", revision_);
  command.add_count("--speculative-num-steps", "The most drafts for a sequence in a step", steps_);
  command.add_count("--speculative-num-draft-tokens", "The same, counting the token that they follow",
                    verified_tokens_, 2);
  command.add_value("--speculative-eagle-topk", "", "", [](const Argument& value) {
    if (value.integer(1) > 1)
      log_message(LogLevel::kWarning, "{} {} has no effect: drafts are chains", value.flag, value.text);
  });
  for (const char* flag : {"--speculative-accept-threshold-single", "--speculative-accept-threshold-acc"}) {
    command.add_value(flag, "", "", [](const Argument& value) {
      if (value.number() != 1) fail("{} must be 1, not {}: verification is exact", value.flag, value.text);
    });
  }
  command.add_value("--speculative-config", "", "", [this](const Argument& value) { read_config(value); });
  command.add_ignored_values(kHarmlessValues);
}

void SpeculationFlags::choose(const std::string& algorithm) {
  if (!algorithm_.empty() && algorithm_ != algorithm)
    fail("--speculative-algorithm and --speculative-config ask for both {} and {}", algorithm_, algorithm);
  algorithm_ = algorithm;
}

void SpeculationFlags::read_config(const Argument& value) {
  const Config config = Config::from_text(value.text, value.flag);
  const std::map<std::string, std::string> algorithms{
      {"ngram", "NGRAM"},           {"mtp", "NEXTN"},         {"deepseek_mtp", "NEXTN"},
      {"qwen3_next_mtp", "NEXTN"},  {"qwen3_5_mtp", "NEXTN"}, {"eagle3", "EAGLE3"},
      {"draft_model", "STANDALONE"}};
  const auto algorithm = algorithms.find(config.get<std::string>("method"));
  if (algorithm == algorithms.end()) config.refuse("method", "must be ngram, mtp, eagle3 or draft_model");
  choose(algorithm->second);
  for (const std::string& key : config.keys()) {
    if (key == "model") {
      model_ = config.get<std::string>(key);
    } else if (key == "revision") {
      revision_ = config.get<std::string>(key);
    } else if (key == "num_speculative_tokens") {
      steps_ = config.size(key);
    } else if (key != "method") {
      log_message(LogLevel::kInfo, "{}: {} has no effect", value.flag, key);
    }
  }
}

void SpeculationFlags::apply(EngineOptions& options) const {
  options.draft_model = model_;
  options.draft_revision = revision_;
  if (algorithm_.empty()) {
    if (steps_ || verified_tokens_)
      log_line(LogLevel::kWarning, "there are no drafts without --speculative-algorithm");
    return;
  }
  // To SGLang, EAGLE is also a checkpoint's own prediction layer.
  if (algorithm_ == "EAGLE" && !model_.empty() && model_ != options.model)
    fail("--speculative-algorithm EAGLE is not supported with a draft model; EAGLE3 is");
  options.speculation = algorithm_ == "NGRAM"        ? Speculation::kNgram
                        : algorithm_ == "EAGLE3"     ? Speculation::kEagle3
                        : algorithm_ == "STANDALONE" ? Speculation::kStandalone
                                                     : Speculation::kNextN;
  if (!steps_ && !verified_tokens_) return;
  const int32_t asked = std::min(steps_.value_or(INT32_MAX), verified_tokens_.value_or(INT32_MAX) - 1);
  options.draft_tokens = std::min(asked, kMaxDraftTokens);
  if (asked > kMaxDraftTokens)
    log_message(LogLevel::kWarning, "a sequence has at most {} drafts in a step, and not {}", kMaxDraftTokens,
                asked);
}

}  // namespace katydid::cli
