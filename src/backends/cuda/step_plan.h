#pragma once

#include <cstdint>
#include <vector>

#include "backends/cuda/attention_plan.h"
#include "backends/cuda/device.h"
#include "backends/cuda/plan_buffer.h"
#include "ops/backend.h"

namespace katydid::cuda {

struct alignas(16) TokenPlace {
  int32_t token = 0;
  int32_t position = 0;
  int32_t page = -1;       // negative in a padding row
  int32_t first_page = 0;  // where its sequence starts in StepPlan::pages
};

struct WorkList {
  const AttentionWork* works = nullptr;
  const WorkSummary* summary = nullptr;
  int32_t room = 0;         // the works and their padding
  int32_t tile_tokens = 1;  // that a work has at most
};

// A batch as kernels read it, in device memory. In a graph's form every count and address here depends on the
// shape alone, so a graph captured with one plan replays with any other.
struct StepPlan {
  StepShape shape;
  int32_t page_shift = 0;                 // log2 of the page size
  const TokenPlace* places = nullptr;     // [token_rows]
  const int32_t* token_types = nullptr;   // [token_rows]
  const SamplingRow* sampling = nullptr;  // [logit_rows]; padding has a negative slot
  WorkList decodes;
  WorkList prefills;
  bool one_token_each = false;  // so no token reads what another stores
  const int32_t* pages = nullptr;
};

// Turns batches into plans, and queues one copy to the device for each.
class StepPlanner {
 public:
  StepPlanner(const Device& device, const Capacity& capacity, bool deterministic = false);

  static size_t plan_bytes(const Device& device, const Capacity& capacity);

  // The shape may be larger than the batch.
  StepPlan plan(const Batch& batch, StepShape shape, StepForm form = StepForm::kExact);

 private:
  WorkList add(const AttentionPlanner::List& list, int32_t tile_tokens);

  int32_t page_size_;
  AttentionPlanner attention_;
  PlanBuffer buffer_;
  std::vector<TokenPlace> places_;
  std::vector<int32_t> token_types_;
  std::vector<SamplingRow> sampling_;
};

}  // namespace katydid::cuda
