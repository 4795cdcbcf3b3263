#include "backends/cuda/peer_links.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <vector>

namespace katydid::cuda {
namespace {

bool reach(int32_t own_gpu, int32_t other_gpu) {
  if (own_gpu == other_gpu) return true;
  int possible = 0;
  check(cudaDeviceCanAccessPeer(&possible, own_gpu, other_gpu), "asking whether GPUs reach each other");
  if (possible == 0) return false;
  const cudaError_t status = cudaDeviceEnablePeerAccess(other_gpu, 0);
  cudaGetLastError();
  return status == cudaSuccess || status == cudaErrorPeerAccessAlreadyEnabled;
}

}  // namespace

struct PeerLinks::Memory {
  Buffer given_up = allocate_pinned(sizeof(uint32_t));
  std::array<std::shared_ptr<void>, kMostPeers> mailboxes;
};

std::unique_ptr<PeerLinks> PeerLinks::connect(const Device& device, Communicator& ranks) {
  if (!ranks.within_process() || ranks.size() > kMostPeers) return nullptr;
  const std::vector<int32_t> gpus = ranks.gather_from_all(device.index());
  const bool reaches_all = std::ranges::all_of(gpus, [&](int32_t gpu) { return reach(device.index(), gpu); });
  if (std::ranges::count(ranks.gather_from_all(int32_t{reaches_all}), 0) > 0) return nullptr;

  // Each rank is handed a reference of its own, which stays good even if rank 0 has failed meanwhile.
  std::array<std::shared_ptr<Memory>*, kMostPeers> references{};
  if (ranks.rank() == 0) {
    const auto memory = std::make_shared<Memory>();
    *static_cast<uint32_t*>(memory->given_up.get()) = 0;
    for (int32_t rank = 0; rank < ranks.size(); ++rank) references[rank] = new std::shared_ptr(memory);
  }
  const std::unique_ptr<std::shared_ptr<Memory>> own(ranks.gather_from_all(references)[0][ranks.rank()]);
  auto links = std::make_unique<PeerLinks>();
  links->memory_ = *own;
  std::shared_ptr<void>& mailboxes = links->memory_->mailboxes[ranks.rank()];
  mailboxes = device.allocate_zeroed(kMostPeerBlocks * sizeof(Mailbox));
  device.synchronize();

  Peers& peers = links->peers_;
  std::ranges::copy(ranks.gather_from_all(static_cast<Mailbox*>(mailboxes.get())), peers.mailboxes);
  peers.rank = ranks.rank();
  peers.count = ranks.size();
  // Blocks that wait must leave room for the kernels of the ranks that they wait for.
  peers.blocks =
      std::clamp(std::ranges::min(ranks.gather_from_all(device.multiprocessors())) / 2, 1, kMostPeerBlocks);
  peers.shared_gpu =
      std::ranges::any_of(gpus, [&](int32_t gpu) { return std::ranges::count(gpus, gpu) > 1; });
  peers.patience_nanoseconds = static_cast<uint64_t>(std::min(ranks.patience_seconds(), 1e9) * 1e9);
  peers.given_up = static_cast<uint32_t*>(links->memory_->given_up.get());
  return links;
}

bool PeerLinks::has_given_up() const { return std::atomic_ref(*peers_.given_up).load() != 0; }

void PeerLinks::give_up() const { std::atomic_ref(*peers_.given_up).store(1); }

}  // namespace katydid::cuda
