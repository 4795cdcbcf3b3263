#pragma once

#include <cstdint>

// AMX's instructions. GCC's own wrappers take a register's number only as a literal, and in version 12
// do not say which memory they read.

namespace katydid::KATYDID_SIMD::amx {

inline constexpr int32_t kMaxRows = 16;
inline constexpr int32_t kRowBytes = 64;

// Of the eight registers. One without rows must not be used.
struct alignas(64) Shapes {
  uint8_t palette = 1;
  uint8_t reserved[15] = {};
  uint16_t row_bytes[16] = {};
  uint8_t rows[16] = {};

  void set(int32_t tile, int32_t row_count, int32_t bytes = kRowBytes) {
    rows[tile] = static_cast<uint8_t>(row_count);
    row_bytes[tile] = static_cast<uint16_t>(bytes);
  }
};

inline void configure(const Shapes& shapes) { asm volatile("ldtilecfg %0" : : "m"(shapes)); }

// Spares the kernel saving 8 KiB whenever it switches threads.
inline void release() { asm volatile("tilerelease"); }

template <int kTile>
void zero() {
  asm volatile("tilezero %%tmm%c0" : : "i"(kTile));
}

template <int kTile>
void load(const void* rows, int64_t stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(rows), "r"(stride), "i"(kTile) : "memory");
}

template <int kTile>
void store(void* rows, int64_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(rows), "r"(stride), "i"(kTile) : "memory");
}

// In these three, word n of row m of the sums gains the products of each word k of row m of the inputs with
// word n of row k of the weights.
template <int kSums, int kInputs, int kWeights>
void add_bfloat16_products() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kInputs), "i"(kWeights));
}

template <int kSums, int kInputs, int kWeights>
void add_signed_products() {
  asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kInputs), "i"(kWeights));
}

// The weights are signed even so.
template <int kSums, int kInputs, int kWeights>
void add_unsigned_products() {
  asm volatile("tdpbusd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kInputs), "i"(kWeights));
}

}  // namespace katydid::KATYDID_SIMD::amx
