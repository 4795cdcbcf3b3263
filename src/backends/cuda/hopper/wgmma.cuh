#pragma once

// Warpgroup matrix multiplication on slabs in shared memory: rows of 128 bytes in the 128-byte swizzle.
//
// Of the sums of a 64 x N product, register i of lane l in warp w holds row 16w + l / 4 + 8 * (i / 2 % 2) and
// column 8 * (i / 4) + 2 * (l % 4) + i % 2.

#include <boost/preprocessor/arithmetic/add.hpp>
#include <boost/preprocessor/control/expr_if.hpp>
#include <boost/preprocessor/repetition/enum.hpp>
#include <boost/preprocessor/repetition/repeat.hpp>
#include <boost/preprocessor/stringize.hpp>
#include <cstdint>

#include "base/dtype.h"

namespace katydid::cuda::hopper {

// A 16-bit operand may lie the other way round, with K running down the rows of its slabs.
enum class Transposed : uint8_t { kNeither, kLeft, kRight };

// sums = left * right^T, added to the old sums if `keep`, over 32 bytes of K. The array's size chooses N.
#define KATYDID_NAME(number) "%" BOOST_PP_STRINGIZE(number)
#define KATYDID_LIST_NAME(unused, index, data) BOOST_PP_EXPR_IF(index, ", ") KATYDID_NAME(index)
#define KATYDID_BIND(unused, index, data) "+f"(sums[index])
#define KATYDID_INPUT(count, index) KATYDID_NAME(BOOST_PP_ADD(count, index))
#define KATYDID_WGMMA(count, shape_and_types, transposes) \
  asm volatile("{ .reg .pred keep; setp.ne.b32 keep, " KATYDID_INPUT(count, 2) ", 0;" \
               "wgmma.mma_async.sync.aligned.m64n" shape_and_types \
               " {" BOOST_PP_REPEAT(count, KATYDID_LIST_NAME, ) "}, " KATYDID_INPUT(count, 0) ", " \
               KATYDID_INPUT(count, 1) ", keep, 1, 1" transposes "; }" \
               : BOOST_PP_ENUM(count, KATYDID_BIND, ) \
               : "l"(left), "l"(right), "r"(static_cast<int>(keep)), \
                 "n"(kTransposed == Transposed::kLeft ? 1 : 0), "n"(kTransposed == Transposed::kRight ? 1 : 0))
#define KATYDID_TRANSPOSES(count) ", " KATYDID_INPUT(count, 3) ", " KATYDID_INPUT(count, 4)
#define KATYDID_DEFINE_WGMMA(columns, count)                                                              \
  template <DType kType, Transposed kTransposed = Transposed::kNeither>                                   \
  __device__ __forceinline__ void wgmma(float (&sums)[count], uint64_t left, uint64_t right, bool keep) { \
    if constexpr (kType == DType::kFloat8) {                                                              \
      KATYDID_WGMMA(count, #columns "k32.f32.e4m3.e4m3", "");                                             \
    } else if constexpr (kType == DType::kFloat16) {                                                      \
      KATYDID_WGMMA(count, #columns "k16.f32.f16.f16", KATYDID_TRANSPOSES(count));                        \
    } else {                                                                                              \
      KATYDID_WGMMA(count, #columns "k16.f32.bf16.bf16", KATYDID_TRANSPOSES(count));                      \
    }                                                                                                     \
  }
KATYDID_DEFINE_WGMMA(8, 4)
KATYDID_DEFINE_WGMMA(16, 8)
KATYDID_DEFINE_WGMMA(32, 16)
KATYDID_DEFINE_WGMMA(64, 32)
KATYDID_DEFINE_WGMMA(96, 48)
KATYDID_DEFINE_WGMMA(112, 56)
KATYDID_DEFINE_WGMMA(128, 64)
KATYDID_DEFINE_WGMMA(160, 80)
KATYDID_DEFINE_WGMMA(192, 96)
KATYDID_DEFINE_WGMMA(224, 112)
KATYDID_DEFINE_WGMMA(256, 128)

// Adds a 16-bit product whose left operand is in registers, laid out as for mma.sync.
#define KATYDID_WGMMA_FROM_REGISTERS(count, shape_and_types) \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" shape_and_types \
               " {" BOOST_PP_REPEAT(count, KATYDID_LIST_NAME, ) "}, {" KATYDID_INPUT(count, 0) ", " \
               KATYDID_INPUT(count, 1) ", " KATYDID_INPUT(count, 2) ", " KATYDID_INPUT(count, 3) "}, " \
               KATYDID_INPUT(count, 4) ", 1, 1, 1, " KATYDID_INPUT(count, 5) ";" \
               : BOOST_PP_ENUM(count, KATYDID_BIND, ) \
               : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right), \
                 "n"(kTransposed == Transposed::kRight ? 1 : 0))
#define KATYDID_DEFINE_WGMMA_FROM_REGISTERS(columns, count)                                                \
  template <DType kType, Transposed kTransposed = Transposed::kNeither>                                    \
  __device__ __forceinline__ void wgmma(float (&sums)[count], const uint32_t (&left)[4], uint64_t right) { \
    if constexpr (kType == DType::kFloat16) {                                                              \
      KATYDID_WGMMA_FROM_REGISTERS(count, #columns "k16.f32.f16.f16");                                     \
    } else {                                                                                               \
      KATYDID_WGMMA_FROM_REGISTERS(count, #columns "k16.f32.bf16.bf16");                                   \
    }                                                                                                      \
  }
KATYDID_DEFINE_WGMMA_FROM_REGISTERS(16, 8)
KATYDID_DEFINE_WGMMA_FROM_REGISTERS(32, 16)
KATYDID_DEFINE_WGMMA_FROM_REGISTERS(64, 32)
KATYDID_DEFINE_WGMMA_FROM_REGISTERS(96, 48)
KATYDID_DEFINE_WGMMA_FROM_REGISTERS(128, 64)
KATYDID_DEFINE_WGMMA_FROM_REGISTERS(256, 128)
#undef KATYDID_DEFINE_WGMMA_FROM_REGISTERS
#undef KATYDID_WGMMA_FROM_REGISTERS
#undef KATYDID_TRANSPOSES
#undef KATYDID_DEFINE_WGMMA
#undef KATYDID_WGMMA
#undef KATYDID_INPUT
#undef KATYDID_BIND
#undef KATYDID_LIST_NAME
#undef KATYDID_NAME

// Where an operand starts, in the form that wgmma takes, so that stepping through memory is one addition.
struct Operand {
  uint32_t field;

  // The address is a multiple of 1024, where the swizzle's pattern starts.
  __device__ __forceinline__ static Operand at(uint32_t address) { return {(address & 0x3FFFF) / 16}; }
  __device__ __forceinline__ Operand operator+(int bytes) const { return {field + bytes / 16}; }

  // For a transposed operand that spans several slabs, so far apart.
  __device__ __forceinline__ Operand with_slab_stride(int bytes) const {
    return {field + (bytes / 16 << 16)};
  }

  // Rows of 32 bytes have a swizzle of their own: their halves swap in every other run of four.
  template <int kRowBytes = 128>
  __device__ __forceinline__ uint64_t descriptor() const {
    constexpr uint32_t kSwizzle = (kRowBytes == 128 ? 1U : 3U) << 30;
    constexpr uint32_t kEightRowStride = 8 * kRowBytes / 16;
    uint64_t bits;
    asm("mov.b64 %0, {%1, %2};" : "=l"(bits) : "r"(field), "n"(kSwizzle | kEightRowStride));
    return bits;
  }
};

// Comes before a group's first product, and after any change to the registers that it uses.
__device__ __forceinline__ void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Stops the compiler from moving uses of the sums across the point where the hardware takes or returns them.
template <int kCount>
__device__ __forceinline__ void pin(float (&sums)[kCount]) {
#pragma unroll
  for (int index = 0; index < kCount; ++index) asm volatile("" : "+f"(sums[index])::"memory");
}

// Starts the product of a whole slab of 64 left rows and one of 2 * kCount right rows, as one group.
template <bool kFloat8, int kCount>
__device__ __forceinline__ void multiply_slabs(float (&sums)[kCount], Operand left, Operand right,
                                               bool keep) {
  begin_products();
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    wgmma<kFloat8 ? DType::kFloat8 : DType::kBFloat16>(sums, (left + 32 * step).descriptor(),
                                                       (right + 32 * step).descriptor(), keep || step > 0);
  }
  commit_products();
}

// Returns when all but the latest kPending groups have ended.
template <int kPending>
__device__ __forceinline__ void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

}  // namespace katydid::cuda::hopper
