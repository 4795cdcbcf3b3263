#pragma once

// Thin wrappers of the sm_80 instructions for asynchronous copies and tensor cores.

#include <cstdint>

#include "backends/cuda/primitives.cuh"

namespace katydid::cuda {

// Copies 16 bytes to shared memory, or writes zeros there without reading when not `valid`.
__device__ __forceinline__ void copy_async(uint32_t destination, const void* source, bool valid) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(destination), "l"(source),
               "r"(valid ? 16 : 0)
               : "memory");
}

enum class Reuse : uint8_t { kOnce, kAgain };

// Tells L2 whether to keep what a copy reads.
__device__ __forceinline__ uint64_t cache_policy(Reuse reuse) {
  uint64_t policy;
  if (reuse == Reuse::kOnce) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  }
  return policy;
}

__device__ __forceinline__ void copy_async(uint32_t destination, const void* source, bool valid,
                                           uint64_t policy) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(destination),
               "l"(source), "r"(valid ? 16 : 0), "l"(policy)
               : "memory");
}

__device__ __forceinline__ void copy_float_async(uint32_t destination, const float* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(destination), "l"(source) : "memory");
}

__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPending>
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// The place of a row's 16-byte chunk, permuted so that the same chunk of eight rows covers every bank.
template <int kRowBytes>
__device__ __forceinline__ uint32_t swizzled(int row, int chunk) {
  return row * kRowBytes + ((chunk ^ (kRowBytes == 64 ? row / 2 % 4 : row % 8)) * 16);
}

// Loads four 8x8 matrices of 16-bit elements; lane l gives the address of row l % 8 of matrix l / 8.
__device__ __forceinline__ void load_matrices(uint32_t (&fragment)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
               : "r"(address)
               : "memory");
}

__device__ __forceinline__ void load_matrices_transposed(uint32_t (&fragment)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
               : "r"(address)
               : "memory");
}

// sums[16 x 8] += left[16 x 16] * right[16 x 8]. Lane l holds, of the sums, columns 2 * (l % 4) and the next
// in rows l / 4 and l / 4 + 8.
#define KATYDID_DEFINE_MULTIPLY(name, type)                                                             \
  __device__ __forceinline__ void name(float (&sums)[4], const uint32_t (&left)[4], uint32_t right_low, \
                                       uint32_t right_high) {                                           \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                                          \
        ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                          \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                    \
        : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right_low), "r"(right_high));     \
  }
KATYDID_DEFINE_MULTIPLY(multiply_bfloat16, "bf16")
KATYDID_DEFINE_MULTIPLY(multiply_float16, "f16")
#undef KATYDID_DEFINE_MULTIPLY

}  // namespace katydid::cuda
