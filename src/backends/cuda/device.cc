#include "backends/cuda/device.h"

#include <algorithm>
#include <array>
#include <map>
#include <mutex>
#include <utility>

#include "backends/cuda/launch_observer.h"
#include "base/error.h"

namespace katydid::cuda {
namespace {

// The largest cluster, and a token's latent heads, must fit in a rank's share.
constexpr int32_t kFewestMultiprocessors = 16;

// A kernel gets more than 48 KiB of shared memory only after asking, once on each device.
void allow_shared_memory(const void* kernel, size_t bytes) {
  if (bytes <= size_t{48} * 1024) return;
  static std::mutex mutex;
  static std::map<std::pair<int, const void*>, size_t> allowed;
  int device = 0;
  check(cudaGetDevice(&device), "finding the current GPU");
  const std::lock_guard lock(mutex);
  size_t& limit = allowed[{device, kernel}];
  if (bytes <= limit) return;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, static_cast<int>(bytes)),
        "raising a kernel's shared memory");
  limit = bytes;
}

cudaLaunchAttribute cluster_attribute(uint32_t blocks) {
  cudaLaunchAttribute attribute{.id = cudaLaunchAttributeClusterDimension};
  attribute.val.clusterDim = {blocks, 1, 1};
  return attribute;
}

}  // namespace

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  fail("CUDA failed while {}: {}", action, cudaGetErrorString(status));
}

void require(bool condition, const char* message) {
  if (!condition) throw Error(message);
}

Buffer allocate_device(size_t bytes) {
  void* data = nullptr;
  const cudaError_t status = cudaMalloc(&data, std::max<size_t>(bytes, 1));
  if (status == cudaErrorMemoryAllocation) {
    cudaGetLastError();
    fail("the GPU has no room for another {}", formatted_bytes(bytes));
  }
  check(status, "allocating memory");
  return {data, [](void* address) { cudaFree(address); }};
}

Buffer allocate_pinned(size_t bytes) {
  void* data = nullptr;
  check(cudaMallocHost(&data, std::max<size_t>(bytes, 1)), "allocating pinned host memory");
  return {data, [](void* address) { cudaFreeHost(address); }};
}

Device::Device(int32_t index, bool portable_only, bool overlap_launches, int32_t sharers) : index_(index) {
  survey(portable_only, overlap_launches, sharers);
  check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "creating a stream");
  // Blocks of two kernels can share a multiprocessor only if both split its memory the same way.
  check(cudaDeviceSetCacheConfig(cudaFuncCachePreferShared), "configuring shared memory");
}

Device::Device(int32_t index, Guest guest) : index_(index), collector_(&guest.collector) {
  survey(/*portable_only=*/false, /*overlap_launches=*/true, /*sharers=*/1);
}

void Device::survey(bool portable_only, bool overlap_launches, int32_t sharers) {
  make_current();
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, index_), "reading the GPU's properties");
  name_ = properties.name;
  multiprocessors_ = properties.multiProcessorCount / sharers;
  if (sharers > 1 && multiprocessors_ < kFewestMultiprocessors)
    fail("{} ranks are too many to share a GPU of {} multiprocessors", sharers,
         properties.multiProcessorCount);
  // Only Hopper has machine code of its own. Later GPUs run sm_80's PTX, which holds no waits for
  // predecessors.
  hopper_ = KATYDID_HOPPER && properties.major == 9 && properties.minor == 0 && !portable_only;
  dependent_launch_ = hopper_ && overlap_launches;
}

Device::~Device() {
  if (!is_guest()) cudaStreamDestroy(stream_);
}

void Device::make_current() const { check(cudaSetDevice(index_), "selecting the GPU"); }

void Device::synchronize() const { check(cudaStreamSynchronize(stream_), "waiting for the GPU"); }

Buffer Device::allocate_zeroed(size_t bytes) const {
  Buffer buffer = allocate_device(bytes);
  check(cudaMemsetAsync(buffer.get(), 0, bytes, stream_), "clearing memory");
  return buffer;
}

void Device::copy(void* destination, const void* source, size_t bytes) const {
  if (bytes > 0) check(cudaMemcpyAsync(destination, source, bytes, cudaMemcpyDefault, stream_), "copying");
}

int32_t most_resident_blocks(const void* kernel, const LaunchShape& shape) {
  allow_shared_memory(kernel, shape.shared_bytes);
  cudaLaunchAttribute attribute = cluster_attribute(shape.cluster);
  const cudaLaunchConfig_t config{shape.grid, dim3(shape.threads), shape.shared_bytes,
                                  nullptr,    &attribute,          1};
  int clusters = 0;
  check(cudaOccupancyMaxActiveClusters(&clusters, kernel, &config), "asking how many blocks fit");
  return clusters * static_cast<int32_t>(shape.cluster);
}

void Launch::queue(cudaStream_t stream, const void* argument) const {
  std::array<cudaLaunchAttribute, 2> attributes{};
  cudaLaunchConfig_t config{.gridDim = shape.grid,
                            .blockDim = dim3(shape.threads),
                            .dynamicSmemBytes = shape.shared_bytes,
                            .stream = stream,
                            .attrs = attributes.data()};
  if (start == Start::kCooperative) {
    cudaLaunchAttribute& attribute = attributes[config.numAttrs++];
    attribute.id = cudaLaunchAttributeCooperative;
    attribute.val.cooperative = 1;
  } else if (start == Start::kOverlapping) {
    cudaLaunchAttribute& attribute = attributes[config.numAttrs++];
    attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attribute.val.programmaticStreamSerializationAllowed = 1;
  }
  if (shape.cluster > 1) attributes[config.numAttrs++] = cluster_attribute(shape.cluster);
  void* address = const_cast<void*>(argument);
  check(cudaLaunchKernelExC(&config, kernel, &address), "launching a kernel");
}

void launch_kernel(const Device& device, const void* kernel, const LaunchShape& shape, const void* argument,
                   size_t bytes) {
  if (shape.grid.x == 0) return;
  allow_shared_memory(kernel, shape.shared_bytes);
  Launch launch{kernel, shape};
  if (device.overlaps_next_launch()) launch.start = Launch::Start::kOverlapping;
  if (device.is_guest()) {
    if (shape.interdependent) launch.start = Launch::Start::kCooperative;
    return device.collector()->add(launch, argument, bytes);
  }
  launch.queue(device.stream(), argument);
  if (LaunchObserver::current != nullptr) LaunchObserver::current->launched(kernel);
}

}  // namespace katydid::cuda
