#pragma once

#include <array>

#include "backends/cuda/device.h"
#include "backends/cuda/graph.h"
#include "base/staged_copier.h"

namespace katydid::cuda {

// Queues large copies from the host on a device's stream, by way of a little pinned memory.
class Uploader final : private StagingBuffers {
 public:
  explicit Uploader(const Device& device);
  ~Uploader() override;
  Uploader(const Uploader&) = delete;
  Uploader& operator=(const Uploader&) = delete;

  // The source is not needed after this returns.
  void copy(void* destination, const void* source, size_t bytes, const Mapping& mapping = {}) {
    copier_.copy(destination, source, bytes, mapping);
  }
  void copy(void* destination, const void* source, const ByteRuns& runs, const Mapping& mapping = {}) {
    copier_.copy(destination, source, runs, mapping);
  }

 private:
  static constexpr int32_t kBuffers = 4;

  struct Pinned {
    Buffer memory{nullptr, nullptr};
    Event fetched;
  };

  void* acquire(int32_t buffer) override;
  void send(int32_t buffer, void* destination, size_t bytes) override;

  const Device& device_;
  std::array<Pinned, kBuffers> pinned_;
  StagedCopier copier_;
};

}  // namespace katydid::cuda
