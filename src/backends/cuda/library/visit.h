#pragma once

#include "backends/cuda/carver.h"
#include "backends/cuda/device.h"
#include "backends/cuda/gemm.h"
#include "backends/cuda/library/library.h"
#include "backends/cuda/library/stream_cache.h"

namespace katydid::cuda::library {

// One call's use of its caller's GPU and stream. Its first kernel starts only when the caller's last has
// ended, since that may have written what our kernels fetch early.
class Visit {
 public:
  explicit Visit(Caller& caller);
  ~Visit();
  Visit(const Visit&) = delete;
  Visit& operator=(const Visit&) = delete;

  const Device& device() const;
  const GemmRunner& gemm() const;

  // Returns what `lay_out` makes of a Carver over the caller's workspace.
  template <typename LayOut>
  auto carve(LayOut lay_out) const {
    Carver measure;
    lay_out(measure);
    Carver carver(measure.used() > 0 ? workspace(measure.used()) : nullptr);
    return lay_out(carver);
  }

  // Queues the kernels that were launched on device(). Without this none runs.
  void submit() const;

 private:
  struct Guest;

  void* workspace(size_t bytes) const;

  Caller& caller_;
  int previous_device_ = 0;
  Guest* guest_ = nullptr;
  StreamCache* cache_ = nullptr;
};

}  // namespace katydid::cuda::library
