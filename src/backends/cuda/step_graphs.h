#pragma once

#include <cstdint>
#include <vector>

#include "backends/cuda/attention_plan.h"

namespace katydid::cuda {

// The steps that one graph serves: those of its form that fit its shape.
struct GraphShape {
  StepShape shape;
  StepForm form = StepForm::kExact;
  int32_t draft_tokens = 0;  // that a sequence of kDrafts may have

  // `group_tokens` is the most that an attention group has, or 0 if there are none. Every rank must come to
  // the same answer.
  bool serves(const Batch& batch, int32_t group_tokens = 0) const;
};

// The graphs worth recording, of which a batch should take the first that serves it.
std::vector<GraphShape> graph_shapes(const Capacity& capacity, int32_t max_graph_batch);

}  // namespace katydid::cuda
