#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>

#include "cache/paged_cache.h"
#include "katydid/options.h"
#include "models/model.h"
#include "ops/backend.h"

namespace katydid {

// Throws an Error that names the first option whose value makes no sense.
void check_options(const EngineOptions& options);

int32_t choose_context_length(const EngineOptions& options, const ModelFacts& facts);

// What a plan has to fit into.
struct MemorySituation {
  bool on_gpu = false;
  size_t total_bytes = 0;
  size_t usable_bytes = 0;  // free before the weights were loaded
  size_t weight_bytes = 0;
  double token_seconds = 0;  // that a token's products take at the GPU's peak rate; 0 if that is unknown
  std::function<size_t(const Capacity&)> activation_bytes;
  std::function<size_t(const Capacity&)> scratch_bytes;
};

// All the memory that a rank will ever take on its device.
struct MemoryPlan {
  Capacity capacity;
  int32_t prefill_tokens = 0;
  int32_t row_multiple = 1;  // the tokens of a step that the device multiplies together
  CacheLayout cache;
  size_t weight_bytes = 0;
  size_t cache_bytes = 0;
  size_t state_bytes = 0;  // of recurrent layers
  size_t activation_bytes = 0;
  size_t scratch_bytes = 0;

  int64_t cache_tokens() const { return int64_t{cache.pages} * capacity.page_size; }
  std::string summary() const;
};

// Settles every limit that the options leave open. Throws an Error that names the setting to change when
// there is too little memory.
MemoryPlan plan_memory(const EngineOptions& options, const ModelFacts& facts,
                       const MemorySituation& situation);

}  // namespace katydid
