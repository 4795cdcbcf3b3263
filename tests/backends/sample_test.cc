#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "tests/backends/conformance.h"

namespace katydid::testing {
namespace {

using ::testing::ElementsAre;

using Logits = std::vector<float>;

std::vector<int32_t> tokens_of(const std::vector<ScoredToken>& scored) {
  std::vector<int32_t> tokens;
  for (const ScoredToken& each : scored) tokens.push_back(each.token);
  return tokens;
}

using Masks = std::vector<uint32_t>;

StepResult sample(Backend& backend, const Matrix& logits, Batch batch, const Masks& masks = {}) {
  Rig rig(backend);
  const Sample op{rig.input(logits, DType::kFloat32)};
  batch.masks = static_cast<int32_t>(masks.size()) / mask_words(logits.columns);
  backend.launch(batch, [&](const StepShape& /*shape*/) { backend.run(op); });
  if (batch.masks > 0) backend.supply_masks(masks);
  StepResult result = backend.collect();
  rig.check_guards();
  return result;
}

// Holds the reference too, and the host code that it shares, to answers worked out by hand.
class SampleContract : public Conformance {
 protected:
  static constexpr int32_t kSlots = 256;

  void set_vocabulary(int32_t vocabulary) { reserve(plain_capacity(kSlots, kSlots, vocabulary)); }

  // Gives every row the same logits.
  StepResult step(const Logits& logits, const std::vector<SamplingRow>& rows,
                  const std::vector<SamplerSetup>& setups = {}, const Masks& masks = {}) {
    Batch batch = sampling_batch(rows);
    batch.sampler_setups = setups;
    const Matrix one{1, static_cast<int32_t>(logits.size()), logits};
    return sample(*backend_, select_rows(one, std::vector<int32_t>(rows.size())), batch, masks);
  }

  int32_t choose(const Logits& logits, const SamplingRow& row, const std::vector<SamplerSetup>& setups = {}) {
    return step(logits, {row}, setups).chosen.at(0).token;
  }

  // The token that a slot remembers, found by embedding it with a table whose rows hold their own ids.
  int32_t remembered(int32_t slot) {
    const Logits ids = {0, 1, 2, 3, 4, 5, 6};
    const std::unique_ptr<Weight> table = backend_->pack(
        {{{.data = ids.data(), .type = DType::kFloat32, .rows = 7, .columns = 1, .row_stride = 1}}});
    Rig rig(*backend_);
    Batch batch = plain_batch(1);
    batch.tokens = {last_token_of(slot)};
    const Embed op{.table = table.get(), .out = rig.output(1, 1)};
    rig.run(batch, op);
    return static_cast<int32_t>(rig.read(op.out).values[0]);
  }

  // Pearson's test of 4096 draws, over neighbouring seeds and positions, against unnormalised weights.
  void expect_distribution(const char* name, const Logits& logits, SamplingRow row,
                           const std::map<int32_t, double>& weights) {
    constexpr int32_t kPositions = 16;
    std::map<int32_t, int32_t> counts;
    for (row.position = 0; row.position < kPositions; ++row.position) {
      std::vector<SamplingRow> rows;
      for (row.slot = 0; row.slot < kSlots; ++row.slot) {
        row.seed = row.slot;
        rows.push_back(row);
      }
      for (const ScoredToken& chosen : step(logits, rows).chosen) ++counts[chosen.token];
    }
    for (const auto& [token, count] : counts) {
      EXPECT_TRUE(weights.contains(token)) << name << " drew token " << token << " " << count << " times";
    }
    double total = 0;
    for (const auto& [token, weight] : weights) total += weight;
    double statistic = 0;
    for (const auto& [token, weight] : weights) {
      const double expected = weight / total * kSlots * kPositions;
      statistic += std::pow(counts[token] - expected, 2) / expected;
    }
    // Chance exceeds this once in 10,000 tries at six degrees of freedom, the most that occur here.
    EXPECT_LT(statistic, 27.9) << name << ": " << ::testing::PrintToString(counts);
  }
};

KATYDID_ON_BACKENDS(SampleContract, and_the_reference(every_backend()));

Logits logarithms(Logits weights) {
  for (float& weight : weights) weight = std::log(weight);
  return weights;
}

TEST_P(SampleContract, GreedyTakesTheLowestOfTiedTokens) {
  set_vocabulary(7);
  EXPECT_EQ(choose({1, 5, 2, 5, 5, 0, -INFINITY}, {}), 1);
  EXPECT_EQ(choose({-9, -9, -9, -9, -9, -9, -8}, {}), 6);
  EXPECT_EQ(choose({-1, -0.0F, 0.0F, -1, -1, -1, -1}, {}), 1);
  set_vocabulary(70001);
  Logits logits(70001, -3);
  logits[69999] = logits[40000] = logits[33333] = 2;
  EXPECT_EQ(choose(logits, {}), 33333);
  EXPECT_THAT(tokens_of(step(logits, {{.top_logprobs = 6}}).top.at(0)),
              ElementsAre(33333, 40000, 69999, 0, 1, 2));
}

TEST_P(SampleContract, MasksLimitTheirOwnRowsAndNotTheLogprobs) {
  set_vocabulary(7);
  const StepResult result =
      step(logarithms({0.1, 0.4, 0.05, 0.1, 0.3, 0.03, 0.02}),
           {{.slot = 3, .top_logprobs = 1, .mask = 0},
            {.slot = 0},
            {.slot = 1, .temperature = 1, .top_k = 1, .top_p = 0.1, .min_p = 0.9, .mask = 1},
            {.slot = 2, .edit_count = 1, .mask = 2},
            {.slot = 4, .mask = 3}},
           {{.slot = 2, .edits = {{.token = 0, .bias = 100}}}}, {0b1100000, 0b1000100, 0b1010000, 0});
  ASSERT_THAT(tokens_of(result.chosen), ElementsAre(5, 1, 2, 4, -1));
  EXPECT_NEAR(result.chosen[0].logprob, std::log(0.03), 2e-5);
  EXPECT_THAT(tokens_of(result.top[0]), ElementsAre(1));
  EXPECT_EQ(remembered(3), 5);
}

TEST_P(SampleContract, RecordedStepsWaitForMasksBehindAnUnreadStep) {
  set_vocabulary(7);
  Rig rig(*backend_);
  const Matrix one{1, 7, {0, 6, 5, 4, 3, 2, 1}};
  // Each shape has logits of its own, as it may in a model's arena.
  const Tensor few = rig.input(select_rows(one, std::vector<int32_t>(kSlots)), DType::kFloat32);
  const Tensor many = rig.output(kSlots, 7, DType::kFloat32);
  const Forward forward = [&](const StepShape& shape) {
    backend_->run(Sample{first_rows(shape.logit_rows <= 4 ? few : many, shape.logit_rows)});
  };
  backend_->warm_up(forward);

  const Batch plain = sampling_batch({{.slot = 0}});
  Batch masked = sampling_batch({{.slot = 0}, {.slot = 1, .mask = 0}, {.slot = 2, .mask = 1}});
  masked.masks = 2;
  backend_->launch(plain, forward);
  backend_->launch(masked, forward);
  EXPECT_THAT(tokens_of(backend_->collect().chosen), ElementsAre(1));
  backend_->supply_masks(Masks{0b1001000, 0b0110001});
  backend_->launch(plain, forward);
  EXPECT_THAT(tokens_of(backend_->collect().chosen), ElementsAre(1, 3, 4));
  EXPECT_THAT(tokens_of(backend_->collect().chosen), ElementsAre(1));
}

TEST_P(SampleContract, LogprobsAreThoseOfTheLogitsAsGiven) {
  set_vocabulary(7);
  Logits logits = logarithms({0.1, 0.4, 0.05, 0.1, 0.3, 0.03, 0.02});
  for (float& logit : logits) logit += 100;
  const StepResult result = step(
      logits,
      {{.slot = 0, .temperature = 0.5, .top_k = 1, .presence_penalty = 2, .edit_count = 1, .top_logprobs = 4},
       {.slot = 1, .scored_token = 6, .top_logprobs = 0},
       {.slot = 2, .top_logprobs = 32},
       {.slot = 3}},
      {{.slot = 0, .edits = {{.token = 2, .bias = 50}}, .penalised = true, .output_tokens = {1, 2}}});
  ASSERT_THAT(tokens_of(result.chosen), ElementsAre(2, 6, 1, 1));
  EXPECT_NEAR(result.chosen[0].logprob, std::log(0.05), 2e-5);
  EXPECT_NEAR(result.chosen[1].logprob, std::log(0.02), 2e-5);
  ASSERT_EQ(result.top.size(), 4U);
  ASSERT_THAT(tokens_of(result.top[0]), ElementsAre(1, 4, 0, 3));
  EXPECT_NEAR(result.top[0][0].logprob, std::log(0.4), 2e-5);
  EXPECT_NEAR(result.top[0][3].logprob, std::log(0.1), 2e-5);
  EXPECT_TRUE(result.top[1].empty());
  EXPECT_THAT(tokens_of(result.top[2]), ElementsAre(1, 4, 0, 3, 2, 5, 6));
  EXPECT_TRUE(result.top[3].empty());
}

TEST_P(SampleContract, RepetitionPenaltyCoversPromptAndOutput) {
  set_vocabulary(7);
  const SamplerSetup setup{.penalised = true, .prompt_tokens = {0, 0}, .output_tokens = {1}};
  const SamplingRow row{.repetition_penalty = 2};
  EXPECT_EQ(choose({4, 4, 2.1, 0, 0, 0, 0}, row, {setup}), 2);
  EXPECT_EQ(choose({4, 3, 1.9, 0, 0, 0, 0}, row, {setup}), 0);
  EXPECT_EQ(choose({-1, -1, -1.9, -5, -5, -5, -5}, row, {setup}), 2);
  EXPECT_EQ(choose({-2, -1, -2.1, -5, -5, -5, -5}, row, {setup}), 1);
  // Dividing comes before subtracting: 8 / 2 - 1 = 3.
  EXPECT_EQ(choose({0, 8, 3.1, 0, 0, 0, 0}, {.repetition_penalty = 2, .presence_penalty = 1}, {setup}), 2);
}

TEST_P(SampleContract, FrequencyAndPresenceCountOutputAlone) {
  set_vocabulary(7);
  const SamplerSetup setup{.penalised = true, .prompt_tokens = {0, 1}, .output_tokens = {1, 1, 1}};
  const SamplingRow row{.frequency_penalty = 0.5, .presence_penalty = 1};
  EXPECT_EQ(choose({3, 5.4, 2.95, 0, 0, 0, 0}, row, {setup}), 0);
  EXPECT_EQ(choose({3, 5.6, 2.95, 0, 0, 0, 0}, row, {setup}), 1);
}

TEST_P(SampleContract, DrawnTokensAreCountedUntilTheSlotIsSetUpAgain) {
  set_vocabulary(7);
  const Logits logits = {0, 0, 0, 5, 3.5, 2.25, 0};
  const SamplingRow row{.slot = 9, .frequency_penalty = 1};
  const SamplerSetup setup{.slot = 9, .penalised = true};
  for (int round = 0; round < 2; ++round) {
    std::vector<int32_t> tokens = {choose(logits, row, {setup})};
    while (tokens.size() < 6) tokens.push_back(choose(logits, row));
    EXPECT_THAT(tokens, ElementsAre(3, 3, 4, 3, 4, 5));
  }
}

TEST_P(SampleContract, EditsBiasAndBan) {
  set_vocabulary(7);
  const Logits logits = {1, 9, 2, 0, 0, 0, 0};
  const SamplerSetup setup{.slot = 5, .edits = {{.token = 1, .banned_before = 10}, {.token = 6, .bias = 3}}};
  EXPECT_EQ(choose(logits, {.slot = 5, .position = 9, .edit_count = 2}, {setup}), 6);
  EXPECT_EQ(choose(logits, {.slot = 5, .position = 10, .edit_count = 2}), 1);
  // The slot's next request has no edits, and so no setup.
  EXPECT_EQ(choose(logits, {.slot = 5, .position = 0}), 1);
  // The bias comes after the penalty: 2 / 2 + 9 = 10.
  EXPECT_EQ(
      choose(logits, {.slot = 5, .repetition_penalty = 2, .edit_count = 1},
             {{.slot = 5, .edits = {{.token = 2, .bias = 9}}, .penalised = true, .prompt_tokens = {2}}}),
      2);
}

TEST_P(SampleContract, ScoringNeitherRemembersNorCounts) {
  set_vocabulary(7);
  const Logits logits = {0, 0, 0, 5, 4.5, 0, 0};
  EXPECT_EQ(choose(logits, {.slot = 2, .presence_penalty = 1}, {{.slot = 2, .penalised = true}}), 3);
  EXPECT_EQ(choose(logits, {.slot = 2, .scored_token = 4, .presence_penalty = 1, .top_logprobs = 0}), 4);
  EXPECT_EQ(remembered(2), 3);
  const StepResult result =
      step(logits, {{.slot = 2, .scored_token = 1, .top_logprobs = 1}, {.slot = 2, .presence_penalty = 1}});
  EXPECT_THAT(tokens_of(result.chosen), ElementsAre(1, 4));
  EXPECT_EQ(remembered(2), 4);
}

TEST_P(SampleContract, ABrokenRowFailsAlone) {
  for (const int32_t vocabulary : {7, 50257}) {
    for (const float temperature : {0.0F, 1.0F}) {
      set_vocabulary(vocabulary);
      Matrix logits = random_matrix(6, vocabulary, 1);
      for (int32_t row = 0; row < 6; ++row) logits.values[row * vocabulary + 4] = 100;
      std::vector<SamplingRow> rows;
      for (int32_t slot = 0; slot < 6; ++slot) {
        rows.push_back(
            {.slot = slot, .temperature = temperature, .top_p = 0.9, .top_logprobs = slot % 2 * 3});
      }
      sample(*backend_, logits, sampling_batch(rows));

      logits.values[vocabulary - 1] = NAN;
      logits.values[vocabulary] = -NAN;
      logits.values[3 * vocabulary + vocabulary / 2] = INFINITY;
      std::fill_n(logits.values.begin() + 4 * int64_t{vocabulary}, 2 * vocabulary, -INFINITY);
      logits.values[5 * vocabulary + 4] = 1;
      rows[5].edit_count = 1;
      Batch batch = sampling_batch(rows);
      batch.sampler_setups = {{.slot = 5, .edits = {{.token = 4, .banned_before = 1}}}};
      EXPECT_THAT(tokens_of(sample(*backend_, logits, batch).chosen), ElementsAre(-1, -1, 4, -1, -1, -1))
          << "vocabulary " << vocabulary << ", temperature " << temperature;
      if (vocabulary > 7) continue;
      for (int32_t slot = 0; slot < 6; ++slot) EXPECT_EQ(remembered(slot), slot == 2 ? 4 : 0) << slot;
    }
  }
}

TEST_P(SampleContract, ExtremeSettingsStillChooseTheBestToken) {
  set_vocabulary(7);
  const StepResult result = step({1, 2, 3, 3.5, -1e30, -INFINITY, 0},
                                 {{.slot = 0, .temperature = 1e-30},
                                  {.slot = 1, .temperature = 100, .top_k = 1},
                                  {.slot = 2, .temperature = 100, .top_p = 1e-30},
                                  {.slot = 3, .temperature = 100, .min_p = 1},
                                  {.slot = 4, .temperature = 1e-30, .top_k = 1000, .top_p = 0.5}});
  EXPECT_THAT(tokens_of(result.chosen), ElementsAre(3, 3, 3, 3, 3));
}

TEST_P(SampleContract, DrawsFollowTheProbabilities) {
  set_vocabulary(8);
  const Logits logits = logarithms({5, 30, 10, 0, 25, 10, 18, 2});
  expect_distribution("plain", logits, {.temperature = 1},
                      {{0, 5}, {1, 30}, {2, 10}, {4, 25}, {5, 10}, {6, 18}, {7, 2}});
  expect_distribution("cool", logits, {.temperature = 0.5},
                      {{0, 25}, {1, 900}, {2, 100}, {4, 625}, {5, 100}, {6, 324}, {7, 4}});
  expect_distribution("top-k", logits, {.temperature = 1, .top_k = 3}, {{1, 30}, {4, 25}, {6, 18}});
  expect_distribution("top-k at a tie", logits, {.temperature = 1, .top_k = 4},
                      {{1, 30}, {2, 10}, {4, 25}, {5, 10}, {6, 18}});
  expect_distribution("top-p", logits, {.temperature = 1, .top_p = 0.56}, {{1, 30}, {4, 25}, {6, 18}});
  expect_distribution("top-p at a tie", logits, {.temperature = 1, .top_p = 0.75},
                      {{1, 30}, {2, 10}, {4, 25}, {5, 10}, {6, 18}});
  expect_distribution("top-p after temperature", logits, {.temperature = 0.5, .top_p = 0.7},
                      {{1, 900}, {4, 625}});
  expect_distribution("top-p of what top-k kept", logits, {.temperature = 1, .top_k = 3, .top_p = 0.7},
                      {{1, 30}, {4, 25}});
  expect_distribution("min-p", logits, {.temperature = 1, .min_p = 0.5}, {{1, 30}, {4, 25}, {6, 18}});
  expect_distribution("min-p after temperature", logits, {.temperature = 0.5, .min_p = 0.5},
                      {{1, 900}, {4, 625}});
  expect_distribution("top-p before min-p", logits, {.temperature = 1, .top_p = 0.6, .min_p = 0.5},
                      {{1, 30}, {4, 25}, {6, 18}});
}

using SampleConformance = Conformance;
KATYDID_ON_EVERY_BACKEND(SampleConformance);

// Every combination of settings comes up, given enough rows.
SamplingRow random_row(uint64_t seed, int32_t vocabulary) {
  uint64_t counter = 0;
  const auto pick = [&]<typename Value>(std::initializer_list<Value> values) {
    return values.begin()[random_bits(seed, counter++) % values.size()];
  };
  return {.seed = seed,
          .scored_token = pick({-1, -1, -1, -1, -1, -1, -1, vocabulary - 1}),
          .temperature = pick({0.0F, 0.3F, 1.0F, 1.0F, 2.0F}),
          .top_k = pick({0, 0, 0, 2, 50, 3000, vocabulary}),
          .top_p = pick({1.0F, 1.0F, 0.1F, 0.6F, 0.95F}),
          .min_p = pick({0.0F, 0.0F, 0.0F, 0.2F}),
          .repetition_penalty = pick({1.0F, 1.0F, 1.5F}),
          .frequency_penalty = pick({0.0F, 0.0F, 0.75F}),
          .presence_penalty = pick({0.0F, 0.0F, -0.5F}),
          .edit_count = std::min(pick({0, 0, 3, kMaxLogitEdits}), vocabulary - 2),
          .top_logprobs = pick({-1, 0, 1, 5, kMaxTopLogprobs})};
}

SamplerSetup random_setup(const SamplingRow& row, int32_t vocabulary) {
  SamplerSetup setup{
      .slot = row.slot,
      .penalised = row.penalised(),
      .prompt_tokens = random_indices(std::min(vocabulary / 2, 3000), vocabulary, row.seed),
      .output_tokens = random_indices(std::min(vocabulary / 2, 500), vocabulary, row.seed + 1)};
  for (int32_t i = 0; i < row.edit_count; ++i) {
    setup.edits.push_back({i * (vocabulary / row.edit_count), 3 * random_signed(row.seed, i), i % 3 * 50});
  }
  return setup;
}

TEST_P(SampleConformance, RandomRows) {
  for (const auto& [vocabulary, count] : {std::pair(7, 100), std::pair(1000, 100), std::pair(4099, 33),
                                          std::pair(50257, 8), std::pair(151936, 4)}) {
    reserve(plain_capacity(count, count, vocabulary));
    const std::vector<int32_t> slots = shuffled_indices(count, 1);
    for (int32_t step = 0; step < 4; ++step) {
      // New requests take the slots every other step.
      std::vector<SamplingRow> rows;
      std::vector<SamplerSetup> setups;
      for (const int32_t slot : slots) {
        SamplingRow& row =
            rows.emplace_back(random_row(random_bits(vocabulary + step / 2, slot), vocabulary));
        row.slot = slot;
        row.position = 49 + step % 2;
        if (step % 2 == 0 && (row.penalised() || row.edit_count > 0))
          setups.push_back(random_setup(row, vocabulary));
      }
      // The last step masks most rows: with half of the tokens, or with fewer than some rows' top-k.
      Masks masks;
      for (int32_t i = 0, masked = 0; step == 3 && i < count; ++i) {
        if (i % 3 == 0 || rows[i].scored_token >= 0) continue;
        rows[i].mask = masked++;
        for (int32_t word = 0; word < mask_words(vocabulary); ++word) {
          masks.push_back(i % 3 == 1 || word == 0 ? static_cast<uint32_t>(random_bits(i, word)) : 0);
        }
      }
      Batch batch = sampling_batch(rows);
      batch.sampler_setups = setups;
      // Values exact in BF16 tie in their hundreds; the other requests see hardly any ties.
      Matrix logits = random_matrix(count, vocabulary, step / 2, 6);
      if (step >= 2) add_noise(logits, 0.5);

      const StepResult actual = sample(*backend_, logits, batch, masks);
      const StepResult expected = sample(*reference_, logits, batch, masks);
      ASSERT_EQ(actual.chosen.size(), rows.size());
      ASSERT_EQ(actual.top.size(), rows.size());
      for (int32_t i = 0; i < count; ++i) {
        const SamplingRow& row = rows[i];
        SCOPED_TRACE(
            formatted("vocabulary {}, step {}, row {}: temperature {}, top-k {}, top-p {}, min-p {}, "
                      "penalised {}, {} edits",
                      vocabulary, step, i, row.temperature, row.top_k, row.top_p, row.min_p, row.penalised(),
                      row.edit_count));
        ASSERT_EQ(actual.chosen[i].token, expected.chosen[i].token);
        ASSERT_EQ(tokens_of(actual.top[i]), tokens_of(expected.top[i]));
        if (row.top_logprobs < 0) continue;
        // Log-probabilities reach -32, and come of a few roundings and one long sum.
        constexpr double kError = 16 * 32 * roundoff(DType::kFloat32);
        ASSERT_NEAR(actual.chosen[i].logprob, expected.chosen[i].logprob, kError);
        for (size_t rank = 0; rank < actual.top[i].size(); ++rank) {
          ASSERT_NEAR(actual.top[i][rank].logprob, expected.top[i][rank].logprob, kError) << rank;
        }
      }
    }
  }
}

}  // namespace
}  // namespace katydid::testing
