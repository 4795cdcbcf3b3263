#include "backends/cuda/step_plan.h"

#include <bit>

namespace katydid::cuda {

StepPlanner::StepPlanner(const Device& device, const Capacity& capacity, bool deterministic)
    : page_size_(capacity.page_size),
      attention_(device.multiprocessors(), capacity, deterministic),
      buffer_(device, plan_bytes(device, capacity)) {}

size_t StepPlanner::plan_bytes(const Device& device, const Capacity& capacity) {
  constexpr size_t kSections = 8;
  const AttentionPlanner attention(device.multiprocessors(), capacity);
  const size_t works = attention.most_decodes(capacity.tokens) + attention.most_prefills(capacity.tokens);
  // One spare page a sequence, for a scheduler that allocates ahead.
  const size_t pages = size_t{1} * capacity.slots * (divide_up(capacity.context, capacity.page_size) + 1);
  return capacity.tokens * (sizeof(TokenPlace) + sizeof(int32_t)) +
         capacity.logit_rows * sizeof(SamplingRow) + works * sizeof(AttentionWork) + 2 * sizeof(WorkSummary) +
         pages * sizeof(int32_t) + kSections * PlanBuffer::kAlignment;
}

WorkList StepPlanner::add(const AttentionPlanner::List& list, int32_t tile_tokens) {
  return {buffer_.add(list.works), buffer_.add(std::vector{list.summary}),
          static_cast<int32_t>(list.works.size()), tile_tokens};
}

StepPlan StepPlanner::plan(const Batch& batch, StepShape shape, StepForm form) {
  places_.assign(shape.token_rows, {});
  token_types_.assign(shape.token_rows, 0);
  size_t row = 0;
  for (const BatchSequence& sequence : batch.sequences) {
    const int32_t end = sequence.past_tokens + sequence.new_tokens;
    for (int32_t position = sequence.past_tokens; position < end; ++position, ++row) {
      places_[row] = {batch.tokens[row], position, batch.pages[sequence.first_page + position / page_size_],
                      sequence.first_page};
      token_types_[row] = position >= sequence.second_text ? 1 : 0;
    }
  }
  sampling_ = batch.sampling;
  sampling_.resize(shape.logit_rows, {.slot = -1});
  attention_.plan(batch, shape, form);

  // The page tables go last, being the only section whose length changes between replays of a graph.
  const StepPlan plan{
      .shape = shape,
      .page_shift = std::countr_zero(static_cast<uint32_t>(page_size_)),
      .places = buffer_.add(places_),
      .token_types = buffer_.add(token_types_),
      .sampling = buffer_.add(sampling_),
      .decodes = add(attention_.decodes(), 1),
      .prefills = add(attention_.prefills(), attention_.tile_tokens()),
      .one_token_each = form != StepForm::kMixed && batch.sequences.size() == batch.tokens.size(),
      .pages = buffer_.add(batch.pages)};
  buffer_.send();
  return plan;
}

}  // namespace katydid::cuda
