#include "backends/cuda/library/chain.h"

#include <algorithm>

namespace katydid::cuda::library {
namespace {

// They point to `argument`, which must outlive them.
cudaKernelNodeParams parameters_of(const Launch& launch, const void*& argument) {
  return {.func = const_cast<void*>(launch.kernel),
          .gridDim = launch.shape.grid,
          .blockDim = dim3(launch.shape.threads),
          .sharedMemBytes = static_cast<uint32_t>(launch.shape.shared_bytes),
          .kernelParams = const_cast<void**>(&argument)};
}

cudaGraphNode_t add_node(cudaGraph_t graph, const Launch& launch, const void* argument) {
  cudaGraphNode_t node = nullptr;
  const cudaKernelNodeParams parameters = parameters_of(launch, argument);
  check(cudaGraphAddKernelNode(&node, graph, nullptr, 0, &parameters), "adding a kernel to a graph");
  cudaLaunchAttributeValue value{};
  if (launch.start == Launch::Start::kCooperative) {
    value.cooperative = 1;
    check(cudaGraphKernelNodeSetAttribute(node, cudaLaunchAttributeCooperative, &value),
          "making a graph's kernel cooperative");
  }
  if (launch.shape.cluster > 1) {
    value.clusterDim = {launch.shape.cluster, 1, 1};
    check(cudaGraphKernelNodeSetAttribute(node, cudaLaunchAttributeClusterDimension, &value),
          "giving a graph's kernel its clusters");
  }
  return node;
}

void add_edge(cudaGraph_t graph, cudaGraphNode_t from, cudaGraphNode_t to, Launch::Start start) {
  cudaGraphEdgeData edge{};
  if (start == Launch::Start::kOverlapping) {
    edge.from_port = cudaGraphKernelNodePortProgrammatic;
    edge.type = cudaGraphDependencyTypeProgrammatic;
  }
#if CUDART_VERSION >= 13000
  const cudaError_t status = cudaGraphAddDependencies(graph, &from, &to, &edge, 1);
#else
  const cudaError_t status = cudaGraphAddDependencies_v2(graph, &from, &to, &edge, 1);
#endif
  check(status, "ordering a graph's kernels");
}

}  // namespace

void Chain::add(const Launch& launch, const void* argument, size_t bytes) {
  launches_.push_back(launch);
  starts_.push_back(arguments_.size());
  const auto* first = static_cast<const std::byte*>(argument);
  arguments_.insert(arguments_.end(), first, first + bytes);
}

void Chain::clear() {
  launches_.clear();
  starts_.clear();
  arguments_.clear();
}

void Chain::queue(cudaStream_t stream) const {
  for (size_t index = 0; index < launches_.size(); ++index) launches_[index].queue(stream, argument(index));
}

// Node by node, since another thread that waited for the GPU while a stream was recording would get an error.
ChainGraph::ChainGraph(const Chain& chain) : launches_(chain.launches()) {
  cudaGraph_t graph = nullptr;
  check(cudaGraphCreate(&graph, 0), "starting a graph");
  graph_.reset(graph);
  for (size_t index = 0; index < launches_.size(); ++index) {
    nodes_.push_back(add_node(graph, launches_[index], chain.argument(index)));
    if (index > 0) add_edge(graph, nodes_[index - 1], nodes_[index], launches_[index].start);
  }
  cudaGraphExec_t executable = nullptr;
  check(cudaGraphInstantiate(&executable, graph, 0), "building a graph");
  executable_.reset(executable);
}

bool ChainGraph::fits(const Chain& chain) const {
  return std::ranges::equal(launches_, chain.launches(), [](const Launch& own, const Launch& other) {
    // The driver does not revise all that it derives from a grid, so blocks that start together keep theirs.
    const bool together = own.shape.cluster > 1 || own.start == Launch::Start::kCooperative;
    const dim3 grid = own.shape.grid;
    const dim3 wanted = other.shape.grid;
    if (together && (grid.x != wanted.x || grid.y != wanted.y || grid.z != wanted.z)) return false;
    return own.kernel == other.kernel && own.start == other.start &&
           own.shape.threads == other.shape.threads && own.shape.shared_bytes == other.shape.shared_bytes &&
           own.shape.cluster == other.shape.cluster;
  });
}

void ChainGraph::rewrite(const Chain& chain) {
  for (size_t index = 0; index < nodes_.size(); ++index) {
    const void* argument = chain.argument(index);
    const cudaKernelNodeParams parameters = parameters_of(chain.launches()[index], argument);
    check(cudaGraphExecKernelNodeSetParams(executable_.get(), nodes_[index], &parameters),
          "giving a graph's kernel its arguments");
  }
}

void ChainGraph::queue(cudaStream_t stream) const {
  check(cudaGraphLaunch(executable_.get(), stream), "launching kernels");
}

}  // namespace katydid::cuda::library
