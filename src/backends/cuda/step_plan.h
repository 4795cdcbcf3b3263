#pragma once

#include <cstdint>
#include <vector>

#include "backends/cuda/device.h"
#include "backends/cuda/plan_buffer.h"
#include "ops/backend.h"

namespace katydid::cuda {

inline constexpr int32_t kPrefillTileTokens = 128;
inline constexpr int32_t kMaxKeySplits = 64;

struct alignas(16) TokenPlace {
  int32_t token = 0;
  int32_t position = 0;
  int32_t page = -1;       // negative in a padding row
  int32_t first_page = 0;  // where its sequence starts in StepPlan::pages
};

// One token's attention over one of `splits` equal shares of its keys. A token's splits are neighbours in the
// list.
struct DecodeWork {
  int32_t token_row = 0;
  int32_t position = 0;
  int32_t first_page = 0;
  int32_t split = 0;
  int32_t splits = 0;         // 0 in padding
  int32_t first_partial = 0;  // where the results of its splits meet
  int32_t length = 0;         // of the sequence
};

// The attention of up to kPrefillTileTokens consecutive tokens of one sequence.
struct alignas(16) PrefillWork {
  int32_t token_row = 0;
  int32_t position = 0;
  int32_t first_page = 0;
  int32_t tokens = 0;
  int32_t length = 0;  // of the sequence
};

// A batch as kernels read it, in device memory. For a decode step every count and address here depends on the
// shape alone, so a graph captured with one plan replays with any other.
struct StepPlan {
  StepShape shape;
  int32_t page_shift = 0;                 // log2 of the page size
  const TokenPlace* places = nullptr;     // [token_rows]
  const int32_t* token_types = nullptr;   // [token_rows]
  const SamplingRow* sampling = nullptr;  // [logit_rows]; padding has a negative slot
  const DecodeWork* decodes = nullptr;
  int32_t decode_count = 0;
  const PrefillWork* prefills = nullptr;
  int32_t prefill_count = 0;
  const int32_t* pages = nullptr;
};

// Turns batches into plans, and queues one copy to the device for each.
class StepPlanner {
 public:
  StepPlanner(const Device& device, const Capacity& capacity);

  static size_t plan_bytes(const Device& device, const Capacity& capacity);
  // The most partial results that a step's split attention can leave.
  static int32_t most_partials(const Device& device, const Capacity& capacity);

  // The shape may be larger than the batch.
  StepPlan plan(const Batch& batch, StepShape shape);

 private:
  void list_attention_work(const Batch& batch, StepShape shape);

  int32_t page_size_;
  int32_t wanted_decodes_;
  PlanBuffer buffer_;
  std::vector<TokenPlace> places_;
  std::vector<int32_t> token_types_;
  std::vector<SamplingRow> sampling_;
  std::vector<DecodeWork> tokens_to_decode_;
  std::vector<DecodeWork> decodes_;
  std::vector<PrefillWork> prefills_;
};

}  // namespace katydid::cuda
