#pragma once

#include "backends/cuda/peer_links.h"
#include "ops/collective_ops.h"
#include "ops/ops.h"

namespace katydid::cuda::portable {

// These take any size, a piece at a time.
void run_all_reduce(const Device& device, const AllReduce& op, const Peers& peers);
void run_all_gather(const Device& device, const AllGather& op, const Peers& peers);

// A partial AddNorm in one launch, which has a block for each row.
inline bool can_fuse(const AddNorm& op, const Peers& peers) {
  return op.residual.rows <= peers.blocks && op.residual.columns <= 8 * kPeerThreads;
}
void run_add_norm(const Device& device, const AddNorm& op, const Peers& peers);

}  // namespace katydid::cuda::portable
