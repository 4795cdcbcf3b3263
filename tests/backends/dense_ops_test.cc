// Embed, AddNorm, Linear and GatherLogitRows.

#include <algorithm>
#include <cmath>

#include "tests/backends/conformance.h"

namespace katydid::testing {
namespace {

using RowOpConformance = Conformance;
KATYDID_ON_EVERY_BACKEND(RowOpConformance);

TEST_P(RowOpConformance, EmbedAddsTokenAndPosition) {
  constexpr int32_t kVocabulary = 301;
  reserve(plain_capacity(100, 4, kVocabulary));
  const std::vector<int32_t> pages = shuffled_indices(21, 1);
  Batch batch;
  add_sequence(batch, 0, random_indices(37, kVocabulary, 1), {pages.begin(), pages.begin() + 7}, 16);
  add_sequence(batch, 99, {kVocabulary - 1}, {pages.begin() + 7, pages.begin() + 14}, 16);
  add_sequence(batch, 15, {0, 0, 256}, {pages.begin() + 14, pages.end()}, 16);

  for (const int32_t hidden : {8, 37, 576, 4096}) {
    for (const DType type : {DType::kBFloat16, DType::kFloat16, DType::kFloat32}) {
      for (const bool positioned : {false, true}) {
        const RandomWeight table({.part_rows = {kVocabulary}, .columns = hidden, .type = type}, 2, 1);
        const RandomWeight positions({.part_rows = {112}, .columns = hidden, .type = type}, 3, 1);
        const auto embed = [&](Rig rig) {
          const Embed op{rig.pack(table), positioned ? rig.pack(positions) : nullptr, rig.output(41, hidden)};
          rig.run(batch, op);
          return rig.read(op.out);
        };
        const Tolerance tolerance{.absolute = type == DType::kBFloat16 ? 0 : roundoff(DType::kBFloat16),
                                  .of_element = positioned ? activation_roundoff() : 0};
        EXPECT_TRUE(agrees(embed(Rig(*backend_)), embed(Rig(*reference_)), tolerance))
            << formatted("hidden {}, {}, position table {}", hidden, name_of(type), positioned);
      }
    }
  }
}

TEST_P(RowOpConformance, EmbedScalesTheTokenAlone) {
  reserve(plain_capacity(20));
  Batch batch = plain_batch(20);
  batch.tokens = random_indices(20, 64, 1);
  for (const int32_t hidden : {37, 1152}) {
    const RandomWeight table({.part_rows = {64}, .columns = hidden}, 2, 1);
    const RandomWeight positions({.part_rows = {32}, .columns = hidden}, 3, 1);
    Matrix expected{20, hidden, {}};
    for (int32_t i = 0; i < 20 * hidden; ++i) {
      expected.values.push_back(33.75F * table.host().parts[0].element(batch.tokens[i / hidden], i % hidden) +
                                positions.host().parts[0].element(i / hidden, i % hidden));
    }
    for (Backend* backend : {backend_.get(), reference_.get()}) {
      Rig rig(*backend);
      const Embed op{rig.pack(table), rig.pack(positions), rig.output(20, hidden), nullptr, 33.75F};
      rig.run(batch, op);
      EXPECT_TRUE(agrees(rig, op.out, expected, {.of_element = activation_roundoff()})) << hidden;
    }
  }
}

TEST_P(RowOpConformance, EmbedSeesTheTokenOfAStepNotYetCollected) {
  constexpr int32_t kVocabulary = 50;
  reserve(plain_capacity(8, 4, kVocabulary));
  Rig rig(*backend_);
  const RandomWeight table({.part_rows = {kVocabulary}, .columns = 40}, 4, 1);
  const Weight* packed = rig.pack(table);
  const auto favouring = [&](int32_t first, int32_t second) {
    Matrix logits = random_matrix(2, kVocabulary, 5);
    logits.values[first] = logits.values[kVocabulary + second] = 2;
    return rig.input(logits, DType::kFloat32);
  };
  const std::vector<Tensor> logits = {favouring(11, 33), favouring(44, 22), favouring(5, 6)};
  const std::vector<Tensor> out = {rig.output(2, 40), rig.output(2, 40), rig.output(2, 40)};
  const auto launch = [&](int step, std::vector<int32_t> tokens, int32_t first_slot, int32_t second_slot) {
    Batch batch = sampling_batch({{.slot = first_slot}, {.slot = second_slot}});
    batch.tokens = std::move(tokens);
    backend_->launch(batch, [&](const StepShape& /*shape*/) {
      backend_->run(Embed{.table = packed, .out = out[step]});
      backend_->run(Sample{logits[step]});
    });
  };
  launch(0, {1, 2}, 3, 0);
  launch(1, {last_token_of(0), last_token_of(3)}, 0, 2);
  EXPECT_EQ(backend_->collect().chosen.at(1).token, 33);
  launch(2, {last_token_of(3), last_token_of(0)}, 3, 0);  // slot 3 sat out a step
  EXPECT_EQ(backend_->collect().chosen.at(1).token, 22);
  EXPECT_EQ(backend_->collect().chosen.at(1).token, 6);

  Matrix rows{kVocabulary, 40, {}};
  for (int32_t i = 0; i < kVocabulary * 40; ++i)
    rows.values.push_back(table.host().parts[0].element(i / 40, i % 40));
  EXPECT_TRUE(agrees(rig.read(out[1]), select_rows(rows, {33, 11})));
  EXPECT_TRUE(agrees(rig.read(out[2]), select_rows(rows, {11, 44})));
}

TEST_P(RowOpConformance, AddNorm) {
  reserve(plain_capacity(300));
  int32_t variant = 0;
  for (const int32_t hidden : {3, 8, 37, 64, 576, 1001, 2880, 4096, 7168, 8200, 16383, 16384}) {
    for (const NormKind kind : {NormKind::kRootMeanSquare, NormKind::kLayer}) {
      for (const bool pending : {true, false}) {
        const bool biased = ++variant % 3 != 0;
        const int32_t rows = hidden == 576 ? 300 : 1 + variant % 7;
        // Small rows show whether epsilon is used, and an offset whether the mean is.
        const float size = variant % 5 == 0 ? 0x1p-9F : 4;
        SCOPED_TRACE(formatted("{} x {}, layer norm {}, pending {}, bias {}", rows, hidden,
                               kind == NormKind::kLayer, pending, biased));
        const Matrix addend = random_matrix(rows, hidden, 1, size);
        const auto add_norm = [&](Rig rig, const Matrix& residual, bool add) {
          const AddNorm op{.pending = add ? rig.input(addend) : Tensor{},
                           .residual = rig.input(residual),
                           .kind = kind,
                           .gain = rig.vector(random_matrix(1, hidden, 2, 0.5, 1)),
                           .bias = biased ? rig.vector(random_matrix(1, hidden, 3)) : nullptr,
                           .epsilon = 1e-5F,
                           .out = rig.output(rows, hidden)};
          rig.run(plain_batch(rows), op);
          return std::pair(rig.read(op.residual), rig.read(op.out));
        };
        const Matrix residual = random_matrix(rows, hidden, 4, size, size);
        const auto [stored, out] = add_norm(Rig(*backend_), residual, pending);
        EXPECT_TRUE(agrees(stored, add_norm(Rig(*reference_), residual, pending).first,
                           {.of_element = activation_roundoff()}));
        // The norm must be that of the residual as this backend stored it.
        EXPECT_TRUE(agrees(out, add_norm(Rig(*reference_), stored, false).second,
                           {.of_element = activation_roundoff(),
                            .of_row_peak = (16 + std::sqrt(hidden)) * roundoff(DType::kFloat32)}));
      }
    }
  }
}

TEST_P(RowOpConformance, AddNormNormalisesWhatIsPending) {
  reserve(plain_capacity(70));
  for (const int32_t hidden : {3, 37, 640, 1152, 2880, 5376, 8200, 16384}) {
    const int32_t rows = hidden == 640 ? 70 : 5;
    // Small rows show whether epsilon is used, and the offset that the mean is not.
    const float size = hidden % 3 == 0 ? 0x1p-9F : 300;
    const Matrix pending = random_matrix(rows, hidden, 1, size, size / 2);
    for (const bool float8 : {false, true}) {
      const auto add_norm = [&](Rig& rig, const Matrix& residual, bool add, bool narrow) {
        const AddNorm op{
            .pending = add ? rig.input(pending) : Tensor{},
            .residual = rig.input(residual),
            .gain = rig.vector(random_matrix(1, hidden, 2, 0.5, 1)),
            .epsilon = 1e-5F,
            .out = rig.output(rows, hidden, narrow ? DType::kFloat8 : rig.backend().activation_type()),
            .pending_gain = rig.vector(random_matrix(1, hidden, 3, 2, 1))};
        rig.run(plain_batch(rows), op);
        return op;
      };
      SCOPED_TRACE(formatted("{} x {}, FP8 {}", rows, hidden, float8));
      Rig rig(*backend_);
      Rig exact(*reference_);
      const Matrix residual = random_matrix(rows, hidden, 4);
      const AddNorm op = add_norm(rig, residual, true, float8);
      const Tolerance tolerance{.of_element = activation_roundoff(),
                                .of_row_peak = (16 + std::sqrt(hidden)) * roundoff(DType::kFloat32)};
      EXPECT_TRUE(
          agrees(rig, op.residual, exact.read(add_norm(exact, residual, true, false).residual), tolerance));
      EXPECT_TRUE(agrees(rig, op.out, exact.read(add_norm(exact, rig.read(op.residual), false, false).out),
                         tolerance));
    }
  }
}

TEST_P(RowOpConformance, GatherLogitRows) {
  reserve(plain_capacity(70, 2));
  for (const int32_t hidden : {8, 37, 576, 4096}) {
    for (const std::vector<int32_t>& rows : {std::vector{69}, std::vector{0, 1, 2, 30, 68, 69}}) {
      Rig rig(*backend_);
      const Matrix input = random_matrix(70, hidden, 1);
      Batch batch = plain_batch(70);
      for (const int32_t row : rows) batch.sampling.push_back({.token_row = row, .scored_token = 1});
      const GatherLogitRows op{rig.input(input), rig.output(static_cast<int32_t>(rows.size()), hidden)};
      rig.run(batch, op);
      EXPECT_TRUE(agrees(rig.read(op.out), select_rows(input, rows))) << "hidden " << hidden;
    }
  }
}

struct LinearCase {
  const char* name;
  WeightRecipe weight;
  bool bias = false;
  Activation activation = Activation::kNone;
  bool float_output = false;
};

class LinearConformance : public Conformance {
 protected:
  static constexpr int32_t kMostRows = 1030;

  // On both sides of the sizes at which kernels change their tiles.
  void check_every_size(const std::vector<LinearCase>& cases) {
    check(cases,
          {1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 13, 16, 17, 32, 33, 64, 65, 128, 129, 200, 256, 300, kMostRows});
  }

  void check(const std::vector<LinearCase>& cases, const std::vector<int32_t>& row_counts) {
    reserve(plain_capacity(kMostRows));
    for (const LinearCase& test : cases) check(test, row_counts);
  }

 private:
  // Errors in y, whose elements have a variance of one: a truncated FP32 addition for every few terms, and
  // seven deviations' worth of weights rounded to BF16. An activation's slope is at most 1.13, and a gated
  // product multiplies the errors of its two factors by as much as their sizes.
  Tolerance tolerance_for(const LinearCase& test, DType output) const {
    double error = (64 + test.weight.columns / 2.0) * roundoff(DType::kFloat32);
    if (test.weight.type != DType::kBFloat16) error += 3 * roundoff(DType::kBFloat16);
    // Where activations are BF16, a hardware tanh with 11 good bits is as good as any.
    if (test.activation != Activation::kNone) error = 1.13 * error + activation_roundoff() / 8;
    return {.absolute = test.weight.gated ? 6 * error : error, .of_element = roundoff(output)};
  }

  // A big weight's inputs repeat a few rows in a random order, so that the reference need compute only those
  // while every element is still checked.
  void check(const LinearCase& test, const std::vector<int32_t>& row_counts) {
    const int32_t columns = test.weight.columns;
    const RandomWeight weight(test.weight, 1, 3 / std::sqrt(static_cast<float>(columns)));
    const int64_t elements = int64_t{weight.host().rows()} * columns;
    const Matrix distinct =
        random_matrix(static_cast<int32_t>(std::clamp<int64_t>(8'000'000 / elements, 3, 200)), columns, 2);
    const Matrix bias = random_matrix(1, weight.host().rows(), 3);
    const DType output = test.float_output ? DType::kFloat32 : backend_->activation_type();
    const auto multiply = [&](Rig rig, const Weight* packed, const Matrix& input, DType type) {
      const Linear op{.input = rig.input(input),
                      .weight = packed,
                      .bias = test.bias ? rig.vector(bias) : nullptr,
                      .activation = test.activation,
                      .out = rig.output(input.rows, packed->outputs(), type)};
      rig.run(plain_batch(input.rows), op);
      return rig.read(op.out);
    };
    const Matrix expected =
        multiply(Rig(*reference_), reference_->pack(weight.host()).get(), distinct, DType::kFloat32);

    const std::unique_ptr<Weight> packed = backend_->pack(weight.host());
    EXPECT_GE(packed->bytes, 2 * static_cast<size_t>(elements)) << test.name;
    for (const int32_t rows : row_counts) {
      const int64_t most_products = backend_->is_gpu() ? 50'000'000'000 : 500'000'000;
      if (rows * elements > most_products || int64_t{rows} * expected.columns > 7'000'000) continue;
      SCOPED_TRACE(formatted("{}: {} rows, n {}, k {}", test.name, rows, packed->rows, columns));
      const std::vector<int32_t> order = random_indices(rows, distinct.rows, rows);
      EXPECT_TRUE(agrees(multiply(Rig(*backend_), packed.get(), select_rows(distinct, order), output),
                         select_rows(expected, order), tolerance_for(test, output)));
    }
  }
};
KATYDID_ON_BACKENDS(LinearConformance, every_multiplier());

TEST_P(LinearConformance, SmallAndOddShapes) {
  check_every_size({
      {"one element", {{1}, 1}},
      {"odd", {{77}, 45}, true},
      {"shallow", {{264}, 40}},
      {"odd and deep", {{35}, 1237}, true, Activation::kNone, true},
      {"square", {{576}, 576}},
      {"odd and gated", {{45, 45}, 51, true}, true, Activation::kSilu},
      {"gated", {{384, 384}, 576, true}, false, Activation::kSilu},
  });
}

TEST_P(LinearConformance, ModelShapes) {
  check_every_size({
      {"vocabulary", {{50257}, 192}, false, Activation::kNone, true},
      {"query, key and value", {{2048, 256, 256}, 4096}, true},
      {"down", {{576}, 14336}},
      {"gate and up", {{1440, 1440}, 2880, true}, true, Activation::kSilu},
  });
}

TEST_P(LinearConformance, Activations) {
  std::vector<LinearCase> cases;
  for (const auto& [name, activation] :
       {std::pair("none", Activation::kNone), std::pair("SiLU", Activation::kSilu),
        std::pair("tanh GELU", Activation::kGeluTanh), std::pair("erf GELU", Activation::kGeluErf),
        std::pair("ReLU", Activation::kRelu), std::pair("tanh", Activation::kTanh)}) {
    cases.push_back({name, {{200}, 128}, true, activation, false});
    cases.push_back({name, {{201}, 128}, false, activation, true});
    cases.push_back({name, {{136, 136}, 128, true}, true, activation, false});
    cases.push_back({name, {{137, 137}, 128, true}, false, activation, true});
  }
  check(cases, {1, 17, 300});
}

TEST_P(LinearConformance, ActivationsOfHugeInputsStayFinite) {
  reserve(plain_capacity(8));
  const float one = 1;
  const HostWeight identity{
      {{.data = &one, .type = DType::kFloat32, .rows = 1, .columns = 1, .row_stride = 1}}};
  const Matrix input{8, 1, {-0x1p50F, -30720, -200, -90, 90, 200, 30720, 0x1p50F}};
  const Matrix expected{8, 1, {0, 0, 0, 0, 90, 200, 30720, 0x1p50F}};
  const std::unique_ptr<Weight> packed = backend_->pack(identity);
  for (const Activation activation : {Activation::kSilu, Activation::kGeluTanh, Activation::kGeluErf}) {
    Rig rig(*backend_);
    const Linear op{rig.input(input), packed.get(), nullptr, activation, rig.output(8, 1)};
    rig.run(plain_batch(8), op);
    EXPECT_TRUE(
        agrees(rig.read(op.out), expected, {.absolute = 1e-20, .of_element = 4 * activation_roundoff()}))
        << "activation " << static_cast<int>(activation);
  }
}

TEST_P(LinearConformance, WaysOfStoringAWeight) {
  for (const DType type : {DType::kBFloat16, DType::kFloat16, DType::kFloat32}) {
    SCOPED_TRACE(name_of(type));
    std::vector<LinearCase> cases;
    for (const auto& [name, storage] :
         {std::pair("dense", Storage::kDense), std::pair("unaligned", Storage::kUnaligned),
          std::pair("slice", Storage::kSlice), std::pair("transposed", Storage::kTransposed),
          std::pair("transposed slice", Storage::kTransposedSlice), std::pair("dummy", Storage::kDummy),
          std::pair("dummy slice", Storage::kDummySlice)}) {
      cases.push_back({name, {{70, 9, 41}, 299, false, type, storage}, true});
      cases.push_back({name, {{72, 72}, 128, true, type, storage}, false, Activation::kSilu});
    }
    check(cases, {3, 70});
  }
}

TEST_P(LinearConformance, FloatWeightsKeepTheirRange) {
  reserve(plain_capacity(4));
  for (const float amplitude : {1e-9F, 1e9F}) {
    const RandomWeight weight({.part_rows = {48}, .columns = 64, .type = DType::kFloat32}, 1, amplitude);
    const auto multiply = [&](Rig rig) {
      const Linear op{.input = rig.input(random_matrix(4, 64, 2)),
                      .weight = rig.pack(weight),
                      .out = rig.output(4, 48, DType::kFloat32)};
      rig.run(plain_batch(4), op);
      return rig.read(op.out);
    };
    EXPECT_TRUE(agrees(multiply(Rig(*backend_)), multiply(Rig(*reference_)),
                       {.of_row_peak = 2 * roundoff(DType::kBFloat16)}))
        << amplitude;
  }
}

// Sample can report a broken row only if the NaN gets that far.
TEST_P(LinearConformance, NanStaysInItsRow) {
  reserve(plain_capacity(40));
  const RandomWeight weight({.part_rows = {24}, .columns = 40}, 1, 1);
  for (const Activation activation : {Activation::kNone, Activation::kSilu, Activation::kGeluTanh}) {
    for (const int32_t rows : {3, 40}) {
      Rig rig(*backend_);
      Matrix input = random_matrix(rows, 40, 2);
      input.values[40] = NAN;
      const Linear op{rig.input(input), rig.pack(weight), nullptr, activation, rig.output(rows, 24)};
      rig.run(plain_batch(rows), op);
      const Matrix out = rig.read(op.out);
      for (int32_t i = 0; i < rows * 24; ++i) {
        ASSERT_EQ(std::isnan(out.values[i]), i / 24 == 1) << "element " << i << " of " << rows << " x 24";
      }
    }
  }
}

}  // namespace
}  // namespace katydid::testing
