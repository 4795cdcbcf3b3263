#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>

#include "ops/backend.h"

namespace katydid::cuda {

// Throws an Error that says what was being done.
void check(cudaError_t status, const char* action);

// Throws an Error with the message unless the condition holds. For .cu files, as nvcc cannot compile older
// fmt.
void require(bool condition, const char* message);

Buffer allocate_device(size_t bytes);
Buffer allocate_pinned(size_t bytes);

struct LaunchShape {
  dim3 grid;
  uint32_t threads = 0;
  size_t shared_bytes = 0;
  uint32_t cluster = 1;  // blocks along x
  // Its blocks wait for each other. A guest may share the GPU with other streams, and so has CUDA start them
  // all together.
  bool interdependent = false;
};

// A kernel and how it starts.
struct Launch {
  const void* kernel = nullptr;
  LaunchShape shape;
  enum class Start : uint8_t { kAfterPredecessor, kOverlapping, kCooperative } start{};

  // Every kernel takes one argument, by value.
  void queue(cudaStream_t stream, const void* argument) const;
};

// Takes a guest's launches in place of a stream.
class LaunchCollector {
 public:
  virtual ~LaunchCollector() = default;
  virtual void add(const Launch& launch, const void* argument, size_t bytes) = 0;
};

// A GPU and the stream that all of our work on it goes through.
class Device {
 public:
  Device(int32_t index, bool portable_only, bool overlap_launches = true, int32_t sharers = 1);
  // For work on the streams of another program, whose settings it leaves alone.
  struct Guest {
    LaunchCollector& collector;
  };
  Device(int32_t index, Guest guest);
  ~Device();
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;

  // CUDA's current device belongs to a thread, and the calling thread may change.
  void make_current() const;
  void synchronize() const;
  Buffer allocate_zeroed(size_t bytes) const;
  // Queues a copy in any direction. Pageable host memory may be reused as soon as this returns.
  void copy(void* destination, const void* source, size_t bytes) const;

  int32_t index() const { return index_; }
  const std::string& name() const { return name_; }
  cudaStream_t stream() const { return stream_; }
  // This device's share, where several ranks use the GPU.
  int32_t multiprocessors() const { return multiprocessors_; }
  // Whether the sm_90a kernels may be used.
  bool hopper() const { return hopper_; }
  // Whether the next kernel may start while its predecessor is still running. Asked once for each.
  bool overlaps_next_launch() const {
    return !std::exchange(after_foreign_work_, false) && dependent_launch_;
  }
  // Another library has queued work, which need not keep our rules for overlapping.
  void follow_foreign_work() const { after_foreign_work_ = true; }

  bool is_guest() const { return collector_ != nullptr; }
  // Null unless this is a guest.
  LaunchCollector* collector() const { return collector_; }

 private:
  void survey(bool portable_only, bool overlap_launches, int32_t sharers);

  int32_t index_;
  std::string name_;
  friend class SideStream;
  mutable cudaStream_t stream_ = nullptr;
  int32_t multiprocessors_ = 0;
  LaunchCollector* collector_ = nullptr;
  bool hopper_ = false;
  bool dependent_launch_ = false;
  mutable bool after_foreign_work_ = false;
};

// How many of a kernel's blocks the current GPU can run at once.
int32_t most_resident_blocks(const void* kernel, const LaunchShape& shape);

// Every kernel launched here must call wait_for_predecessor before it touches what earlier kernels read or
// write, and must not end unless some block has called it: order is only kept from one kernel to the next.
void launch_kernel(const Device& device, const void* kernel, const LaunchShape& shape, const void* argument,
                   size_t bytes);

template <typename Arguments>
void launch(const Device& device, void (*kernel)(Arguments), const LaunchShape& shape, Arguments arguments) {
  launch_kernel(device, reinterpret_cast<const void*>(kernel), shape, &arguments, sizeof(arguments));
}

}  // namespace katydid::cuda
