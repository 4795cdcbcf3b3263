#pragma once

#include <memory>

#include "engine/speculation/drafter.h"
#include "engine/step_runner.h"
#include "models/drafts/draft_facts.h"
#include "ops/backend.h"

namespace katydid {

// Proposes what a draft network draws, in a step of kDraftProgram for each token. The network also follows
// every step of the model, so its cache is whole wherever the model's is.
std::unique_ptr<Drafter> make_model_drafter(const DraftFacts& facts, const Capacity& capacity,
                                            StepRunner& runner);

}  // namespace katydid
