#include "backends/cuda/attention.h"

#include <algorithm>

#include "backends/cuda/hopper/attention.h"
#include "backends/cuda/portable/rows.h"

namespace katydid::cuda {

// Decodes and tiles never run at once, and so share the workspace.
AttentionRunner::Memory::Memory(Carver& carver, const Device& device, const Capacity& capacity) {
  const AttentionPlanner planner(device.multiprocessors(), capacity);
  size_t counters = 0;
  size_t floats = 0;
  for (const AttentionShape& shape : capacity.attention_shapes) {
    const size_t rows = size_t{1} * planner.most_decode_partials() * shape.query_heads;
    const size_t tiles = device.hopper() ? planner.most_prefill_partials() * shape.key_value_heads : 0;
    counters = std::max({counters, rows, tiles * hopper::kAttentionWarps});
    floats = std::max({floats, rows * (shape.head_size + portable::kPartialExtra),
                       tiles * hopper::partial_floats(shape.head_size)});
  }
  workspace = {carver.take<uint32_t>(counters), carver.take<float>(floats)};
  tickets = carver.take<uint32_t>(1);
}

AttentionRunner::AttentionRunner(const Device& device, const Capacity& capacity, bool deterministic)
    : device_(device),
      deterministic_(deterministic),
      buffer_(device.allocate_zeroed(device_bytes(device, capacity))) {
  Carver carver(buffer_.get());
  memory_ = Memory(carver, device, capacity);
}

size_t AttentionRunner::device_bytes(const Device& device, const Capacity& capacity) {
  Carver carver;
  [[maybe_unused]] const Memory memory(carver, device, capacity);
  return carver.used();
}

void AttentionRunner::run(const Attention& op, const StepPlan& plan) const {
  // A block sees one head of a token, and so can quantise only where no scale spans two.
  const bool quantize_after = op.out.type == DType::kFloat8 && op.shape.head_size % kScaleBlock != 0;
  Attention attention = op;
  if (quantize_after) attention.out = op.qkv;
  if (plan.one_token_each && !deterministic_) {
    portable::attend_decodes(device_, attention, PagedCache::of(op, plan.page_shift), plan, /*prepare=*/true,
                             memory_.workspace);
  } else {
    portable::rotate_and_store(device_, attention, plan);
    attend(attention, plan);
  }
  if (quantize_after) portable::run_convert(device_, op.qkv, op.out);
  if (op.gates.present()) portable::run_gates(device_, op.gates, op.out);
}

void AttentionRunner::attend(const Attention& op, const StepPlan& plan) const {
  const PagedCache cache = PagedCache::of(op, plan.page_shift);
  if (deterministic_) {
    attend_tiles(device_, op, cache, plan, plan.decodes, memory_.workspace, memory_.tickets);
  } else {
    portable::attend_decodes(device_, op, cache, plan, /*prepare=*/false, memory_.workspace);
  }
  attend_tiles(device_, op, cache, plan, plan.prefills, memory_.workspace, memory_.tickets);
}

void attend_tiles(const Device& device, const Attention& op, const PagedCache& cache, const StepPlan& plan,
                  const WorkList& list, [[maybe_unused]] portable::AttentionWorkspace workspace,
                  [[maybe_unused]] uint32_t* tickets) {
  if constexpr (KATYDID_HOPPER) {
    if (device.hopper() && hopper::can_attend(op.shape, plan)) {
      hopper::attend_tiles(device, op, cache, plan, list, workspace, tickets);
      return;
    }
  }
  portable::attend_tiles(device, op, cache, plan, list);
}

}  // namespace katydid::cuda
