#pragma once

#include <cstddef>
#include <cstdint>

#include "base/mapping.h"
#include "base/thread_pool.h"

namespace katydid {

// A few host buffers of one size, from which a device fetches while the host goes on.
class StagingBuffers {
 public:
  virtual ~StagingBuffers() = default;

  // Waits until the device has fetched what was last sent from this buffer.
  virtual void* acquire(int32_t buffer) = 0;
  // Queues a copy from the start of the buffer. Copies happen in order.
  virtual void send(int32_t buffer, void* destination, size_t bytes) = 0;
};

// Equal runs of bytes with gaps between them, as one rank's columns of a matrix are.
struct ByteRuns {
  size_t count = 0;
  size_t bytes = 0;
  size_t stride = 0;
};

// Streams memory or a file to a device: several threads fill one buffer while the device empties the others.
class StagedCopier {
 public:
  StagedCopier(StagingBuffers& buffers, int32_t count, size_t buffer_bytes, int32_t threads)
      : buffers_(buffers), count_(count), buffer_bytes_(buffer_bytes), pool_(threads) {}

  // Returns once the source has been read, which may be before it has arrived.
  void copy(void* destination, const void* source, size_t bytes, const Mapping& mapping = {});
  // The same, of runs that arrive end to end.
  void copy(void* destination, const void* source, const ByteRuns& runs, const Mapping& mapping = {});

 private:
  StagingBuffers& buffers_;
  int32_t count_;
  size_t buffer_bytes_;
  int32_t next_ = 0;
  ThreadPool pool_;
};

}  // namespace katydid
