// What the CPU backend promises beyond conformance.

#include <gmock/gmock.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <csignal>
#include <cstdlib>
#include <functional>

#include "tests/backends/arrangement.h"
#include "tests/backends/conformance.h"
#include "tests/backends/small_model.h"
#include "tests/support/errors.h"

namespace katydid::testing {
namespace {

// The logits of every token of one long sequence.
Matrix logits_under(const Arrangement& arrangement, CpuOptions options, int32_t window, bool float8) {
  constexpr int32_t kLength = 300;
  options.threads = arrangement.threads;
  const std::unique_ptr<Backend> backend = make_cpu_backend(options);
  SmallModel model(*backend, arrangement.page_size, window, float8);
  const auto tables = SmallModel::shuffled_tables(arrangement.page_size, arrangement.threads);
  const std::vector<int32_t> text = random_indices(kLength, SmallModel::kVocabulary, 1);

  Matrix logits{kLength, SmallModel::kVocabulary, {}};
  std::vector<int32_t> past(SmallModel::kSlots);
  for (size_t step = 0; past[0] < kLength; ++step) {
    const int32_t chunk = std::min(arrangement.chunks[step % arrangement.chunks.size()], kLength - past[0]);
    Batch batch;
    for (const int32_t slot : shuffled_indices(arrangement.batch_mates + 1, step)) {
      std::vector<int32_t> tokens = random_indices(1 + slot % 3, SmallModel::kVocabulary, step + slot);
      if (slot == 0) {
        tokens.assign(text.begin() + past[0], text.begin() + past[0] + chunk);
        const auto first_row = static_cast<int32_t>(batch.tokens.size());
        for (int32_t i = 0; i < chunk; ++i)
          batch.sampling.push_back({.token_row = first_row + i, .scored_token = 0});
      }
      add_sequence(batch, past[slot], tokens, tables[slot], arrangement.page_size);
      past[slot] += static_cast<int32_t>(tokens.size());
    }
    Rig(*backend).step(batch, model.forward());
    const Matrix rows = model.logits(chunk);
    logits.values.insert(logits.values.end(), rows.values.begin(), rows.values.end());
  }
  return logits;
}

using CpuKernels = Conformance;
KATYDID_ON_BACKENDS(CpuKernels, cpu_backends());

TEST_P(CpuKernels, LogitsAreTheSameHoweverTheWorkIsArranged) {
  for (const auto& [window, float8] : {std::pair(0, false), std::pair(77, false), std::pair(150, true)}) {
    const Matrix whole = logits_under({.chunks = {300}}, *GetParam().cpu, window, float8);
    for (const Arrangement& arrangement : std::vector<Arrangement>{
             {.name = "token by token", .chunks = {1}},
             {.name = "uneven chunks on many threads", .threads = 7, .chunks = {2, 127, 1, 5, 13, 1, 31}},
             {.name = "one-token pages", .threads = 2, .page_size = 1, .chunks = {64, 1, 3}},
             {.name = "among others",
              .threads = 3,
              .page_size = 64,
              .chunks = {1, 50, 7},
              .batch_mates = 15}}) {
      EXPECT_TRUE(agrees(logits_under(arrangement, *GetParam().cpu, window, float8), whole))
          << arrangement.name << ", window " << window;
    }
  }
}

TEST_P(CpuKernels, InputsLargerThanTheScratchGoThroughInSlabs) {
  constexpr int32_t kRows = 150;
  constexpr int32_t kColumns = 65537;
  reserve(plain_capacity(kRows));
  Rig rig(*backend_);
  const Weight* weight = rig.pack(RandomWeight({{5}, kColumns}, 1, 1));
  const auto multiply = [&](const Matrix& input) {
    const Linear op{.input = rig.input(input), .weight = weight, .out = rig.output(input.rows, 5)};
    rig.run(plain_batch(input.rows), op);
    return rig.read(op.out);
  };
  const Matrix distinct = random_matrix(7, kColumns, 2);
  const std::vector<int32_t> order = random_indices(kRows, 7, 3);
  EXPECT_TRUE(agrees(multiply(select_rows(distinct, order)), select_rows(multiply(distinct), order)));
}

// A lone row has longer tasks, whose panels it reads several at a time.
TEST_P(CpuKernels, ALoneRowOfAWideWeightHasTheBitsThatItHasInABatch) {
  constexpr int32_t kColumns = 160;
  Matrix input = random_matrix(1, kColumns, 1);
  add_noise(input, 0.01F);
  const RandomWeight source({{2250, 2250}, kColumns, true}, 2, 0.1F);
  const HostWeight& wide = source.host();
  const HostWeight weights[] = {wide,
                                {.parts = wide.parts, .gated = true, .quantize = true},
                                {.parts = wide.parts, .round_to = {CodeType::kInt8, 32}},
                                {.parts = wide.parts, .gated = true, .round_to = {CodeType::kInt4, 64}}};
  for (const int32_t threads : {1, 3}) {
    const auto backend = make_cpu_backend({threads, GetParam().cpu->instructions});
    backend->reserve(plain_capacity(1));
    Rig rig(*backend);
    for (const HostWeight& host : weights) {
      const Weight* weight = rig.pack(host);
      const auto multiply = [&](int32_t rows) {
        const Linear op{rig.input_rows(input, std::vector<int32_t>(rows)), weight, nullptr, Activation::kSilu,
                        rig.output(rows, weight->outputs())};
        rig.run(plain_batch(1), op);
        return select_rows(rig.read(op.out), {rows - 1});
      };
      EXPECT_TRUE(agrees(multiply(1), multiply(19))) << &host - weights << " on " << threads;
    }
  }
}

TEST_P(CpuKernels, Float16WeightsStayExact) {
  std::vector<uint16_t> every_finite;
  Matrix expected{1, 0, {}};
  for (uint32_t bits = 0; bits <= 0xFFFF; ++bits) {
    if ((bits & 0x7C00) == 0x7C00) continue;
    every_finite.push_back(bits);
    expected.values.push_back(widen_float16(bits));
    ++expected.columns;
  }
  reserve(plain_capacity(1));
  Rig rig(*backend_);
  for (const DType type : {DType::kFloat16, DType::kFloat32}) {
    const void* data =
        type == DType::kFloat16 ? static_cast<void*>(every_finite.data()) : expected.values.data();
    const std::unique_ptr<Weight> weight = backend_->pack({{{data, type, expected.columns, 1, 1}}});
    const Linear op{
        .input = rig.input({1, 1, {1}}), .weight = weight.get(), .out = rig.output(1, expected.columns)};
    rig.run(plain_batch(1), op);
    EXPECT_TRUE(agrees(rig.read(op.out), expected)) << name_of(type);
  }
}

// With an identity for a weight, the outputs are the inputs as the kernels see them.
TEST_P(CpuKernels, InputsOfBFloat16WeightsKeepEveryBitOrAreRoundedToNearest) {
  constexpr int32_t kColumns = 1100;
  std::vector<uint16_t> identity(size_t{kColumns} * kColumns);
  for (int32_t i = 0; i < kColumns; ++i) identity[i * kColumns + i] = narrow_to_bfloat16(1);
  reserve(plain_capacity(1));
  Rig rig(*backend_);
  const Weight* weight =
      rig.pack(HostWeight{{{identity.data(), DType::kBFloat16, kColumns, kColumns, kColumns}}});
  for (const int32_t rows : {1, 16, 17, 70}) {
    Matrix values = random_matrix(rows, kColumns, rows);
    add_noise(values, 0.01F);
    vary_magnitudes(values, 20);
    const Linear op{.input = rig.input(values), .weight = weight, .out = rig.output(rows, kColumns)};
    rig.run(plain_batch(1), op);
    if (multiplies_in_bfloat16(*backend_)) {
      for (float& value : values.values) value = widen_bfloat16(narrow_to_bfloat16(value));
    }
    EXPECT_TRUE(agrees(rig.read(op.out), values)) << rows;
  }
}

TEST_P(CpuKernels, TheCacheKeepsElevenBitsAndSaturates) {
  const AttentionShape shape{1, 1, 8};
  Capacity capacity = plain_capacity(1);
  capacity.attention_shapes = {shape};
  reserve(capacity);
  Rig rig(*backend_);
  const std::vector<float> given = {1e9F, -1e9F, 65520, 65504, 1 + 0x1p-10F, 0x1p-24F, 0, -3};
  Matrix qkv{1, 24, std::vector<float>(8, 1)};
  for (int copy = 0; copy < 2; ++copy) qkv.values.insert(qkv.values.end(), given.begin(), given.end());
  const Attention op{.qkv = rig.input(qkv),
                     .shape = shape,
                     .scale = 1,
                     .cache = rig.poisoned(capacity.page_size * shape.cache_bytes_per_token()),
                     .out = rig.output(1, 8)};
  rig.run(plain_batch(1), op);
  EXPECT_TRUE(agrees(rig, op.out, {1, 8, {65504, -65504, 65504, 65504, 1 + 0x1p-10F, 0x1p-24F, 0, -3}}));
}

TEST_P(CpuKernels, AnFp8CacheDoesNotLoseANan) {
  const AttentionShape shape{1, 1, 16, true};
  Capacity capacity = plain_capacity(1);
  capacity.attention_shapes = {shape};
  reserve(capacity);
  Rig rig(*backend_);
  Matrix qkv{1, 48, std::vector<float>(48, 1)};
  qkv.values[32] = NAN;
  const Attention op{.qkv = rig.input(qkv),
                     .shape = shape,
                     .scale = 1,
                     .cache = rig.poisoned(capacity.page_size * shape.cache_bytes_per_token()),
                     .out = rig.output(1, 16)};
  rig.run(plain_batch(1), op);
  EXPECT_TRUE(std::isnan(rig.read(op.out).values[0]));
  EXPECT_EQ(rig.read(op.out).values[1], 1);
}

TEST_P(CpuKernels, Float8TablesEmbedAndANanWeightIsNotLost) {
  reserve(plain_capacity(40));
  Rig rig(*backend_);
  Rig exact(*reference_);
  const RandomWeight table({{40}, 141, false, DType::kFloat8, Storage::kDense, Scaling::kRow}, 1, 1);
  Batch batch = plain_batch(40);
  batch.tokens = shuffled_indices(40, 1);
  const auto embed = [&](Rig& on) {
    const Embed op{.table = on.pack(table), .out = on.output(40, 141)};
    on.run(batch, op);
    return on.read(op.out);
  };
  EXPECT_TRUE(agrees(embed(rig), embed(exact)));

  const uint8_t elements[] = {0xFF, narrow_to_float8(3)};
  const float scale = 2;
  const std::unique_ptr<Weight> weight = backend_->pack({{{.data = elements,
                                                           .type = DType::kFloat8,
                                                           .rows = 2,
                                                           .columns = 1,
                                                           .row_stride = 1,
                                                           .scales = {&scale, 2, 1, 1}}}});
  const Linear op{.input = rig.input({1, 1, {1}}), .weight = weight.get(), .out = rig.output(1, 2)};
  rig.run(batch, op);
  EXPECT_THAT(rig.read(op.out).values, ::testing::ElementsAre(::testing::IsNan(), 6));
}

TEST(CpuBackend, RefusesGroupsAndRoutingThatBreakTheirContracts) {
  const std::unique_ptr<Backend> backend = make_cpu_backend({.threads = 1});
  backend->reserve(plain_capacity(32));
  Rig rig(*backend);
  const Weight* down = rig.pack(RandomWeight({.part_rows = {8}, .columns = 8, .experts = 2}, 1, 1));
  const Linear linear{.input = rig.output(32, 8), .weight = down, .out = rig.output(32, 8)};
  for (const RowGroup& group : {RowGroup{2, 0, 1}, RowGroup{0, 3, 1}, RowGroup{0, 16, 17}}) {
    EXPECT_FAILS_WITH(rig.run(plain_batch(32), GroupedLinear{linear, {&group, 1, 32}}), "group.");
  }
  EXPECT_FAILS_WITH(rig.run(plain_batch(32), linear), "experts");
  const MixtureOfExperts op{.input = linear.input,
                            .router_logits = rig.output(32, 2),
                            .routing = {.experts_per_token = 2, .groups = 2},
                            .gate_up = rig.pack(RandomWeight(
                                {.part_rows = {8, 8}, .columns = 8, .gated = true, .experts = 2}, 1, 1)),
                            .down = down,
                            .out = linear.out};
  EXPECT_FAILS_WITH(rig.run(plain_batch(32), op), "experts_per_token");
}

TEST(CpuBackend, DescribesItselfAndRefusesBadOptions) {
  EXPECT_EQ(make_cpu_backend({.threads = 3, .instructions = InstructionSet::kPortable})->description(),
            "CPU (portable, 3 threads)");
  EXPECT_THAT(make_cpu_backend()->description(),
              ::testing::HasSubstr(std::string(name_of(default_instruction_set()))));
  EXPECT_FAILS_WITH(make_cpu_backend({.threads = -1}), "threads");
  EXPECT_FAILS_WITH(make_cpu_backend({.threads = 1'000'000}), "threads");
}

TEST(CpuBackend, TheEnvironmentCanNameTheInstructions) {
  // NOLINTBEGIN(concurrency-mt-unsafe): no other thread runs
  constexpr const char* kVariable = "KATYDID_CPU_INSTRUCTIONS";
  const char* given = std::getenv(kVariable);
  const std::string before = given != nullptr ? given : "";
  for (const InstructionSet instructions : compiled_instruction_sets()) {
    setenv(kVariable, std::string(keyword_of(instructions)).c_str(), 1);
    if (std::ranges::count(supported_instruction_sets(), instructions) > 0) {
      EXPECT_EQ(default_instruction_set(), instructions);
    } else {
      EXPECT_FAILS_WITH(make_cpu_backend(), kVariable);
    }
  }
  setenv(kVariable, "mmx", 1);
  EXPECT_FAILS_WITH(make_cpu_backend(), "portable");
  setenv(kVariable, "", 1);
  EXPECT_NE(default_instruction_set(), InstructionSet::kAvx512Bfloat16);
  setenv(kVariable, before.c_str(), 1);
  // NOLINTEND(concurrency-mt-unsafe)
}

#if defined(__x86_64__)
// Linux refuses AMX to a process with a signal stack too small for the tiles. A permission lasts until exec.
TEST(CpuBackend, DoesWithoutAmxWhereLinuxRefusesIt) {
  const auto run_with_small_signal_stack = [] {
    static char memory[6000];
    const stack_t stack{.ss_sp = memory, .ss_size = sizeof memory};
    sigaltstack(&stack, nullptr);
    const bool refused = syscall(SYS_arch_prctl, 0x1023, 18) != 0;
    const bool offered = std::ranges::count(supported_instruction_sets(), InstructionSet::kAmx) > 0;
    logits_under({.chunks = {300}}, {}, 0, false);
    std::_Exit(refused && offered ? 1 : 0);
  };
  ::testing::GTEST_FLAG(death_test_style) = "threadsafe";
  EXPECT_EXIT(run_with_small_signal_stack(), ::testing::ExitedWithCode(0), "");
}
#endif

TEST(CpuBackend, AnAllocationTakesMemoryOnlyWhenWritten) {
  constexpr size_t kBytes = size_t{256} << 20;
  const Buffer buffer = make_cpu_backend()->allocate(kBytes);
  const auto page_bytes = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  auto* start =
      static_cast<std::byte*>(buffer.get()) - reinterpret_cast<uintptr_t>(buffer.get()) % page_bytes;
  std::vector<unsigned char> resident(kBytes / page_bytes);
  ASSERT_EQ(mincore(start, kBytes, resident.data()), 0);
  EXPECT_LT(std::count(resident.begin(), resident.end(), 1), std::ssize(resident) / 16);
}

TEST(CpuBackend, RefusesABatchThatBreaksItsCapacityAndCarriesOn) {
  const std::unique_ptr<Backend> backend = make_cpu_backend({.threads = 1});
  backend->reserve(plain_capacity(32, 2, 10));
  const std::vector<std::pair<const char*, std::function<void(Batch&)>>> faults = {
      {"number of sequences", [](Batch& batch) { batch.sequences.resize(3); }},
      {"number of tokens", [](Batch& batch) { batch = plain_batch(33); }},
      {"sum of new_tokens", [](Batch& batch) { batch.tokens.push_back(0); }},
      {"new_tokens is 20", [](Batch& batch) { batch.sequences[0].past_tokens = 13; }},
      {"first_page", [](Batch& batch) { batch.pages.pop_back(); }},
      {"a page", [](Batch& batch) { batch.pages[1] = -1; }},
      {"a token is 10", [](Batch& batch) { batch.tokens[3] = 10; }},
      {"a token is -3", [](Batch& batch) { batch.tokens[3] = last_token_of(2); }},
      {"token_row", [](Batch& batch) { batch.sampling = {{.token_row = 20}}; }},
      {"slot", [](Batch& batch) { batch.sampling = {{.slot = 2}}; }},
      {"draws for a slot", [](Batch& batch) { batch.sampling = {{.token_row = 0}, {.token_row = 1}}; }},
      {"top_logprobs", [](Batch& batch) { batch.sampling = {{.top_logprobs = kMaxTopLogprobs + 1}}; }},
      {"setup's token", [](Batch& batch) { batch.sampler_setups = {{.edits = {{.token = 10}}}}; }},
  };
  const Forward nothing = [](const StepShape& /*shape*/) {};
  for (const auto& fault : faults) {
    Batch batch = plain_batch(20);
    fault.second(batch);
    EXPECT_FAILS_WITH(backend->launch(batch, nothing), fault.first);
  }
  EXPECT_TRUE(Rig(*backend).step(plain_batch(20), nothing).chosen.empty());

  Capacity capacity = plain_capacity(32);
  capacity.attention_shapes[0].head_size = 100;
  EXPECT_FAILS_WITH(backend->reserve(capacity), "head size");
  capacity.attention_shapes[0] = {1, 1, 24, true};
  EXPECT_FAILS_WITH(backend->reserve(capacity), "multiple of 16");
  capacity.page_size = 24;
  EXPECT_FAILS_WITH(backend->reserve(capacity), "power of two");
}

}  // namespace
}  // namespace katydid::testing
