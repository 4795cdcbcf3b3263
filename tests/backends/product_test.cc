// Linear with FP8 weights, GroupedLinear, and what makes FP8 activations.

#include "tests/backends/product.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "tests/backends/conformance.h"

namespace katydid::testing {
namespace {

constexpr Activation kNone = Activation::kNone;
constexpr Activation kSilu = Activation::kSilu;

WeightRecipe float8(std::vector<int32_t> part_rows, int32_t columns, Scaling scaling = Scaling::kBlock) {
  return {.part_rows = std::move(part_rows), .columns = columns, .type = DType::kFloat8, .scaling = scaling};
}

WeightRecipe gated_float8(int32_t outputs, int32_t columns, Scaling scaling = Scaling::kBlock) {
  WeightRecipe recipe = float8({outputs, outputs}, columns, scaling);
  recipe.gated = true;
  return recipe;
}

class Float8LinearConformance : public Conformance {
 protected:
  void check(const std::vector<ProductCase>& cases,
             const std::vector<int32_t>& row_counts = {1, 7, 17, 64, 130, 300}) {
    reserve(plain_capacity(1));
    for (const ProductCase& test : cases) {
      const Product product(*backend_, *reference_, test);
      const Weight& weight = product.weight();
      const int64_t elements = int64_t{weight.rows} * weight.columns;
      EXPECT_EQ(weight.float8_input, backend_->is_gpu()) << test.name;
      if (elements > 1'000'000) {
        EXPECT_LT(weight.bytes, elements * 5 / 4) << test.name;
      }
      EXPECT_EQ(product.faults(*backend_, row_counts), "");
    }
  }

  void check_every_size(const std::vector<ProductCase>& cases) {
    check(cases, {1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 13, 16, 17, 32, 33, 64, 65, 128, 129, 200, 256, 300, 1030});
  }
};
KATYDID_ON_BACKENDS(Float8LinearConformance, every_multiplier());

TEST_P(Float8LinearConformance, BlockScales) {
  check_every_size({
      {"square", float8({576}, 576)},
      {"deep", float8({328}, 2880), true},
      {"stacked", float8({1536, 576}, 1024)},
      {"odd", float8({77}, 141), true, kNone, Output::kFloat32},
  });
  check({
      {"one element", float8({1}, 1)},
      {"stacked off the blocks", float8({576, 192, 200}, 576), true},
      {"very deep", float8({256}, 7168)},
      {"wide", float8({9000}, 256), false, kNone, Output::kFloat32},
      {"k off 16", float8({192}, 584)},
      {"activated", float8({200}, 384), true, Activation::kGeluTanh},
  });
}

TEST_P(Float8LinearConformance, RowAndTensorScales) {
  for (const Scaling scaling : {Scaling::kRow, Scaling::kTensor}) {
    SCOPED_TRACE(scaling == Scaling::kRow ? "by row" : "by tensor");
    check({
        {"stacked", float8({576, 192, 192}, 576, scaling), true},
        {"deep", float8({200}, 2880, scaling), false, kNone, Output::kFloat32},
        {"odd", float8({77}, 141, scaling)},
        {"gated", gated_float8(96, 576, scaling), true, kSilu},
        {"gated to FP8", gated_float8(576, 384, scaling), false, kSilu, Output::kFloat8},
    });
  }
}

TEST_P(Float8LinearConformance, Gated) {
  for (const Output output : {Output::kActivations, Output::kFloat8}) {
    SCOPED_TRACE(output == Output::kFloat8 ? "to FP8" : "to activations");
    check_every_size({{"576", gated_float8(576, 576), false, kSilu, output}});
    check({
        {"768", gated_float8(768, 2048), false, kSilu, output},
        {"96", gated_float8(96, 2880), true, Activation::kGeluTanh, output},
        {"odd", gated_float8(144, 141), true, kSilu, output},
    });
  }
  check({{"to FP32", gated_float8(192, 256), true, kSilu, Output::kFloat32}});
}

TEST_P(Float8LinearConformance, WaysOfStoringAWeight) {
  for (const DType type : {DType::kFloat8, DType::kBFloat16, DType::kFloat16, DType::kFloat32}) {
    SCOPED_TRACE(name_of(type));
    std::vector<ProductCase> cases;
    for (const auto& [name, storage] :
         {std::pair("unaligned", Storage::kUnaligned), std::pair("slice", Storage::kSlice),
          std::pair("transposed", Storage::kTransposed), std::pair("dummy", Storage::kDummy),
          std::pair("dummy slice", Storage::kDummySlice)}) {
      const bool quantize = type != DType::kFloat8;
      cases.push_back({name, {{144, 16, 41}, 299, false, type, storage, Scaling::kBlock, 1, quantize}});
      cases.push_back(
          {name, {{144, 144}, 256, true, type, storage, Scaling::kBlock, 1, quantize}, false, kSilu});
    }
    check(cases, {19});
  }
}

TEST_P(Float8LinearConformance, DummiesWithScalesOfTheirOwn) {
  check({{"tensor", {{144, 16, 41}, 299, false, DType::kFloat8, Storage::kDummy, Scaling::kTensor}},
         {"row", {{144, 144}, 256, true, DType::kFloat8, Storage::kDummySlice, Scaling::kRow}, false, kSilu}},
        {19});
}

// Random weights have almost no subnormals, and nothing else shows one of those going wrong.
TEST_P(Float8LinearConformance, EveryValueIsExact) {
  reserve(plain_capacity(1));
  constexpr int32_t kColumns = 128;
  std::vector<uint8_t> elements(size_t{256} * kColumns);
  Matrix expected{1, 256, {}};
  for (int32_t row = 0; row < 256; ++row) {
    const auto bits = static_cast<uint8_t>((row & 0x7F) == 0x7F ? 0 : row);
    elements[row * kColumns + row % kColumns] = bits;
    expected.values.push_back(448 * widen_float8(bits) / 4);
  }
  const float scale = 0.25F;
  const std::unique_ptr<Weight> weight = backend_->pack({{{.data = elements.data(),
                                                           .type = DType::kFloat8,
                                                           .rows = 256,
                                                           .columns = kColumns,
                                                           .row_stride = kColumns,
                                                           .scales = {&scale, 256, kColumns, 1}}}});
  for (const int32_t rows : {1, 150}) {
    Rig rig(*backend_);
    const std::vector<int32_t> order(rows);
    const Linear op{
        .input = rig.input_rows(random_matrix(1, kColumns, 0, 0, 448), order,
                                weight->float8_input ? DType::kFloat8 : backend_->activation_type()),
        .weight = weight.get(),
        .out = rig.output(rows, 256, DType::kFloat32)};
    rig.run(plain_batch(1), op);
    EXPECT_TRUE(
        agrees(rig, op.out, select_rows(expected, order), {.of_element = 4 * roundoff(DType::kFloat32)}));
  }
}

class GroupedLinearConformance : public Conformance {
 protected:
  static constexpr int32_t kExperts = 5;

  static std::vector<ProductCase> cases() {
    std::vector<ProductCase> cases = {
        {"BF16", {{200}, 576}, true},
        {"BF16 gated", {{96, 96}, 264, true}, false, kSilu},
        {"BF16 odd", {{77}, 45}, false, kNone, Output::kFloat32},
        {"FP8", float8({576}, 320)},
        {"FP8 deep", float8({72}, 2880), true},
        {"FP8 by row", float8({200}, 141, Scaling::kRow), true},
        {"FP8 gated", gated_float8(96, 256, Scaling::kTensor), true, kSilu},
        {"FP8 gated to FP8", gated_float8(192, 384), false, kSilu, Output::kFloat8},
    };
    for (ProductCase& test : cases) test.weight.experts = kExperts;
    return cases;
  }

  // End to end if `stride` is 0. Experts come out of order, and more than once.
  static std::vector<RowGroup> lay_out(const std::vector<int32_t>& sizes, int32_t stride) {
    std::vector<RowGroup> groups;
    int32_t first_row = 0;
    for (const int32_t size : sizes) {
      groups.push_back({static_cast<int32_t>((3 * groups.size() + 1) % kExperts), first_row, size});
      first_row += stride > 0 ? stride : round_up(size, kGroupAlignment);
    }
    return groups;
  }

  void check(bool masked, const std::vector<std::vector<int32_t>>& layouts,
             const std::vector<ProductCase>& tests = cases()) {
    reserve(plain_capacity(1));
    for (const ProductCase& test : tests) {
      const Product product(*backend_, *reference_, test);
      for (const std::vector<int32_t>& sizes : layouts) {
        const int32_t stride = masked ? round_up(std::ranges::max(sizes) + 20, kGroupAlignment) : 0;
        const std::vector<RowGroup> groups = lay_out(sizes, stride);
        const int32_t total = std::reduce(sizes.begin(), sizes.end());
        Rig rig(*backend_);
        void* table = rig.poisoned(groups.size() * sizeof(RowGroup));
        backend_->upload(table, groups.data(), groups.size() * sizeof(RowGroup));
        const GroupedLinear op{
            product.linear(rig, round_up(groups.back().first_row + sizes.back() + 1, kGroupAlignment)),
            {static_cast<const RowGroup*>(table), static_cast<int32_t>(groups.size()), std::max(total, 1)}};
        product.prepare(rig, op.linear, groups);
        rig.run(plain_batch(1), op);
        EXPECT_EQ(product.faults(rig, op.linear, groups), "")
            << formatted("{}: {} rows in {} groups", test.name, total, groups.size());
      }
    }
  }
};
KATYDID_ON_BACKENDS(GroupedLinearConformance, every_multiplier());

TEST_P(GroupedLinearConformance, Contiguous) {
  check(false, {{1},
                {0, 0, 0},
                {0, 0, 300, 0, 0},
                {1, 600, 0, 129, 16, 17, 255, 64},
                {33, 40, 0, 70, 65},
                random_indices(70, 20, 1)});
}

TEST_P(GroupedLinearConformance, Masked) {
  std::vector<int32_t> lopsided(37);
  lopsided[35] = 75;
  check(true, {{1, 1, 1, 1}, {0, 16, 0, 17, 3}, {130, 0, 100, 128}, lopsided, random_indices(40, 4, 2)});
}

TEST_P(GroupedLinearConformance, Float4) {
  std::vector<ProductCase> cases = {{"deep", {{200}, 2880}, true},
                                    {"odd", {{77}, 96}, false, kNone, Output::kFloat32},
                                    {"gated", {{96, 96}, 320, true}, true, Activation::kClampedSwish}};
  for (ProductCase& test : cases) {
    test.weight.experts = kExperts;
    test.weight.float4 = true;
  }
  check(false, {{1}, {0, 0, 0}, {1, 300, 0, 129, 16, 17, 64}, random_indices(70, 20, 1)}, cases);
  check(true, {{1, 1, 1, 1}, {0, 16, 0, 17, 3}, {130, 0, 100, 128}}, cases);
}

TEST_P(GroupedLinearConformance, ARecordedStepFollowsItsGroups) {
  constexpr int32_t kGroups = 6;
  constexpr int32_t kStride = 48;
  for (const ProductCase& test : {cases().front(), cases().back()}) {
    reserve(plain_capacity(1));
    const Product product(*backend_, *reference_, test);
    Rig rig(*backend_);
    auto* table = static_cast<RowGroup*>(rig.poisoned(kGroups * sizeof(RowGroup)));
    backend_->upload(table, std::vector<RowGroup>(kGroups).data(), kGroups * sizeof(RowGroup));
    const GroupedLinear op{product.linear(rig, kGroups * kStride), {table, kGroups, kGroups * kStride}};
    const Forward forward = [&](const StepShape& /*shape*/) { backend_->run(op); };
    backend_->warm_up(forward);
    for (const int32_t limit : {kStride + 1, 2, 1, 20}) {
      const std::vector<RowGroup> groups = lay_out(random_indices(kGroups, limit, limit), kStride);
      backend_->upload(table, groups.data(), kGroups * sizeof(RowGroup));
      product.prepare(rig, op.linear, groups);
      rig.step(decode_batch(1), forward);
      EXPECT_EQ(product.faults(rig, op.linear, groups), "") << test.name << ", groups below " << limit;
    }
  }
}

std::vector<BackendChoice> repeatable_backends() {
  std::vector<BackendChoice> choices = cpu_backends();
  choices.push_back({.name = "cuda_repeatable", .cuda = CudaOptions{.deterministic = true}});
  choices.push_back(
      {.name = "cuda_portable", .cuda = CudaOptions{.portable_only = true, .deterministic = true}});
  return choices;
}

using RepeatableLinear = Conformance;
KATYDID_ON_BACKENDS(RepeatableLinear, repeatable_backends());

TEST_P(RepeatableLinear, ARowHasTheSameBitsAtEveryBatchSize) {
  constexpr int32_t kMostRows = 1000;
  // A GPU is tempted to split only what is deep.
  const int32_t columns = backend_->is_gpu() ? 2880 : 136;
  const int32_t outputs = backend_->is_gpu() ? 144 : 16;
  reserve(plain_capacity(1));
  Matrix input = random_matrix(kMostRows, columns, 1);
  vary_magnitudes(input, 2);
  for (const WeightRecipe& recipe :
       {WeightRecipe{{outputs}, columns}, WeightRecipe{{outputs, outputs}, columns, true},
        float8({outputs}, columns), gated_float8(outputs, columns)}) {
    Rig rig(*backend_);
    const Weight* weight = rig.pack(RandomWeight(recipe, 2, 0.05F));
    const Tensor wide = rig.input(input);
    const Tensor narrow = rig.output(kMostRows, columns, DType::kFloat8);
    // FP32 shows every bit of a sum.
    const DType type = recipe.gated ? backend_->activation_type() : DType::kFloat32;
    const auto multiply = [&](const Tensor& out) {
      const Linear op{first_rows(weight->float8_input ? narrow : wide, out.rows), weight, nullptr,
                      recipe.gated ? kSilu : kNone, out};
      rig.step(plain_batch(1), [&](const StepShape& /*shape*/) {
        if (weight->float8_input) backend_->run(Quantize{first_rows(wide, out.rows), op.input});
        backend_->run(op);
      });
      std::string bytes(out.bytes(), '\0');
      backend_->download(bytes.data(), out.data, out.bytes());
      return bytes;
    };
    const std::string together = multiply(rig.output(kMostRows, outputs, type));
    const Tensor out = rig.output(kMostRows, outputs, type);
    for (int32_t rows = 1; rows < kMostRows; ++rows) {
      ASSERT_TRUE(together.starts_with(multiply(first_rows(out, rows))))
          << formatted("{} rows, {}, gated {}", rows, name_of(recipe.type), recipe.gated);
    }
    rig.check_guards();
  }
}

using QuantizeConformance = Conformance;
KATYDID_ON_EVERY_BACKEND(QuantizeConformance);

TEST_P(QuantizeConformance, Quantize) {
  reserve(plain_capacity(1));
  for (const int32_t columns : {1, 37, 128, 141, 576, 2880, 7168}) {
    for (const int32_t rows : {1, 6, 67}) {
      Matrix input = random_matrix(rows, columns, 1);
      vary_magnitudes(input, 8);
      if (rows > 1) std::fill_n(input.values.begin() + columns, std::min(columns, kScaleBlock), 0.0F);
      Rig rig(*backend_);
      const Quantize op{rig.input(input), rig.output(rows, columns, DType::kFloat8)};
      rig.run(plain_batch(1), op);
      EXPECT_TRUE(agrees(rig, op.out, input)) << rows << " x " << columns;
    }
  }
}

TEST_P(QuantizeConformance, AddNorm) {
  reserve(plain_capacity(67));
  for (const int32_t hidden : {37, 128, 141, 576, 2880, 7168, 16384}) {
    for (const auto& [kind, rows] : {std::pair(NormKind::kRootMeanSquare, 67), std::pair(NormKind::kLayer, 1),
                                     std::pair(NormKind::kRootMeanSquare, 2)}) {
      Matrix gain = random_matrix(1, hidden, 1, 0.5, 1);
      vary_magnitudes(gain, 5);
      if (hidden >= 2 * kScaleBlock) std::fill_n(gain.values.begin() + kScaleBlock, kScaleBlock, 0.0F);
      const auto add_norm = [&](Rig& rig, Tensor pending, const Matrix& residual, DType type) {
        const AddNorm op{.pending = pending,
                         .residual = rig.input(residual),
                         .kind = kind,
                         .gain = rig.vector(gain),
                         .bias = kind == NormKind::kLayer ? rig.vector(gain) : nullptr,
                         .epsilon = 1e-5F,
                         .out = rig.output(rows, hidden, type)};
        rig.run(plain_batch(rows), op);
        return op;
      };
      Rig rig(*backend_);
      Rig exact(*reference_);
      const AddNorm op = add_norm(rig, rig.input(random_matrix(rows, hidden, 2)),
                                  random_matrix(rows, hidden, 3), DType::kFloat8);
      const Matrix expected = exact.read(add_norm(exact, {}, rig.read(op.residual), DType::kFloat32).out);
      EXPECT_TRUE(agrees(rig, op.out, expected,
                         {.of_element = activation_roundoff(),
                          .of_row_peak = (16 + std::sqrt(hidden)) * roundoff(DType::kFloat32)}))
          << rows << " x " << hidden;
    }
  }
}

}  // namespace
}  // namespace katydid::testing
