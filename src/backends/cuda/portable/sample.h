#pragma once

#include <cstdint>

#include "backends/cuda/device.h"
#include "backends/cuda/step_plan.h"
#include "ops/ops.h"

namespace katydid::cuda::portable {

// The sampler's device memory.
struct SamplerMemory {
  int32_t* last_tokens = nullptr;  // [slot]
  uint32_t* records = nullptr;     // [slot][vocabulary], as penalised_logit reads them
  LogitEdit* edits = nullptr;      // [slot][kMaxLogitEdits]
  float* changed_logits =
      nullptr;  // [logit row][vocabulary]: the given ones are still needed for log-probabilities
  int32_t* token_list = nullptr;     // [context]: tokens on their way into the records
  uint32_t* masks = nullptr;         // [SamplingRow::mask][mask_words]
  ScoredToken* chosen = nullptr;     // [logit row]
  ScoredToken* top = nullptr;        // [logit row][kMaxTopLogprobs]
  int32_t* listed_tokens = nullptr;  // [slot][kMaxListedTokens]
  float* listed = nullptr;           // [logit row][kMaxListedTokens]
};

// Enters tokens, which are on the device, in a slot's records: as the prompt's or as output.
void record_tokens(const Device& device, uint32_t* records, const int32_t* tokens, int32_t count,
                   bool prompt);

// Samples either the rows that have a mask or those that have none. It leaves the logits as they were.
void run_sample(const Device& device, const Sample& op, const StepPlan& plan, const SamplerMemory& memory,
                bool masked_rows = false);

// A number for each row of logits, or one for all.
template <typename Value>
struct RowSetting {
  Value common = 0;
  const Value* values = nullptr;
  int64_t stride = 1;

  KATYDID_SHARED Value of(int64_t row) const { return values != nullptr ? values[row * stride] : common; }
};

// Step 4 of Sample alone, with the members of SamplingRow read from the device. A row that fails gets -1.
struct Draws {
  const float* logits = nullptr;  // rows start on 16 bytes if the vocabulary is a multiple of 4
  int64_t row_stride = 0;
  int32_t rows = 0;
  int32_t vocabulary = 0;
  RowSetting<uint64_t> seed;
  RowSetting<int32_t> position;
  RowSetting<float> temperature;
  RowSetting<int32_t> top_k;
  RowSetting<float> top_p;
  RowSetting<float> min_p;
  void* tokens = nullptr;
  bool wide_tokens = false;  // of 64 bits rather than 32
};

void run_draws(const Device& device, const Draws& op);

}  // namespace katydid::cuda::portable
