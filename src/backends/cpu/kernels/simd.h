#pragma once

#include <cstdint>
#include <cstring>

#include "base/dtype.h"

#if KATYDID_LANES == 16 && defined(__AVX512F__)
#define KATYDID_AVX512
#include <immintrin.h>
#elif KATYDID_LANES == 8 && defined(__AVX2__)
#define KATYDID_AVX2
#include <immintrin.h>
#elif defined(KATYDID_NEON)
#include <arm_neon.h>
#endif

// Vectors of KATYDID_LANES lanes: the compiler's own, with an intrinsic where it has no operator.
//
// The linker keeps one copy of an inline function, and might keep the one compiled here for an instruction
// set that the processor lacks. So this folder defines everything in a namespace named after the set, and
// calls only such outside functions as are sure to be inlined.

namespace katydid::KATYDID_SIMD {

inline constexpr int32_t kLanes = KATYDID_LANES;
inline constexpr int32_t kCacheLine = 64;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Integers = int32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));

template <typename To, typename From>
To bits_as(From value) {
  return __builtin_bit_cast(To, value);
}

// Subtracting zero changes no value, not even a negative zero, and so compiles to nothing.
inline Floats broadcast(float value) { return value - Floats{}; }

inline Integers lane_numbers() {
  Integers numbers{};
  for (int32_t lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

template <typename Vector = Floats>
Vector load(const void* address) {
  Vector vector;
  std::memcpy(&vector, address, sizeof vector);
  return vector;
}

inline Words broadcast_word(const void* address) { return Words{} + load<uint32_t>(address); }

template <typename Vector>
void store(void* address, Vector vector) {
  std::memcpy(address, &vector, sizeof vector);
}

// These two touch `count` 32-bit lanes of memory, or a vector's worth if that is less. The other lanes load
// as 0.
inline Floats load_up_to(const void* address, int32_t count) {
  if (count >= kLanes) return load(address);
#if defined(KATYDID_AVX512)
  return _mm512_maskz_loadu_ps(static_cast<__mmask16>((1U << count) - 1), address);
#elif defined(KATYDID_AVX2)
  return _mm256_maskload_ps(static_cast<const float*>(address), bits_as<__m256i>(lane_numbers() < count));
#else
  Floats vector{};
  std::memcpy(&vector, address, sizeof(float) * count);
  return vector;
#endif
}

inline void store_up_to(float* address, Floats vector, int32_t count) {
  if (count >= kLanes) {
    store(address, vector);
  } else {
    for (int32_t lane = 0; lane < count; ++lane) address[lane] = vector[lane];
  }
}

inline Floats multiply_add(Floats left, Floats right, Floats addend) {
#if defined(KATYDID_AVX512)
  return _mm512_fmadd_ps(left, right, addend);
#elif defined(KATYDID_AVX2)
  return _mm256_fmadd_ps(left, right, addend);
#elif defined(KATYDID_NEON)
  return vfmaq_f32(addend, left, right);
#else
  return left * right + addend;
#endif
}

// sum += left * right, for register tiles. Left to choose, GCC puts some results in the register of a factor,
// and then runs out of registers.
inline void add_product(Floats& sum, Floats left, Floats right) {
#if defined(KATYDID_AVX512) || defined(KATYDID_AVX2)
  Floats held = sum;
  asm("vfmadd231ps %2, %1, %0" : "+v"(held) : "v"(left), "v"(right));
  sum = held;
#else
  sum = multiply_add(left, right, sum);
#endif
}

// Adds `factor` times each of two vectors to its sum. As one statement this needs one spare register, whereas
// GCC would load factors early and then keep a sum in memory.
inline void add_products(Floats* sums, const float& factor, Floats first, Floats second) {
#if defined(KATYDID_AVX512) || defined(KATYDID_AVX2)
  Floats held[] = {sums[0], sums[1]};
  Floats spread;
  asm("vbroadcastss %3, %2\n\tvfmadd231ps %4, %2, %0\n\tvfmadd231ps %5, %2, %1"
      : "+&v"(held[0]), "+&v"(held[1]), "=&v"(spread)
      : "m"(factor), "v"(first), "v"(second));
  sums[0] = held[0];
  sums[1] = held[1];
#else
  sums[0] = multiply_add(broadcast(factor), first, sums[0]);
  sums[1] = multiply_add(broadcast(factor), second, sums[1]);
#endif
}

// Ignores a NaN in `candidate`.
inline Floats maximum(Floats candidate, Floats best) { return candidate > best ? candidate : best; }

inline Floats magnitude(Floats vector) { return bits_as<Floats>(bits_as<Words>(vector) & 0x7FFFFFFF); }

// Folds the lanes in halves, always in the same order.
template <typename Combine>
float fold_lanes(Floats vector, Combine combine) {
  using Quad = float __attribute__((vector_size(16)));
  Quad quads[kLanes / 4];
  std::memcpy(quads, &vector, sizeof vector);
  for (int32_t half = kLanes / 8; half > 0; half /= 2) {
    for (int32_t i = 0; i < half; ++i) quads[i] = combine(quads[i], quads[i + half]);
  }
  return combine(combine(quads[0][0], quads[0][2]), combine(quads[0][1], quads[0][3]));
}

inline float sum_of_lanes(Floats vector) {
  return fold_lanes(vector, [](auto left, auto right) { return left + right; });
}

inline float largest_lane(Floats vector) {
  return fold_lanes(vector, [](auto left, auto right) { return left > right ? left : right; });
}

// The two BF16 numbers in each word.
inline Floats widen_low(Words pairs) { return bits_as<Floats>(pairs << 16); }
inline Floats widen_high(Words pairs) { return bits_as<Floats>(pairs & 0xFFFF0000); }

// A byte in each lane.
inline Words load_bytes(const void* address) {
#if defined(KATYDID_AVX512)
  return bits_as<Words>(_mm512_maskz_cvtepu8_epi32(0xFFFF, load<__m128i>(address)));
#elif defined(KATYDID_AVX2)
  return bits_as<Words>(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(address))));
#else
  using Bytes = uint8_t __attribute__((vector_size(kLanes)));
  return __builtin_convertvector(load<Bytes>(address), Words);
#endif
}

inline Floats load_float16(const uint16_t* address) {
#if defined(KATYDID_AVX512)
  return _mm512_maskz_cvtph_ps(0xFFFF, load<__m256i>(address));
#elif defined(KATYDID_AVX2)
  return _mm256_cvtph_ps(load<__m128i>(address));
#elif defined(KATYDID_NEON)
  return vcvt_f32_f16(load<float16x4_t>(address));
#else
  const Words bits = __builtin_convertvector(load<Halves>(address), Words);
  const auto size = bits_as<Integers>(bits & 0x7FFF);
  // Subnormals go by way of an integer, since arithmetic on subnormal floats can be a hundred times slower.
  const auto small = bits_as<Integers>(__builtin_convertvector(size, Floats) * 0x1p-24F);
  const Integers large = ((size << 13) + (112 << 23)) | ((size > 0x7BFF) & 0x7F800000);
  return bits_as<Floats>(bits_as<Words>(size < 0x400 ? small : large) | (bits & 0x8000) << 16);
#endif
}

// Two vectors' worth of FP16 that are in a register already.
inline void widen_halves(Shorts halves, Floats& first, Floats& second) {
#if defined(KATYDID_AVX512)
  const auto whole = bits_as<__m512i>(halves);
  first = _mm512_maskz_cvtph_ps(0xFFFF, _mm512_maskz_extracti64x4_epi64(0xF, whole, 0));
  second = _mm512_maskz_cvtph_ps(0xFFFF, _mm512_maskz_extracti64x4_epi64(0xF, whole, 1));
#elif defined(KATYDID_AVX2)
  first = _mm256_cvtph_ps(_mm256_castsi256_si128(bits_as<__m256i>(halves)));
  second = _mm256_cvtph_ps(_mm256_extracti128_si256(bits_as<__m256i>(halves), 1));
#elif defined(KATYDID_NEON)
  first = vcvt_f32_f16(vget_low_f16(bits_as<float16x8_t>(halves)));
  second = vcvt_high_f32_f16(bits_as<float16x8_t>(halves));
#else
  uint16_t bits[2 * kLanes];
  store(bits, halves);
  first = load_float16(bits);
  second = load_float16(bits + kLanes);
#endif
}

inline void store_float16(uint16_t* address, Floats vector) {
#if defined(KATYDID_AVX512)
  store(address, _mm512_maskz_cvtps_ph(0xFFFF, vector, _MM_FROUND_TO_NEAREST_INT));
#elif defined(KATYDID_AVX2)
  store(address, _mm256_cvtps_ph(vector, _MM_FROUND_TO_NEAREST_INT));
#elif defined(KATYDID_NEON)
  store(address, vcvt_f16_f32(vector));
#else
  for (int32_t lane = 0; lane < kLanes; ++lane) address[lane] = narrow_to_float16(vector[lane]);
#endif
}

// exp(x) for x <= 0, within three units in the last place. It is exactly 1 at 0, NaN for NaN, and 0 below
// -80, which keeps subnormals out of whatever it multiplies.
inline Floats exp_nonpositive(Floats x) {
  // Adding 1.5 * 2^23 rounds to an integer and leaves it, with the exponent's bias, in the low bits.
  constexpr float kRounder = 0x1.8p23F + 127;
  const Floats rounded = multiply_add(x, broadcast(1.44269504F), broadcast(kRounder));
  const Floats exponent = rounded - kRounder;
  // ln 2 in two parts, the first short enough for its product to be exact.
  Floats rest = multiply_add(exponent, broadcast(-0.693359375F), x);
  rest = multiply_add(exponent, broadcast(2.12194440e-4F), rest);
  constexpr float kTaylor[] = {1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1, 1};
  Floats series = broadcast(1.0F / 720);
  for (const float coefficient : kTaylor) series = multiply_add(series, rest, broadcast(coefficient));
  return x < -80 ? Floats{} : series * bits_as<Floats>(bits_as<Words>(rounded) << 23);
}

inline Floats sigmoid(Floats x) {
  const Floats decay = exp_nonpositive(-magnitude(x));
  return (x < 0 ? decay : broadcast(1)) / (1 + decay);
}

// Calls body.template operator()<count>(), for a count from 1 to kMost.
template <int32_t kMost, typename Body>
void with_constant(int32_t count, const Body& body) {
  if constexpr (kMost > 1) {
    if (count < kMost) return with_constant<kMost - 1>(count, body);
  }
  body.template operator()<kMost>();
}

// Two vectors of sums for each row must leave room for two of weights, an input and a mask, and without fused
// multiply-add for a product too. NEON holds a vector of inputs for each row.
#if defined(KATYDID_NEON)
inline constexpr int32_t kMaxTileRows = 8;
#else
inline constexpr int32_t kMaxTileRows = kLanes == 16 ? 12 : kLanes == 8 ? 6 : 4;
#endif

}  // namespace katydid::KATYDID_SIMD
