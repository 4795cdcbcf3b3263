#pragma once

#include <functional>
#include <memory>
#include <thread>

#include "backends/cuda/graph.h"
#include "backends/cuda/nccl_link.h"
#include "backends/cuda/peer_links.h"
#include "ops/collective_ops.h"
#include "ops/ops.h"

namespace katydid::cuda {

// Runs one rank's collective ops: small ones through peer memory, and the rest through NCCL. Either serves
// alone where the other cannot. Until `join`, the other ranks' parts are left out.
class Collectives {
 public:
  // With `ordered`, sums are always in rank order.
  Collectives(const Device& device, bool ordered) : device_(device), ordered_(ordered) {}

  // All ranks call this together. It tries out the links, and keeps those that give the right sums.
  void join(Communicator& ranks);
  bool uses_peers() const { return peers_ != nullptr; }
  bool uses_nccl() const { return nccl_ != nullptr; }

  void run(const AllReduce& op) const;
  void run(const AllGather& op) const;
  void run(const AddNorm& op) const;  // a partial one

  // Waits no longer than the ranks' patience. Throws if any has failed, and the work is then worthless.
  void wait_for(const Event& event);
  bool has_failed() const { return ranks_ != nullptr && ranks_->failure().has_value(); }
  // Ends every wait on the GPU, for good. Safe on any thread.
  void abandon();

 private:
  bool prefers_peers(size_t bytes) const;
  void check_health() const;
  bool sums_rightly(const std::function<void(const Tensor&)>& all_reduce, int32_t rows);
  void try_out_nccl();
  void try_out_peers();
  void watch(const std::stop_token& stop);

  const Device& device_;
  bool ordered_;
  Communicator* ranks_ = nullptr;
  std::unique_ptr<PeerLinks> peers_;
  std::unique_ptr<NcclLink> nccl_;
  std::jthread watcher_;
};

}  // namespace katydid::cuda
