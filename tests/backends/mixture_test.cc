#include <algorithm>
#include <cmath>
#include <numeric>

#include "ops/host/routing.h"
#include "tests/backends/conformance.h"

namespace katydid::testing {
namespace {

// Steps of any size repeat this many tokens, so that the reference need compute only those.
constexpr int32_t kDistinctTokens = 61;

enum class Shared : uint8_t { kNone, kPlain, kGated };

enum class Logits : uint8_t {
  kRandom,   // on a coarse grid, so that many are tied
  kEqual,    // the first experts take every token
  kOneBusy,  // one expert takes every token, and half of the others none
};

struct MixtureCase {
  int32_t experts = 8;
  Routing routing = {.experts_per_token = 2, .normalize = true};
  int32_t hidden = 256;
  int32_t intermediate = 96;
  bool selection_bias = false;
  Shared shared = Shared::kNone;
  Logits logits = Logits::kRandom;
  Scaling scaling = Scaling::kBlock;
  Activation activation = Activation::kSilu;
  bool biases = false;
  bool float4 = false;  // in place of BF16 and FP8
};

struct Tokens {
  Matrix input;
  Matrix logits;
  Matrix shared_output;
  Matrix shared_gate;
};

Tokens random_tokens(const MixtureCase& test, uint64_t seed) {
  Tokens tokens{random_matrix(kDistinctTokens, test.hidden, seed),
                random_matrix(kDistinctTokens, test.experts, seed + 1, test.logits == Logits::kEqual ? 0 : 2),
                random_matrix(kDistinctTokens, test.hidden, seed + 2, 0.25),
                random_matrix(kDistinctTokens, 1, seed + 3, 2)};
  vary_magnitudes(tokens.input, 1);
  for (size_t index = 0; index < tokens.logits.values.size(); ++index) {
    float& logit = tokens.logits.values[index];
    logit = std::round(16 * logit) / 16;
    if (test.logits != Logits::kOneBusy) continue;
    const auto expert = static_cast<int32_t>(index % test.experts);
    if (expert % 2 == 0) logit -= 8;
    if (expert == test.experts - 1) logit = 2.5;
  }
  return tokens;
}

// One backend's side of a case.
class Layer {
 public:
  Layer(Backend& backend, const MixtureCase& test, DType type) : test_(test), rig_(backend) {
    // Scales stray little, so that no expert drowns the others.
    const auto pack = [&](std::vector<int32_t> part_rows, int32_t columns, uint64_t seed) {
      const bool gated = part_rows.size() == 2;
      return rig_.pack(RandomWeight({.part_rows = std::move(part_rows),
                                     .columns = columns,
                                     .gated = gated,
                                     .type = type,
                                     .scaling = test.scaling,
                                     .experts = test.experts,
                                     .scale_octaves = 1,
                                     .float4 = test.float4},
                                    seed, 3 / std::sqrt(static_cast<float>(columns))));
    };
    op_ = {.routing = test.routing,
           .gate_up = pack({test.intermediate, test.intermediate}, test.hidden, 1),
           .down = pack({test.hidden}, test.intermediate, 2),
           .activation = test.activation};
    if (test.biases) {
      // Large enough for some to be clamped.
      op_.gate_up_bias = rig_.vector(random_matrix(test.experts, 2 * test.intermediate, 4, 8));
      op_.down_bias = rig_.vector(random_matrix(test.experts, test.hidden, 5, 16));
    }
    if (test.selection_bias)
      op_.routing.selection_bias = rig_.vector(random_matrix(1, test.experts, 3, 0.25));
  }

  // With poisoned tensors and scratch.
  MixtureOfExperts op(Rig& rig, int32_t rows) const {
    MixtureOfExperts op = op_;
    op.input = rig.output(rows, test_.hidden);
    op.router_logits = rig.output(rows, test_.experts, DType::kFloat32);
    if (test_.shared != Shared::kNone) op.shared_output = rig.output(rows, test_.hidden);
    if (test_.shared == Shared::kGated) op.shared_gate = rig.output(rows, 1, DType::kFloat32);
    op.out = rig.output(rows, test_.hidden);
    op.scratch = rig.poisoned(rig.backend().scratch_bytes(op));
    return op;
  }

  static void fill(const Rig& rig, const MixtureOfExperts& op, const Tokens& tokens,
                   const std::vector<int32_t>& order) {
    rig.write(op.input, tokens.input, order);
    rig.write(op.router_logits, tokens.logits, order);
    if (op.shared_output.present()) rig.write(op.shared_output, tokens.shared_output, order);
    if (op.shared_gate.present()) rig.write(op.shared_gate, tokens.shared_gate, order);
    rig.write(op.out, {}, {});
  }

  Matrix run(const Tokens& tokens, const std::vector<int32_t>& order) const {
    Rig rig(rig_.backend());
    const MixtureOfExperts mixture = op(rig, static_cast<int32_t>(order.size()));
    fill(rig, mixture, tokens, order);
    rig.run(plain_batch(mixture.out.rows), mixture);
    return rig.read(mixture.out);
  }

 private:
  MixtureCase test_;
  Rig rig_;
  MixtureOfExperts op_;
};

std::vector<int32_t> in_order(int32_t count) {
  std::vector<int32_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

MixtureOfExperts first_rows(MixtureOfExperts op, int32_t rows) {
  for (Tensor* tensor : {&op.input, &op.router_logits, &op.shared_output, &op.shared_gate, &op.out}) {
    tensor->rows = rows;
  }
  return op;
}

constexpr Routing kGroupedSigmoid = {.experts_per_token = 8,
                                     .score = RouterScore::kSigmoid,
                                     .groups = 8,
                                     .kept_groups = 4,
                                     .normalize = true,
                                     .scale = 2.5};

class MixtureConformance : public Conformance {
 protected:
  void check(const MixtureCase& test, const std::vector<int32_t>& row_counts = {1, 2, 16, 17, 100}) {
    reserve(plain_capacity(std::max(kDistinctTokens, std::ranges::max(row_counts))));
    const Tokens tokens = random_tokens(test, 10);
    for (const DType type : {DType::kBFloat16, DType::kFloat8}) {
      if (test.float4 && type == DType::kFloat8) continue;
      const Matrix expected = Layer(*reference_, test, type).run(tokens, in_order(kDistinctTokens));
      const Layer layer(*backend_, test, type);
      for (const int32_t rows : row_counts) {
        const std::vector<int32_t> order = random_indices(rows, kDistinctTokens, rows);
        EXPECT_TRUE(agrees(layer.run(tokens, order), select_rows(expected, order), tolerance(type)))
            << formatted("{} tokens, {} of {} {} experts of {} x {}", rows, test.routing.experts_per_token,
                         test.experts, name_of(type), test.hidden, test.intermediate);
      }
    }
  }

  // A GPU rounds the activated values, each expert's output and the sum to BF16. In FP8 the reference rounds
  // the activated values too, but the slightest error can tip a large one to its neighbour.
  Tolerance tolerance(DType weights) const {
    if (!backend_->is_gpu()) {
      // The input's rounding counts in both the gate and the up, and that of the activated values once.
      const bool rounded = weights == DType::kBFloat16 && multiplies_in_bfloat16(*backend_);
      return {.of_row_peak =
                  256 * roundoff(DType::kFloat32) + (rounded ? 3 * roundoff(DType::kBFloat16) : 0)};
    }
    return {.of_row_peak =
                weights == DType::kFloat8 ? roundoff(DType::kFloat8) : 3 * roundoff(DType::kBFloat16)};
  }
};
KATYDID_ON_BACKENDS(MixtureConformance, every_multiplier());

TEST_P(MixtureConformance, Softmax) {
  check({}, {1, 2, 16, 17, 100, 1100});
  check({.experts = 60,
         .routing = {.experts_per_token = 4},
         .hidden = 192,
         .intermediate = 48,
         .shared = Shared::kGated});
  check({.experts = 128,
         .routing = {.experts_per_token = 8, .normalize = true},
         .hidden = 128,
         .intermediate = 32},
        {1, 2, 16, 17, 100, 1030});
  check({.experts = 1, .routing = {.experts_per_token = 1}}, {1, 40});
  check({.experts = 40,
         .routing = {.experts_per_token = kMaxExpertsPerToken},
         .hidden = 64,
         .intermediate = 32},
        {1, 40});
}

TEST_P(MixtureConformance, GroupedSoftmax) {
  check({.experts = 60,
         .routing = {.experts_per_token = 6, .groups = 6, .kept_groups = 2, .scale = 16},
         .hidden = 128,
         .intermediate = 32,
         .shared = Shared::kPlain});
}

TEST_P(MixtureConformance, Sigmoid) {
  check({.experts = 256,
         .routing = kGroupedSigmoid,
         .hidden = 128,
         .intermediate = 32,
         .selection_bias = true,
         .shared = Shared::kPlain},
        {1, 2, 16, 17, 100, 1030});
  check(
      {.experts = 384,
       .routing = {.experts_per_token = 8, .score = RouterScore::kSigmoid, .normalize = true, .scale = 2.8F},
       .hidden = 64,
       .intermediate = 32,
       .selection_bias = true});
  check({.experts = 24, .routing = kGroupedSigmoid, .hidden = 128, .intermediate = 32});
}

TEST_P(MixtureConformance, RaggedShapes) {
  check({.experts = 3, .hidden = 576, .intermediate = 576}, {1, 17, 150});
  check({.experts = 3, .hidden = 2880, .intermediate = 96, .shared = Shared::kGated}, {1, 17, 150});
  check({.experts = 3, .intermediate = 768, .scaling = Scaling::kRow}, {2, 70});
  check({.hidden = 141, .intermediate = 48, .scaling = Scaling::kTensor, .activation = Activation::kGeluTanh},
        {2, 70});
}

TEST_P(MixtureConformance, Biases) {
  check({.activation = Activation::kClampedSwish, .biases = true}, {1, 2, 16, 17, 100, 1100});
  check({.hidden = 141, .intermediate = 48, .shared = Shared::kGated, .biases = true}, {2, 70});
}

TEST_P(MixtureConformance, Float4) {
  MixtureCase test{.experts = 32,
                   .routing = {.experts_per_token = 4, .normalize = true},
                   .hidden = 320,
                   .activation = Activation::kClampedSwish,
                   .biases = true,
                   .float4 = true};
  check(test, {1, 2, 16, 17, 100, 1100});
  test.logits = Logits::kOneBusy;
  check(test, {1, 16, 600});
  test.logits = Logits::kRandom;
  test.experts = 5;
  for (const auto& [hidden, intermediate] : {std::pair(2880, 96), std::pair(96, 2880)}) {
    test.hidden = hidden;
    test.intermediate = intermediate;
    check(test, {1, 17, 150});
  }
  check({.shared = Shared::kPlain, .float4 = true});
}

TEST_P(MixtureConformance, LopsidedRouting) {
  check({.logits = Logits::kOneBusy}, {1, 16, 17, 600});
  check({.routing = {.experts_per_token = 1}, .logits = Logits::kOneBusy}, {16, 600});
  check({.logits = Logits::kEqual}, {1, 16, 100});
  check(
      {.experts = 64, .routing = kGroupedSigmoid, .hidden = 64, .intermediate = 32, .logits = Logits::kEqual},
      {1, 100});
}

TEST_P(MixtureConformance, ANanTokenHarmsNoOther) {
  reserve(plain_capacity(100));
  for (const MixtureCase& test :
       {MixtureCase{},
        MixtureCase{.experts = 32, .routing = kGroupedSigmoid, .hidden = 64, .selection_bias = true}}) {
    const Tokens tokens = random_tokens(test, 10);
    for (const DType type : {DType::kBFloat16, DType::kFloat8}) {
      const Matrix expected = Layer(*reference_, test, type).run(tokens, in_order(kDistinctTokens));
      const Layer layer(*backend_, test, type);
      for (const int32_t rows : {3, 100}) {
        SCOPED_TRACE(formatted("{} tokens, {} {} experts", rows, test.experts, name_of(type)));
        std::vector<int32_t> order = random_indices(rows, kDistinctTokens, rows);
        order[1] = -1;
        const Matrix out = layer.run(tokens, order);
        // Sample can report a broken row only if the NaN gets that far.
        EXPECT_TRUE(std::isnan(out.values[test.hidden]));
        std::vector<int32_t> others = in_order(rows);
        others.erase(others.begin() + 1);
        order.erase(order.begin() + 1);
        EXPECT_TRUE(agrees(select_rows(out, others), select_rows(expected, order), tolerance(type)));
      }
    }
  }
}

TEST_P(MixtureConformance, TwoLayersInRecordedAndOtherSteps) {
  constexpr int32_t kSlots = 40;
  const MixtureCase test{
      .experts = 16, .routing = {.experts_per_token = 4, .normalize = true}, .shared = Shared::kGated};
  for (const DType type : {DType::kBFloat16, DType::kFloat8}) {
    reserve(plain_capacity(kDistinctTokens, kSlots));
    const Layer reference(*reference_, test, type);
    const Layer layer(*backend_, test, type);
    Rig rig(*backend_);
    const MixtureOfExperts first = layer.op(rig, kDistinctTokens);
    MixtureOfExperts second = layer.op(rig, kDistinctTokens);
    second.input = first.out;
    second.scratch = first.scratch;
    const Forward forward = [&](const StepShape& shape) {
      backend_->run(first_rows(first, shape.token_rows));
      backend_->run(first_rows(second, shape.token_rows));
    };
    backend_->warm_up(forward);

    uint64_t seed = 0;
    for (const int32_t rows : {3, 1, 1, 33, kDistinctTokens, 13, 3, 17, kSlots}) {
      SCOPED_TRACE(formatted("{} tokens, {}", rows, name_of(type)));
      const std::vector<int32_t> order = in_order(rows);
      const Tokens first_tokens = random_tokens(test, seed += 10);
      Tokens second_tokens = random_tokens(test, seed += 10);
      Layer::fill(rig, second, second_tokens, order);
      Layer::fill(rig, first, first_tokens, order);
      rig.step(rows <= kSlots ? decode_batch(rows) : plain_batch(rows), forward);
      second_tokens.input = rig.read(first_rows(first, rows).out);
      ASSERT_TRUE(agrees(second_tokens.input, reference.run(first_tokens, order), tolerance(type)));
      ASSERT_TRUE(
          agrees(rig, first_rows(second, rows).out, reference.run(second_tokens, order), tolerance(type)));
    }
  }
}

TEST_P(MixtureConformance, ScratchNeverShrinksAsRowsGrow) {
  for (const DType type : {DType::kBFloat16, DType::kFloat8}) {
    const Layer layer(*backend_, {}, type);
    Rig rig(*backend_);
    const MixtureOfExperts op = layer.op(rig, 1);
    for (int32_t rows = 1; rows < 5000; ++rows) {
      ASSERT_LE(backend_->scratch_bytes(first_rows(op, rows)),
                backend_->scratch_bytes(first_rows(op, rows + 1)));
    }
  }
}

using CpuMixture = BackendTest;
KATYDID_ON_BACKENDS(CpuMixture, cpu_backends());

TEST_P(CpuMixture, ATokenHasTheSameBitsWhateverItsBatchAndThreads) {
  const MixtureCase test{
      .routing = {.experts_per_token = 3}, .hidden = 264, .intermediate = 48, .shared = Shared::kGated};
  const Tokens tokens = random_tokens(test, 10);
  for (const DType type : {DType::kBFloat16, DType::kFloat8}) {
    Matrix expected;
    for (const int32_t threads : {1, 5}) {
      const auto backend =
          make_cpu_backend({.threads = threads, .instructions = GetParam().cpu->instructions});
      backend->reserve(plain_capacity(1100));
      const Layer layer(*backend, test, type);
      if (threads == 1) expected = layer.run(tokens, in_order(kDistinctTokens));
      for (const int32_t rows : {1, 2, 9, 1100}) {
        const std::vector<int32_t> order = random_indices(rows, kDistinctTokens, rows);
        EXPECT_TRUE(agrees(layer.run(tokens, order), select_rows(expected, order)))
            << formatted("{} tokens, {} threads, {}", rows, threads, name_of(type));
      }
    }
  }
}

// The reference shares its routing with the CPU, so that is held to answers worked by hand.
void expect_route(const Routing& routing, std::vector<float> logits,
                  const std::vector<ExpertChoice>& expected) {
  std::vector<ExpertChoice> choices(routing.experts_per_token);
  route_token({.router_logits = {logits.data(), DType::kFloat32, 1, static_cast<int32_t>(logits.size())},
               .routing = routing},
              0, choices.data());
  for (size_t index = 0; index < choices.size(); ++index) {
    EXPECT_EQ(choices[index].expert, expected.at(index).expert) << "choice " << index;
    EXPECT_NEAR(choices[index].weight, expected.at(index).weight, 1e-6) << "choice " << index;
  }
}

TEST(RouteToken, Softmax) {
  std::vector<float> logits = {0.25F, 0.05F, 0.2F, 0.2F, 0.02F, 0.28F};
  for (float& logit : logits) logit = std::log(logit) + 3;
  expect_route({.experts_per_token = 3}, logits, {{5, 0.28F}, {0, 0.25F}, {2, 0.2F}});
  expect_route({.experts_per_token = 3, .groups = 3, .kept_groups = 2, .normalize = true, .scale = 5.8F},
               logits, {{5, 2.8F}, {0, 2.5F}, {1, 0.5F}});
}

TEST(RouteToken, SigmoidGroupsCountTheirBestTwoAndBiasOnlySelects) {
  std::vector<float> logits = {0.9F, 0.1F, 0.1F, 0.6F, 0.5F, 0.2F};
  for (float& logit : logits) logit = std::log(logit / (1 - logit));
  Routing routing{.experts_per_token = 2, .score = RouterScore::kSigmoid, .groups = 2, .kept_groups = 1};
  expect_route(routing, logits, {{3, 0.6F}, {4, 0.5F}});
  const std::vector<float> bias = {0, 0, 0, 0, 0, 0.7F};
  routing.selection_bias = bias.data();
  routing.normalize = true;
  expect_route(routing, logits, {{5, 0.25F}, {3, 0.75F}});
}

}  // namespace
}  // namespace katydid::testing
