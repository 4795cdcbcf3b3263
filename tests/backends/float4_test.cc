// Linear with MXFP4 weights, and the clamped activation that comes with them.

#include <cmath>

#include "tests/backends/conformance.h"
#include "tests/backends/product.h"

namespace katydid::testing {
namespace {

constexpr Activation kSwish = Activation::kClampedSwish;

WeightRecipe float4(std::vector<int32_t> part_rows, int32_t columns, bool gated = false,
                    Storage storage = Storage::kDense) {
  return {.part_rows = std::move(part_rows),
          .columns = columns,
          .gated = gated,
          .storage = storage,
          .float4 = true};
}

class Float4Conformance : public Conformance {
 protected:
  void check(const std::vector<ProductCase>& cases,
             const std::vector<int32_t>& row_counts = {1, 7, 17, 64, 130, 300}) {
    reserve(plain_capacity(1));
    for (const ProductCase& test : cases) {
      const Product product(*backend_, *reference_, test);
      const int64_t elements = int64_t{product.weight().rows} * product.weight().columns;
      // Other numbers of rows are padded to a backend's panels.
      if (test.weight.float4 && elements > 1'000'000 && product.weight().outputs() % 64 == 0) {
        EXPECT_LT(product.weight().bytes, elements * 9 / 16) << test.name;
      }
      EXPECT_EQ(product.faults(*backend_, row_counts), "");
    }
  }
};
KATYDID_ON_BACKENDS(Float4Conformance, every_multiplier());

TEST_P(Float4Conformance, Shapes) {
  check({{"square", float4({576}, 576)},
         {"deep", float4({384}, 2880), true},
         {"gated", float4({200, 200}, 2880, true), true, kSwish}},
        {1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 13, 16, 17, 32, 33, 64, 65, 128, 129, 200, 256, 300, 1030});
  check({
      {"one block", float4({1}, 32)},
      {"odd", float4({77}, 96), true, Activation::kNone, Output::kFloat32},
      {"stacked", float4({144, 16, 41}, 160), true},
      {"activated", float4({200}, 384), true, Activation::kGeluTanh},
      {"gated by silu", float4({96, 96}, 224, true), false, Activation::kSilu},
      {"an expert of gpt-oss", float4({2880, 2880}, 2880, true), true, kSwish},
  });
}

TEST_P(Float4Conformance, WaysOfStoringAWeight) {
  for (const Storage storage :
       {Storage::kUnaligned, Storage::kSlice, Storage::kDummy, Storage::kDummySlice}) {
    SCOPED_TRACE(static_cast<int>(storage));
    check({{"plain", float4({144, 41}, 288, false, storage)},
           {"gated", float4({72, 72}, 256, true, storage), true, kSwish}},
          {1, 19});
  }
}

// Each input row picks one column, so the outputs are the weights themselves: every code in every place of a
// block, at scales from 2^-100 to 2^99.
TEST_P(Float4Conformance, EveryValueIsExact) {
  constexpr int32_t kRows = 400;
  constexpr int32_t kColumns = 2 * kFloat4Block;
  constexpr float kValues[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0F, -0.5, -1, -1.5, -2, -3, -4, -6};
  reserve(plain_capacity(1));
  std::vector<uint8_t> codes(kRows * kColumns / 2);
  std::vector<uint8_t> exponents(size_t{2} * kRows);
  Matrix identity{kColumns, kColumns, std::vector<float>(size_t{kColumns} * kColumns)};
  Matrix expected{kColumns, kRows, std::vector<float>(size_t{kColumns} * kRows)};
  for (int32_t row = 0; row < kRows; ++row) {
    for (int32_t column = 0; column < kColumns; ++column) {
      const int32_t code = (row + 3 * column + column / 16) % 16;
      const int32_t power = (row / 2 + column / kFloat4Block * 77) % 200 - 100;
      codes[(row * kColumns + column) / 2] |= code << column % 2 * 4;
      exponents[2 * row + column / kFloat4Block] = 127 + power;
      identity.values[column * kColumns + column] = 1;
      expected.values[column * kRows + row] = std::ldexp(kValues[code], power);
    }
  }
  const HostWeight weight{{{.data = codes.data(),
                            .rows = kRows,
                            .columns = kColumns,
                            .row_stride = kColumns,
                            .float4 = true,
                            .exponents = exponents.data()}}};
  for (Backend* backend : {backend_.get(), reference_.get()}) {
    Rig rig(*backend);
    const Weight* packed = rig.pack(weight);
    for (const std::vector<int32_t>& order : {std::vector{37}, shuffled_indices(kColumns, 1)}) {
      const Linear op{.input = rig.input_rows(identity, order),
                      .weight = packed,
                      .out = rig.output(static_cast<int32_t>(order.size()), kRows)};
      rig.run(plain_batch(1), op);
      EXPECT_TRUE(agrees(rig, op.out, select_rows(expected, order))) << backend->description();
    }
  }
}

TEST_P(Float4Conformance, RepackingGivesNewValues) {
  reserve(plain_capacity(1));
  const auto multiply = [&](Backend& backend, bool repacked) {
    const RandomWeight second(float4({40}, 96), 2, 1);
    const std::unique_ptr<Weight> weight =
        backend.pack(RandomWeight(float4({40}, 96), repacked ? 1 : 2, 1).host());
    if (repacked) backend.repack(second.host(), *weight);
    Rig rig(backend);
    const Linear op{
        .input = rig.input(random_matrix(3, 96, 3)), .weight = weight.get(), .out = rig.output(3, 40)};
    rig.run(plain_batch(1), op);
    return rig.read(op.out);
  };
  EXPECT_TRUE(agrees(multiply(*backend_, true), multiply(*backend_, false)));
}

TEST_P(Float4Conformance, ClampedSwishWithOtherWeights) {
  check({{"BF16", {{200, 200}, 2880, true}, true, kSwish},
         {"FP8", {{192, 192}, 384, true, DType::kFloat8}, true, kSwish},
         {"FP8 to FP8", {{192, 192}, 384, true, DType::kFloat8}, true, kSwish, Output::kFloat8}});
}

// The bias is all there is to y here.
TEST_P(Float4Conformance, ClampedSwishByHand) {
  reserve(plain_capacity(1));
  const Matrix bias{1, 12, {1, 20, 7.5, -20, -1, 1e30F, /* up */ 2, 0, 30, -3, -9, -1e30F}};
  const Matrix expected{1, 6, {2.537388F, 6.999953F, 55.999625F, 0, 0.925224F, -41.999719F}};
  for (Backend* backend : {backend_.get(), reference_.get()}) {
    Rig rig(*backend);
    const Linear op{rig.input(random_matrix(1, 32, 1, 0)), rig.pack(RandomWeight({{6, 6}, 32, true}, 1, 1)),
                    rig.vector(bias), kSwish, rig.output(1, 6)};
    rig.run(plain_batch(1), op);
    EXPECT_TRUE(agrees(rig, op.out, expected,
                       {.absolute = 1e-5 + activation_roundoff(), .of_element = activation_roundoff()}));
  }
}

using CpuFloat4 = BackendTest;
KATYDID_ON_BACKENDS(CpuFloat4, cpu_backends());

TEST_P(CpuFloat4, ARowHasTheSameBitsAtEveryBatchSize) {
  const std::unique_ptr<Backend> backend = GetParam().make();
  backend->reserve(plain_capacity(1));
  Rig rig(*backend);
  const Weight* weight = rig.pack(RandomWeight(float4({72, 72}, 1056, true), 1, 0.03F));
  Matrix inputs = random_matrix(1, 1056, 2);
  add_noise(inputs, 0.01F);
  Matrix alone;
  for (const int32_t rows : {1, 2, 3, 13, 130}) {
    const std::vector<int32_t> order(rows);
    const Linear op{rig.input_rows(inputs, order), weight, nullptr, kSwish, rig.output(rows, 72)};
    rig.run(plain_batch(1), op);
    if (rows == 1) alone = rig.read(op.out);
    EXPECT_TRUE(agrees(rig, op.out, select_rows(alone, order))) << rows << " rows";
  }
}

}  // namespace
}  // namespace katydid::testing
