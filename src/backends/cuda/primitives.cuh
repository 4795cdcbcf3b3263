#pragma once

// Small device functions that kernels of every generation use.

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cstdint>

#include "base/tensor.h"
#include "ops/ops.h"
#include "ops/quantization_math.h"

namespace katydid::cuda {

using BFloat16 = __nv_bfloat16;

inline constexpr uint32_t kWholeWarp = 0xFFFFFFFF;
inline constexpr float kLog2E = 1.4426950409F;

__device__ __forceinline__ int lane_index() { return static_cast<int>(threadIdx.x % 32); }

// Tells the compiler that the value is the same across the warp.
template <typename Value>
__device__ __forceinline__ Value uniform(Value value) {
  return __shfl_sync(kWholeWarp, value, 0);
}

__device__ __forceinline__ int warp_index() { return uniform(static_cast<int>(threadIdx.x / 32)); }

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Returns when the previous kernel has ended and its writes are visible.
__device__ __forceinline__ void wait_for_predecessor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel's blocks start, up to their own wait, once every block of this one has said so.
__device__ __forceinline__ void release_successor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// The opening of a brief kernel: its successor can fetch weights while it still waits.
__device__ __forceinline__ void release_and_wait() {
  release_successor();
  wait_for_predecessor();
}

// What a block with no work does before it ends. One block's wait keeps the whole kernel in order, and the
// others make room at once.
__device__ __forceinline__ void stand_aside() {
  if (blockIdx.x == 0 && blockIdx.y == 0) release_and_wait();
}

// A barrier over the kThreads threads that give this number, which is not __syncthreads' 0.
template <int kNumber, int kThreads>
__device__ __forceinline__ void synchronize_some() {
  asm volatile("bar.sync %0, %1;" ::"n"(kNumber), "n"(kThreads) : "memory");
}

// Reduces over each aligned run of `lanes` lanes, a power of two; every lane gets the same bits.
template <typename Value, typename Combine>
__device__ __forceinline__ Value warp_reduce(Value value, Combine combine, int lanes = 32) {
  for (int distance = lanes / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(kWholeWarp, value, distance));
  }
  return value;
}

struct Sum {
  template <typename Value>
  __device__ Value operator()(Value left, Value right) const {
    return left + right;
  }
};

struct Largest {
  template <typename Value>
  __device__ Value operator()(Value left, Value right) const {
    return max(left, right);
  }
};

// Keeps a NaN, which then becomes its block's scale: the portable GEMM would read an FP8 NaN as a number.
struct LargestMagnitude {
  __device__ float operator()(float left, float right) const {
    float largest;
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(largest) : "f"(fabsf(left)), "f"(fabsf(right)));
    return largest;
  }
};

// Reduces over a block of whole warps, in a fixed order. Every thread must call it and gets the result.
template <typename Value, typename Combine>
__device__ Value block_reduce(Value value, Combine combine, Value identity = {}) {
  __shared__ Value partials[32];
  value = warp_reduce(value, combine);
  __syncthreads();
  if (lane_index() == 0) partials[threadIdx.x / 32] = value;
  __syncthreads();
  return warp_reduce(lane_index() < blockDim.x / 32 ? partials[lane_index()] : identity, combine);
}

// The sum of this lane's value and those of the lanes before it.
__device__ __forceinline__ int warp_running_sum(int value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int earlier = __shfl_up_sync(kWholeWarp, value, distance);
    if (lane_index() >= distance) value += earlier;
  }
  return value;
}

// Counts one in and says whether it is the last of `count`, which then sees what the others wrote before they
// arrived and leaves the counter at zero for the next launch. A barrier on each side extends that to the
// threads beside the caller.
__device__ __forceinline__ bool is_last_arrival(uint32_t* counter, int count) {
  uint32_t earlier;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(earlier)
               : "l"(counter), "r"(count - 1)
               : "memory");
  return earlier == count - 1;
}

// The same for a whole block.
__device__ inline bool arrives_last(uint32_t* counter, int blocks) {
  __syncthreads();
  return __syncthreads_or(threadIdx.x == 0 && is_last_arrival(counter, blocks));
}

// An integer that orders as the float does, with the two zeros equal.
__device__ __forceinline__ uint32_t ordered_key(float value) {
  const uint32_t bits = __float_as_uint(value + 0.0F);
  return bits ^ (bits >> 31 ? 0xFFFFFFFF : 0x80000000);
}

__device__ __forceinline__ float from_ordered_key(uint32_t key) {
  return __uint_as_float(key ^ (key >> 31 ? 0x80000000 : 0xFFFFFFFF));
}

__device__ __forceinline__ uint32_t pack_bfloat16(float low, float high) {
  const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
  return *reinterpret_cast<const uint32_t*>(&pair);
}

__device__ __forceinline__ float2 unpack_bfloat16(uint32_t pair) {
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)};
}

// Tensor cores multiply an FP8 cache in FP16, to which it widens in one instruction, and any other in BF16.
template <bool kFloat16>
__device__ __forceinline__ uint32_t pack_halves(float low, float high) {
  if constexpr (!kFloat16) return pack_bfloat16(low, high);
  const __half2 pair = __floats2half2_rn(low, high);
  return *reinterpret_cast<const uint32_t*>(&pair);
}

// The even or the odd FP8 values of a word, moved into FP16's fields, which leaves them 2^8 times too small.
// A NaN becomes a number.
__device__ __forceinline__ uint32_t widen_alternate(uint32_t word, int odd) {
  const uint32_t high_bytes = word << (8 - 8 * odd);
  return (high_bytes & 0x80008000) | (high_bytes >> 1 & 0x3F803F80);
}

// The low or the high two FP8 values of a word, as FP16.
__device__ __forceinline__ uint32_t widen_neighbours(uint32_t word, int high) {
#if __CUDA_ARCH__ >= 890
  uint32_t pair;
  uint16_t halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(word));
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(high != 0 ? halves[1] : halves[0]));
  return pair;
#else
  const uint32_t small = widen_alternate(__byte_perm(word, 0, high != 0 ? 0x3020 : 0x1000), 1);
  const __half2 pair = __hmul2(*reinterpret_cast<const __half2*>(&small), __float2half2_rn(256.0F));
  return *reinterpret_cast<const uint32_t*>(&pair);
#endif
}

__device__ __forceinline__ uint16_t pack_float8(float low, float high) {
  return __nv_cvt_float2_to_fp8x2(make_float2(low, high), __NV_SATFINITE, __NV_E4M3);
}

template <int kCount, typename Element>
struct alignas(kCount * sizeof(Element) < 16 ? kCount * sizeof(Element) : 16) Vector {
  Element elements[kCount];

  __device__ Element& operator[](int index) { return elements[index]; }
  __device__ const Element& operator[](int index) const { return elements[index]; }
};

template <int kCount>
using Floats = Vector<kCount, float>;

// Loads the first `valid` of kCount elements, and zeros for the rest: in one access where it can. With
// kWhole, here and below, the caller vouches that the elements are aligned and that all or none are valid.
//
// Loads overlap only until the first is used, and widening is a use.
template <int kCount, bool kWhole = false, typename Element>
__device__ __forceinline__ Vector<kCount, Element> load_packed(const Element* source, int valid = kCount) {
  using Packed = Vector<kCount, Element>;
  Packed packed = {};
  if (valid >= kCount && (kWhole || reinterpret_cast<uintptr_t>(source) % alignof(Packed) == 0)) {
    packed = *reinterpret_cast<const Packed*>(source);
  } else if (!kWhole && valid > 0) {
#pragma unroll
    for (int index = 0; index < kCount; ++index) {
      if (index < valid) packed[index] = source[index];
    }
  }
  return packed;
}

template <int kCount, typename Element>
__device__ __forceinline__ Floats<kCount> widen(const Vector<kCount, Element>& packed) {
  Floats<kCount> values;
#pragma unroll
  for (int index = 0; index < kCount; ++index) values[index] = static_cast<float>(packed[index]);
  return values;
}

template <int kCount, bool kWhole = false, typename Element>
__device__ __forceinline__ Floats<kCount> load_floats(const Element* source, int valid = kCount) {
  return widen(load_packed<kCount, kWhole>(source, valid));
}

template <bool kWhole = false, int kCount, typename Element>
__device__ __forceinline__ void store_floats(Element* destination, const Floats<kCount>& values,
                                             int valid = kCount) {
  using Packed = Vector<kCount, Element>;
  Packed packed;
#pragma unroll
  for (int index = 0; index < kCount; ++index) packed[index] = static_cast<Element>(values[index]);
  if (valid >= kCount && (kWhole || reinterpret_cast<uintptr_t>(destination) % alignof(Packed) == 0)) {
    *reinterpret_cast<Packed*>(destination) = packed;
  } else if (!kWhole) {
#pragma unroll
    for (int index = 0; index < kCount; ++index) {
      if (index < valid) destination[index] = packed[index];
    }
  }
}

// The largest magnitude in the block that kScaleBlock / kCount neighbouring lanes hold between them. The
// whole warp calls it.
template <int kCount>
__device__ __forceinline__ float largest_of_block(const Floats<kCount>& values, int valid) {
  float largest = 0;
#pragma unroll
  for (int index = 0; index < kCount; ++index)
    largest = LargestMagnitude{}(largest, index < valid ? values[index] : 0);
  return warp_reduce(largest, LargestMagnitude{}, kScaleBlock / kCount);
}

template <int kCount>
__device__ __forceinline__ BlockScale scale_of_block(const Floats<kCount>& values, int valid) {
  return BlockScale(largest_of_block(values, valid));
}

// Stores kCount columns of a row in the tensor's own format, leaving out those past its edge. For FP8 the
// whole warp must call it, with lanes on consecutive columns from the start of a scale block.
template <int kCount, bool kWhole = false>
__device__ __forceinline__ void store_columns(const Tensor& out, int row, int column, Floats<kCount> values) {
  const int valid = out.columns - column;
  const int64_t offset = int64_t{row} * out.columns + column;
  if (out.type == DType::kBFloat16) {
    store_floats<kWhole>(out.as<BFloat16>() + offset, values, valid);
  } else if (out.type == DType::kFloat32) {
    store_floats<kWhole>(out.as<float>() + offset, values, valid);
  } else {
    const BlockScale block = scale_of_block(values, valid);
#pragma unroll
    for (int index = 0; index < kCount; ++index) values[index] *= block.multiplier;
    store_floats<kWhole>(out.as<__nv_fp8_e4m3>() + offset, values, valid);
    if (valid > 0 && column % kScaleBlock == 0) {
      out.scales()[column / kScaleBlock * out.scale_stride() + row] = block.scale;
    }
  }
}

// One instruction, without exp2f's care for subnormal results.
__device__ __forceinline__ float power_of_two(float exponent) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(exponent));
  return result;
}

__device__ __forceinline__ float sigmoid(float value) {
  return __fdividef(1.0F, 1.0F + power_of_two(-kLog2E * value));
}

__device__ __forceinline__ float silu(float value) { return value * sigmoid(value); }

template <int kCount>
__device__ __forceinline__ void activate(Activation activation, Floats<kCount>& values) {
  const auto apply = [&](auto function) {
#pragma unroll
    for (int index = 0; index < kCount; ++index) values[index] = function(values[index]);
  };
  if (activation == Activation::kSilu) {
    apply([](float x) { return silu(x); });
  } else if (activation == Activation::kGeluTanh) {
    // (1 + tanh(x)) / 2 = sigmoid(2x)
    apply([](float x) { return x * sigmoid(1.5957691216F * (x + 0.044715F * x * x * x)); });
  } else if (activation == Activation::kGeluErf) {
    apply([](float x) { return 0.5F * x * (1.0F + erff(x * 0.7071067812F)); });
  } else if (activation == Activation::kRelu) {
    apply([](float x) { return x < 0 ? 0 : x; });
  } else if (activation == Activation::kTanh) {
    apply([](float x) { return 2 * sigmoid(2 * x) - 1; });
  }
}

// Turns the gates of a gated GEMM into its outputs.
template <int kCount>
__device__ __forceinline__ void apply_gates(Activation activation, Floats<kCount>& gates,
                                            const Floats<kCount>& ups) {
  activate(activation, gates);
#pragma unroll
  for (int index = 0; index < kCount; ++index) {
    if (activation == Activation::kClampedSwish) {
      // Comparisons, unlike fminf, keep a NaN.
      const float gate = gates[index] > kSwishLimit ? kSwishLimit : gates[index];
      const float up = fabsf(ups[index]) > kSwishLimit ? copysignf(kSwishLimit, ups[index]) : ups[index];
      gates[index] = __fmul_rn(gate * sigmoid(kSwishSlope * gate), __fadd_rn(up, 1.0F));
    } else {
      gates[index] *= ups[index];
    }
  }
}

}  // namespace katydid::cuda
