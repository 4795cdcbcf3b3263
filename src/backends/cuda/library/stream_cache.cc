#include "backends/cuda/library/stream_cache.h"

#include <algorithm>
#include <map>

#include "base/error.h"
#include "base/log.h"

namespace katydid::cuda::library {
namespace {

constexpr size_t kMostStreams = 8;
// Enough for a decode step of a moderate batch. Larger calls outlast an allocation by far.
constexpr size_t kWorkspaceBytes = size_t{32} << 20;
constexpr size_t kMostGraphs = 64;  // of 128 KiB each

// Without it, an allocation would spoil a graph that another thread is recording.
class RelaxedCapture {
 public:
  RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

void warn(const Error& error) {
  log_message(LogLevel::kWarning, "calls of katydid.ops on a stream will take the host longer: {}",
              error.what());
}

}  // namespace

StreamCache* StreamCache::of(int32_t device, cudaStream_t stream) {
  // A launch will report a bad stream.
  cudaStreamCaptureStatus status{};
  // Unlike its handle, a stream's number is never another's.
  unsigned long long number = 0;
  if (cudaStreamIsCapturing(stream, &status) != cudaSuccess || status != cudaStreamCaptureStatusNone ||
      cudaStreamGetId(stream, &number) != cudaSuccess)
    return nullptr;

  static std::mutex mutex;
  // Never destroyed, since other threads may be in a call as the process exits.
  static auto& devices = *new std::map<int32_t, std::map<uint64_t, StreamCache>>;
  const std::lock_guard lock(mutex);
  auto& caches = devices[device];
  return caches.size() < kMostStreams || caches.contains(number) ? &caches[number] : nullptr;
}

void* StreamCache::workspace(size_t bytes) {
  if (bytes > kWorkspaceBytes) return nullptr;
  const std::lock_guard lock(mutex_);
  if (!workspace_ && !workspace_failed_) {
    const RelaxedCapture relaxed;
    try {
      workspace_ = allocate_device(kWorkspaceBytes);
    } catch (const Error& error) {
      workspace_failed_ = true;
      warn(error);
    }
  }
  return workspace_.get();
}

void StreamCache::submit(const Chain& chain, cudaStream_t stream) {
  const std::lock_guard lock(mutex_);
  if (const ChainGraph* graph = graph_for(chain)) return graph->queue(stream);
  chain.queue(stream);
}

const ChainGraph* StreamCache::graph_for(const Chain& chain) {
  // A lone kernel in a graph would cost the GPU about as much as it spared the host.
  if (chain.launches().size() < 2 || graphs_failed_) return nullptr;
  const auto found =
      std::ranges::find_if(graphs_, [&](const ChainGraph& graph) { return graph.fits(chain); });
  try {
    if (found != graphs_.end()) {
      found->rewrite(chain);
      return &*found;
    }
    if (graphs_.size() == kMostGraphs) return nullptr;
    const RelaxedCapture relaxed;
    return &graphs_.emplace_back(chain);
  } catch (const Error& error) {
    graphs_failed_ = true;
    warn(error);
    return nullptr;
  }
}

}  // namespace katydid::cuda::library
