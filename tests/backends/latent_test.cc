#include <algorithm>
#include <numeric>
#include <set>

#include "tests/backends/conformance.h"
#include "tests/backends/latent_judge.h"

namespace katydid::testing {
namespace {

constexpr int32_t kRealTopK = 2048;

LatentCase deepseek(int32_t heads, int32_t top_k, bool float8_cache = false) {
  return {.shape = {heads, 512, 64, float8_cache, top_k, top_k > 0 ? 64 : 0, top_k > 0 ? 128 : 0}};
}

LatentCase glm(int32_t heads, int32_t top_k, bool float8_cache = false) {
  LatentCase test = deepseek(heads, top_k, float8_cache);
  test.shape.index_heads /= 2;
  test.key_size = 192;
  test.value_size = 256;
  test.index_pairs = RotaryPairs::kNeighbours;
  return test;
}

LatentCase small(int32_t top_k) {
  return {.shape = {3, 48, 16, false, top_k, 5, 32},
          .key_size = 32,
          .value_size = 48,
          .query_rank = 40,
          .hidden = 72,
          .page_size = 16};
}

LatentCase with_given_selection(LatentCase test) {
  test.given_selection = true;
  return test;
}

// Each context counts the new token.
LatentStep decodes(const std::vector<int32_t>& contexts) {
  LatentStep step;
  for (const int32_t context : contexts) step.push_back({context - 1, 1});
  return step;
}

LatentStep random_decodes(int32_t sequences, int32_t longest, uint64_t seed) {
  LatentStep step;
  for (const int32_t past_tokens : random_indices(sequences, longest, seed)) step.push_back({past_tokens, 1});
  return step;
}

// Decodes, drafts and prefill chunks on both sides of `edge`, and across it.
LatentStep mixed_around(int32_t edge) {
  return {{edge + 70, 1}, {0, 19},       {edge - 2, 5}, {0, 1},
          {edge - 9, 21}, {2 * edge, 2}, {5, 8},        {edge - 1, 1}};
}

std::string describe(const LatentCase& test) {
  const LatentShape& shape = test.shape;
  const auto type = [](bool float8) { return float8 ? "FP8" : "16-bit"; };
  const auto pairing = [](RotaryPairs pairs) {
    return pairs == RotaryPairs::kHalves ? "halves" : "neighbours";
  };
  return formatted(
      "{} heads of {}/{}, rank {}, rotary {} in {}, query rank {}, page {}; {} weights, {} cache, {} output; "
      "top-k {}, {}",
      shape.heads, test.key_size, test.value_size, shape.rank, shape.rotary_size, pairing(test.pairs),
      test.query_rank, test.page_size, type(test.float8_weights), type(shape.float8_cache),
      type(test.float8_output), shape.top_k,
      test.has_indexer() ? formatted("{} index heads of {} in {}, IndexKeys {}", shape.index_heads,
                                     shape.index_size, pairing(test.index_pairs), static_cast<int>(test.keys))
                         : "no indexer");
}

std::string describe(const LatentStep& step) {
  std::string text = formatted("{} sequences, past+new tokens", step.size());
  for (const Lengths& lengths : step) {
    if (text.size() < 140) text += formatted(" {}+{}", lengths.past_tokens, lengths.new_tokens);
  }
  return text;
}

// A layer with memory for steps of up to some size, at addresses that a backend may record.
class Stage {
 public:
  Stage(Backend& backend, const LatentCase& test, const LatentAttention& layer, int32_t rows, int32_t pages)
      : rig_(backend), op_(layer) {
    const size_t places = size_t{1} * pages * test.page_size;
    op_.projected = rig_.output(rows, random_projected(test, 0, 0).columns);
    op_.cache = rig_.poisoned(cache_bytes_ = places * test.shape.cache_bytes_per_token());
    if (test.has_indexer()) {
      op_.indexer.input = rig_.output(rows, test.hidden);
      op_.indexer.cache = rig_.poisoned(index_bytes_ = places * test.shape.index_bytes_per_token());
    }
    if (test.shape.top_k > 0)
      op_.selection = rig_.output(rows, test.shape.top_k, DType::kFloat32).as<int32_t>();
    for (int32_t count = test.followed ? 2 : 1; count > 0; --count) {
      outputs_.push_back(rig_.output(rows, test.shape.heads * test.value_size,
                                     test.float8_output ? DType::kFloat8 : op_.projected.type));
    }
    for (size_t index = 0; index < outputs_.size(); ++index) {
      scratch_bytes_ = std::max(scratch_bytes_, backend.scratch_bytes(layer_at(index, rows)));
    }
    op_.scratch = rig_.poisoned(scratch_bytes_);
  }

  // Returns whether the caches were left alone.
  bool warm_up() {
    rig_.backend().warm_up([&](const StepShape& shape) {
      recorded_rows_.insert(shape.token_rows);
      issue(shape.token_rows);
    });
    return rig_.still_poisoned(op_.cache, cache_bytes_) &&
           (index_bytes_ == 0 || rig_.still_poisoned(op_.indexer.cache, index_bytes_));
  }

  LatentOutcome run(const LatentScene& scene) {
    std::vector<int32_t> order(scene.tokens.size());
    std::iota(order.begin(), order.end(), 0);
    rig_.write(op_.projected, scene.projected, order);
    if (op_.indexer.present()) rig_.write(op_.indexer.input, scene.index_input, order);
    poison(op_.scratch, scratch_bytes_);
    poison(op_.selection, sizeof(int32_t) * op_.projected.rows * op_.shape.top_k);
    for (const Tensor& out : outputs_) poison(out.data, out.bytes());
    LatentOutcome outcome{.state = scene.state};
    for_each_part(outcome.state, [&](void* device, void* host, size_t bytes) {
      rig_.backend().upload(device, host, bytes);
    });

    int32_t rows = 0;
    rig_.step(scene.batch, [&](const StepShape& shape) { issue(rows = shape.token_rows); });
    // Where an FP8 output's scales lie depends on the padding.
    if (rows == 0) rows = *recorded_rows_.lower_bound(scene.projected.rows);

    for_each_part(outcome.state, [&](void* device, void* host, size_t bytes) {
      rig_.backend().download(host, device, bytes);
    });
    for (const Tensor& out : outputs_) {
      outcome.outputs.push_back({rig_.read(first_rows(out, rows)), rig_.read_scales(first_rows(out, rows))});
      Matrix& values = outcome.outputs.back().values;
      values.rows = scene.projected.rows;
      values.values.resize(size_t{1} * values.rows * values.columns);
    }
    return outcome;
  }

 private:
  LatentAttention layer_at(size_t index, int32_t rows) const {
    LatentAttention op = op_;
    op.projected.rows = rows;
    op.indexer.input.rows = rows;
    op.out = first_rows(outputs_[index], rows);
    if (index > 0) op.indexer = {};
    return op;
  }

  void issue(int32_t rows) const {
    for (size_t index = 0; index < outputs_.size(); ++index) rig_.backend().run(layer_at(index, rows));
  }

  void poison(void* data, size_t bytes) const {
    if (bytes > 0) rig_.backend().upload(data, std::vector<uint8_t>(bytes, 0xFF).data(), bytes);
  }

  template <typename Copy>
  void for_each_part(LatentState& state, const Copy& copy) const {
    copy(op_.cache, state.cache.data(), cache_bytes_);
    if (op_.indexer.present()) copy(op_.indexer.cache, state.index_cache.data(), index_bytes_);
    if (op_.selection != nullptr)
      copy(op_.selection, state.selection.data(), state.selection.size() * sizeof(int32_t));
  }

  Rig rig_;
  LatentAttention op_;
  std::vector<Tensor> outputs_;
  size_t cache_bytes_ = 0;
  size_t index_bytes_ = 0;
  size_t scratch_bytes_ = 0;
  std::set<int32_t> recorded_rows_;
};

class LatentConformance : public Conformance {
 protected:
  // Steps are independent of each other, and all are tried whatever fails.
  void check(const LatentCase& test, const std::vector<LatentStep>& steps) {
    SCOPED_TRACE(describe(test));
    const Capacity capacity = latent_capacity(test, steps);
    backend_->reserve(capacity);
    Rig weights(*backend_);
    Rig exact(*reference_);
    const LatentAttention layer = make_latent_layer(weights, test, capacity.context);
    const LatentAttention reference = make_latent_layer(exact, test, capacity.context);

    std::optional<Stage> stage;
    int32_t pages = 0;
    if (test.replayed) {
      for (const LatentStep& step : steps) pages = std::max(pages, LatentScene::pages_for(test, step));
      stage.emplace(*backend_, test, layer, capacity.tokens, pages);
      ASSERT_TRUE(stage->warm_up()) << "warm_up wrote to a cache";
    }
    for (size_t index = 0; index < steps.size(); ++index) {
      SCOPED_TRACE(formatted("step {}: {}", index, describe(steps[index])));
      if (!test.replayed) pages = LatentScene::pages_for(test, steps[index]);
      const LatentScene scene(test, steps[index], latent_cache_type(*backend_), pages, index + 1);
      // Memory that just fits lets the guards notice any overrun.
      if (!test.replayed) stage.emplace(*backend_, test, layer, scene.projected.rows, pages);
      const LatentOutcome outcome = stage->run(scene);
      const std::string faults = latent_faults(*backend_, test, reference, scene, outcome);
      EXPECT_TRUE(faults.empty()) << faults;
      // A CPU is held to more than this elsewhere.
      if (faults.empty() && backend_->is_gpu()) expect_same(stage->run(scene), outcome);
    }
    weights.check_guards();
  }

  // For sizes that only a GPU gets through quickly, and that only it treats differently.
  int32_t on_gpu(int32_t large, int32_t otherwise) const { return backend_->is_gpu() ? large : otherwise; }

 private:
  static void expect_same(const LatentOutcome& again, const LatentOutcome& first) {
    EXPECT_TRUE(again.state.selection == first.state.selection) << "a second run selected other tokens";
    EXPECT_TRUE(again.state.cache == first.state.cache) << "a second run wrote another latent cache";
    EXPECT_TRUE(again.state.index_cache == first.state.index_cache)
        << "a second run wrote another index cache";
    for (size_t layer = 0; layer < first.outputs.size(); ++layer) {
      EXPECT_TRUE(agrees(again.outputs[layer].values, first.outputs[layer].values))
          << "in a second run of layer " << layer;
    }
  }
};
KATYDID_ON_EVERY_BACKEND(LatentConformance);

// The output of a first token does not depend on its queries, so this tells the two halves of the op apart.
TEST_P(LatentConformance, FirstTokens) {
  for (const LatentCase& test : {small(0), deepseek(16, 0), glm(8, kRealTopK, true)}) {
    check(test, {decodes({1}), decodes({1, 1, 1})});
  }
}

TEST_P(LatentConformance, DenseWithAndWithoutQueryUp) {
  for (const int32_t query_rank : {0, 256}) {
    for (const bool float8_cache : {false, true}) {
      LatentCase test = deepseek(16, 0, float8_cache);
      test.query_rank = query_rank;
      check(test, {decodes({2}), decodes({1, 63, 64, 65, 128, 129}), decodes({3000}), mixed_around(64)});
    }
  }
}

TEST_P(LatentConformance, GivenSelection) {
  for (const bool float8_cache : {false, true}) {
    check(with_given_selection(deepseek(8, kRealTopK, float8_cache)),
          {decodes({5000}), decodes({2047, 2048, 2049, 65}), {{3000, 3}, {2045, 6}}});
    check(with_given_selection(glm(16, 100, float8_cache)), {mixed_around(100)});
  }
}

TEST_P(LatentConformance, ContextsAroundTopK) {
  const LatentStep step = decodes({1, 63, 64, 65, kRealTopK - 1, kRealTopK, kRealTopK + 1, 5000});
  check(deepseek(8, kRealTopK), {step, decodes({kRealTopK}), decodes({kRealTopK + 1})});
  check(glm(8, kRealTopK, true), {step});
}

TEST_P(LatentConformance, EveryKeyCountsOnce) {
  const LatentStep crowd(140, {kRealTopK + 30, 1});
  for (LatentCase test : {deepseek(8, 0), with_given_selection(deepseek(8, kRealTopK, true)),
                          with_given_selection(glm(on_gpu(64, 2), kRealTopK))}) {
    test.census = true;
    check(test, {decodes({3001}), decodes({2048, 2049, 700, 1025}), {{2040, on_gpu(70, 10)}}});
    if (!backend_->is_gpu()) continue;
    // Enough tokens that none need be split. They share most pages, to keep the cache small.
    test.shared_pages = 30;
    check(test, {crowd});
  }
}

TEST_P(LatentConformance, GeneralSizes) {
  for (const LatentShape& shape : std::vector<LatentShape>{{1, 16, 16, false, 1, 1, 16},
                                                           {3, 48, 16, false, 7, 5, 32},
                                                           {5, 80, 48, false, 33, 3, 64},
                                                           {17, 144, 32, false, 64, 17, 128},
                                                           {33, 496, 64, false, 65, 33, 64},
                                                           {2, 512, 16, true, 20, 63, 16},
                                                           {7, 512, 48, true, 0, 0, 0}}) {
    LatentCase test = small(0);
    test.shape = shape;
    test.key_size = 16 * (1 + shape.heads % 5);
    test.value_size = 16 * (1 + shape.heads % 7);
    check(test, {mixed_around(std::max(shape.top_k, 9)), decodes({700, 3})});
  }
}

TEST_P(LatentConformance, OddProjectionWidths) {
  for (const bool float8_weights : {false, true}) {
    for (const auto& [query_rank, hidden] : {std::pair(136, 200), std::pair(37, 51)}) {
      LatentCase test = small(20);
      test.query_rank = query_rank;
      test.hidden = hidden;
      test.float8_weights = float8_weights;
      check(test, {mixed_around(20)});
    }
  }
}

TEST_P(LatentConformance, PairingsAndPageSizes) {
  for (const int32_t page_size : {1, 16, 64, 256}) {
    for (LatentCase test : {small(30), deepseek(8, 128, page_size % 64 == 0)}) {
      test.page_size = page_size;
      test.pairs = page_size <= 16 ? RotaryPairs::kNeighbours : RotaryPairs::kHalves;
      test.index_pairs = page_size == 16 || page_size == 64 ? RotaryPairs::kNeighbours : RotaryPairs::kHalves;
      check(test, {mixed_around(test.shape.top_k), decodes({17, 128, 900})});
    }
  }
}

TEST_P(LatentConformance, HeadCountsOfDeepSeek) {
  for (const int32_t heads : {8, 16, 24, 32, 64, 128}) {
    for (const bool float8_cache : {false, true}) {
      if (heads > 32 && !float8_cache && !backend_->is_gpu()) continue;
      check(deepseek(heads, 192, float8_cache), {decodes({1, 65, 192, 400}), {{190, on_gpu(70, 3)}, {3, 2}}});
    }
  }
}

TEST_P(LatentConformance, HeadCountsOfGlm) {
  for (const int32_t heads : {8, 24, 64}) {
    LatentCase test = glm(heads, 192, heads == 24);
    test.float8_weights = true;
    test.float8_output = true;
    check(test, {decodes({1, 65, 192, 400}), {{190, on_gpu(70, 3)}, {3, 2}}});
  }
}

TEST_P(LatentConformance, Float8WeightsAndOutput) {
  for (const bool float8_weights : {false, true}) {
    for (LatentCase test : {small(30), deepseek(16, 128, float8_weights)}) {
      test.float8_weights = float8_weights;
      test.float8_output = !float8_weights;
      check(test, {decodes({300}), mixed_around(test.shape.top_k)});
    }
  }
}

TEST_P(LatentConformance, FullSizeOfDeepSeek) {
  LatentCase test = deepseek(on_gpu(128, 8), kRealTopK, true);
  test.query_rank = 1536;
  test.hidden = 7168;
  test.float8_weights = true;
  test.float8_output = true;
  check(test, {decodes({4097}), {{2046, 4}, {100, 1}}});
}

TEST_P(LatentConformance, FullSizeOfGlm) {
  LatentCase test = glm(on_gpu(64, 8), kRealTopK);
  test.query_rank = 2048;
  test.hidden = 6144;
  check(test, {decodes({4097}), {{2046, 4}, {100, 1}}});
}

// Projections change kernels with the number of rows.
TEST_P(LatentConformance, BatchSizes) {
  std::vector<LatentStep> steps;
  for (const int32_t size : {2, 8, 9, 16, 17, 33, 64, 65, 129, 257}) {
    if (size <= on_gpu(257, 33)) steps.push_back(random_decodes(size, 100, size));
  }
  for (const bool float8 : {false, true}) {
    LatentCase test = deepseek(8, 64, float8);
    test.float8_weights = float8;
    test.float8_output = float8;
    check(test, steps);
  }
}

TEST_P(LatentConformance, DraftsOfTwoToEightTokens) {
  LatentStep step;
  for (int32_t count = 2; count <= 8; ++count) step.push_back({count % 2 == 0 ? 64 * count - 2 : 254, count});
  check(deepseek(16, 256, true), {step});
  check(deepseek(16, 0), {step});
}

TEST_P(LatentConformance, PrefillAcrossTopK) {
  check(small(100), {{{0, 530}, {90, 129}}});
  check(deepseek(8, 128), {{{0, on_gpu(700, 150)}, {500, 1}}});
  check(glm(on_gpu(32, 8), kRealTopK, true), {{{kRealTopK - on_gpu(150, 6), on_gpu(400, 13)}, {10, 1}}});
  check(deepseek(on_gpu(16, 2), 0), {{{0, 200}, {on_gpu(1500, 100), 70}}});
}

// On a GPU these are more tokens than multiprocessors, so that most stay whole beside one that is split.
TEST_P(LatentConformance, HundredsOfShortSequences) {
  LatentStep step = random_decodes(400, 150, 1);
  step.back().past_tokens = 2500;
  LatentStep ragged = random_decodes(200, 150, 2);
  for (size_t index = 0; index < ragged.size(); index += 3) ragged[index].new_tokens = 3;
  check(small(100), {step, ragged});
  if (!backend_->is_gpu()) return;
  for (const LatentCase& test : {deepseek(16, kRealTopK), deepseek(128, 128, true), glm(8, 0)})
    check(test, {step, ragged});
}

TEST_P(LatentConformance, OneLongSequence) {
  check(small(kRealTopK), {decodes({200'000})});
  check(glm(8, kRealTopK, true), {decodes({on_gpu(131'073, 9000)}), {{on_gpu(33'000, 3000), 3}}});
  check(deepseek(16, 0), {decodes({on_gpu(40'000, 9000)})});
}

TEST_P(LatentConformance, ManyLongSequences) {
  const int32_t top_k = on_gpu(kRealTopK, 256);
  LatentStep step = random_decodes(on_gpu(40, 18), top_k, 1);
  for (Lengths& lengths : step) lengths.past_tokens += top_k - 100;
  check(deepseek(on_gpu(32, 8), top_k, true), {step});
}

TEST_P(LatentConformance, EqualClusteredAndNanScores) {
  for (const IndexKeys keys :
       {IndexKeys::kZero, IndexKeys::kEqual, IndexKeys::kFewValues, IndexKeys::kClustered, IndexKeys::kRamp,
        IndexKeys::kSomeNan, IndexKeys::kMostlyNan}) {
    // The sign of a token's scores is a matter of chance, so there are several tokens.
    LatentCase test = small(50);
    test.keys = keys;
    check(test, {{{50, 4}, {700, 6}, {4000, 3}}});
    test = glm(on_gpu(8, 1), kRealTopK);
    test.keys = keys;
    check(test, {{{2100, 2}, {on_gpu(20'000, 3000), on_gpu(6, 2)}}});
  }
}

// The last sequence fills the shared pages in the very step in which the others read them.
TEST_P(LatentConformance, SharedPages) {
  for (LatentCase test : {small(40), deepseek(8, 70)}) {
    test.shared_pages = 64 / test.page_size;
    check(test, {{{64, 1}, {64, 40}, {200, 1}, {0, 70}}});
  }
}

TEST_P(LatentConformance, NextLayerReadsTheSelection) {
  for (LatentCase test : {small(40), glm(8, 128, true)}) {
    test.followed = true;
    check(test, {decodes({900, 20}), mixed_around(test.shape.top_k)});
  }
}

TEST_P(LatentConformance, ReplaysWithPaddingAndChangingLengths) {
  const int32_t top_k = on_gpu(kRealTopK, 128);
  LatentCase float8 = glm(16, top_k, true);
  float8.float8_weights = true;
  float8.float8_output = true;
  float8.followed = true;
  for (LatentCase test : {small(top_k), deepseek(8, 0), deepseek(8, top_k), float8}) {
    test.replayed = true;
    check(test, {decodes({5}),
                 decodes({2 * top_k}),
                 decodes({top_k}),
                 decodes({top_k + 1, 1, 64}),
                 decodes({65, 2, 63}),
                 {{top_k - 3, 7}, {4, 1}},
                 decodes({3, 3 * top_k, top_k + 64, 100, top_k - 1}),
                 random_decodes(on_gpu(37, 11), on_gpu(300, 200), 1),
                 decodes({1})});
  }
}

// The reference's stages judge every backend. This checks how its own backend puts them together.
using LatentReference = LatentConformance;
KATYDID_ON_BACKENDS(LatentReference, std::vector<BackendChoice>{{.name = "reference"}});

TEST_P(LatentReference, IsTheSumOfItsStages) {
  backend_ = make_reference_backend({.float8_input = false, .cache_type = latent_cache_type(*backend_)});
  LatentCase test = small(20);
  test.followed = true;
  check(test, {mixed_around(20)});
  check(small(0), {mixed_around(20)});
}

}  // namespace
}  // namespace katydid::testing
