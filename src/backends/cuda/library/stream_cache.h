#pragma once

#include <mutex>
#include <vector>

#include "backends/cuda/library/chain.h"

namespace katydid::cuda::library {

// What makes the calls on one of the caller's streams cheap for the host: a workspace, and graphs. It lasts
// as long as the process, and calls work without it. Threads may share it, since each chain is queued whole.
class StreamCache {
 public:
  // Null while the stream is recording a graph, which may replay on any other, and where the GPU's share of
  // caches is taken.
  static StreamCache* of(int32_t device, cudaStream_t stream);

  // Null if it has no such room.
  void* workspace(size_t bytes);
  void submit(const Chain& chain, cudaStream_t stream);

 private:
  // Ready to be queued, or null.
  const ChainGraph* graph_for(const Chain& chain);

  std::mutex mutex_;
  Buffer workspace_{nullptr, nullptr};
  std::vector<ChainGraph> graphs_;
  // Most likely for want of memory that the caller's framework holds. Neither is tried again.
  bool workspace_failed_ = false;
  bool graphs_failed_ = false;
};

}  // namespace katydid::cuda::library
