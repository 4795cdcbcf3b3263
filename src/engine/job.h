#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "katydid/engine.h"
#include "ops/batch.h"
#include "text/grammar/grammar.h"
#include "text/stop_pattern.h"

namespace katydid {

inline constexpr int32_t kMaxChoices = 1024;

// Names one choice of one request. Earlier requests have lower ids.
using SequenceId = uint64_t;

constexpr SequenceId sequence_id(RequestId request, int32_t choice) { return request * kMaxChoices + choice; }
constexpr RequestId request_of(SequenceId id) { return id / kMaxChoices; }
constexpr int32_t choice_of(SequenceId id) { return static_cast<int32_t>(id % kMaxChoices); }

// A valid request, with what follows from it worked out once for all its choices.
struct Job {
  RequestId id = 0;
  Request request;
  double arrival_seconds = 0;
  int32_t final_length = 0;  // of prompt and reply together, if nothing stops it sooner
  SamplingRow sampling;      // but for the fields that say where the row is
  std::vector<LogitEdit> edits;
  std::vector<int32_t> stop_tokens;  // sorted
  std::vector<StopPattern> stop_patterns;
  // For a request with a constraint. The end tokens can finish its reply even under ignore_eos.
  std::shared_ptr<const Grammar> grammar;
  std::vector<int32_t> end_tokens;
  // What becomes of a pooled vector.
  bool normalise = false;
  bool sigmoid = false;

  int32_t prompt_length() const { return static_cast<int32_t>(request.prompt.size()); }
};

// Throws InvalidRequest, naming the field, unless an engine with these limits can serve the request. It does
// not look inside a constraint.
void validate_request(const Request& request, const EngineInfo& limits);

// `request` is valid. `spare_seed` is used if it has no seed of its own. `grammar` is its constraint,
// compiled.
Job make_job(RequestId id, Request request, const EngineInfo& limits, uint64_t spare_seed,
             std::shared_ptr<const Grammar> grammar = nullptr);

}  // namespace katydid
