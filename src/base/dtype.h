#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include "base/arithmetic.h"

namespace katydid {

// kFloat8 is E4M3: no infinities, and 448 at most.
enum class DType : uint8_t { kFloat32, kFloat16, kBFloat16, kFloat8 };

KATYDID_SHARED constexpr size_t size_of(DType type) {
  if (type == DType::kFloat8) return 1;
  return type == DType::kFloat32 ? 4 : 2;
}

std::string_view name_of(DType type);

constexpr float widen_bfloat16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

// Rounds to nearest, ties to even.
constexpr uint16_t narrow_to_bfloat16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if ((bits & 0x7FFFFFFF) > 0x7F800000) return static_cast<uint16_t>((bits >> 16) | 0x40);  // NaN stays NaN
  return static_cast<uint16_t>((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16);
}

float widen_float16(uint16_t bits);

// Rounds to nearest, ties to even; what is too large becomes infinite.
uint16_t narrow_to_float16(float value);

float widen_float8(uint8_t bits);

// Rounds to nearest, ties to even; what is too large becomes 448.
uint8_t narrow_to_float8(float value);

// One element of an array of any type. The array need not be aligned: safetensors files do not promise it.
float load_element(const void* data, DType type, int64_t index);
void store_element(void* data, DType type, int64_t index, float value);

}  // namespace katydid
