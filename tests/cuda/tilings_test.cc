// The conformance suite sees only the tilings that the cost model picks for its shapes. This holds every
// other one to the portable kernel, which that suite holds to the reference.

#include <gtest/gtest.h>

#include <cmath>

#include "backends/cuda/cuda_backend.h"
#include "backends/cuda/hopper/gemm.h"
#include "backends/cuda/portable/gemm.h"
#include "backends/cuda/portable/rows.h"
#include "base/format.h"

namespace katydid::cuda {
namespace {

struct TilingCase {
  int32_t outputs;
  int32_t columns;
  std::vector<int32_t> group_rows;  // one entry makes a dense GEMM
  bool gated = false;
  bool bias = false;
  bool float4 = false;       // in place of BF16
  CodeForm codes;            // likewise
  bool wide_output = false;  // FP32, or for a gated GEMM on FP8 weights, BF16
};

class CudaTilings : public ::testing::TestWithParam<DType> {
 protected:
  void SetUp() override {
    if (const auto obstacle = cuda_obstacle()) GTEST_SKIP() << *obstacle;
    device_.emplace(0, false);
    if (!device_->hopper()) GTEST_SKIP() << "not a Hopper GPU";
  }

  void* upload(const void* data, size_t bytes) {
    void* copy = buffers_.emplace_back(allocate_device(bytes)).get();
    device_->copy(copy, data, bytes);
    return copy;
  }

  // Magnitudes differ from row to row and block to block, so that a scale taken from the wrong place shows.
  Tensor random_tensor(DType type, int32_t rows, int32_t columns) {
    Tensor tensor{nullptr, type == DType::kFloat8 ? DType::kBFloat16 : type, rows, columns};
    std::vector<std::byte> bytes(tensor.bytes());
    for (int64_t index = 0; index < tensor.elements(); ++index) {
      const float size = std::exp2(2 * random_signed(index / columns, index % columns / kScaleBlock));
      store_element(bytes.data(), tensor.type, index, size * random_signed(rows, index));
    }
    tensor.data = upload(bytes.data(), bytes.size());
    if (type != DType::kFloat8) return tensor;
    const Tensor quantized = blank(type, rows, columns);
    portable::run_convert(*device_, tensor, quantized);
    return quantized;
  }

  Tensor blank(DType type, int32_t rows, int32_t columns) {
    Tensor tensor{nullptr, type, rows, columns};
    tensor.data = buffers_.emplace_back(allocate_device(tensor.bytes())).get();
    return tensor;
  }

  // What the groups' rows hold after `run`, from a poisoned start.
  template <typename Run>
  std::vector<float> outputs(const Tensor& out, const std::vector<RowGroup>& groups, Run run) {
    check(cudaMemsetAsync(out.data, 0xFF, out.bytes(), device_->stream()), "poisoning");
    run();
    std::vector<float> memory(divide_up(out.bytes(), sizeof(float)));
    device_->copy(memory.data(), out.data, out.bytes());
    device_->synchronize();
    const Tensor host{memory.data(), out.type, out.rows, out.columns};
    std::vector<float> values;
    for (const RowGroup& group : groups) {
      // Every seventh row reaches all of a tile's warps and lanes at a fraction of the cost.
      for (int32_t row = group.first_row + group.rows - 1; row >= group.first_row; row -= 7) {
        for (int32_t column = 0; column < out.columns; ++column) {
          const float scale = out.type == DType::kFloat8
                                  ? host.scales()[column / kScaleBlock * host.scale_stride() + row]
                                  : 1;
          values.push_back(scale * load_element(host.data, out.type, int64_t{row} * out.columns + column));
        }
      }
    }
    return values;
  }

  void check_every_tiling(const TilingCase& shape) {
    const bool float8 = GetParam() == DType::kFloat8;
    std::vector<RowGroup> groups;
    int32_t tokens = 0;
    for (const int32_t rows : shape.group_rows) {
      groups.push_back({static_cast<int32_t>(groups.size() % 3), round_up(tokens, kGroupAlignment), rows});
      tokens = groups.back().first_row + rows;
    }
    HostWeight weight{.gated = shape.gated,
                      .experts = groups.size() > 1 ? 3 : 1,
                      .quantize = float8,
                      .round_to = shape.codes};
    for (int32_t part = 0; part < weight.experts * (shape.gated ? 2 : 1); ++part) {
      weight.parts.push_back({.rows = shape.outputs,
                              .columns = shape.columns,
                              .row_stride = shape.columns,
                              .seed = random_bits(1, part),
                              .amplitude = 0.02F * static_cast<float>(part + 1),
                              .float4 = shape.float4});
    }
    const auto packed = WeightPacker(*device_).pack(weight);
    const DType narrow = shape.gated ? GetParam() : DType::kBFloat16;
    const DType wide = shape.gated && float8 ? DType::kBFloat16 : DType::kFloat32;
    const Activation gating = shape.float4 && shape.bias ? Activation::kClampedSwish : Activation::kSilu;
    Gemm gemm{random_tensor(GetParam(), tokens, shape.columns), packed->matrices, nullptr,
              shape.gated ? gating : Activation::kNone,
              blank(shape.wide_output ? wide : narrow, tokens, shape.outputs)};
    if (shape.bias) gemm.bias = random_tensor(DType::kFloat32, weight.experts, weight.rows()).as<float>();
    if (groups.size() > 1) {
      gemm.grouping = {static_cast<RowGroup*>(upload(groups.data(), groups.size() * sizeof(RowGroup))),
                       static_cast<int32_t>(groups.size()), tokens};
    }

    compare_tilings(gemm, groups);
  }

  void check_heads(int32_t tokens, int32_t heads, int32_t outputs, int32_t columns, int32_t stride,
                   DType type) {
    HostWeight weight{.experts = heads};
    for (int32_t head = 0; head < heads; ++head) {
      weight.parts.push_back({.rows = outputs,
                              .columns = columns,
                              .row_stride = columns,
                              .seed = random_bits(3, head),
                              .amplitude = 0.1F});
    }
    const auto packed = WeightPacker(*device_).pack(weight);
    compare_tilings({.input = random_tensor(DType::kBFloat16, tokens, heads * stride),
                     .weights = packed->matrices,
                     .out = blank(type, tokens, heads * outputs),
                     .input_stride = stride},
                    {{.rows = tokens}});
  }

  void compare_tilings(const Gemm& gemm, const std::vector<RowGroup>& groups) {
    const int32_t width = gemm.out.columns;
    const std::vector<float> expected =
        outputs(gemm.out, groups, [&] { portable::run_gemm(*device_, gemm, nullptr); });
    // Two right answers can lie a step of the output's format apart; FP8 tensor cores add their own 2^-10 or
    // so.
    const float step = gemm.out.type == DType::kFloat8 ? 0x1p-3F : 0x1p-7F;
    for (const hopper::Tiling& tiling : hopper::possible_tilings(hopper::Machine(*device_), gemm)) {
      const std::vector<float> actual =
          outputs(gemm.out, groups, [&] { hopper::run_gemm(*device_, gemm, tiling); });
      for (size_t row = 0; row < expected.size(); row += width) {
        float peak = 0;
        for (size_t index = row; index < row + width; ++index)
          peak = std::max(peak, std::abs(expected[index]));
        for (size_t index = row; index < row + width; ++index) {
          if (std::abs(actual[index] - expected[index]) <= step * std::abs(expected[index]) + 0x1p-9F * peak)
            continue;
          FAIL() << formatted("{} tokens, {} outputs, {} columns, gated {}, {}: element {} is {}, not {}",
                              gemm.input.rows, width, gemm.input.columns, gemm.weights.gated, tiling.name(),
                              index, actual[index], expected[index]);
        }
      }
    }
  }

  std::optional<Device> device_;
  std::vector<Buffer> buffers_;
};

INSTANTIATE_TEST_SUITE_P(cuda, CudaTilings, ::testing::Values(DType::kBFloat16, DType::kFloat8),
                         [](const auto& instance) { return std::string(name_of(instance.param)); });

TEST_P(CudaTilings, Dense) {
  for (const int32_t tokens : {1, 23, 70, 300}) {
    check_every_tiling({.outputs = 576, .columns = 2880, .group_rows = {tokens}, .bias = tokens > 1});
  }
  check_every_tiling({.outputs = 333, .columns = 576, .group_rows = {130}, .wide_output = true});
}

TEST_P(CudaTilings, ThePortableKernelKeepsANanInItsRow) {
  constexpr int32_t kSize = 256;
  std::vector<uint16_t> elements(size_t{8} * kSize, narrow_to_bfloat16(1));
  elements[size_t{7} * kSize + 200] = narrow_to_bfloat16(NAN);
  const Tensor input = blank(GetParam(), 8, kSize);
  portable::run_convert(*device_, {upload(elements.data(), 2 * elements.size()), DType::kBFloat16, 8, kSize},
                        input);
  const auto packed = WeightPacker(*device_).pack(
      {.parts = {{.rows = 16, .columns = kSize, .row_stride = kSize, .amplitude = 1}},
       .quantize = GetParam() == DType::kFloat8});
  const Gemm gemm{.input = input, .weights = packed->matrices, .out = blank(DType::kBFloat16, 8, 16)};
  // Rows 7 and 0, in that order.
  const std::vector<float> values =
      outputs(gemm.out, {{.rows = 8}}, [&] { portable::run_gemm(*device_, gemm, nullptr); });
  for (size_t index = 0; index < values.size(); ++index)
    EXPECT_EQ(std::isnan(values[index]), index < 16) << index;
}

TEST_P(CudaTilings, Gated) {
  for (const int32_t tokens : {9, 50, 300}) {
    check_every_tiling(
        {.outputs = 576, .columns = 1104, .group_rows = {tokens}, .gated = true, .bias = tokens == 50});
  }
  check_every_tiling(
      {.outputs = 96, .columns = 576, .group_rows = {200}, .gated = true, .wide_output = true});
}

TEST_P(CudaTilings, ManyTilesToABlock) {
  check_every_tiling({.outputs = 70000, .columns = 400, .group_rows = {12}});
  check_every_tiling({.outputs = 2120, .columns = 656, .group_rows = {2200}});
}

// The parameter is the output's type, as heads are never FP8.
TEST_P(CudaTilings, Heads) {
  for (const int32_t tokens : {3, 40, 270}) {
    check_heads(tokens, 5, 512, 192, 256, GetParam());
    check_heads(tokens, 9, 128, 512, 512, GetParam());
    if (GetParam() == DType::kBFloat16) check_heads(tokens, 3, 48, 16, 32, GetParam());
  }
}

TEST_P(CudaTilings, Coded) {
  if (GetParam() == DType::kFloat8) GTEST_SKIP() << "codes are multiplied in BF16";
  for (const CodeForm codes : {CodeForm{}, CodeForm{CodeType::kInt4, 32}, CodeForm{CodeType::kInt8, 128}}) {
    SCOPED_TRACE(static_cast<int>(codes.type));
    const auto check = [&](TilingCase shape) {
      shape.float4 = !codes.present();
      shape.codes = codes;
      check_every_tiling(shape);
    };
    for (const bool gated : {false, true}) {
      for (const int32_t tokens : {1, 6, 23, 70, 300}) {
        check({.outputs = 584,
               .columns = tokens == 70 ? 2848 : 2880,
               .group_rows = {tokens},
               .gated = gated,
               .bias = tokens > 1});
      }
      check({.outputs = 2880,
             .columns = 416,
             .group_rows = {0, 600, 1, 0, 129, 64, 257, 90, 170},
             .gated = gated});
      check({.outputs = 200,
             .columns = 704,
             .group_rows = {3, 0, 17, 1, 8, 0, 9},
             .gated = gated,
             .bias = true});
    }
    check({.outputs = 333, .columns = 576, .group_rows = {130}, .wide_output = true});
    check({.outputs = 70000, .columns = 448, .group_rows = {12}});
  }
}

TEST_P(CudaTilings, Grouped) {
  std::vector<int32_t> small(70);
  for (size_t group = 0; group < small.size(); ++group)
    small[group] = static_cast<int32_t>(random_bits(2, group) % 24);
  for (const bool gated : {false, true}) {
    check_every_tiling({.outputs = 576, .columns = 576, .group_rows = small, .gated = gated});
    check_every_tiling({.outputs = 640,
                        .columns = 400,
                        .group_rows = {0, 600, 1, 0, 129, 64, 257},
                        .gated = gated,
                        .bias = true});
  }
}

}  // namespace
}  // namespace katydid::cuda
