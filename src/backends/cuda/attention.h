#pragma once

#include "backends/cuda/carver.h"
#include "backends/cuda/portable/attention.h"

namespace katydid::cuda {

// The last step of Attention for a list of tiles, on the best kernel that the device has. `tickets` is a
// counter that is zero between launches.
void attend_tiles(const Device& device, const Attention& op, const PagedCache& cache, const StepPlan& plan,
                  const WorkList& list, portable::AttentionWorkspace workspace, uint32_t* tickets);

// Runs Attention on the best kernels that the device has.
class AttentionRunner {
 public:
  // With `deterministic`, every token goes through the arithmetic of prefill. The plans must be made
  // likewise.
  AttentionRunner(const Device& device, const Capacity& capacity, bool deterministic = false);

  static size_t device_bytes(const Device& device, const Capacity& capacity);

  void run(const Attention& op, const StepPlan& plan) const;
  // What follows portable::rotate_and_store.
  void attend(const Attention& op, const StepPlan& plan) const;

 private:
  struct Memory {
    Memory() = default;
    Memory(Carver& carver, const Device& device, const Capacity& capacity);

    portable::AttentionWorkspace workspace;
    uint32_t* tickets = nullptr;
  };

  const Device& device_;
  bool deterministic_;
  Buffer buffer_;
  Memory memory_;
};

}  // namespace katydid::cuda
