#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

#include "engine/speculation/draft_planner.h"
#include "katydid/options.h"
#include "models/drafts/draft_source.h"
#include "models/model.h"

// What the options and the model mean for speculation.

namespace katydid {

class Tokenizer;

// As --speculative-algorithm spells it; empty for none.
const char* name_of(Speculation speculation);

// Throws an Error that names the option that makes no sense.
void check_speculation(const EngineOptions& options);

// The most that one sequence verifies in a step; 0 without speculation.
int32_t choose_draft_tokens(const EngineOptions& options);

DraftCosts draft_costs(const ModelFacts& facts, bool on_gpu, bool overlap);

// `folder` has the draft model's files, if the options name one.
DraftSource read_draft_source(const EngineOptions& options, const std::filesystem::path& folder);

// Throws if the draft model in `folder` has a tokenizer whose ids mean other tokens than the model's.
void check_draft_tokenizer(const Tokenizer& tokenizer, const std::filesystem::path& folder);

}  // namespace katydid
