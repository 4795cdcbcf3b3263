// AddLowRank, the op of LoRA adapters.

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "tests/backends/conformance.h"

namespace katydid::testing {
namespace {

constexpr int32_t kSlots = 4;

struct Layer {
  int32_t inputs = 0;
  std::vector<int32_t> parts;  // their widths
  int32_t max_rank = 16;
  Activation activation = Activation::kNone;
  bool gated = false;
  bool wide_sums = false;

  int32_t outputs() const { return std::reduce(parts.begin(), parts.end()); }

  // The first slot is full, the second has no last part, the third has odd ranks, and the fourth is empty.
  int32_t rank(int32_t slot, size_t part) const {
    const std::array ranks{max_rank, part + 1 < parts.size() ? divide_up(max_rank, 2) : 0,
                           std::max(max_rank - 3 - 5 * static_cast<int32_t>(part), 1), 0};
    return ranks.at(slot);
  }

  // With NaN wherever the op must not look.
  Matrix factors() const {
    const auto width = static_cast<int32_t>(parts.size()) * inputs + outputs();
    Matrix all = random_matrix(kSlots * max_rank, width, 7);
    // Powers of two, which keep the values exact in BF16.
    const auto evening = [](int32_t terms) {
      return std::exp2(-std::floor(std::log2(static_cast<float>(terms)) / 2));
    };
    for (int32_t row = 0; row < all.rows; ++row) {
      float* a = &all.values[int64_t{row} * width];
      float* b = a + parts.size() * inputs;
      for (size_t part = 0; part < parts.size(); ++part) {
        const float use = row % max_rank < rank(row / max_rank, part) ? 1 : NAN;
        const float of_a = use * evening(inputs);
        const float of_b = use * 4 * evening(max_rank);
        for (int32_t i = 0; i < inputs; ++i) *a++ *= of_a;
        for (int32_t i = 0; i < parts[part]; ++i) *b++ *= of_b;
      }
    }
    return all;
  }

  AddLowRank op(Rig& rig, const Matrix& factor_values, const Matrix& input, const Matrix& sums) const {
    std::array<int32_t, size_t{kSlots} * kMaxAdaptedParts> ranks{};
    void* stored_ranks = rig.poisoned(sizeof ranks);
    AddLowRank op{.input = rig.input(input),
                  .sums = rig.input(sums, wide_sums ? std::optional(DType::kFloat32) : std::nullopt),
                  .parts = static_cast<int32_t>(parts.size()),
                  .max_rank = max_rank,
                  .ranks = static_cast<const int32_t*>(stored_ranks),
                  .factors = rig.input(factor_values).data,
                  .activation = activation,
                  .gated = gated};
    std::partial_sum(parts.begin(), parts.end(), op.part_ends);
    for (int32_t slot = 0; slot < kSlots; ++slot) {
      for (int32_t part = 0; part < op.parts; ++part)
        ranks[slot * kMaxAdaptedParts + part] = rank(slot, part);
    }
    rig.backend().upload(stored_ranks, ranks.data(), sizeof ranks);
    op.out = gated ? rig.output(sums.rows, sums.columns / 2, op.sums.type) : op.sums;
    op.scratch = rig.poisoned(rig.backend().scratch_bytes(op) + 1);
    return op;
  }
};

// Sequences of the given lengths, which take no slot and each of the slots in turn.
Batch adapted_batch(const std::vector<int32_t>& lengths, int32_t first_slot = -1) {
  Batch batch;
  for (const int32_t length : lengths) {
    add_sequence(batch, 0, std::vector<int32_t>(length), {0, 1, 2, 3}, 16);
    batch.sequences.back().adapter =
        (first_slot + static_cast<int32_t>(batch.sequences.size())) % (kSlots + 1) - 1;
  }
  return batch;
}

class LowRank : public Conformance {
 protected:
  void SetUp() override {
    Conformance::SetUp();
    if (IsSkipped()) return;
    capacity_.adapter_slots = kSlots;
    reserve(capacity_);
  }

  static Matrix run_on(Backend& backend, const Layer& layer, const Matrix& factors, const Batch& batch,
                       const Matrix& input, const Matrix& sums, RowSet rows = RowSet::kTokens) {
    Rig rig(backend);
    AddLowRank op = layer.op(rig, factors, input, sums);
    op.row_set = rows;
    rig.run(batch, op);
    return rig.read(op.out);
  }

  // A GPU rounds A * input and the result, and a gate multiplies two such errors by as much as the row holds.
  Tolerance tolerance() const {
    return {.of_row_peak = backend_->is_gpu() ? 3 * activation_roundoff() : 1e-5};
  }

  void check(const Layer& layer, const Batch& batch) {
    const auto rows = static_cast<int32_t>(batch.tokens.size());
    const Matrix factors = layer.factors();
    const Matrix input = random_matrix(rows, layer.inputs, 1);
    const Matrix sums = random_matrix(rows, layer.outputs(), 2, 2);
    EXPECT_TRUE(agrees(run_on(*backend_, layer, factors, batch, input, sums),
                       run_on(*reference_, layer, factors, batch, input, sums), tolerance()))
        << formatted("{} rows of {} to {} at rank {}", rows, layer.inputs, layer.outputs(), layer.max_rank);
  }

  Capacity capacity_ = plain_capacity(128, 64);
};
KATYDID_ON_EVERY_BACKEND(LowRank);

TEST_P(LowRank, EveryShape) {
  const Layer layers[] = {
      {.inputs = 2048, .parts = {576, 96, 96}},
      {.inputs = 1096, .parts = {32}, .max_rank = 40},
      {.inputs = 4104, .parts = {288, 288}, .activation = Activation::kSilu, .gated = true},
      {.inputs = 64, .parts = {192}, .max_rank = 33, .activation = Activation::kClampedSwish, .gated = true},
      {.inputs = 17416, .parts = {64}, .max_rank = 2},
      {.inputs = 72, .parts = {32, 64, 32, 544}, .max_rank = 24, .activation = Activation::kGeluTanh},
      {.inputs = 64, .parts = {104, 104}, .max_rank = 20, .activation = Activation::kGeluErf, .gated = true},
      {.inputs = 1027, .parts = {5, 19, 6}, .max_rank = 17},
      {.inputs = 128, .parts = {32, 32}, .wide_sums = true},
      {.inputs = 16, .parts = {32, 32, 32, 32}, .max_rank = kMaxAdapterRank},
  };
  for (const Layer& layer : layers) check(layer, adapted_batch({2, 17, 1, 3, 1, 1, 1}, 0));
}

TEST_P(LowRank, EveryMixOfRows) {
  const Layer layer{.inputs = 64, .parts = {64, 64}, .activation = Activation::kSilu, .gated = true};
  for (const std::vector<int32_t>& lengths :
       {std::vector{1}, {16, 32, 33, 15}, std::vector(64, 1), {17, 17, 17, 17, 17}, {64, 64}}) {
    for (const int32_t first_slot : {-1, 0}) check(layer, adapted_batch(lengths, first_slot));
  }
}

TEST_P(LowRank, ARowsBitsDependOnNoOtherRow) {
  const Layer layer{.inputs = 2056, .parts = {64, 32}, .max_rank = 24};
  const Batch batch = adapted_batch({3, 20, 2, 1, 1, 1, 2});
  const Matrix factors = layer.factors();
  Matrix input = random_matrix(30, layer.inputs, 1);
  const Matrix sums = random_matrix(30, layer.outputs(), 2);
  input.values[size_t{4} * layer.inputs] = NAN;
  const Matrix together = run_on(*backend_, layer, factors, batch, input, sums);
  for (const auto& [row, slot] : {std::pair(0, -1), {3, 0}, {22, 0}, {24, 1}, {25, 2}, {29, 0}}) {
    const Matrix alone = run_on(*backend_, layer, factors, adapted_batch({1}, slot),
                                select_rows(input, {row}), select_rows(sums, {row}));
    EXPECT_TRUE(agrees(alone, select_rows(together, {row}))) << "row " << row;
  }
}

TEST_P(LowRank, LogitRowsAndAGroupsRowsHaveTheirSequencesSlots) {
  capacity_.attention_groups = 2;
  capacity_.attention_group = 1;
  reserve(capacity_);
  const Layer layer{.inputs = 64, .parts = {32, 32}};
  const Matrix factors = layer.factors();
  Batch batch = adapted_batch({3, 2, 2, 1});
  batch.sequences[1].group = batch.sequences[3].group = 1;
  batch.sampling = {{.token_row = 3, .scored_token = 0}, {.token_row = 4}, {.token_row = 7, .slot = 1}};
  Batch same = adapted_batch({2, 1}, 0);
  same.sequences[1].adapter = 2;
  const Matrix input = random_matrix(3, layer.inputs, 1);
  const Matrix sums = random_matrix(3, layer.outputs(), 2);
  const Matrix expected = run_on(*backend_, layer, factors, same, input, sums);
  for (const RowSet rows : {RowSet::kGroup, RowSet::kLogits})
    EXPECT_TRUE(agrees(run_on(*backend_, layer, factors, batch, input, sums, rows), expected));
}

TEST_P(LowRank, ARecordedStepTakesAnyMixOfSlots) {
  const Layer layer{.inputs = 128, .parts = {64, 64}, .activation = Activation::kSilu, .gated = true};
  const Matrix factors = layer.factors();
  const Matrix input = random_matrix(capacity_.tokens, layer.inputs, 1);
  const Matrix sums = random_matrix(capacity_.tokens, layer.outputs(), 2, 2);
  Rig rig(*backend_);
  const AddLowRank whole = layer.op(rig, factors, input, sums);
  const Forward forward = [&](const StepShape& shape) {
    AddLowRank op = whole;
    op.input.rows = op.sums.rows = op.out.rows = shape.token_rows;
    backend_->run(op);
  };
  backend_->warm_up(forward);
  for (const std::vector<int32_t>& lengths :
       {std::vector(13, 1), {1}, std::vector(61, 1), {5, 40, 1}, std::vector(11, 1)}) {
    const Batch batch = adapted_batch(lengths, static_cast<int32_t>(lengths.size() % kSlots));
    std::vector<int32_t> rows(batch.tokens.size());
    std::iota(rows.begin(), rows.end(), 0);
    rig.write(whole.sums, sums, rows);
    rig.step(batch, forward);
    const Matrix expected =
        run_on(*reference_, layer, factors, batch, select_rows(input, rows), select_rows(sums, rows));
    EXPECT_TRUE(agrees(rig, first_rows(whole.out, expected.rows), expected, tolerance()))
        << rows.size() << " rows";
  }
}

}  // namespace
}  // namespace katydid::testing
