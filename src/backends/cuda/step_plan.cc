#include "backends/cuda/step_plan.h"

#include <algorithm>
#include <bit>
#include <functional>

namespace katydid::cuda {
namespace {

constexpr int32_t kLongRecurrence = 64;  // tokens

size_t page_bytes(const Capacity& capacity) {
  // One spare page a sequence, for a scheduler that allocates ahead.
  return sizeof(int32_t) * (capacity.window_pages ? 2 : 1) * capacity.slots *
         (divide_up(capacity.context, capacity.page_size) + 1);
}

size_t buffer_bytes(const Device& device, const Capacity& capacity) {
  constexpr size_t kSections = 12;
  const AttentionPlanner attention(device.multiprocessors(), capacity);
  const size_t works = attention.most_decodes(capacity.tokens) + attention.most_prefills(capacity.tokens);
  return capacity.tokens * (sizeof(TokenPlace) + 4 * sizeof(int32_t) + sizeof(RecurrentWork)) +
         capacity.logit_rows * sizeof(SamplingRow) + works * sizeof(AttentionWork) + 2 * sizeof(WorkSummary) +
         page_bytes(capacity) + kSections * PlanBuffer::kAlignment;
}

size_t window_buffer_bytes(const Capacity& capacity) {
  if (!capacity.window_pages) return 0;
  return capacity.tokens * sizeof(TokenPlace) + PlanBuffer::kAlignment + page_bytes(capacity);
}

}  // namespace

StepPlanner::StepPlanner(const Device& device, const Capacity& capacity, bool deterministic)
    : capacity_(capacity),
      attention_(device.multiprocessors(), capacity, deterministic),
      buffer_(device, buffer_bytes(device, capacity)) {
  if (capacity.window_pages) window_buffer_.emplace(device, window_buffer_bytes(capacity));
}

size_t StepPlanner::plan_bytes(const Device& device, const Capacity& capacity) {
  return buffer_bytes(device, capacity) + window_buffer_bytes(capacity);
}

WorkList StepPlanner::add(const AttentionPlanner::List& list, int32_t tile_tokens) {
  return {buffer_.add(list.works), buffer_.add(std::vector{list.summary}),
          static_cast<int32_t>(list.works.size()), tile_tokens};
}

const int32_t* StepPlanner::add_rows(const std::vector<int32_t>& rows, int32_t token_rows) {
  numbers_ = rows;
  numbers_.resize(token_rows, -1);
  return buffer_.add(numbers_);
}

// Blocks start in order, so the longest go first.
void StepPlanner::add_recurrences(const Batch& batch, StepForm form, StepPlan& plan) {
  recurrences_.clear();
  int32_t row = 0;
  for (const BatchSequence& sequence : batch.sequences) {
    const bool fresh = sequence.past_tokens == 0;
    recurrences_.push_back({row, sequence.new_tokens, fresh ? -1 : sequence.source_state,
                            sequence.target_state, fresh ? 0 : sequence.kept_tokens,
                            sequence.tentative_tokens});
    row += sequence.new_tokens;
  }
  std::ranges::sort(recurrences_, std::greater{}, &RecurrentWork::tokens);
  if (form == StepForm::kExact) {
    plan.long_recurrences = static_cast<int32_t>(std::ranges::count_if(
        recurrences_, [](const RecurrentWork& work) { return work.tokens > kLongRecurrence; }));
  } else {
    recurrences_.resize(std::min(plan.shape.logit_rows, capacity_.slots));
  }
  plan.recurrences = buffer_.add(recurrences_);
  plan.sequence_room = static_cast<int32_t>(recurrences_.size());
}

void StepPlanner::plan_windows(const Batch& batch) {
  numbers_.resize(batch.pages.size());
  size_t row = 0;
  for (const BatchSequence& sequence : batch.sequences) {
    const int32_t* pages = batch.pages.data() + sequence.window_pages;
    std::copy_n(pages, divide_up(sequence.past_tokens + sequence.new_tokens, capacity_.page_size),
                numbers_.begin() + sequence.first_page);
    for (int32_t token = 0; token < sequence.new_tokens; ++token, ++row)
      places_[row].page = pages[places_[row].position / capacity_.page_size];
  }
  window_places_ = window_buffer_->add(places_);
  window_pages_ = window_buffer_->add(numbers_);
  window_buffer_->send();
}

StepPlan StepPlanner::with_window_pages(StepPlan plan) const {
  if (!window_buffer_) return plan;
  plan.places = window_places_;
  plan.pages = window_pages_;
  return plan;
}

StepPlan StepPlanner::plan(const Batch& batch, StepShape shape, StepForm form,
                           const std::vector<int32_t>* rows_in_group) {
  places_.assign(shape.token_rows, {});
  token_types_.assign(shape.token_rows, 0);
  size_t row = 0;
  for (const BatchSequence& sequence : batch.sequences) {
    const int32_t end = sequence.past_tokens + sequence.new_tokens;
    for (int32_t position = sequence.past_tokens; position < end; ++position, ++row) {
      places_[row] = {batch.tokens[row], position,
                      batch.pages[sequence.first_page + position / capacity_.page_size], sequence.first_page};
      token_types_[row] = position >= sequence.second_text ? 1 : 0;
    }
  }
  sampling_ = batch.sampling;
  sampling_.resize(shape.logit_rows, {.slot = -1});
  attention_.plan(batch, shape, form);

  StepPlan plan{
      .shape = shape,
      .page_shift = std::countr_zero(static_cast<uint32_t>(capacity_.page_size)),
      .places = buffer_.add(places_),
      .token_types = buffer_.add(token_types_),
      .sampling = buffer_.add(sampling_),
      .decodes = add(attention_.decodes(), 1),
      .prefills = add(attention_.prefills(), attention_.tile_tokens()),
      .one_token_each = form == StepForm::kDecode ||
                        (form == StepForm::kExact && batch.sequences.size() == batch.tokens.size())};
  if (capacity_.delta_shape) add_recurrences(batch, form, plan);
  const bool replays_rows = capacity_.programs > 1 || capacity_.attention_groups > 1;
  const auto add_list = [&](const std::vector<int32_t>& rows) {
    return (form == StepForm::kExact ? !rows.empty() : replays_rows) ? add_rows(rows, shape.token_rows)
                                                                     : nullptr;
  };
  plan.gathered_rows = add_list(batch.gathered_rows);
  plan.scattered_rows = add_list(batch.scattered_rows);
  if (rows_in_group != nullptr) plan.rows_in_group = add_rows(*rows_in_group, shape.token_rows);
  // The page tables go last, being the only section whose length changes between replays of a graph.
  plan.pages = buffer_.add(batch.pages);
  buffer_.send();
  if (window_buffer_) plan_windows(batch);
  return plan;
}

}  // namespace katydid::cuda
