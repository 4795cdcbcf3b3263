#pragma once

#include <memory>
#include <vector>

#include "backends/cuda/device.h"

namespace katydid::cuda::library {

// One call's launches, with copies of their arguments.
class Chain final : public LaunchCollector {
 public:
  void add(const Launch& launch, const void* argument, size_t bytes) override;
  void clear();

  const std::vector<Launch>& launches() const { return launches_; }
  const void* argument(size_t launch) const { return &arguments_[starts_[launch]]; }
  // One launch at a time.
  void queue(cudaStream_t stream) const;

 private:
  std::vector<Launch> launches_;
  std::vector<size_t> starts_;
  std::vector<std::byte> arguments_;
};

// Queues chains that differ from its first in arguments and grids alone. Rewriting a kernel of a graph costs
// the host a quarter of what launching it does. It orders its runs, so it is for one stream. Its kernels must
// not read %nclusterid, which keeps the first grid's value.
class ChainGraph {
 public:
  explicit ChainGraph(const Chain& chain);

  bool fits(const Chain& chain) const;
  // Runs that are already queued keep the arguments that they had.
  void rewrite(const Chain& chain);
  void queue(cudaStream_t stream) const;

 private:
  std::vector<Launch> launches_;
  std::vector<cudaGraphNode_t> nodes_;
  std::unique_ptr<CUgraph_st, cudaError_t (*)(cudaGraph_t)> graph_{nullptr, cudaGraphDestroy};
  std::unique_ptr<CUgraphExec_st, cudaError_t (*)(cudaGraphExec_t)> executable_{nullptr,
                                                                                cudaGraphExecDestroy};
};

}  // namespace katydid::cuda::library
