#pragma once

#include "backends/cpu/kernels.h"
#include "backends/cpu/kernels/simd.h"

// The integer arithmetic of each type of code, and the rounding of the inputs that it meets.

namespace katydid::KATYDID_SIMD {

using UnsignedShorts = uint16_t __attribute__((vector_size(4 * kLanes)));

// In each 32 bits, the sum of the products of two signed 16-bit numbers.
inline Words multiply_shorts(Words left, Words right) {
#if defined(KATYDID_AVX512)
  return bits_as<Words>(_mm512_madd_epi16(bits_as<__m512i>(left), bits_as<__m512i>(right)));
#elif defined(KATYDID_AVX2)
  return bits_as<Words>(_mm256_madd_epi16(bits_as<__m256i>(left), bits_as<__m256i>(right)));
#elif defined(KATYDID_NEON)
  const auto first = bits_as<int16x8_t>(left);
  const auto second = bits_as<int16x8_t>(right);
  return bits_as<Words>(
      vpaddq_s32(vmull_s16(vget_low_s16(first), vget_low_s16(second)), vmull_high_s16(first, second)));
#elif defined(__SSE2__) && KATYDID_LANES == 4
  return bits_as<Words>(__builtin_ia32_pmaddwd128(bits_as<Shorts>(left), bits_as<Shorts>(right)));
#else
  const auto high = [](Words pairs) { return bits_as<Words>(bits_as<Integers>(pairs) >> 16); };
  return high(left << 16) * high(right << 16) + high(left) * high(right);
#endif
}

// In each 16 bits, the sum of the products of two small unsigned bytes with two signed ones.
inline UnsignedShorts multiply_bytes(Words levels, Words inputs) {
#if defined(KATYDID_AVX512)
  return bits_as<UnsignedShorts>(_mm512_maddubs_epi16(bits_as<__m512i>(levels), bits_as<__m512i>(inputs)));
#elif defined(KATYDID_AVX2)
  return bits_as<UnsignedShorts>(_mm256_maddubs_epi16(bits_as<__m256i>(levels), bits_as<__m256i>(inputs)));
#elif defined(KATYDID_NEON)
  const auto left = bits_as<int8x16_t>(levels);
  const auto right = bits_as<int8x16_t>(inputs);
  return bits_as<UnsignedShorts>(
      vpaddq_s16(vmull_s8(vget_low_s8(left), vget_low_s8(right)), vmull_high_s8(left, right)));
#else
  const auto left = bits_as<UnsignedShorts>(levels);
  const auto right = bits_as<UnsignedShorts>(inputs);
  const auto high = [](UnsignedShorts pairs) { return bits_as<UnsignedShorts>(bits_as<Shorts>(pairs) >> 8); };
  return (left & 0xFF) * high(right << 8) + (left >> 8) * high(right);
#endif
}

// Keeps the compiler from regrouping a chain of additions into a tree, for which there are no registers.
inline Words pinned(Words sum) {
#if defined(KATYDID_AVX512) || defined(KATYDID_AVX2)
  asm("" : "+v"(sum));
#endif
  return sum;
}

// A code format splits a step of a panel into two vectors of unsigned levels. A block's sum starts from an
// offset, the zero point times minus the sum of the inputs, and may wrap round on its way to a total that
// fits.

// Four bits meet 8-bit inputs.
struct Int4Codes {
  using Input = int8_t;
  using Sum = Words;
  static constexpr int32_t kBlock = block_of(CodeType::kInt4);
  static constexpr float kInputLimit = 127;
  static constexpr uint32_t kMiddle = 8;

  // Has the sum for each half of a step's word by itself.
  static uint32_t negated_sum(const int32_t* by_place) {
    return static_cast<uint16_t>(-by_place[0] - by_place[1]) |
           static_cast<uint32_t>(-by_place[2] - by_place[3]) << 16;
  }

  static Words spread(Words zero_points) { return zero_points | zero_points << 16; }
  static Words start(Words offsets) { return offsets; }

  static void split(Words step, Words& first, Words& second) {
    first = step & 0x0F0F0F0F;
    second = step >> 4 & 0x0F0F0F0F;
  }

#if defined(__AVX512VNNI__) || (defined(KATYDID_NEON) && defined(__ARM_FEATURE_DOTPROD))
  static Words offsets(Words zero_points, Words sum) { return multiply_shorts(spread(zero_points), sum); }

  static Words add(Words sum, Words levels, Words inputs) {
#if defined(KATYDID_NEON)
    return bits_as<Words>(
        vdotq_s32(bits_as<int32x4_t>(sum), bits_as<int8x16_t>(levels), bits_as<int8x16_t>(inputs)));
#else
    return bits_as<Words>(
        _mm512_dpbusd_epi32(bits_as<__m512i>(sum), bits_as<__m512i>(levels), bits_as<__m512i>(inputs)));
#endif
  }

  static Words total(Words sum) { return sum; }
#else
  // Half a block comes to 16 * 15 * 127 at most, so 16 bits hold it.
  static Words offsets(Words zero_points, Words sum) {
    return bits_as<Words>(bits_as<UnsignedShorts>(spread(zero_points)) * bits_as<UnsignedShorts>(sum));
  }

  static Words add(Words sum, Words levels, Words inputs) {
    return pinned(bits_as<Words>(bits_as<UnsignedShorts>(sum) + multiply_bytes(levels, inputs)));
  }

  static Words total(Words sum) { return multiply_shorts(sum, Words{} + 0x00010001); }
#endif
};

// Twice an E2M1 value is an integer from -12 to 12.
struct Float4Codes : Int4Codes {
  static constexpr int32_t kBlock = block_of(CodeType::kFloat4);
  static constexpr uint32_t kMiddle = 12;

  static Words look_up(Words codes) {
    alignas(16) static constexpr uint8_t kLevels[] = {12, 13, 14, 15, 16, 18, 20, 24,
                                                      12, 11, 10, 9,  8,  6,  4,  0};
#if defined(KATYDID_AVX512)
    return bits_as<Words>(_mm512_shuffle_epi8(_mm512_maskz_broadcast_i32x4(0xFFFF, load<__m128i>(kLevels)),
                                              bits_as<__m512i>(codes)));
#elif defined(KATYDID_AVX2)
    return bits_as<Words>(
        _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(kLevels)), bits_as<__m256i>(codes)));
#elif defined(KATYDID_NEON)
    return bits_as<Words>(vqtbl1q_u8(vld1q_u8(kLevels), bits_as<uint8x16_t>(codes)));
#else
    uint8_t bytes[sizeof codes];
    store(bytes, codes);
    for (uint8_t& byte : bytes) byte = kLevels[byte];
    return load<Words>(bytes);
#endif
  }

  static void split(Words step, Words& first, Words& second) {
    Int4Codes::split(step, first, second);
    first = look_up(first);
    second = look_up(second);
  }
};

// Eight bits meet 16-bit inputs. Without VNNI that is as fast as bytes by bytes, which would saturate unless
// their signs were moved about.
struct Int8Codes {
  using Input = int16_t;
  static constexpr int32_t kBlock = block_of(CodeType::kInt8);
  static constexpr float kInputLimit = 32767;
  static constexpr uint32_t kMiddle = 128;

  static uint32_t negated_sum(const int32_t* by_place) {
    return -by_place[0] - by_place[1] - by_place[2] - by_place[3];
  }

  static Words offsets(Words zero_points, Words sum) { return zero_points * sum; }

  static void split(Words step, Words& first, Words& second) {
    first = step & 0x00FF00FF;
    second = bits_as<Words>(bits_as<UnsignedShorts>(step) >> 8);
  }

#if defined(KATYDID_NEON)
  // Each output has two neighbouring lanes, for its even and its odd channels.
  struct Sum {
    int32x4_t low;
    int32x4_t high;
  };

  static Sum start(Words offsets) {
    const auto lanes = bits_as<int32x4_t>(offsets);
    return {vzip1q_s32(lanes, int32x4_t{}), vzip2q_s32(lanes, int32x4_t{})};
  }

  static Sum add(Sum sum, Words levels, Words inputs) {
    const auto left = bits_as<int16x8_t>(levels);
    const auto right = bits_as<int16x8_t>(inputs);
    return {vmlal_s16(sum.low, vget_low_s16(left), vget_low_s16(right)),
            vmlal_high_s16(sum.high, left, right)};
  }

  static Words total(Sum sum) { return bits_as<Words>(vpaddq_s32(sum.low, sum.high)); }
#else
  using Sum = Words;

  static Words start(Words offsets) { return offsets; }

  static Words add(Words sum, Words levels, Words inputs) {
#if defined(__AVX512VNNI__)
    return bits_as<Words>(
        _mm512_dpwssd_epi32(bits_as<__m512i>(sum), bits_as<__m512i>(levels), bits_as<__m512i>(inputs)));
#else
    return pinned(sum + multiply_shorts(levels, inputs));
#endif
  }

  static Words total(Words sum) { return sum; }
#endif
};

template <typename Body>
void with_codes(CodeType type, const Body& body) {
  if (type == CodeType::kInt4) return body.template operator()<Int4Codes>();
  if (type == CodeType::kInt8) return body.template operator()<Int8Codes>();
  body.template operator()<Float4Codes>();
}

// A tile of rounded inputs is [blocks, rows] of these.
template <typename Codes>
struct InputBlock {
  typename Codes::Input values[Codes::kBlock];
  float scale;
  // The negated_sum, or where every zero point is the middle code, the offset that follows from it.
  uint32_t offset;
};

template <typename Codes>
void round_block(const float* values, bool zero_points, InputBlock<Codes>& block) {
  constexpr float kRounder = 0x1.8p23F;
  constexpr float kNegligible = 1e-30F;
  // As bits, in which a NaN is larger than any number, and so ends up in the scale.
  Integers peaks{};
  for (int32_t i = 0; i < Codes::kBlock; i += kLanes) {
    const auto sizes = bits_as<Integers>(magnitude(load(values + i)));
    peaks = sizes > peaks ? sizes : peaks;
  }
  int32_t peak_bits = 0;
  for (int32_t lane = 0; lane < kLanes; ++lane) peak_bits = peaks[lane] > peak_bits ? peaks[lane] : peak_bits;
  const auto peak = bits_as<float>(peak_bits);
  const Floats multiplier = broadcast(peak > kNegligible ? Codes::kInputLimit / peak : 0);

  int32_t levels[Codes::kBlock];
  Integers sums{};
  for (int32_t i = 0; i < Codes::kBlock; i += kLanes) {
    const Floats rounded = multiply_add(load(values + i), multiplier, broadcast(kRounder));
    const Integers level = bits_as<Integers>(bits_as<Words>(rounded) << 16) >> 16;
    store(levels + i, level);
    sums += level;
  }
  int32_t by_place[4] = {};
  for (int32_t lane = 0; lane < kLanes; ++lane) by_place[lane % 4] += sums[lane];
  for (int32_t i = 0; i < Codes::kBlock; ++i) block.values[i] = static_cast<typename Codes::Input>(levels[i]);
  block.scale = peak / Codes::kInputLimit;
  const uint32_t sum = Codes::negated_sum(by_place);
  block.offset = zero_points ? sum : Codes::offsets(Words{} + Codes::kMiddle, Words{} + sum)[0];
}

inline void tile_coded_row(const Panels& panels, const float* input, int32_t columns, int32_t row,
                           int32_t rows, float* tile) {
  with_codes(panels.coded.type, [&]<typename Codes> {
    auto* out = reinterpret_cast<InputBlock<Codes>*>(tile) + row;
    float padded[Codes::kBlock] = {};
    for (int32_t column = 0; column < columns; column += Codes::kBlock, out += rows) {
      const bool whole = column + Codes::kBlock <= columns;
      if (!whole) std::memcpy(padded, input + column, (columns - column) * sizeof(float));
      round_block(whole ? input + column : padded, panels.coded.zero_points, *out);
    }
  });
}

inline void load_group_scales(DType type, const std::byte* header, Floats* scales) {
  if (type == DType::kBFloat16) {
    scales[0] = widen_low(load<Words>(header));
    scales[1] = widen_high(load<Words>(header));
  } else if (type == DType::kFloat16) {
    widen_halves(load<Shorts>(header), scales[0], scales[1]);
  } else {
    scales[0] = load(header);
    scales[1] = load(header + sizeof(Floats));
  }
}

// Of the two vectors, one in each lane.
template <typename Codes>
void load_zero_points(const CodedPanels& coded, const std::byte* header, Words* zero_points) {
  zero_points[0] = zero_points[1] = Words{} + Codes::kMiddle;
  if (!coded.zero_points) return;
  const auto pairs = load<Words>(header + coded.header_bytes - sizeof(Words));
  zero_points[0] = pairs & 0xFFFF;
  zero_points[1] = pairs >> 16;
}

// The only step that rounds, so that every way of summing a block gives the same bits.
inline Floats add_block(Floats sum, Words total, Floats weight_scales, float input_scale) {
  return multiply_add(__builtin_convertvector(bits_as<Integers>(total), Floats), weight_scales * input_scale,
                      sum);
}

}  // namespace katydid::KATYDID_SIMD
