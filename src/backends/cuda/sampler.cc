#include "backends/cuda/sampler.h"

#include <algorithm>

#include "backends/cuda/carver.h"
#include "base/error.h"

namespace katydid::cuda {
namespace {

portable::SamplerMemory lay_out(Carver& carver, const Capacity& capacity) {
  const auto slots = static_cast<size_t>(capacity.slots);
  const auto rows = static_cast<size_t>(capacity.logit_rows);
  return {.last_tokens = carver.take<int32_t>(slots),
          .records = carver.take<uint32_t>(slots * capacity.vocabulary),
          .edits = carver.take<LogitEdit>(slots * kMaxLogitEdits),
          .changed_logits = carver.take<float>(rows * capacity.vocabulary),
          .token_list = carver.take<int32_t>(capacity.context),
          .masks = carver.take<uint32_t>(rows * mask_words(capacity.vocabulary)),
          .chosen = carver.take<ScoredToken>(rows),
          .top = carver.take<ScoredToken>(rows * kMaxTopLogprobs),
          .listed_tokens = carver.take<int32_t>(slots * kMaxListedTokens),
          .listed = carver.take<float>(rows * kMaxListedTokens)};
}

}  // namespace

Sampler::Sampler(const Device& device, const Capacity& capacity)
    : device_(device),
      vocabulary_(capacity.vocabulary),
      context_(capacity.context),
      buffer_(device.allocate_zeroed(device_bytes(capacity))),
      host_masks_(allocate_pinned(sizeof(uint32_t) * capacity.logit_rows * mask_words(capacity.vocabulary))) {
  Carver carver(buffer_.get());
  memory_ = lay_out(carver, capacity);
  for (Delivery& delivery : deliveries_) {
    delivery.chosen = allocate_pinned(sizeof(ScoredToken) * capacity.logit_rows);
    delivery.top = allocate_pinned(sizeof(ScoredToken) * capacity.logit_rows * kMaxTopLogprobs);
    delivery.listed = allocate_pinned(sizeof(float) * capacity.logit_rows * kMaxListedTokens);
    if (capacity.delivered_size > 0) {
      delivery.rows = allocate_pinned(sizeof(float) * capacity.logit_rows * capacity.delivered_size);
    }
  }
}

size_t Sampler::device_bytes(const Capacity& capacity) {
  Carver carver;
  lay_out(carver, capacity);
  return carver.used();
}

void Sampler::set_up(const SamplerSetup& setup) {
  uint32_t* records = memory_.records + int64_t{setup.slot} * vocabulary_;
  if (setup.extends) return record(records, setup.output_tokens, /*prompt=*/false);
  device_.copy(memory_.edits + int64_t{setup.slot} * kMaxLogitEdits, setup.edits.data(),
               setup.edits.size() * sizeof(LogitEdit));
  device_.copy(memory_.listed_tokens + int64_t{setup.slot} * kMaxListedTokens, setup.listed_tokens.data(),
               setup.listed_tokens.size() * sizeof(int32_t));
  if (!setup.penalised) return;
  check(cudaMemsetAsync(records, 0, sizeof(uint32_t) * vocabulary_, device_.stream()), "clearing penalties");
  record(records, setup.prompt_tokens, /*prompt=*/true);
  record(records, setup.output_tokens, /*prompt=*/false);
}

void Sampler::record(uint32_t* records, const std::vector<int32_t>& tokens, bool prompt) const {
  for (size_t first = 0; first < tokens.size(); first += context_) {
    const size_t count = std::min<size_t>(context_, tokens.size() - first);
    device_.copy(memory_.token_list, tokens.data() + first, count * sizeof(int32_t));
    portable::record_tokens(device_, records, memory_.token_list, static_cast<int32_t>(count), prompt);
  }
}

void Sampler::sample_masked_rows(const Sample& op, const StepPlan& plan, std::span<const uint32_t> masks) {
  // With every earlier step collected, no copy can still be reading the host's masks.
  KATYDID_CHECK(uncollected_steps() == 0);
  std::copy(masks.begin(), masks.end(), static_cast<uint32_t*>(host_masks_.get()));
  device_.copy(memory_.masks, host_masks_.get(), masks.size_bytes());
  portable::run_sample(device_, op, plan, memory_, /*masked_rows=*/true);
}

void Sampler::send_results(const Batch& batch, const Sample& op, const Tensor& delivered) {
  Delivery& delivery = deliveries_[steps_sent_++ % deliveries_.size()];
  delivery.top_counts.clear();
  delivery.listed_counts.clear();
  size_t rows_with_top = 0;
  size_t rows_with_list = 0;
  for (const SamplingRow& row : batch.sampling) {
    delivery.top_counts.push_back(std::clamp(row.top_logprobs, 0, op.logits.columns));
    if (row.top_logprobs > 0) rows_with_top = delivery.top_counts.size();
    delivery.listed_counts.push_back(row.listed_count);
    if (row.listed_count > 0) rows_with_list = delivery.listed_counts.size();
  }
  device_.copy(delivery.chosen.get(), memory_.chosen, batch.sampling.size() * sizeof(ScoredToken));
  device_.copy(delivery.top.get(), memory_.top, rows_with_top * kMaxTopLogprobs * sizeof(ScoredToken));
  device_.copy(delivery.listed.get(), memory_.listed, rows_with_list * kMaxListedTokens * sizeof(float));
  delivery.delivered = {delivery.rows.get(), delivered.type, delivered.rows, delivered.columns};
  device_.copy(delivery.rows.get(), delivered.data, delivered.bytes());
  delivery.arrived.record(device_);
}

StepResult Sampler::collect() {
  KATYDID_CHECK(uncollected_steps() > 0);
  const Delivery& delivery = deliveries_[steps_collected_++ % deliveries_.size()];
  delivery.arrived.wait();
  const size_t rows = delivery.top_counts.size();
  const auto* chosen = static_cast<const ScoredToken*>(delivery.chosen.get());
  StepResult result{{chosen, chosen + rows}, std::vector<std::vector<ScoredToken>>(rows)};
  for (size_t row = 0; row < rows; ++row) {
    const auto* top = static_cast<const ScoredToken*>(delivery.top.get()) + row * kMaxTopLogprobs;
    if (chosen[row].token >= 0) result.top[row].assign(top, top + delivery.top_counts[row]);
    if (delivery.listed_counts[row] == 0) continue;
    const float* listed = static_cast<const float*>(delivery.listed.get()) + row * kMaxListedTokens;
    result.listed.resize(rows);
    result.listed[row].assign(listed, listed + delivery.listed_counts[row]);
  }
  const Tensor& delivered = delivery.delivered;
  result.delivered.assign(delivered.rows, std::vector<float>(delivered.columns));
  int64_t index = 0;
  for (std::vector<float>& row : result.delivered) {
    for (float& value : row) value = load_element(delivered.data, delivered.type, index++);
  }
  return result;
}

}  // namespace katydid::cuda
