#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "backends/cuda/device.h"
#include "backends/cuda/graph.h"
#include "backends/cuda/portable/sample.h"
#include "ops/backend.h"

namespace katydid::cuda {

// Owns what the sampler keeps on the device, and brings each step's results to the host.
class Sampler {
 public:
  Sampler(const Device& device, const Capacity& capacity);

  static size_t device_bytes(const Capacity& capacity);

  const portable::SamplerMemory& memory() const { return memory_; }
  void set_up(const SamplerSetup& setup);

  // Queues the sampling of the masked rows of the step just queued, which `op` has passed over.
  void sample_masked_rows(const Sample& op, const StepPlan& plan, std::span<const uint32_t> masks);

  int32_t uncollected_steps() const { return static_cast<int32_t>(steps_sent_ - steps_collected_); }
  // Queues the copy of the results of the step just queued, and marks its end. `delivered` is what its
  // Deliver was given, if it had one.
  void send_results(const Batch& batch, const Sample& op, const Tensor& delivered = {});
  // Marks the end of the step that `collect` will wait for.
  const Event& oldest_end() const { return deliveries_[steps_collected_ % deliveries_.size()].arrived; }
  StepResult collect();

 private:
  struct Delivery {
    Buffer chosen{nullptr, nullptr};
    Buffer top{nullptr, nullptr};
    Buffer listed{nullptr, nullptr};
    Buffer rows{nullptr, nullptr};
    Tensor delivered;                    // in `rows`
    std::vector<int32_t> top_counts;     // one for each row
    std::vector<int32_t> listed_counts;  // likewise
    Event arrived;
  };

  void record(uint32_t* records, const std::vector<int32_t>& tokens, bool prompt) const;

  const Device& device_;
  int32_t vocabulary_;
  int32_t context_;
  Buffer buffer_;
  Buffer host_masks_;
  portable::SamplerMemory memory_;
  std::array<Delivery, 2> deliveries_;
  size_t steps_sent_ = 0;
  size_t steps_collected_ = 0;
};

}  // namespace katydid::cuda
