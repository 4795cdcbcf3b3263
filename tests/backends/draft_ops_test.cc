// What speculation asks of a backend beside recurrent states: CopyRows, programs and tentative sampling.

#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "ops/batch_check.h"
#include "tests/backends/conformance.h"
#include "tests/support/errors.h"

namespace katydid::testing {
namespace {

using ::testing::ElementsAre;

using RowCopies = Conformance;
KATYDID_ON_BACKENDS(RowCopies, and_the_reference(every_backend()));

// A row of -1 gives zeros.
void copy_row(const Matrix& from, int64_t row, Matrix& to, int64_t place, int32_t first_column) {
  for (int32_t i = 0; i < from.columns; ++i)
    to.values[place * to.columns + first_column + i] = row < 0 ? 0 : from.values[row * from.columns + i];
}

TEST_P(RowCopies, EveryOrder) {
  constexpr int32_t kStored = 150;
  reserve(plain_capacity(130));
  for (const auto& [width, first_column, out_width] :
       {std::tuple(8, 0, 8), std::tuple(24, 8, 40), std::tuple(2880, 5760, 8640),
        std::tuple(5120, 0, 10240)}) {
    for (const int32_t tokens : {1, 7, width > 100 ? 33 : 130}) {
      for (const RowOrder order : {RowOrder::kSame, RowOrder::kGather, RowOrder::kScatter}) {
        Batch batch = plain_batch(tokens);
        batch.gathered_rows = random_indices(tokens, kStored, 1);
        batch.scattered_rows = shuffled_indices(kStored, 2);
        batch.scattered_rows.resize(tokens);
        for (int32_t row = 2; row < tokens; row += 4)
          batch.gathered_rows[row] = batch.scattered_rows[row - 1] = -1;
        const Matrix input = random_matrix(order == RowOrder::kGather ? kStored : tokens, width, 3);
        Matrix expected = random_matrix(order == RowOrder::kScatter ? kStored : tokens, out_width, 4);
        Rig rig(*backend_);
        const CopyRows op{rig.input(input), rig.input(expected), first_column, order};
        rig.run(batch, op);
        for (int32_t row = 0; row < tokens; ++row) {
          const int32_t place = order == RowOrder::kScatter ? batch.scattered_rows[row] : row;
          if (place >= 0)
            copy_row(input, order == RowOrder::kGather ? batch.gathered_rows[row] : row, expected, place,
                     first_column);
        }
        EXPECT_TRUE(agrees(rig, op.out, expected))
            << formatted("{} x {}, order {}", tokens, width, static_cast<int>(order));
      }
    }
  }
}

TEST_P(RowCopies, TheSameOrderTakesAnyNumberOfRows) {
  reserve(plain_capacity(9));
  for (const int32_t rows : {2, 30}) {
    Rig rig(*backend_);
    const Matrix input = random_matrix(rows, 16, 1);
    const CopyRows op{rig.input(input), rig.output(rows + 1, 16)};
    rig.run(plain_batch(9), op);
    EXPECT_TRUE(agrees(rig, first_rows(op.out, rows), input));
    EXPECT_TRUE(rig.poisoned_rows(op.out).back());
  }
}

// Program 0 stores its rows and program 1 fetches them. Padding rows are poisoned, and must be stored
// nowhere.
TEST_P(RowCopies, RecordedProgramsPassRowsBetweenSteps) {
  constexpr int32_t kRows = 40;
  Capacity capacity = plain_capacity(kRows, kRows);
  capacity.programs = 2;
  reserve(capacity);
  Rig rig(*backend_);
  Matrix stored = random_matrix(kRows, 64, 1);
  const Tensor store = rig.input(stored);
  const Tensor rows = rig.output(kRows, 64);
  const Forward forward = [&](const StepShape& shape) {
    const Tensor some = first_rows(rows, shape.token_rows);
    backend_->run(shape.program == 0 ? CopyRows{some, store, 0, RowOrder::kScatter}
                                     : CopyRows{store, some, 0, RowOrder::kGather});
  };
  backend_->warm_up(forward);
  EXPECT_TRUE(agrees(rig, store, stored)) << "after the warm-up";

  for (const int32_t count : {3, 1, 33, 13, 3, kRows}) {
    Batch batch = decode_batch(count);
    batch.scattered_rows = shuffled_indices(kRows, count);
    batch.scattered_rows.resize(count);
    const Matrix fresh = random_matrix(count, 64, count + 10);
    std::vector<int32_t> order(count);
    std::iota(order.begin(), order.end(), 0);
    rig.write(rows, fresh, order);
    rig.step(batch, forward);
    for (int32_t row = 0; row < count; ++row) copy_row(fresh, row, stored, batch.scattered_rows[row], 0);

    batch = decode_batch(count);
    batch.program = 1;
    batch.gathered_rows = random_indices(count, kRows, count);
    rig.step(batch, forward);
    ASSERT_TRUE(agrees(rig, store, stored)) << count << " rows";
    ASSERT_TRUE(agrees(rig, first_rows(rows, count), select_rows(stored, batch.gathered_rows)))
        << count << " rows";
  }
}

// Every row has the logits 8, 7, 6 and so on, so each count against a token shows in the choice.
class TentativeSampling : public Conformance {
 protected:
  static constexpr int32_t kVocabulary = 40;
  // One count moves a token below the next, and two below the one after.
  static constexpr SamplingRow kPenalised = {.frequency_penalty = 1.25F};

  void SetUp() override {
    Conformance::SetUp();
    if (IsSkipped()) return;
    Capacity capacity = plain_capacity(32, 4, kVocabulary);
    capacity.draft_tokens = kMaxDraftTokens;
    reserve(capacity);
  }

  // A row for each token of a sequence whose first token is no draft.
  static Batch verifying(const std::vector<int32_t>& tokens, SamplingRow row, Batch batch = {}) {
    row.token_row = static_cast<int32_t>(batch.tokens.size());
    add_sequence(batch, 0, tokens, {2 * row.slot, 2 * row.slot + 1}, 16);
    for (row.tentative = true; row.drafts < std::ssize(tokens); ++row.drafts, ++row.token_row, ++row.position)
      batch.sampling.push_back(row);
    return batch;
  }

  StepResult step(const Batch& batch, const std::vector<uint32_t>& masks = {},
                  int32_t columns = kVocabulary) {
    Matrix logits{static_cast<int32_t>(batch.sampling.size()), columns, {}};
    for (int32_t i = 0; i < logits.rows * columns; ++i)
      logits.values.push_back(static_cast<float>(8 - i % columns));
    Rig rig(*backend_);
    const Sample op{rig.input(logits, DType::kFloat32)};
    backend_->launch(batch, [&](const StepShape& /*shape*/) { backend_->run(op); });
    if (batch.masks > 0) backend_->supply_masks(masks);
    StepResult result = backend_->collect();
    rig.check_guards();
    return result;
  }

  std::vector<int32_t> chosen(Batch batch, std::vector<SamplerSetup> setups = {},
                              const std::vector<uint32_t>& masks = {}) {
    batch.sampler_setups = std::move(setups);
    std::vector<int32_t> tokens;
    for (const ScoredToken& each : step(batch, masks).chosen) tokens.push_back(each.token);
    return tokens;
  }
};
KATYDID_ON_BACKENDS(TentativeSampling, and_the_reference(every_backend()));

TEST_P(TentativeSampling, DraftsCountAsOutputForTheirOwnRowsAlone) {
  SamplingRow other = kPenalised;
  other.slot = 2;
  const Batch batch = verifying({0, 1, 0}, other, verifying({0, 0, 1, 0, 2}, kPenalised));
  const std::vector<SamplerSetup> setups = {{.slot = 0, .penalised = true},
                                            {.slot = 2, .penalised = true, .output_tokens = {0}}};
  EXPECT_THAT(chosen(batch, setups), ElementsAre(0, 1, 0, 2, 1, 1, 0, 2));
  EXPECT_THAT(chosen(batch), ElementsAre(0, 1, 0, 2, 1, 1, 0, 2));
}

TEST_P(TentativeSampling, ATokenIsPenalisedOnceHoweverOftenItIsSeen) {
  // 8 becomes 7.27 after one division, and 6.61 after two. Presence then takes 0.2, once.
  const SamplingRow row{.repetition_penalty = 1.1F, .presence_penalty = 0.2F};
  const Batch batch = verifying(std::vector<int32_t>(kMaxDraftTokens + 1, 0), row);
  for (const SamplerSetup& setup :
       {SamplerSetup{.penalised = true},
        SamplerSetup{.penalised = true, .prompt_tokens = {0}, .output_tokens = {0}}})
    EXPECT_THAT(chosen(batch, {setup}), ::testing::Each(0));
  EXPECT_THAT(chosen(verifying({5, 0}, {.repetition_penalty = 1.2F}), {{.penalised = true}}),
              ElementsAre(0, 1));
}

TEST_P(TentativeSampling, TheSlotKeepsItsLastTokenWhichADraftCanName) {
  const std::vector<SamplerSetup> setups = {
      {.slot = 1, .edits = {{.token = 0, .banned_before = 1}, {.token = 1, .banned_before = 1}}},
      {.penalised = true}};
  EXPECT_THAT(chosen(sampling_batch({{.slot = 1, .edit_count = 2}}), setups), ElementsAre(2));
  EXPECT_THAT(chosen(verifying({0, 0}, {.slot = 1, .edit_count = 2})), ElementsAre(2, 0));
  EXPECT_THAT(chosen(verifying({0, 0, 0, 1, last_token_of(1)}, kPenalised)), ElementsAre(0, 1, 1, 2, 1));
}

TEST_P(TentativeSampling, ASetupExtendsTheOutputAndKeepsTheRest) {
  SamplingRow row = kPenalised;
  row.edit_count = row.listed_count = 1;
  row.top_logprobs = 0;
  const Batch batch = verifying({0}, row);
  const auto extension = [](std::vector<int32_t> tokens) {
    return SamplerSetup{.penalised = true, .output_tokens = std::move(tokens), .extends = true};
  };
  const SamplerSetup setup{
      .edits = {{.token = 2, .bias = -9}}, .penalised = true, .output_tokens = {0}, .listed_tokens = {3}};
  EXPECT_THAT(chosen(batch, {setup}), ElementsAre(1));
  EXPECT_THAT(chosen(batch, {extension({1})}), ElementsAre(0));
  EXPECT_THAT(chosen(batch, {extension({0, 1, 0})}), ElementsAre(3));
  EXPECT_THAT(chosen(batch, {extension({})}), ElementsAre(3));
  EXPECT_THAT(step(batch).listed.at(0),
              ElementsAre(::testing::FloatNear(std::log(1 - std::exp(-1.0F)) - 3, 1e-5F)));
  EXPECT_THAT(chosen(batch, {setup}), ElementsAre(1));
}

TEST_P(TentativeSampling, EachRowOfASlotHasItsOwnMask) {
  Batch batch = verifying({0, 0, 0, 0}, {.slot = 3});
  for (const int32_t row : {0, 1, 3}) batch.sampling[row].mask = batch.masks++;
  EXPECT_THAT(chosen(batch, {}, {0b11000, 0, 0, 0b10, 0b100, 1}), ElementsAre(3, 33, 0, 2));
}

TEST_P(TentativeSampling, DrawsWhatPlainStepsDraw) {
  SamplingRow row{
      .seed = 5, .temperature = 3, .top_p = 0.95F, .repetition_penalty = 1.3F, .frequency_penalty = 0.5F};
  const SamplerSetup setup{.penalised = true, .prompt_tokens = {1, 4}, .output_tokens = {2}};
  std::vector<int32_t> tokens = {2};
  for (SamplingRow plain = row; plain.position <= kMaxDraftTokens; ++plain.position)
    tokens.push_back(chosen(sampling_batch({plain}), std::vector(plain.position == 0 ? 1 : 0, setup)).at(0));
  EXPECT_EQ(chosen(verifying({tokens.begin(), tokens.end() - 1}, row), {setup}),
            std::vector(tokens.begin() + 1, tokens.end()));
}

TEST_P(TentativeSampling, LogitsMayBeNarrowerThanTheVocabulary) {
  const Batch batch = sampling_batch({{.slot = 0, .top_logprobs = 5},
                                      {.slot = 1, .scored_token = 2, .top_logprobs = 0},
                                      {.seed = 1, .slot = 2, .temperature = 100}});
  const StepResult result = step(batch, {}, 3);
  const double total = std::log(1 + std::exp(-1.0) + std::exp(-2.0));
  EXPECT_EQ(result.chosen[0].token, 0);
  EXPECT_EQ(result.top[0].size(), 3);
  EXPECT_NEAR(result.chosen[0].logprob, -total, 1e-5);
  EXPECT_NEAR(result.chosen[1].logprob, -2 - total, 1e-5);
  EXPECT_THAT(result.chosen[2].token, ::testing::AnyOf(0, 1, 2));
}

TEST(BatchCheck, RefusesWhatBreaksTheContractsOfStatesWindowsAndDrafts) {
  Capacity capacity = plain_capacity(32, 4);
  capacity.delta_shape = {1, 1, 16, 16, 4};
  capacity.draft_tokens = 2;
  Batch valid;
  add_sequence(valid, 5, {1, 2, 3, 4}, {0}, 16);
  add_sequence(valid, 5, {1}, {1}, 16);
  valid.sequences[1].source_state = valid.sequences[1].target_state = 1;
  check_batch(valid, capacity);
  const auto expect_refusal = [&](const char* text, const std::function<void(Batch&)>& change) {
    Batch batch = valid;
    change(batch);
    EXPECT_FAILS_WITH(check_batch(batch, capacity), text);
  };
  expect_refusal("two sequences write", [](Batch& batch) { batch.sequences[1].target_state = 0; });
  expect_refusal("another reads", [](Batch& batch) { batch.sequences[1].source_state = 0; });
  expect_refusal("tentative_tokens", [](Batch& batch) { batch.sequences[0].tentative_tokens = 3; });
  expect_refusal("tentative_tokens", [](Batch& batch) { batch.sequences[1].tentative_tokens = 1; });
  expect_refusal("kept_tokens", [](Batch& batch) { batch.sequences[0].kept_tokens = 3; });
  expect_refusal("window_pages", [](Batch& batch) { batch.sequences[0].window_pages = 1; });
  expect_refusal("a page", [](Batch& batch) { batch.pages[0] = kFreedPage; });
  expect_refusal("program", [](Batch& batch) { batch.program = 1; });
  expect_refusal("rows to copy", [](Batch& batch) { batch.gathered_rows = {0}; });
  expect_refusal("drafts", [](Batch& batch) { batch.sampling = {{.drafts = 2, .tentative = true}}; });
  expect_refusal("draws", [](Batch& batch) { batch.sampling = {{}, {.token_row = 1, .tentative = true}}; });
}

}  // namespace
}  // namespace katydid::testing
