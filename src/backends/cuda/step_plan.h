#pragma once

#include <cstdint>
#include <optional>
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

  KATYDID_SHARED int32_t resolved(const int32_t* last_tokens) const {
    return token >= 0 ? token : last_tokens[slot_named_by(token)];
  }
};

struct WorkList {
  const AttentionWork* works = nullptr;
  const WorkSummary* summary = nullptr;
  int32_t room = 0;         // the works and their padding
  int32_t tile_tokens = 1;  // that a work has at most
};

// One sequence's share of a recurrent layer; see BatchSequence.
struct RecurrentWork {
  int32_t token_row = 0;
  int32_t tokens = 0;  // 0 in padding
  int32_t source = 0;  // negative at the start of a sequence
  int32_t target = 0;
  int32_t kept = 0;
  int32_t tentative = 0;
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
  bool one_token_each = false;                 // so no token reads what another stores
  const RecurrentWork* recurrences = nullptr;  // [sequence_room], for a model that has such layers
  int32_t sequence_room = 0;
  int32_t long_recurrences = 0;  // the first so many; none in a graph
  // Each is [token_rows], or null where the batch has none and no other replay of the graph could.
  const int32_t* gathered_rows = nullptr;
  const int32_t* scattered_rows = nullptr;
  const int32_t* rows_in_group = nullptr;  // see GroupBatch::rows
  const int32_t* pages = nullptr;
};

// Turns batches into plans, and queues one copy to the device for each.
class StepPlanner {
 public:
  StepPlanner(const Device& device, const Capacity& capacity, bool deterministic = false);

  static size_t plan_bytes(const Device& device, const Capacity& capacity);

  // The shape may be larger than the batch.
  StepPlan plan(const Batch& batch, StepShape shape, StepForm form = StepForm::kExact,
                const std::vector<int32_t>* rows_in_group = nullptr);
  // The last plan, as a layer with a window sees it.
  StepPlan with_window_pages(StepPlan plan) const;

 private:
  WorkList add(const AttentionPlanner::List& list, int32_t tile_tokens);
  const int32_t* add_rows(const std::vector<int32_t>& rows, int32_t token_rows);
  void add_recurrences(const Batch& batch, StepForm form, StepPlan& plan);
  void plan_windows(const Batch& batch);

  Capacity capacity_;
  AttentionPlanner attention_;
  PlanBuffer buffer_;
  std::vector<TokenPlace> places_;
  std::vector<int32_t> token_types_;
  std::vector<SamplingRow> sampling_;
  std::vector<RecurrentWork> recurrences_;
  std::vector<int32_t> numbers_;
  // Window pages take the same places in a buffer of their own, and so share the lists of work.
  std::optional<PlanBuffer> window_buffer_;
  const TokenPlace* window_places_ = nullptr;
  const int32_t* window_pages_ = nullptr;
};

}  // namespace katydid::cuda
