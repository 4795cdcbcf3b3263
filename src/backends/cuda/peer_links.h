#pragma once

#include <cstdint>
#include <memory>

#include "backends/cuda/device.h"
#include "ops/communicator.h"

namespace katydid::cuda {

inline constexpr int32_t kMostPeers = 8;
inline constexpr int32_t kMostPeerBlocks = 64;
inline constexpr int32_t kPeerThreads = 1024;

// Every rank has one for each block of the kernels that exchange, and the same block of each peer writes to
// it. Rounds use the two sets of letters in turn: a rank can be one round ahead of another, but never two.
struct Mailbox {
  uint4 letters[2][kMostPeers][kPeerThreads];
  alignas(128) uint32_t delivered[kMostPeers];  // the last round whose letter each peer has written
  alignas(128) uint32_t round;                  // kept here, so that a graph's arguments never change
};

// What a kernel needs to exchange data with its twins on the other ranks.
struct Peers {
  Mailbox* mailboxes[kMostPeers] = {};
  int32_t rank = 0;
  int32_t count = 0;
  int32_t blocks = 0;  // that a kernel may have
  bool shared_gpu = false;
  uint64_t patience_nanoseconds = 0;
  // In host memory, and the same for all ranks. Once it is set no kernel waits, and results mean nothing.
  uint32_t* given_up = nullptr;
};

// Memory on each rank's GPU that the others can write to.
class PeerLinks {
 public:
  // All ranks call this together, and all get null unless they are in one process and reach each other.
  static std::unique_ptr<PeerLinks> connect(const Device& device, Communicator& ranks);

  const Peers& peers() const { return peers_; }
  bool has_given_up() const;
  void give_up() const;

 private:
  struct Memory;

  std::shared_ptr<Memory> memory_;  // lasts until no rank's kernel can write to it
  Peers peers_;
};

}  // namespace katydid::cuda
