#include <gmock/gmock.h>

#include <set>

#include "base/json.h"
#include "bench/profile/report.h"
#include "bench/profile/steps.h"
#include "ops/batch_check.h"
#include "tests/support/errors.h"

namespace katydid::bench {
namespace {

using ::testing::ContainsRegex;
using ::testing::HasSubstr;

std::shared_ptr<const OpCall> call_of(const char* name, Work work = {}) {
  return std::make_shared<OpCall>(OpCall{name, "shape", work});
}

// As dependent launch leaves them: each starts while the one before it runs, but for the last.
CaseProfile overlapping_kernels() {
  const auto attention = call_of("Attention");
  const Work work{.bytes = 3e6, .operations = 6e9};
  const std::vector<Slice> step = {{call_of("Linear", work), "gemm", 100, 110},
                                   {attention, "rotate", 101, 112},
                                   {attention, "attend", 111, 130},
                                   {call_of("Linear", work), "gemm", 135, 150}};
  return {.name = "case", .batch = {.tokens = {0}}, .plain_microseconds = 40, .steps = {step, step}};
}

TEST(Profile, ChargesEachKernelFromTheEndBeforeItsOwn) {
  const std::string table = profile_table(overlapping_kernels());
  EXPECT_THAT(table, HasSubstr("0.040 ms a step, 25000 tokens/s; profiled 0.050 ms, of which no kernel ran "
                               "for 0.005 ms"));
  EXPECT_THAT(table,
              ContainsRegex("TFLOPS\nLinear shape +2 +15.0 +0.030 +60.0% +200.0 +400.000\n +gemm +2 "));
  EXPECT_THAT(table, ContainsRegex(
                         "Attention shape +1 +20.0 +0.020 +40.0%\n +attend +1 +18.0 .*\n +rotate +1 +2.0 "));
}

TEST(Profile, NoTwoSlicesOfATrackOverlap) {
  const Json trace = parse_json(trace_json({overlapping_kernels()}), "the trace");
  std::map<int32_t, double> ends;
  std::multiset<std::string> names;
  for (const Json& event : trace.at("traceEvents")) {
    if (event.at("ph") != "X") continue;
    double& end = ends[event.at("tid").get<int32_t>()];
    EXPECT_GE(event.at("ts").get<double>(), end);
    end = event.at("ts").get<double>() + event.at("dur").get<double>();
    names.insert(event.at("name").get<std::string>());
  }
  EXPECT_EQ(ends.size(), 4);
  EXPECT_EQ(ends.begin()->second, 100);
  EXPECT_EQ(names.count("Attention"), 2);
  EXPECT_EQ(names.count("gemm"), 4);
}

TEST(Profile, KernelsFindTheirOpsByNameOrElseByOrder) {
  const std::string gemm = "_ZN7katydid4cuda6hopper12_GLOBAL__N_14gemmILi8EEEvNS1_9ArgumentsE";
  const auto first = call_of("first");
  const auto second = call_of("second");
  const std::vector<Slice> launches = {{first, gemm}, {first, "aside"}, {second, gemm}};
  std::vector<Slice> kernels = {{{}, gemm, 5, 6}, {{}, gemm, 1, 2}, {{}, "aside", 7, 8}, {{}, "stray", 3, 4}};
  attribute_kernels(launches, kernels);
  const auto calls = [&] {
    std::string names;
    for (const Slice& kernel : kernels) names += (kernel.call ? kernel.call->name : "none") + " ";
    return names;
  };
  EXPECT_EQ(calls(), "first none second first ");
  EXPECT_EQ(kernels[0].kernel, "hopper::gemm<8>");

  kernels = {{{}, "c", 5, 6}, {{}, "a", 1, 2}, {{}, "b", 3, 4}};
  attribute_kernels(launches, kernels);
  EXPECT_EQ(calls(), "first first second ");
}

TEST(Profile, AttentionsWorkFollowsTheBatchAndTheWindow) {
  Attention op{.shape = {4, 2, 16, true}};
  const Batch batch{.sequences = {{100, 1}, {0, 3}}};
  EXPECT_EQ(describe(op).work_in(batch).bytes, 64 * (101 + 3));
  EXPECT_EQ(describe(op).work_in(batch).operations, 256 * (101 + 1 + 2 + 3));
  op.window = 2;
  EXPECT_EQ(describe(op).work_in(batch).bytes, 64 * (2 + 3));
  EXPECT_EQ(describe(op).work_in(batch).operations, 256 * (2 + 1 + 2 + 2));
}

TEST(Profile, SequencesGoToTheAttentionGroupsInTurn) {
  const MemoryPlan plan{.capacity = {.tokens = 64,
                                     .slots = 16,
                                     .logit_rows = 16,
                                     .context = 50,
                                     .page_size = 16,
                                     .vocabulary = 64,
                                     .attention_groups = 4},
                        .cache = {.pages = 9}};
  const Batch batch = make_batch({10, 32}, plan, 8);
  check_batch(batch, plan.capacity);
  EXPECT_THAT(batch.tokens, ::testing::Each(::testing::Lt(64 / 8)));
  const Batch attended = attended_part(batch, plan);
  EXPECT_EQ(attended.sequences.size(), 3);
  EXPECT_EQ(std::set(attended.pages.begin(), attended.pages.end()), (std::set{0, 1, 2, 3, 4, 5, 6, 7, 8}));
  EXPECT_FAILS_WITH(make_batch({13, 32}, plan), "--max-total-tokens is 144");
}

TEST(Profile, AStepFitsThePlanOrNamesTheFlagToRaise) {
  const MemoryPlan plan{
      .capacity =
          {.tokens = 64, .slots = 8, .logit_rows = 8, .context = 50, .page_size = 16, .vocabulary = 9},
      .cache = {.pages = 20}};
  const Batch batch = make_batch({3, 32, 50, 20}, plan);
  check_batch(batch, plan.capacity);
  EXPECT_EQ(batch.tokens.size(), 53);
  EXPECT_EQ(batch.sampling.size(), 6);
  EXPECT_EQ(std::set(batch.pages.begin(), batch.pages.end()).size(), 3 * 3 + 2 + 2 + 1);

  EXPECT_FAILS_WITH(make_batch({1, 1, 64, 32}, plan), "--chunked-prefill-size is 64");
  EXPECT_FAILS_WITH(make_batch({9, 1}, plan), "--max-running-requests is 8");
  EXPECT_FAILS_WITH(make_batch({1, INT32_MAX}, plan), "--context-length is 50");
  EXPECT_FAILS_WITH(make_batch({8, 32}, plan), "--max-total-tokens is 320");
}

}  // namespace
}  // namespace katydid::bench
