// Token types, pooling, Deliver and listed tokens, against sums worked out here.

#include <algorithm>
#include <cmath>

#include "tests/backends/conformance.h"

namespace katydid::testing {
namespace {

using PoolingConformance = Conformance;
KATYDID_ON_EVERY_BACKEND(PoolingConformance);

constexpr int32_t kLengths[] = {1, 70, 2, 27};
constexpr int32_t kTokens = 100;

Batch whole_sequences() {
  Batch batch;
  for (const int32_t length : kLengths) {
    const auto slot = static_cast<int32_t>(batch.sequences.size());
    add_sequence(batch, 0, random_indices(length, 64, length), shuffled_indices(7, slot), 16);
    batch.sequences.back().second_text = length / 2 + slot % 2;
    batch.sampling.push_back(
        {.token_row = static_cast<int32_t>(batch.tokens.size()) - 1, .slot = slot, .position = length});
  }
  return batch;
}

TEST_P(PoolingConformance, EmbedAddsTheTokensType) {
  reserve(plain_capacity(kTokens, 4));
  const Batch batch = whole_sequences();
  const RandomWeight table({.part_rows = {64}, .columns = 72}, 1, 1);
  const RandomWeight types({.part_rows = {2}, .columns = 72}, 2, 1);
  Matrix expected{kTokens, 72, {}};
  auto token = batch.tokens.begin();
  for (const BatchSequence& sequence : batch.sequences) {
    for (int32_t position = 0; position < sequence.new_tokens; ++position, ++token) {
      for (int32_t column = 0; column < expected.columns; ++column) {
        expected.values.push_back(
            table.host().parts[0].element(*token, column) +
            types.host().parts[0].element(position >= sequence.second_text ? 1 : 0, column));
      }
    }
  }
  for (Backend* backend : {backend_.get(), reference_.get()}) {
    Rig rig(*backend);
    const Embed op{.table = rig.pack(table), .out = rig.output(kTokens, 72), .type_table = rig.pack(types)};
    rig.run(batch, op);
    EXPECT_TRUE(agrees(rig.read(op.out), expected, {.of_element = activation_roundoff()}));
  }
}

Matrix pooled(const Matrix& input, Pooling pooling) {
  Matrix out{std::ssize(kLengths), input.columns, {}};
  int32_t start = 0;
  for (const int32_t length : kLengths) {
    const int32_t first = pooling == Pooling::kLast ? start + length - 1 : start;
    const int32_t count = pooling == Pooling::kMean ? length : 1;
    for (int32_t column = 0; column < input.columns; ++column) {
      double sum = 0;
      for (int32_t row = first; row < first + count; ++row) sum += input.values[row * input.columns + column];
      out.values.push_back(static_cast<float>(sum / count));
    }
    start += length;
  }
  return out;
}

TEST_P(PoolingConformance, GatherPoolsEachSequence) {
  reserve(plain_capacity(kTokens, 4));
  for (const int32_t hidden : {8, 37, 384, 1100}) {
    for (const Pooling pooling : {Pooling::kLast, Pooling::kFirst, Pooling::kMean}) {
      Rig rig(*backend_);
      const Matrix input = random_matrix(kTokens, hidden, hidden);
      const GatherLogitRows op{rig.input(input), rig.output(4, hidden), pooling};
      rig.run(whole_sequences(), op);
      const Tolerance rounding{.absolute = 16 * roundoff(DType::kFloat32),
                               .of_element = activation_roundoff()};
      EXPECT_TRUE(agrees(rig.read(op.out), pooled(input, pooling),
                         pooling == Pooling::kMean ? rounding : Tolerance{}))
          << hidden;
    }
  }
}

TEST_P(PoolingConformance, DeliverKeepsTwoStepsApart) {
  Capacity capacity = plain_capacity(kTokens, 4);
  capacity.delivered_size = 37;
  reserve(capacity);
  Rig rig(*backend_);
  const Batch batch = whole_sequences();
  const std::vector<Matrix> given = {random_matrix(4, 37, 1), random_matrix(4, 37, 2)};
  for (const Tensor& rows : {rig.input(given[0]), rig.input(given[1], DType::kFloat32)}) {
    backend_->launch(batch, [&](const StepShape& /*shape*/) { backend_->run(Deliver{rows}); });
  }
  for (const Matrix& matrix : given) {
    std::vector<float> values;
    for (const std::vector<float>& row : backend_->collect().delivered)
      values.insert(values.end(), row.begin(), row.end());
    EXPECT_EQ(values, matrix.values);
  }
}

TEST_P(PoolingConformance, SampleScoresListedTokensBeforeAnyChange) {
  constexpr int32_t kVocabulary = 3001;
  reserve(plain_capacity(8, 4, kVocabulary));
  const std::vector<std::vector<int32_t>> lists = {
      {5, 3000, 5, 0}, {}, random_indices(kMaxListedTokens, kVocabulary, 1)};
  Batch batch =
      sampling_batch({{.slot = 2, .edit_count = 1, .top_logprobs = 0, .listed_count = 4},
                      {.slot = 0},
                      {.slot = 3, .scored_token = 7, .top_logprobs = 2, .listed_count = kMaxListedTokens}});
  batch.sampler_setups = {{.slot = 2, .edits = {{5, 100}}, .listed_tokens = lists[0]},
                          {.slot = 3, .listed_tokens = lists[2]}};
  const Matrix logits = random_matrix(3, kVocabulary, 1, 8);
  Rig rig(*backend_);
  const StepResult result = rig.run(batch, Sample{rig.input(logits, DType::kFloat32)});
  for (size_t row = 0; row < lists.size(); ++row) {
    const float* given = &logits.values[row * kVocabulary];
    double total = 0;
    for (int32_t token = 0; token < kVocabulary; ++token) total += std::exp(double{given[token]});
    ASSERT_EQ(result.listed.at(row).size(), lists[row].size());
    for (size_t index = 0; index < lists[row].size(); ++index) {
      EXPECT_NEAR(result.listed[row][index], given[lists[row][index]] - std::log(total), 2e-5);
    }
  }
}

}  // namespace
}  // namespace katydid::testing
