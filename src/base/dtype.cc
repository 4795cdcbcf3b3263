#include "base/dtype.h"

#include <cmath>
#include <cstring>

namespace katydid {

std::string_view name_of(DType type) {
  switch (type) {
    case DType::kFloat32:
      return "float32";
    case DType::kFloat16:
      return "float16";
    case DType::kBFloat16:
      return "bfloat16";
    case DType::kFloat8:
      return "float8_e4m3";
  }
  return "unknown";
}

float widen_float16(uint16_t bits) {
  const uint32_t sign = uint32_t{bits & 0x8000U} << 16;
  const uint32_t magnitude = uint32_t{bits & 0x7FFFU} << 13;
  if ((bits & 0x7C00) == 0x7C00) return std::bit_cast<float>(sign | 0x7F800000 | magnitude);
  // Multiplying rebiases the exponent and normalises subnormals in one step.
  return std::bit_cast<float>(sign | magnitude) * 0x1p112F;
}

uint16_t narrow_to_float16(float value) {
  const auto sign = static_cast<uint16_t>((std::bit_cast<uint32_t>(value) >> 16) & 0x8000);
  const float magnitude = std::fabs(value);
  if (std::isnan(value)) return sign | 0x7E00;
  if (magnitude >= 65520.0F) return sign | 0x7C00;
  if (magnitude < 0x1p-14F) return sign | static_cast<uint16_t>(std::lrint(magnitude * 0x1p24F));
  const uint32_t bits = std::bit_cast<uint32_t>(magnitude) - (112U << 23);
  return sign | static_cast<uint16_t>((bits + 0xFFF + ((bits >> 13) & 1)) >> 13);
}

float widen_float8(uint8_t bits) {
  if ((bits & 0x7F) == 0x7F) return NAN;
  return std::bit_cast<float>(uint32_t{bits & 0x80U} << 24 | uint32_t{bits & 0x7FU} << 20) * 0x1p120F;
}

uint8_t narrow_to_float8(float value) {
  const auto sign = static_cast<uint8_t>((std::bit_cast<uint32_t>(value) >> 24) & 0x80);
  const float magnitude = std::fabs(value);
  if (std::isnan(value)) return 0x7F;
  if (magnitude >= 448.0F) return sign | 0x7E;
  if (magnitude < 0x1p-6F) return sign | static_cast<uint8_t>(std::lrint(magnitude * 0x1p9F));
  const uint32_t bits = std::bit_cast<uint32_t>(magnitude) - (120U << 23);
  return sign | static_cast<uint8_t>((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20);
}

float load_element(const void* data, DType type, int64_t index) {
  const auto* address = static_cast<const std::byte*>(data) + index * static_cast<int64_t>(size_of(type));
  if (type == DType::kFloat32) {
    float value = 0;
    std::memcpy(&value, address, sizeof value);
    return value;
  }
  if (type == DType::kFloat8) return widen_float8(static_cast<uint8_t>(*address));
  uint16_t bits = 0;
  std::memcpy(&bits, address, sizeof bits);
  return type == DType::kBFloat16 ? widen_bfloat16(bits) : widen_float16(bits);
}

void store_element(void* data, DType type, int64_t index, float value) {
  auto* address = static_cast<std::byte*>(data) + index * static_cast<int64_t>(size_of(type));
  if (type == DType::kFloat32) {
    std::memcpy(address, &value, sizeof value);
    return;
  }
  if (type == DType::kFloat8) {
    *address = std::byte{narrow_to_float8(value)};
    return;
  }
  const uint16_t bits = type == DType::kBFloat16 ? narrow_to_bfloat16(value) : narrow_to_float16(value);
  std::memcpy(address, &bits, sizeof bits);
}

}  // namespace katydid
