#pragma once

// Thin wrappers of Hopper's barriers, copy engine and clusters. Shared memory is named by 32-bit addresses.

#include <cuda.h>

#include <cstdint>

#include "backends/cuda/portable/instructions.cuh"

namespace katydid::cuda::hopper {

// True in one lane of a converged warp. Unlike a test of the lane, it keeps the compiler on the uniform path.
__device__ __forceinline__ bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected != 0;
}

template <typename Element>
__device__ __forceinline__ Element* at_shared(uint32_t address) {
  return static_cast<Element*>(__cvta_shared_to_generic(address));
}

// The same place in the shared memory of another block of the cluster.
__device__ __forceinline__ uint32_t in_block(uint32_t address, int rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

__device__ __forceinline__ Floats<4> load_from_cluster(uint32_t address) {
  Floats<4> values;
  asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(values[0]), "=f"(values[1]), "=f"(values[2]), "=f"(values[3])
               : "r"(address)
               : "memory");
  return values;
}

// A barrier over every thread of the cluster that has not ended. It makes earlier writes to shared memory
// visible.
__device__ __forceinline__ void synchronize_cluster() {
#if CUDART_VERSION >= 12080
  // The barrier's own ordering covers global memory too, which takes a microsecond when memory is busy.
  asm volatile(
      "fence.release.sync_restrict::shared::cta.cluster;"
      "barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;"
      "fence.acquire.sync_restrict::shared::cluster.cluster;" ::
          : "memory");
#else
  asm volatile("barrier.cluster.arrive.release.aligned; barrier.cluster.wait.acquire.aligned;" ::: "memory");
#endif
}

// The same in two halves, and without the cost of ordering memory.
__device__ __forceinline__ void arrive_in_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}
__device__ __forceinline__ void wait_for_cluster() {
  asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
}

// A barrier over a block's first kThreads threads.
template <int kThreads>
__device__ __forceinline__ void synchronize_first() {
  synchronize_some<1, kThreads>();
}

template <int kRegisters>
__device__ __forceinline__ void raise_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void lower_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// A barrier in shared memory whose phase ends when its arrivals, and the bytes that they announced, have
// come.
struct Barrier {
  uint32_t address;

  __device__ __forceinline__ void initialize(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }

  __device__ __forceinline__ static void publish_initialization() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }

  // Predicated, since a branch would take the caller's loop off the uniform path.
  __device__ __forceinline__ void arrive_in_block(int rank, bool arriving) const {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%0]; }" ::"r"(
            in_block(address, rank)),
        "r"(static_cast<int>(arriving))
        : "memory");
  }

  __device__ __forceinline__ void arrive_if(bool arriving) const {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(address),
        "r"(static_cast<int>(arriving))
        : "memory");
  }

  __device__ __forceinline__ void arrive_expecting(uint32_t bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
  }

  // Holds the phase open until this thread's earlier cp.async copies have landed. Not counted as an arrival.
  __device__ __forceinline__ void await_copies() const {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(address) : "memory");
  }

  // An arrival that comes when this thread's earlier cp.async copies have landed.
  __device__ __forceinline__ void arrive_after_copies() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address) : "memory");
  }

  // Returns once the latest phase of this parity has ended.
  __device__ __forceinline__ void wait(uint32_t parity) const {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra "
        "again; }" ::"r"(address),
        "r"(parity)
        : "memory");
  }

  __device__ __forceinline__ bool has_ended(uint32_t parity) const {
    uint32_t ended;
    asm volatile(
        "{ .reg .pred done; mbarrier.test_wait.parity.shared::cta.b64 done, [%1], %2; selp.u32 %0, 1, 0, "
        "done; }"
        : "=r"(ended)
        : "r"(address), "r"(parity)
        : "memory");
    return ended != 0;
  }

  __device__ __forceinline__ void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
  }
};

__device__ __forceinline__ void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Copies a box of a three-dimensional map, innermost coordinate first.
__device__ __forceinline__ void load_box(uint32_t destination, const CUtensorMap& map, int3 corner,
                                         Barrier barrier, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(destination),
      "l"(&map), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(barrier.address), "l"(policy)
      : "memory");
}

// The same, to the same place and barrier in both blocks of a cluster of two.
__device__ __forceinline__ void load_box_for_pair(uint32_t destination, const CUtensorMap& map, int3 corner,
                                                  Barrier barrier, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      ".L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6, %7;" ::"r"(destination),
      "l"(&map), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(barrier.address), "h"(uint16_t{3}),
      "l"(policy)
      : "memory");
}

// Addresses and size are multiples of 16 bytes.
__device__ __forceinline__ void load_bytes(uint32_t destination, const void* source, uint32_t bytes,
                                           Barrier barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
          destination),
      "l"(source), "r"(bytes), "r"(barrier.address)
      : "memory");
}

__device__ __forceinline__ void load_bytes(uint32_t destination, const void* source, uint32_t bytes,
                                           Barrier barrier, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, "
      "[%3], %4;" ::"r"(destination),
      "l"(source), "r"(bytes), "r"(barrier.address), "l"(policy)
      : "memory");
}

// Orders this thread's ordinary accesses to shared memory before later ones by the copy engine or wgmma.
__device__ __forceinline__ void fence_for_async_access() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ __forceinline__ void store_box(const CUtensorMap& map, int3 corner, uint32_t source) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];"
      "cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(source)
      : "memory");
}

// Returns when all but the latest kPending of this thread's stores have read their sources.
template <int kPending>
__device__ __forceinline__ void wait_for_store_sources() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

// The reverse of load_matrices.
__device__ __forceinline__ void store_matrices(uint32_t address, const uint32_t (&fragment)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(fragment[0]), "r"(fragment[1]), "r"(fragment[2]), "r"(fragment[3])
               : "memory");
}

// Rounds eight neighbouring sums of a product to BF16 on the way.
__device__ __forceinline__ void store_matrices(uint32_t address, const float* eight) {
  store_matrices(address, {pack_bfloat16(eight[0], eight[1]), pack_bfloat16(eight[2], eight[3]),
                           pack_bfloat16(eight[4], eight[5]), pack_bfloat16(eight[6], eight[7])});
}

__device__ __forceinline__ void store_matrices_transposed(uint32_t address, const uint32_t (&fragment)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(fragment[0]), "r"(fragment[1]), "r"(fragment[2]), "r"(fragment[3])
               : "memory");
}

}  // namespace katydid::cuda::hopper
