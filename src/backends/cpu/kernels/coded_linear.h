#pragma once

#include <algorithm>

#include "backends/cpu/kernels.h"
#include "backends/cpu/kernels/linear.h"
#include "backends/cpu/kernels/simd.h"

// Products of coded weights, in integers. A block's sum is exact, and each output adds up its scaled blocks
// in order, so here too a row's result is independent of its batch.

namespace katydid::KATYDID_SIMD {

using UnsignedShorts = uint16_t __attribute__((vector_size(4 * kLanes)));

// In each 32 bits, the sum of the products of two signed 16-bit numbers.
inline Words multiply_shorts(Words left, Words right) {
#if defined(KATYDID_AVX512)
  return bits_as<Words>(_mm512_madd_epi16(bits_as<__m512i>(left), bits_as<__m512i>(right)));
#elif defined(KATYDID_AVX2)
  return bits_as<Words>(_mm256_madd_epi16(bits_as<__m256i>(left), bits_as<__m256i>(right)));
#elif defined(__SSE2__)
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

// A code format splits a step of a panel into two vectors of unsigned levels. A block's sum starts from the
// zero point times minus the sum of the inputs, and may wrap round on its way to a total that fits.

// Four bits meet 8-bit inputs.
struct Int4Codes {
  using Input = int8_t;
  static constexpr int32_t kBlock = block_of(CodeType::kInt4);
  static constexpr float kInputLimit = 127;
  static constexpr uint32_t kMiddle = 8;

  // Has the sum for each half of a step's word by itself.
  static uint32_t negated_sum(const int32_t* by_place) {
    return static_cast<uint16_t>(-by_place[0] - by_place[1]) |
           static_cast<uint32_t>(-by_place[2] - by_place[3]) << 16;
  }

  static Words spread(Words zero_points) { return zero_points | zero_points << 16; }

  static void split(Words step, Words& first, Words& second) {
    first = step & 0x0F0F0F0F;
    second = step >> 4 & 0x0F0F0F0F;
  }

#if defined(__AVX512VNNI__)
  static Words start(Words zero_points, Words sum) { return multiply_shorts(zero_points, sum); }

  static Words add(Words sum, Words levels, Words inputs) {
    return bits_as<Words>(
        _mm512_dpbusd_epi32(bits_as<__m512i>(sum), bits_as<__m512i>(levels), bits_as<__m512i>(inputs)));
  }

  static Words total(Words sum) { return sum; }
#else
  // Half a block comes to 16 * 15 * 127 at most, so 16 bits hold it.
  static Words start(Words zero_points, Words sum) {
    return bits_as<Words>(bits_as<UnsignedShorts>(zero_points) * bits_as<UnsignedShorts>(sum));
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

  static Words spread(Words zero_points) { return zero_points; }

  static void split(Words step, Words& first, Words& second) {
    first = step & 0x00FF00FF;
    second = bits_as<Words>(bits_as<UnsignedShorts>(step) >> 8);
  }

  static Words start(Words zero_points, Words sum) { return zero_points * sum; }

  static Words add(Words sum, Words levels, Words inputs) {
#if defined(__AVX512VNNI__)
    return bits_as<Words>(
        _mm512_dpwssd_epi32(bits_as<__m512i>(sum), bits_as<__m512i>(levels), bits_as<__m512i>(inputs)));
#else
    return pinned(sum + multiply_shorts(levels, inputs));
#endif
  }

  static Words total(Words sum) { return sum; }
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
  uint32_t negated_sum;
};

template <typename Codes>
InputBlock<Codes> round_block(const float* values) {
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
  InputBlock<Codes> block;
  for (int32_t i = 0; i < Codes::kBlock; ++i) block.values[i] = static_cast<typename Codes::Input>(levels[i]);
  block.scale = peak / Codes::kInputLimit;
  block.negated_sum = Codes::negated_sum(by_place);
  return block;
}

inline void tile_coded_row(CodeType type, const float* input, int32_t columns, int32_t row, int32_t rows,
                           float* tile) {
  with_codes(type, [&]<typename Codes> {
    auto* out = reinterpret_cast<InputBlock<Codes>*>(tile) + row;
    float padded[Codes::kBlock] = {};
    for (int32_t column = 0; column < columns; column += Codes::kBlock, out += rows) {
      const bool whole = column + Codes::kBlock <= columns;
      if (!whole) std::memcpy(padded, input + column, (columns - column) * sizeof(float));
      *out = round_block<Codes>(whole ? input + column : padded);
    }
  });
}

// One pass of a tile over a whole panel.
struct CodedPass {
  const Panels* panels;
  const float* tile;
  const std::byte* weights;
  float* sums;  // rows are kSumsStride apart
  // What to fetch meanwhile, and how far to move on for each block.
  const std::byte* ahead;
  int64_t ahead_step;
};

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

inline Words broadcast_word(const void* address) { return Words{} + load<uint32_t>(address); }

template <typename Codes, int32_t kRows>
[[gnu::noinline]] void multiply_coded_tile(const CodedPass& pass) {
  constexpr int32_t kSteps = Codes::kBlock * sizeof(typename Codes::Input) / sizeof(uint32_t);
  constexpr int32_t kBlockBytes = kSteps * sizeof(Words);
  const CodedPanels coded = pass.panels->coded;
  const auto* inputs = reinterpret_cast<const InputBlock<Codes>*>(pass.tile);
  const std::byte* weights = pass.weights;
  const std::byte* ahead = pass.ahead;
  const std::byte* header = nullptr;
  float* const out = pass.sums;
  for (int32_t i = 0; i < 2 * kRows; ++i) store(out + i / 2 * kSumsStride + i % 2 * kLanes, Floats{});
  int32_t left_in_group = 0;
  for (int32_t left = pass.panels->depth / Codes::kBlock; left > 0; --left, --left_in_group) {
    if (left_in_group == 0) {
      left_in_group = coded.group_blocks;
      header = weights;
      weights += coded.header_bytes;
    }
#pragma GCC unroll 17
    for (int32_t line = 0; line <= kBlockBytes; line += kCacheLine) __builtin_prefetch(ahead + line);
    ahead += pass.ahead_step;

    Words zero_points[2] = {Codes::spread(Words{} + Codes::kMiddle), Codes::spread(Words{} + Codes::kMiddle)};
    if (coded.zero_points) {
      const auto pairs = load<Words>(header + coded.header_bytes - sizeof(Words));
      zero_points[0] = Codes::spread(pairs & 0xFFFF);
      zero_points[1] = Codes::spread(pairs >> 16);
    }
    Words sums[kRows][2];
#pragma GCC unroll 16
    for (int32_t i = 0; i < 2 * kRows; ++i)
      sums[i / 2][i % 2] = Codes::start(zero_points[i % 2], broadcast_word(&inputs[i / 2].negated_sum));
#pragma GCC unroll 16
    for (int32_t step = 0; step < kSteps; ++step) {
      Words first;
      Words second;
      Codes::split(load<Words>(weights + step * sizeof(Words)), first, second);
#pragma GCC unroll 8
      for (int32_t row = 0; row < kRows; ++row) {
        const Words input = broadcast_word(inputs[row].values + step * (Codes::kBlock / kSteps));
        sums[row][0] = Codes::add(sums[row][0], first, input);
        sums[row][1] = Codes::add(sums[row][1], second, input);
      }
    }
    Floats scales[2];
    load_group_scales(coded.scale_type, header, scales);
#pragma GCC unroll 16
    for (int32_t i = 0; i < 2 * kRows; ++i) {
      float* saved = out + i / 2 * kSumsStride + i % 2 * kLanes;
      const Floats total =
          __builtin_convertvector(bits_as<Integers>(Codes::total(sums[i / 2][i % 2])), Floats);
      store(saved, multiply_add(total, scales[i % 2] * inputs[i / 2].scale, load(saved)));
    }
    inputs += kRows;
    weights += kBlockBytes;
  }
}

// Two vectors of sums for each row must leave room for two of levels, an input, a mask and products.
inline constexpr int32_t kMaxCodedTileRows = kLanes == 16 ? 8 : 4;

// A lone tile fetches just ahead of itself. Several share the fetching of the next panel.
inline void multiply_coded(const LinearTask& task) {
  constexpr int32_t kBytesAhead = 2048;
  alignas(kCacheLine) float sums[kMaxTaskRows * kSumsStride];
  const Panels& panels = task.panels;
  const int64_t panel_bytes = panels.stride * int64_t{sizeof(uint16_t)};
  const int32_t tiles = divide_up(task.rows, task.tile_rows);
  with_codes(panels.coded.type, [&]<typename Codes> {
    const int32_t blocks = panels.depth / Codes::kBlock;
    for (int32_t panel = 0; panel < task.panel_count; ++panel) {
      CodedPass pass{.panels = &panels,
                     .weights = reinterpret_cast<const std::byte*>(whole_panel(task, panel).weights),
                     .ahead_step = panel_bytes / blocks / tiles};
      pass.ahead = pass.weights + (tiles == 1 ? kBytesAhead : panel_bytes);
      for (int32_t row = 0; row < task.rows; row += task.tile_rows) {
        pass.tile = task.tiles + int64_t{row} * panels.depth;
        pass.sums = sums + row * kSumsStride + panel * kPanelWidth;
        with_constant<kMaxCodedTileRows>(std::min(task.tile_rows, task.rows - row),
                                         [&]<int32_t kRows> { multiply_coded_tile<Codes, kRows>(pass); });
        pass.ahead += blocks * pass.ahead_step;
      }
    }
  });
  write_outputs(task, sums);
}

}  // namespace katydid::KATYDID_SIMD
