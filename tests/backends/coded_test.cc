#include <algorithm>
#include <cmath>
#include <deque>

#include "ops/host/codes.h"
#include "tests/backends/conformance.h"

namespace katydid::testing {
namespace {

constexpr CodeType kTypes[] = {CodeType::kInt8, CodeType::kInt4, CodeType::kFloat4};

struct CodedRecipe {
  std::vector<int32_t> part_rows;
  int32_t columns = 0;
  int32_t group = 32;
  DType scale_type = DType::kBFloat16;
  bool zero_points = false;  // in the last part alone
  bool gated = false;
  int32_t experts = 1;
  bool plain_scales = false;  // powers of two, under which every element is a BF16
};

// Random codes, in rows that are unaligned and have gaps between them.
class RandomCodes {
 public:
  RandomCodes(CodeType type, const CodedRecipe& recipe, uint64_t seed = 1)
      : host_{.gated = recipe.gated, .experts = recipe.experts} {
    const size_t parts = recipe.part_rows.size() * recipe.experts;
    const int32_t stride = round_up(recipe.columns, 2) + 6;
    const int32_t scale_stride = divide_up(recipe.columns, recipe.group) + 1;
    for (size_t index = 0; index < parts; ++index, seed += 100) {
      const int32_t rows = recipe.part_rows[index % recipe.part_rows.size()];
      std::vector<float>& scales = scales_.emplace_back();
      for (int32_t i = 0; i < rows * scale_stride; ++i) {
        float held = 0;
        store_element(&held, recipe.scale_type, 0, std::ldexp(random_signed(seed, i), 1 - bits_of(type)));
        const float scale = load_element(&held, recipe.scale_type, 0);
        scales.push_back(recipe.plain_scales ? std::copysign(std::exp2(std::logb(scale)), scale) : scale);
      }
      const bool zero_points = recipe.zero_points && index + 1 == parts && type != CodeType::kFloat4;
      host_.parts.push_back(
          {.data = random_bytes(1 + rows * stride, 256, seed + 1) + 1,
           .type = recipe.scale_type,
           .rows = rows,
           .columns = recipe.columns,
           .row_stride = stride,
           .scales = {scales.data(), 1, recipe.group, scale_stride},
           .codes = type,
           .zero_points =
               zero_points ? random_bytes(rows * scale_stride, 1 << bits_of(type), seed + 2) : nullptr});
    }
  }

  const HostWeight& host() const { return host_; }

 private:
  const uint8_t* random_bytes(int32_t count, int32_t limit, uint64_t seed) {
    const std::vector<int32_t> values = random_indices(count, limit, seed);
    return bytes_.emplace_back(values.begin(), values.end()).data();
  }

  std::deque<std::vector<uint8_t>> bytes_;
  std::deque<std::vector<float>> scales_;
  HostWeight host_;
};

float input_limit(CodeType type) { return type == CodeType::kInt8 ? 32767 : 127; }

// Inputs that the contract's rounding leaves alone. Every run of 32 has a scale of its own.
Matrix whole_inputs(float limit, int32_t rows, int32_t columns) {
  Matrix inputs = random_matrix(rows, columns, 7);
  for (int32_t index = 0; index < rows * columns; ++index) {
    const int32_t column = index % columns;
    float& value = inputs.values[index];
    value = column % 16 == 0 ? std::copysign(limit, value) : std::round(value * limit);
    value = std::ldexp(value / (limit + 1), -(index / columns + column / 32) % 4);
  }
  return inputs;
}

Matrix multiply(Backend& backend, const HostWeight& source, const Matrix& inputs) {
  Rig rig(backend);
  const Weight* weight = rig.pack(source);
  const Linear op{rig.input(inputs), weight, rig.vector(random_matrix(1, weight->rows, 5)),
                  source.gated ? Activation::kSilu : Activation::kNone,
                  rig.output(inputs.rows, weight->outputs(), DType::kFloat32)};
  rig.run(plain_batch(1), op);
  return rig.read(op.out);
}

HostMatrix view_of(const Matrix& matrix) {
  return {.data = matrix.values.data(),
          .type = DType::kFloat32,
          .rows = matrix.rows,
          .columns = matrix.columns,
          .row_stride = matrix.columns};
}

Matrix identity_of(int32_t size) {
  Matrix identity{size, size, std::vector<float>(size_t{1} * size * size)};
  for (int32_t i = 0; i < size; ++i) identity.values[i * size + i] = 1;
  return identity;
}

// What summing in FP32 may cost.
constexpr Tolerance kSummation{.absolute = 1e-6, .of_row_peak = 1e-5};

class CodedConformance : public Conformance {
 protected:
  void SetUp() override {
    Conformance::SetUp();
    if (!IsSkipped()) reserve(plain_capacity(16));
  }

  // A GPU rounds weights and not inputs, so it gets sharp answers from other data than a CPU does.
  Matrix inputs_for(CodeType type, int32_t rows, int32_t columns) const {
    return whole_inputs(backend_->is_gpu() ? 127 : input_limit(type), rows, columns);
  }

  RandomCodes codes_for(CodeType type, CodedRecipe recipe) const {
    recipe.plain_scales = backend_->is_gpu();
    return {type, recipe};
  }

  // With an identity for an input, the outputs are the elements. A GPU may round each so many times.
  void check_elements(const HostWeight& weight, int32_t roundings) {
    const Matrix identity = identity_of(weight.columns());
    const auto elements = [&](Backend& backend) {
      Rig rig(backend);
      const Linear op{.input = rig.input(identity),
                      .weight = rig.pack(weight),
                      .out = rig.output(identity.rows, weight.rows(), DType::kFloat32)};
      rig.run(plain_batch(1), op);
      return rig.read(op.out);
    };
    EXPECT_TRUE(agrees(elements(*backend_), elements(*reference_),
                       {.of_element = roundings * activation_roundoff() + 8 * roundoff(DType::kFloat32)}))
        << static_cast<int>(weight.code_form().type);
  }

  void check(const HostWeight& weight, const std::vector<int32_t>& row_counts) {
    const CodeForm form = weight.code_form();
    for (const int32_t rows : row_counts) {
      const Matrix inputs = inputs_for(form.type, rows, weight.columns());
      EXPECT_TRUE(
          agrees(multiply(*backend_, weight, inputs), multiply(*reference_, weight, inputs), kSummation))
          << formatted("type {}, groups of {}, {} x {}, {} rows", static_cast<int>(form.type), form.group,
                       weight.rows(), weight.columns(), rows);
    }
  }
};

KATYDID_ON_BACKENDS(CodedConformance, every_multiplier());

TEST_P(CodedConformance, Shapes) {
  const CodedRecipe recipes[] = {{{1}, 32},
                                 {{77}, 203, 64, DType::kFloat16, true},
                                 {{144, 16, 41}, 576, 128, DType::kBFloat16, true},
                                 {{72, 72}, 256, 32, DType::kFloat16, false, true},
                                 {{40}, 1001, 1001, DType::kFloat32, true},
                                 {{33}, 96, 4096, DType::kFloat32}};
  for (const CodeType type : kTypes) {
    for (const CodedRecipe& recipe : recipes)
      check(codes_for(type, recipe).host(), {1, 2, 3, 4, 5, 6, 7, 8, 13, 40, 101});
  }
  check(codes_for(CodeType::kFloat4, {{50}, 208, 16, DType::kFloat32}).host(), {1, 9});
}

TEST_P(CodedConformance, OnlyAScaleAndItsProductAreRounded) {
  for (const CodeType type : kTypes) {
    check_elements(RandomCodes(type, {{21, 30}, 192, block_of(type), DType::kBFloat16, true}).host(), 1);
    check_elements(RandomCodes(type, {{37}, 160, 64, DType::kFloat16, true}).host(), 2);
    check_elements(RandomCodes(type, {{37}, 72, 72, DType::kFloat32}).host(), 0);
  }
}

// Its scales are FP8 values times one number, which a BF16 does not hold.
TEST_P(CodedConformance, Nvfp4IsNotRounded) {
  const RandomCodes codes(CodeType::kFloat4, {{40}, 256, 16, DType::kFloat32});
  HostWeight weight = codes.host();
  HostScales& stored = weight.parts[0].scales;
  std::vector<float> scales(40 * stored.stride);
  for (size_t i = 0; i < scales.size(); ++i) scales[i] = 0.00123457F * widen_float8(random_bits(1, i) % 127);
  stored.values = scales.data();
  check_elements(weight, 0);
}

// The largest levels of either sign, against the largest inputs.
TEST_P(CodedConformance, NoSumOverflows) {
  constexpr int32_t kColumns = 64;
  const std::vector<float> scales(2, 1);
  for (const CodeType type : kTypes) {
    std::vector<uint8_t> codes(size_t{2} * kColumns, type == CodeType::kFloat4 ? 0x77 : 0);
    std::fill_n(codes.begin(), kColumns, 0xFF);
    const uint8_t zero_points[] = {0, static_cast<uint8_t>((1 << bits_of(type)) - 1)};
    const HostWeight weight{{{.data = codes.data(),
                              .rows = 2,
                              .columns = kColumns,
                              .row_stride = kColumns * 8 / bits_of(type),
                              .scales = {scales.data(), 1, kColumns, 1},
                              .codes = type,
                              .zero_points = type == CodeType::kFloat4 ? nullptr : zero_points}}};
    for (const float input : {1.0F, -1.0F}) {
      const Matrix inputs{1, kColumns, std::vector(kColumns, input)};
      EXPECT_TRUE(
          agrees(multiply(*backend_, weight, inputs), multiply(*reference_, weight, inputs), kSummation));
    }
  }
}

// With an identity for a weight, the outputs are the rounded inputs.
TEST_P(CodedConformance, InputsMoveByHalfAStepAtMost) {
  constexpr int32_t kColumns = 96;
  if (backend_->is_gpu()) GTEST_SKIP() << "a GPU takes its inputs as they are";
  const Matrix identity = identity_of(kColumns);
  Matrix inputs = random_matrix(5, kColumns, 3);
  add_noise(inputs, 0.01F);
  inputs.values[40] = 1000;
  std::fill_n(&inputs.values[kColumns], 32, 0.0F);
  for (const CodeType type : {CodeType::kInt8, CodeType::kInt4}) {
    Matrix allowed = inputs;
    for (auto block = allowed.values.begin(); block != allowed.values.end(); block += 32) {
      const auto [low, high] = std::minmax_element(block, block + 32);
      std::fill_n(block, 32, std::max(-*low, *high) * 0.5F / input_limit(type));
    }
    const HostWeight weight{.parts = {view_of(identity)}, .round_to = {type, 32}};
    EXPECT_TRUE(agrees(multiply(*backend_, weight, inputs), multiply(*reference_, weight, inputs),
                       {.absolute = 3e-7, .of_element = 3e-7, .each = &allowed}));
  }
}

TEST_P(CodedConformance, NanSpoilsOnlyItsOwnRowOrOutput) {
  Matrix values = random_matrix(3, 64, 1);
  Matrix inputs = random_matrix(3, 64, 2);
  values.values[64 + 37] = NAN;
  inputs.values[2 * 64 + 5] = NAN;
  for (const CodeType type : {CodeType::kInt8, CodeType::kInt4}) {
    const Matrix out = multiply(*backend_, {.parts = {view_of(values)}, .round_to = {type, 32}}, inputs);
    for (int32_t i = 0; i < 9; ++i) EXPECT_EQ(std::isnan(out.values[i]), i % 3 == 1 || i / 3 == 2) << i;
  }
}

TEST_P(CodedConformance, RoundingAtLoadFromEveryStorage) {
  for (const Storage storage :
       {Storage::kUnaligned, Storage::kSlice, Storage::kTransposed, Storage::kDummySlice}) {
    for (const DType type : {DType::kBFloat16, DType::kFloat16, DType::kFloat32}) {
      const RandomWeight source({{40, 9}, 170, false, type, storage}, 1, 0.1F);
      HostWeight weight = source.host();
      for (const CodeForm form : {CodeForm{CodeType::kInt8, 64}, CodeForm{CodeType::kInt4, 32}}) {
        weight.round_to = form;
        check_elements(weight, 1);
        if (!backend_->is_gpu()) check(weight, {5});
      }
    }
  }
}

TEST_P(CodedConformance, Experts) {
  for (const CodeType type : kTypes) {
    const RandomCodes weight = codes_for(type, {{24, 24}, 96, 32, DType::kFloat16, true, true, 3});
    // No CPU rounds the input of an FP16 weight, and a GPU keeps only a BF16 one exact.
    const DType exact = backend_->is_gpu() ? DType::kBFloat16 : DType::kFloat16;
    const RandomWeight down({.part_rows = {96}, .columns = 24, .type = exact, .experts = 3}, 2, 0.2F);
    const auto run = [&](Backend& backend) {
      Rig rig(backend);
      const MixtureOfExperts op{.input = rig.input(inputs_for(type, 11, 96)),
                                .router_logits = rig.input(random_matrix(11, 3, 4), DType::kFloat32),
                                .routing = {.experts_per_token = 2},
                                .gate_up = rig.pack(weight.host()),
                                .down = rig.pack(down),
                                .activation = Activation::kSilu,
                                .out = rig.output(11, 96)};
      MixtureOfExperts with_scratch = op;
      with_scratch.scratch = rig.poisoned(std::max<size_t>(backend.scratch_bytes(op), 1));
      rig.run(plain_batch(11), with_scratch);
      return rig.read(op.out);
    };
    // An expert's activations, its outputs and their sum are each rounded.
    Tolerance tolerance = kSummation;
    tolerance.of_row_peak += backend_->is_gpu() ? 3 * activation_roundoff() : 0;
    EXPECT_TRUE(agrees(run(*backend_), run(*reference_), tolerance));
  }
}

TEST_P(CodedConformance, EmbeddingsAreExactAlsoAfterRepacking) {
  const std::vector<int32_t> tokens{0, 7, 8, 15, 16, 31, 32, 49};
  Batch batch = plain_batch(8);
  batch.tokens = tokens;
  for (const CodeType type : kTypes) {
    const CodedRecipe recipe{{50}, 139, 64, DType::kFloat16, true, false, 1, backend_->is_gpu()};
    const RandomCodes table(type, recipe);
    const std::unique_ptr<Weight> weight = backend_->pack(RandomCodes(type, recipe, 2).host());
    backend_->repack(table.host(), *weight);
    Matrix expected{8, recipe.columns};
    for (const int32_t token : tokens) {
      for (int32_t column = 0; column < recipe.columns; ++column)
        expected.values.push_back(table.host().parts[0].element(token, column));
    }
    Rig rig(*backend_);
    const Embed op{.table = weight.get(), .out = rig.output(8, recipe.columns)};
    rig.run(batch, op);
    EXPECT_TRUE(agrees(rig, op.out, expected));
  }
}

TEST_P(CodedConformance, ARowHasTheSameBitsAtEveryBatchSize) {
  if (GetParam().cuda && !GetParam().cuda->deterministic) GTEST_SKIP() << "not promised";
  Matrix input = random_matrix(1, 1088, 2);
  if (!backend_->is_gpu()) add_noise(input, 0.01F);
  for (const CodeType type : kTypes) {
    const RandomCodes weight(type, {{72, 72}, 1088, 64, DType::kFloat16, true, true});
    const Matrix alone = multiply(*backend_, weight.host(), input);
    for (const int32_t rows : {2, 3, 13, 130}) {
      const std::vector<int32_t> order(rows);
      EXPECT_TRUE(
          agrees(multiply(*backend_, weight.host(), select_rows(input, order)), select_rows(alone, order)));
    }
  }
}

// The plain way takes each group's peak to the lowest level. Tiny and huge weights must fare no worse.
TEST(RoundingToCodes, LosesLessThanThePlainWay) {
  constexpr int32_t kColumns = 32 * 512;
  for (const CodeType type : {CodeType::kInt8, CodeType::kInt4}) {
    for (const float size : {1e-12F, 0.02F, 1e12F}) {
      Matrix values{1, kColumns};
      for (int32_t i = 0; i < kColumns; ++i)
        values.values.push_back(size * (random_signed(1, i) + random_signed(2, i) + random_signed(3, i)));
      CodedRow row({type, 32}, kColumns);
      row.read(view_of(values), 0);
      const double middle = 1 << (bits_of(type) - 1);
      double lost = 0;
      double plainly_lost = 0;
      for (int32_t i = 0; i < kColumns; ++i) {
        const float* group = &values.values[i - i % 32];
        const double peak =
            *std::ranges::max_element(group, group + 32, {}, [](float value) { return std::fabs(value); });
        const double step = peak / (type == CodeType::kInt8 ? 1 - middle : -middle);
        const double value = values.values[i];
        plainly_lost += std::pow(std::min(std::round(value / step), middle - 1) * step - value, 2);
        lost += std::pow(row.element(i) - value, 2);
      }
      EXPECT_LT(lost / plainly_lost, 0.95) << size;
    }
  }
}

}  // namespace
}  // namespace katydid::testing
