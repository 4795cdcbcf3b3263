// Holds each of the indexer's kernels to host code by itself, on data that the whole op cannot be made to
// produce.

#include "backends/cuda/indexer.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>
#include <random>

#include "backends/cuda/cuda_backend.h"
#include "backends/cuda/graph.h"
#include "base/format.h"
#include "base/random.h"
#include "ops/reference/reference_latent.h"

namespace katydid::cuda {
namespace {

constexpr int32_t kUnwritten = -1;

struct Case {
  int32_t heads = 64;
  int32_t size = 128;
  int32_t page_size = 64;
  int32_t top_k = 100;
  std::vector<std::pair<int32_t, int32_t>> sequences;  // past and new tokens
  int32_t padding = 0;

  std::string name() const {
    return formatted("{} heads of {}, pages of {}, top {}, {} sequences, the first with {} + {} tokens",
                     heads, size, page_size, top_k, sequences.size(), sequences[0].first,
                     sequences[0].second);
  }
};

// A planned step over shuffled pages, with the least memory for scores that the planner allows.
class Step {
 public:
  Step(const Device& device, const Case& shape)
      : device_(device),
        capacity_(capacity_of(shape)),
        steps_(device, capacity_),
        runner(device, capacity_, 1) {
    for (const auto& [past, tokens] : shape.sequences) {
      batch.sequences.push_back({past, tokens, static_cast<int32_t>(batch.pages.size())});
      batch.pages.resize(batch.pages.size() + divide_up(past + tokens, shape.page_size));
      batch.tokens.resize(batch.tokens.size() + tokens);
    }
    std::iota(batch.pages.begin(), batch.pages.end(), 1);
    std::shuffle(batch.pages.begin(), batch.pages.end(), std::mt19937(batch.pages.size()));
    op.shape = *capacity_.latent_shape;
    op.projected.rows = capacity_.tokens;
    op.selection = filled<int32_t>(size_t{1} * rows() * shape.top_k);
    cache_bytes = (batch.pages.size() + 1) * shape.page_size * op.shape.index_bytes_per_token();
    op.indexer.cache = filled<uint8_t>(cache_bytes);
    scratch = filled<uint8_t>(IndexRunner::scratch_bytes(op));
    replan(batch);
  }

  int32_t rows() const { return capacity_.tokens; }
  int32_t context() const { return capacity_.context; }

  void replan(const Batch& work, StepForm form = StepForm::kExact) {
    device_.synchronize();
    plan = steps_.plan(work, {rows(), 0}, form);
    runner.plan(work, {rows(), 0});
  }

  int32_t slot(int32_t first_page, int32_t position) const {
    const int32_t size = capacity_.page_size;
    return batch.pages[first_page + position / size] * size + position % size;
  }

  // With ones: NaN in every type, or kUnwritten.
  template <typename Element>
  Element* filled(size_t count) {
    void* memory = buffers_.emplace_back(allocate_device(count * sizeof(Element))).get();
    check(cudaMemsetAsync(memory, 0xFF, count * sizeof(Element), device_.stream()), "poisoning");
    return static_cast<Element*>(memory);
  }

  template <typename Element>
  Element* upload(const std::vector<Element>& elements, void* place = nullptr) {
    if (place == nullptr) place = filled<Element>(elements.size());
    device_.copy(place, elements.data(), elements.size() * sizeof(Element));
    return static_cast<Element*>(place);
  }

  template <typename Element>
  std::vector<Element> download(const Element* source, size_t count) const {
    std::vector<Element> elements(count);
    device_.copy(elements.data(), source, count * sizeof(Element));
    device_.synchronize();
    return elements;
  }

  // Without padding.
  std::vector<IndexRow> rows_of(const IndexWave& wave) const {
    std::vector<IndexRow> listed = download(wave.rows, wave.row_count);
    std::erase_if(listed, [](const IndexRow& row) { return row.keys == 0; });
    return listed;
  }

  void expect_selection(const IndexRow& row, const std::vector<float>& scores) const {
    const int32_t top_k = op.shape.top_k;
    const std::vector<int32_t> actual = download(op.selection + int64_t{row.token_row} * top_k, top_k);
    std::vector<int32_t> best(scores.size());
    std::iota(best.begin(), best.end(), 0);
    const float* values = scores.data();
    std::nth_element(
        best.data(), best.data() + top_k, best.data() + best.size(), [=](int32_t one, int32_t other) {
          if (values[one] > values[other] || values[one] < values[other]) return values[one] > values[other];
          return std::isnan(values[one]) == std::isnan(values[other]) ? one < other
                                                                      : std::isnan(values[other]);
        });
    std::sort(best.data(), best.data() + top_k);
    for (int32_t item = 0; item < top_k; ++item) {
      ASSERT_EQ(actual[item], slot(row.first_page, best[item]))
          << "row " << row.token_row << " of " << row.keys << " keys, item " << item << ": expected position "
          << best[item] << " with score " << scores[best[item]];
    }
  }

 private:
  static Capacity capacity_of(const Case& shape) {
    Capacity capacity{.tokens = shape.padding,
                      .slots = static_cast<int32_t>(shape.sequences.size()) + shape.padding,
                      .page_size = shape.page_size,
                      .latent_shape = LatentShape{.rotary_size = std::clamp(shape.size / 2, 16, 64),
                                                  .top_k = shape.top_k,
                                                  .index_heads = shape.heads,
                                                  .index_size = shape.size}};
    for (const auto& [past, tokens] : shape.sequences) {
      capacity.tokens += tokens;
      capacity.context = std::max(capacity.context, past + tokens);
    }
    return capacity;
  }

  const Device& device_;
  Capacity capacity_;
  StepPlanner steps_;
  std::vector<Buffer> buffers_;

 public:
  IndexRunner runner;
  Batch batch;
  StepPlan plan;
  LatentAttention op;
  size_t cache_bytes = 0;
  void* scratch = nullptr;
};

class Indexing : public ::testing::TestWithParam<bool> {
 protected:
  void SetUp() override {
    if (const auto obstacle = cuda_obstacle()) GTEST_SKIP() << *obstacle;
    device_.emplace(0, GetParam());
    if (!GetParam() && !device_->hopper()) GTEST_SKIP() << "not a Hopper GPU";
  }

  std::optional<Device> device_;
};

// Keys and queries from two small stocks of integer vectors, with scales and weights of their own. Every
// score is then exact in any order of summation, and cheap to work out.
class ExactData {
 public:
  ExactData(Step& step, const Case& shape) : step_(step), heads_(shape.heads) {
    const auto element = [](int32_t vector, int32_t channel) {
      return static_cast<int32_t>(random_bits(vector, channel) % 7) - 3;
    };
    std::vector<IndexVector> stock(kKeys + kQueries);
    for (int32_t vector = 0; vector < kKeys + kQueries; ++vector) {
      for (int32_t channel = 0; channel < shape.size; ++channel)
        stock[vector].bits.push_back(narrow_to_float8(static_cast<float>(element(vector, channel))));
    }
    for (int32_t pair = 0; pair < kKeys * kQueries; ++pair) {
      int32_t product = 0;
      for (int32_t channel = 0; channel < shape.size; ++channel)
        product += element(pair / kQueries, channel) * element(kKeys + pair % kQueries, channel);
      products_.push_back(std::max(product, 0));
    }

    std::vector<uint8_t> cache(step.cache_bytes, 0xFF);
    for (const BatchSequence& sequence : step.batch.sequences) {
      for (int32_t position = 0; position < sequence.past_tokens + sequence.new_tokens; ++position) {
        const int32_t slot = step.slot(sequence.first_page, position);
        stock[key_of(slot)].scale = scale_of(slot);
        store_index_key(step.op.shape, stock[key_of(slot)], cache.data(), shape.page_size, slot);
      }
    }
    step.upload(cache, step.op.indexer.cache);
    std::vector<uint8_t> queries;
    std::vector<float> weights;
    for (int32_t vector = 0; vector < step.rows() * heads_; ++vector) {
      const std::vector<uint8_t>& bits = stock[kKeys + query_of(vector)].bits;
      queries.insert(queries.end(), bits.begin(), bits.end());
      weights.push_back(static_cast<float>(weight_of(vector)));
    }
    step.upload(queries, IndexRunner::queries_in(step.op, step.scratch).values);
    step.upload(weights, IndexRunner::queries_in(step.op, step.scratch).weights);
  }

  std::vector<float> scores(const IndexRow& row) const {
    std::array<int32_t, kKeys> sums{};
    for (int32_t vector = row.token_row * heads_; vector < (row.token_row + 1) * heads_; ++vector) {
      const int32_t weight = weight_of(vector);
      const int32_t* products = &products_[query_of(vector)];
      for (int32_t key = 0; key < kKeys; ++key) sums[key] += weight * products[ptrdiff_t{key} * kQueries];
    }
    std::vector<float> scores(row.keys);
    for (int32_t position = 0; position < row.keys; ++position) {
      const int32_t slot = step_.slot(row.first_page, position);
      scores[position] = static_cast<float>(sums[key_of(slot)]) * scale_of(slot);
    }
    return scores;
  }

 private:
  static constexpr int32_t kKeys = 61;
  static constexpr int32_t kQueries = 37;

  static int32_t key_of(int32_t slot) { return static_cast<int32_t>(random_bits(1, slot) % kKeys); }
  static float scale_of(int32_t slot) { return static_cast<float>(1 << random_bits(2, slot) % 8) / 64; }
  static int32_t query_of(int32_t vector) { return static_cast<int32_t>(random_bits(3, vector) % kQueries); }
  static int32_t weight_of(int32_t vector) { return static_cast<int32_t>(random_bits(4, vector) % 15) - 7; }

  const Step& step_;
  int32_t heads_;
  std::vector<int32_t> products_;  // [kKeys, kQueries], never negative
};

TEST_P(Indexing, ScoresAreExact) {
  using Sequences = std::vector<std::pair<int32_t, int32_t>>;
  const Sequences decodes = {{100, 1}, {99, 1}, {127, 1}, {128, 1}, {9000, 1}, {3, 1}, {700, 1}};
  const Sequences prefills = {{0, 131}, {5, 20}, {2000, 1}, {1530, 13}, {2900, 40}, {191, 2}};
  // Enough for every block to go round its ring of stages, or to take several spans.
  const Sequences long_decodes = {{150000, 1}, {70000, 1}};
  Sequences many_decodes;
  for (int32_t index = 0; index < 700; ++index) many_decodes.emplace_back(90 + index * 37 % 150, 1);
  const std::vector<Case> cases = {{.sequences = decodes, .padding = 1},
                                   {.heads = 32, .page_size = 256, .sequences = decodes},
                                   {.sequences = prefills},
                                   {.heads = 32, .page_size = 128, .sequences = prefills},
                                   {.sequences = long_decodes},
                                   {.heads = 32, .sequences = many_decodes},
                                   {.sequences = {{100000, 7}}},
                                   {.top_k = 10, .sequences = {{0, 1800}}, .padding = 1800},
                                   {.heads = 3, .size = 16, .page_size = 1, .sequences = prefills},
                                   {.heads = 12, .size = 32, .page_size = 16, .sequences = decodes},
                                   {.heads = 41, .size = 64, .page_size = 2, .sequences = prefills}};
  for (const Case& shape : cases) {
    SCOPED_TRACE(shape.name());
    Step step(*device_, shape);
    const ExactData data(step, shape);
    [&] {
      for (const IndexWave& wave : step.runner.waves()) {
        step.runner.score(step.op, step.plan, step.scratch, wave);
        const std::vector<IndexRow> rows = step.rows_of(wave);
        const std::vector<float> actual =
            step.download(wave.scores, size_t{kIndexTileKeys} * rows.back().score_tile + rows.back().keys);
        for (const IndexRow& row : rows) {
          const std::vector<float> expected = data.scores(row);
          const float* own = &actual[size_t{kIndexTileKeys} * row.score_tile];
          const auto position = std::mismatch(own, own + row.keys, expected.data()).first - own;
          ASSERT_EQ(position, row.keys) << "is the first wrong score of row " << row.token_row << ": "
                                        << own[position] << ", not " << expected[position];
        }
      }
    }();
  }
}

constexpr int32_t kPatterns = 10;

float awkward_score(int32_t pattern, int32_t position) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  const auto bits = static_cast<uint32_t>(random_bits(pattern, position));
  switch (pattern) {
    case 0:
      return random_signed(0, position) + random_signed(1, position);
    case 1:
      return -2.5F;
    case 2:
      return std::bit_cast<float>(0x3F800000 + bits % 3000);  // neighbouring floats
    case 3:
      return std::bit_cast<float>(bits);  // anything at all
    case 4:
      return bits % 2 == 0 ? 0.0F : -0.0F;
    case 5:
      return bits % 500 == 0 ? -kInfinity : std::bit_cast<float>(bits | 0x7F800001);  // mostly NaN
    case 6:
      return std::array{kInfinity, -kInfinity, 1.0F}[bits % 3];
    case 7:
      return static_cast<float>(position);
    case 8:
      return static_cast<float>(-position);
    default:
      return std::bit_cast<float>(bits & 0x800000FF);  // subnormal
  }
}

TEST_P(Indexing, TopKIsExactForAnyScores) {
  // Each sequence's tokens take the patterns in turn. Chunks hold 22,528 keys, and only few rows share them
  // out.
  std::vector<Case> cases = {
      {.top_k = 2048, .sequences = {{2040, 18}, {4092, 10}, {16380, 10}, {22520, 20}}},
      {.top_k = 2048, .sequences = {{202742, 10}}},
      {.top_k = 2047, .sequences = {{30000, 10}, {3000, 1}, {7, 1}}},
      {.top_k = 5000, .sequences = {{120000, 10}}},
      {.top_k = 30000, .sequences = {{50000, 10}}},
      {.page_size = 1, .top_k = 1, .sequences = {{0, 31}}},
      {.page_size = 16, .top_k = 7, .sequences = {{0, 31}, {46000, 10}}, .padding = 40}};
  // More decoding rows than blocks.
  cases.push_back({.padding = 9});
  for (int32_t index = 0; index < 600; ++index) cases.back().sequences.emplace_back(90 + index * 37 % 300, 1);
  for (Case& shape : cases) {
    shape.heads = 1;
    shape.size = 16;
    SCOPED_TRACE(shape.name());
    Step step(*device_, shape);
    std::vector<bool> scored(step.rows());
    for (const IndexWave& wave : step.runner.waves()) {
      std::vector<std::pair<IndexRow, std::vector<float>>> rows;
      for (const IndexRow& row : step.rows_of(wave)) {
        // What lies past a row's end must not count.
        std::vector<float> scores(round_up(row.keys, kIndexTileKeys), std::numeric_limits<float>::infinity());
        for (int32_t position = 0; position < row.keys; ++position)
          scores[position] = awkward_score(row.token_row % kPatterns, position);
        step.upload(scores, wave.scores + int64_t{kIndexTileKeys} * row.score_tile);
        scores.resize(row.keys);
        rows.emplace_back(row, std::move(scores));
        scored[row.token_row] = true;
      }
      // Twice, as each launch must leave its counters ready for the next.
      step.runner.choose(step.op, step.plan, wave);
      for (const auto& [row, scores] : rows)
        step.upload(std::vector(shape.top_k, kUnwritten),
                    step.op.selection + int64_t{row.token_row} * shape.top_k);
      step.runner.choose(step.op, step.plan, wave);
      for (const auto& [row, scores] : rows) step.expect_selection(row, scores);
    }
    for (int32_t row = 0; row < step.rows(); ++row) {
      const int32_t first = step.download(step.op.selection + int64_t{row} * shape.top_k, 1)[0];
      EXPECT_EQ(first != kUnwritten, scored[row]) << "row " << row;
    }
  }
}

TEST_P(Indexing, GraphOfAnEmptyStepReplaysWithAnyLengths) {
  const Case shape{.top_k = 2048, .sequences = {{2048, 1}, {2047, 1}, {40000, 1}, {5000, 1}}, .padding = 4};
  Step step(*device_, shape);
  const ExactData data(step, shape);
  step.replan({}, StepForm::kDecode);
  const Graph graph(*device_, [&] {
    step.runner.select(step.op, step.plan, step.scratch);
    step.runner.select(step.op, step.plan, step.scratch);
  });
  graph.replay(*device_);
  EXPECT_EQ(step.download(step.runner.scored_rows().groups, 1)[0].rows, 0);
  EXPECT_EQ(step.download(step.op.selection, 1)[0], kUnwritten);

  step.replan(step.batch, StepForm::kDecode);
  graph.replay(*device_);
  EXPECT_EQ(step.download(step.runner.scored_rows().groups, 1)[0].rows, step.rows());
  const std::vector<IndexRow> rows = step.rows_of(step.runner.waves().at(0));
  ASSERT_EQ(rows.size(), 3);
  for (const IndexRow& row : rows) step.expect_selection(row, data.scores(row));
}

// Steps 2 and 3 of Indexer from the rotation on, in double.
std::vector<double> rotated_and_mixed(std::vector<double> values, const float* turns, int32_t rotary_size,
                                      RotaryPairs pairs) {
  for (size_t pair = 0; pair < rotary_size / 2U; ++pair) {
    double& first = values[pairs == RotaryPairs::kHalves ? pair : 2 * pair];
    double& second = values[pairs == RotaryPairs::kHalves ? pair + rotary_size / 2 : 2 * pair + 1];
    const double cosine = turns[2 * pair];
    const double sine = turns[2 * pair + 1];
    std::tie(first, second) = std::pair(first * cosine - second * sine, first * sine + second * cosine);
  }
  std::vector<double> mixed(values.size());
  for (size_t row = 0; row < values.size(); ++row) {
    for (size_t column = 0; column < values.size(); ++column)
      mixed[row] += std::popcount(row & column) % 2 == 0 ? values[column] : -values[column];
    mixed[row] /= std::sqrt(values.size());
  }
  return mixed;
}

// The scale must be the least power of two that serves, and each element within rounding to BF16 and to FP8.
void expect_quantized(const uint8_t* bits, double scale, const std::vector<double>& expected) {
  double largest = 0;
  for (const double value : expected) largest = std::max(largest, std::abs(value));
  ASSERT_TRUE(largest / scale > 224 * 0.99 && largest / scale < 448 * 1.01) << scale << " for " << largest;
  ASSERT_NEAR(std::log2(scale), std::round(std::log2(scale)), 1e-5);
  for (size_t channel = 0; channel < expected.size(); ++channel) {
    ASSERT_NEAR(widen_float8(bits[channel]) * scale, expected[channel],
                std::abs(expected[channel]) * (0x1p-4 + 0x1p-7) + scale * 0x1p-9)
        << "channel " << channel;
  }
}

void check_preparation(Step& step, const Case& shape, RotaryPairs pairs) {
  const auto noise = [](uint64_t seed, int64_t count) {
    std::vector<float> values(count);
    for (int64_t index = 0; index < count; ++index)
      values[index] = widen_bfloat16(narrow_to_bfloat16(0.3F + random_signed(seed, index)));
    return values;
  };
  const int32_t size = shape.size;
  const int32_t width = size + shape.heads;
  const int32_t rotary_size = step.op.shape.rotary_size;
  const std::vector<float> turns = noise(1, int64_t{step.context()} * rotary_size);
  const std::vector<float> gains = noise(2, size);
  const std::vector<float> biases = noise(3, size);
  const std::vector<float> keys = noise(4, int64_t{step.rows()} * width);
  const std::vector<float> queries = noise(5, int64_t{step.rows()} * shape.heads * size);
  std::vector<uint16_t> narrow(queries.size());
  std::ranges::transform(queries, narrow.begin(), narrow_to_bfloat16);
  step.op.rotary_table = step.upload(turns);
  step.op.indexer.key_gain = step.upload(gains);
  step.op.indexer.key_bias = step.upload(biases);
  step.op.indexer.norm_epsilon = 0.1F;
  step.op.indexer.pairs = pairs;
  step.runner.prepare(step.op, step.plan, {step.upload(keys)},
                      {step.upload(narrow), DType::kBFloat16, step.rows(), shape.heads * size}, step.scratch);

  const PreparedQueries out = IndexRunner::queries_in(step.op, step.scratch);
  const std::vector<uint8_t> bits = step.download(out.values, queries.size());
  const std::vector<float> weights = step.download(out.weights, queries.size() / size);
  std::vector<uint8_t> cache = step.download(static_cast<uint8_t*>(step.op.indexer.cache), step.cache_bytes);
  size_t row = 0;
  for (const BatchSequence& sequence : step.batch.sequences) {
    const int32_t first_page = sequence.first_page;
    const int32_t end = sequence.past_tokens + sequence.new_tokens;
    for (int32_t position = sequence.past_tokens; position < end; ++position, ++row) {
      const float* own_turns = &turns[size_t{1} * position * rotary_size];
      std::vector<double> key(&keys[row * width], &keys[row * width] + size);
      const double mean = std::reduce(key.begin(), key.end()) / size;
      const double variance =
          std::inner_product(key.begin(), key.end(), key.begin(), 0.0) / size - mean * mean;
      for (int32_t channel = 0; channel < size; ++channel)
        key[channel] = (key[channel] - mean) / std::sqrt(variance + 0.1) * gains[channel] + biases[channel];
      const int32_t slot = step.slot(first_page, position);
      const IndexVector stored = load_index_key(step.op.shape, cache.data(), shape.page_size, slot);
      ASSERT_NO_FATAL_FAILURE(expect_quantized(stored.bits.data(), stored.scale,
                                               rotated_and_mixed(key, own_turns, rotary_size, pairs)))
          << "the key of row " << row;
      store_index_key(step.op.shape, {std::vector<uint8_t>(size, 0xFF), std::bit_cast<float>(0xFFFFFFFF)},
                      cache.data(), shape.page_size, slot);

      // A head of each row, in turn.
      const size_t head = row * 7 % shape.heads;
      const size_t vector = row * shape.heads + head;
      ASSERT_EQ(std::isnan(weights[vector]), position < shape.top_k) << "row " << row;
      if (position < shape.top_k) continue;
      const std::vector<double> query(&queries[vector * size], &queries[vector * size] + size);
      const double scale = weights[vector] * std::sqrt(size * shape.heads) / keys[row * width + size + head];
      ASSERT_NO_FATAL_FAILURE(expect_quantized(&bits[vector * size], scale,
                                               rotated_and_mixed(query, own_turns, rotary_size, pairs)))
          << "the query of row " << row << ", head " << head;
    }
  }
  EXPECT_EQ(std::ranges::count(cache, 0xFF), std::ssize(cache)) << "bytes of other slots were written";
}

TEST_P(Indexing, PreparesKeysAndQueries) {
  const std::vector<std::pair<int32_t, int32_t>> mixed = {{90, 21}, {3, 1}, {500, 2}};
  const std::vector<Case> cases = {{.sequences = {{80, 170}}},
                                   {.heads = 32, .sequences = {{99, 1}, {100, 1}, {700, 1}}, .padding = 5},
                                   {.heads = 3, .size = 16, .page_size = 1, .sequences = mixed},
                                   {.heads = 5, .size = 64, .page_size = 16, .sequences = mixed}};
  for (const Case& shape : cases) {
    for (const RotaryPairs pairs : {RotaryPairs::kHalves, RotaryPairs::kNeighbours}) {
      SCOPED_TRACE(shape.name() + (pairs == RotaryPairs::kHalves ? ", halves" : ", neighbours"));
      Step step(*device_, shape);
      check_preparation(step, shape, pairs);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Kernels, Indexing, ::testing::Bool(),
                         [](const auto& info) { return info.param ? "cuda_portable" : "cuda"; });

}  // namespace
}  // namespace katydid::cuda
