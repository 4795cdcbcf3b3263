#pragma once

// A block's exchange with the same block of every other rank, in one hop: it writes to them all, raises a
// flag at each, and waits for theirs.

#include "backends/cuda/peer_links.h"
#include "backends/cuda/primitives.cuh"

namespace katydid::cuda::portable {

// A successor that started early on a shared GPU could take the room that another rank's kernels need.
__device__ __forceinline__ void release_before_exchange(const Peers& peers) {
  if (!peers.shared_gpu) release_successor();
}

__device__ __forceinline__ uint64_t nanoseconds_now() {
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

__device__ __forceinline__ void wait_for_round(const Peers& peers, const uint32_t* flag, uint32_t round) {
  // The clock and host memory are slow to read, and nearly every wait is over sooner.
  constexpr uint32_t kLooksBetweenChecks = 256;
  volatile uint32_t& given_up = *peers.given_up;
  uint64_t start = 0;
  for (uint32_t looks = 1;; ++looks) {
    uint32_t delivered;
    asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(delivered) : "l"(flag) : "memory");
    if (static_cast<int32_t>(delivered - round) >= 0) return;
    if (looks % kLooksBetweenChecks != 0) continue;
    if (given_up != 0) return;
    const uint64_t now = nanoseconds_now();
    if (start == 0 || now < start) start = now;
    if (now - start > peers.patience_nanoseconds) break;
  }
  given_up = 1;
  __threadfence_system();
}

// What the threads of this index sent, by rank.
class Letters {
 public:
  // The whole block calls it.
  template <typename Sixteen>
  __device__ __forceinline__ Letters(const Peers& peers, const Sixteen& own) {
    static_assert(sizeof(Sixteen) == sizeof(uint4));
    Mailbox& home = peers.mailboxes[peers.rank][blockIdx.x];
    const uint32_t round = __ldcg(&home.round) + 1;
#pragma unroll 1
    for (int rank = 0; rank < peers.count; ++rank) {
      peers.mailboxes[rank][blockIdx.x].letters[round % 2][peers.rank][threadIdx.x] =
          *reinterpret_cast<const uint4*>(&own);
    }
    __syncthreads();
    if (const int rank = threadIdx.x; rank == peers.rank) {
      __stcg(&home.round, round);
    } else if (rank < peers.count) {
      uint32_t* flag = &peers.mailboxes[rank][blockIdx.x].delivered[peers.rank];
      asm volatile("st.release.sys.global.u32 [%0], %1;" ::"l"(flag), "r"(round) : "memory");
      wait_for_round(peers, &home.delivered[rank], round);
    }
    __syncthreads();
    first_ = &home.letters[round % 2][0][threadIdx.x];
  }

  template <typename Sixteen>
  __device__ __forceinline__ Sixteen from(int rank) const {
    // Past L1, which may hold the letter of two rounds ago.
    const uint4 bits = __ldcg(first_ + rank * kPeerThreads);
    return *reinterpret_cast<const Sixteen*>(&bits);
  }

 private:
  const uint4* first_;
};

using PeerChunk = Vector<8, BFloat16>;

// The whole block calls it.
__device__ __forceinline__ PeerChunk sum_over_ranks(const Peers& peers, const PeerChunk& own) {
  constexpr int kAtOnce = 4;
  const Letters letters(peers, own);
  Floats<8> sums = {};
#pragma unroll 1
  for (int first = 0; first < peers.count; first += kAtOnce) {
    PeerChunk parts[kAtOnce] = {};
#pragma unroll
    for (int part = 0; part < kAtOnce; ++part) {
      if (first + part < peers.count) parts[part] = letters.from<PeerChunk>(first + part);
    }
#pragma unroll
    for (int index = 0; index < kAtOnce * 8; ++index)
      sums[index % 8] += static_cast<float>(parts[index / 8][index % 8]);
  }
  PeerChunk rounded;
#pragma unroll
  for (int index = 0; index < 8; ++index) rounded[index] = static_cast<BFloat16>(sums[index]);
  return rounded;
}

}  // namespace katydid::cuda::portable
