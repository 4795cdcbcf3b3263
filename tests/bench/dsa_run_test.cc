#include <algorithm>
#include <functional>
#include <numeric>

#include "bench/dsa/check.h"
#include "bench/dsa/run.h"
#include "bench/random_cache.h"
#include "tests/backends/backends.h"
#include "tests/support/errors.h"

namespace katydid::bench {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

constexpr DsaModel kSmall{"small", "DeepseekV32ForCausalLM", 4, 1024,
                          R"("hidden_size": 256, "q_lora_rank": 128, "index_n_heads": 32, "index_topk": 64)"};
constexpr DsaLayer kWide{&kSmall, false, false, 4};
constexpr DsaLayer kNarrow{&kSmall, true, true, 2};

// Runs the calls once, and gives the step's rows as its time.
double count_rows(const std::vector<Call>& calls, const Tensor& out) {
  for (const Call& call : calls) call();
  return out.rows;
}

using DsaRunTest = testing::BackendTest;
KATYDID_ON_EVERY_BACKEND(DsaRunTest);

TEST_P(DsaRunTest, TimesEveryTokenOnceAndFindsItRight) {
  const std::vector<DsaCase> cases = {{kWide, 3, 1},     {kNarrow, 2, 63},    {kWide, 1, 64},
                                      {kNarrow, 5, 300}, {kWide, 3, 100, 30}, {kNarrow, 1, 0, 130}};
  for (const bool whole_and_cold : {false, true}) {
    std::vector<double> times(cases.size());
    const DsaVerdict verdict =
        run_dsa_cases(GetParam().make(), count_rows, cases,
                      {.cold = whole_and_cold, .full_block = whole_and_cold, .step_tokens = 50},
                      [&](size_t index, double time) { times[index] += time; });
    EXPECT_THAT(times, ElementsAre(3, 2, 1, 5, 90, 130));
    EXPECT_EQ(verdict.checked, cases.size());
    EXPECT_THAT(verdict.faults, IsEmpty());
  }
}

TEST(DsaRun, NamesAWrongRowAndGoesOn) {
  const auto wrong_at_two = [](const std::vector<Call>& calls, const Tensor& out) {
    count_rows(calls, out);
    if (out.rows == 2) out.as<float>()[out.elements() - 1] += 1;
    return 1.0;
  };
  size_t reported = 0;
  const DsaVerdict verdict =
      run_dsa_cases(make_cpu_backend(), wrong_at_two, {{kWide, 1, 8}, {kWide, 2, 8}, {kNarrow, 4, 8}}, {},
                    [&](size_t /*index*/, double /*time*/) { ++reported; });
  EXPECT_EQ(reported, 3);
  EXPECT_THAT(verdict.faults, ElementsAre(HasSubstr("batch=2 step=8: the last projection is wrong")));
}

// A token at position 255, on the reference, which rounds to FP8 wherever a GPU does.
TokenTrace right_trace(const DsaLayer& layer) {
  OpTap tap(make_reference_backend(), true);
  const std::unique_ptr<LatentLayers> layers = load_layers(layer, 1, tap, 256);
  const LatentShape shape = *layers->facts().latent_shape;
  tap.reserve({1, 1, 1, 256, kPageSize, 1, {}, shape});
  std::vector<Buffer> states;
  for (const auto& pages : {random_latent_pages(shape, DType::kBFloat16), random_index_pages(shape, 4)}) {
    states.push_back(tap.allocate(pages.size()));
    tap.upload(states.back().get(), pages.data(), pages.size());
  }
  std::vector<float> input(256);
  std::vector<float> out(256);
  for (size_t index = 0; index < input.size(); ++index) input[index] = random_normal(1, index);
  const Buffer arena = tap.allocate(layers->arena_bytes(1));
  const Batch batch = shuffled_batch(1, 255, 1);
  tap.launch(batch, [&](const StepShape& /*shape*/) {
    layers->forward(0, {.arena = arena.get(),
                        .states = states,
                        .input = {input.data(), DType::kFloat32, 1, 256},
                        .out = {out.data(), DType::kFloat32, 1, 256}});
  });
  return trace_token(tap, batch, 0);
}

TEST(LayerChecker, NamesTheStageThatIsWrong) {
  const auto clear_end = [](std::vector<std::byte>& bytes, size_t count) {
    std::fill_n(bytes.rbegin(), count, std::byte{});
  };
  const std::vector<std::pair<const char*, std::function<void(TokenTrace&)>>> faults = {
      {"the first projection", [](TokenTrace& trace) { trace.projected[3] += 1; }},
      {"the cached latent", [&](TokenTrace& trace) { clear_end(trace.latents, 64); }},
      {"the cached index key", [&](TokenTrace& trace) { clear_end(trace.index_keys, 4); }},
      {"not a rising list", [](TokenTrace& trace) { trace.selected[1] = trace.selected[0]; }},
      {"not a rising list", [](TokenTrace& trace) { trace.selected[0] = -1; }},
      {"a dropped token",
       [](TokenTrace& trace) { std::iota(trace.selected.begin(), trace.selected.end(), 0); }},
      {"the attention",
       [](TokenTrace& trace) { std::ranges::for_each(trace.values, [](float& x) { x *= 1.1F; }); }},
      {"the last projection", [](TokenTrace& trace) { trace.out[0] = NAN; }}};
  for (const DsaLayer& layer : {kWide, kNarrow}) {
    const TokenTrace right = right_trace(layer);
    const LayerChecker checker(layer, {}, 256);
    EXPECT_NO_THROW(checker.check(right, true));
    for (const auto& fault : faults) {
      TokenTrace wrong = right;
      fault.second(wrong);
      EXPECT_FAILS_WITH(checker.check(wrong, true), fault.first);
    }
  }
}

}  // namespace
}  // namespace katydid::bench
