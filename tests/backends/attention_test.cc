#include <algorithm>
#include <cmath>
#include <numeric>

#include "ops/reference/reference_rows.h"
#include "tests/backends/conformance.h"

namespace katydid::testing {
namespace {

struct Step {
  std::vector<int32_t> new_tokens;  // for each sequence; one with none sits the step out
  // Only fills the cache. A window of one keeps that cheap for the reference however long the sequences are.
  bool fill = false;
};

// Prefill chunks, drafts and decoding in several mixtures, crossing page and tile boundaries at odd places.
std::vector<Step> ragged_steps() {
  return {{{1, 70, 16, 0, 3}}, {{1, 63, 1, 5, 2}}, {{1, 1, 1, 1, 1}}, {{33, 4, 0, 1, 1}}, {{0, 1, 0, 0, 0}}};
}

struct AttentionCase {
  AttentionShape shape;
  int32_t page_size = 16;
  int32_t rotary_size = shape.head_size;
  int32_t window = 0;
  bool normalised = false;
  std::vector<Step> steps = ragged_steps();
  int32_t shared_pages = 0;  // every sequence but the first starts from this many of the first's pages
  bool float8_output = false;
  bool bidirectional = false;
  std::vector<float> sinks;  // used in turn by the heads
  float key_scale = 1;
  float value_scale = 1;
};

constexpr float kNormEpsilon = 0.05F;

Matrix query_gain(int32_t size) { return random_matrix(1, size, 1, 0.25, 0.625); }
Matrix key_gain(int32_t size) { return random_matrix(1, size, 2, 0.25, 0.625); }

// One backend's side of a case.
class Layer {
 public:
  Layer(Backend& backend, const AttentionCase& test, int32_t context, int32_t pages) : rig_(backend) {
    const int32_t size = test.shape.head_size;
    // Scores get a deviation of two, so that single keys matter however many there are.
    op_ = {.shape = test.shape,
           .rotary_size = test.rotary_size,
           .scale = 6 / std::sqrt(static_cast<float>(size)),
           .bidirectional = test.bidirectional,
           .key_scale = test.key_scale,
           .value_scale = test.value_scale};
    op_.cache = rig_.poisoned(test.shape.cache_bytes_per_token() * pages * test.page_size);
    if (test.rotary_size > 0) op_.rotary_table = rig_.vector(random_rotary_table(context, test.rotary_size));
    if (test.normalised) {
      op_.query_gain = rig_.vector(query_gain(size));
      op_.key_gain = rig_.vector(key_gain(size));
      op_.norm_epsilon = kNormEpsilon;
    }
    if (!test.sinks.empty()) {
      Matrix sinks{1, test.shape.query_heads, {}};
      for (int32_t head = 0; head < sinks.columns; ++head)
        sinks.values.push_back(test.sinks[head % test.sinks.size()]);
      op_.sinks = rig_.vector(sinks);
    }
  }

  // The output lives in `tensors`.
  Tensor attend(Rig& tensors, const Batch& batch, const Matrix& qkv, int32_t window, bool float8_output) {
    op_.qkv = tensors.input(qkv);
    op_.window = window;
    op_.out = tensors.output(qkv.rows, op_.shape.query_heads * op_.shape.head_size,
                             float8_output ? DType::kFloat8 : op_.qkv.type);
    rig_.run(batch, op_);
    rig_.check_guards();
    return op_.out;
  }

 private:
  Rig rig_;
  Attention op_;
};

// Makes some blocks of the output zero.
void silence_last_value_head(Matrix& qkv, int32_t head_size) {
  for (int64_t row = 1; row <= qkv.rows; ++row) {
    std::fill_n(qkv.values.begin() + row * qkv.columns - head_size, head_size, 0.0F);
  }
}

// Neighbouring FP8 values are 6% apart, and backends may differ in the last bits of a norm or a rotation. So
// keys are drawn again until none comes within 64 roundoffs of FP32 of a point where its rounding changes,
// and every backend must then cache the very same bits.
class KeySettler {
 public:
  KeySettler(const AttentionCase& test, int32_t context)
      : test_(test),
        gain_(key_gain(test.shape.head_size)),
        table_(random_rotary_table(context, test.rotary_size)) {}

  void settle(const Batch& batch, Matrix& qkv) {
    const AttentionShape& shape = test_.shape;
    float* row = qkv.values.data();
    for (const BatchSequence& sequence : batch.sequences) {
      for (int32_t token = 0; token < sequence.new_tokens; ++token, row += qkv.columns) {
        for (int64_t head = shape.query_heads; head < shape.query_heads + shape.key_value_heads; ++head) {
          const std::span<float> key(row + head * shape.head_size, shape.head_size);
          while (!rounds_clearly(key, sequence.past_tokens + token)) {
            std::ranges::copy(random_matrix(1, shape.head_size, ++seed_).values, key.begin());
          }
        }
      }
    }
  }

 private:
  bool rounds_clearly(std::span<const float> given, int64_t position) const {
    std::vector<float> key(given.begin(), given.end());
    if (test_.normalised)
      normalise(key, NormKind::kRootMeanSquare, kNormEpsilon, gain_.values.data(), nullptr, key);
    const auto clear = [&](float value, float size_of_terms) {
      const float margin = 0x1p-18F * size_of_terms;
      return narrow_to_float8((value - margin) / test_.key_scale) ==
             narrow_to_float8((value + margin) / test_.key_scale);
    };
    const int32_t half = test_.rotary_size / 2;
    for (int32_t i = 0; i < half; ++i) {
      const float size_of_terms = std::fabs(key[i]) + std::fabs(key[i + half]);
      rotate_pair(&table_.values[(position * half + i) * 2], key[i], key[i + half]);
      if (!clear(key[i], size_of_terms) || !clear(key[i + half], size_of_terms)) return false;
    }
    // Without a norm the other channels are exact, ties included.
    return !test_.normalised || std::all_of(key.begin() + test_.rotary_size, key.end(),
                                            [&](float value) { return clear(value, std::fabs(value)); });
  }

  const AttentionCase& test_;
  Matrix gain_;
  Matrix table_;
  uint64_t seed_ = 1000;
};

class AttentionConformance : public Conformance {
 protected:
  void check(const AttentionCase& test) {
    const AttentionShape& shape = test.shape;
    SCOPED_TRACE(formatted("{}/{} heads of {}, page {}, rotary {}, window {}, norm {}", shape.query_heads,
                           shape.key_value_heads, shape.head_size, test.page_size, test.rotary_size,
                           test.window, test.normalised));
    SCOPED_TRACE(formatted("FP8 cache {}, scales {} and {}, {} sinks", shape.float8_cache, test.key_scale,
                           test.value_scale, test.sinks.size()));
    const auto sequences = static_cast<int32_t>(test.steps.front().new_tokens.size());
    std::vector<int32_t> past(sequences, test.shared_pages * test.page_size);
    past[0] = 0;
    std::vector<int32_t> lengths = past;
    int32_t most_tokens = sequences;
    for (const Step& step : test.steps) {
      for (int32_t i = 0; i < sequences; ++i) lengths[i] += step.new_tokens[i];
      most_tokens = std::max(most_tokens, std::reduce(step.new_tokens.begin(), step.new_tokens.end()));
    }
    const int32_t context = *std::max_element(lengths.begin(), lengths.end());
    reserve({most_tokens, sequences, sequences, context, test.page_size, 64, {shape}});

    int32_t pages = 2;  // some stay poisoned
    for (const int32_t length : lengths) pages += divide_up(length, test.page_size);
    const std::vector<int32_t> pool = shuffled_indices(pages, 7);
    std::vector<std::vector<int32_t>> tables;
    auto next = pool.begin();
    for (const int32_t length : lengths) {
      tables.emplace_back(next, next + divide_up(length, test.page_size));
      next += std::ssize(tables.back());
      std::copy_n(pool.begin(), test.shared_pages, tables.back().begin());
    }

    Layer tested(*backend_, test, context, pages);
    Layer reference(*reference_, test, context, pages);
    KeySettler keys(test, context);
    for (size_t index = 0; index < test.steps.size(); ++index) {
      const Step& step = test.steps[index];
      Batch batch;
      std::string contents;
      for (int32_t i = 0; i < sequences; ++i) {
        if (step.new_tokens[i] == 0) continue;
        add_sequence(batch, past[i], std::vector<int32_t>(step.new_tokens[i]), tables[i], test.page_size);
        if (contents.size() < 100) contents += formatted(" {}+{}", past[i], step.new_tokens[i]);
        past[i] += step.new_tokens[i];
      }
      const int32_t window = step.fill ? 1 : test.window;
      Matrix qkv = random_matrix(static_cast<int32_t>(batch.tokens.size()),
                                 (shape.query_heads + 2 * shape.key_value_heads) * shape.head_size, index);
      if (test.float8_output) silence_last_value_head(qkv, shape.head_size);
      if (shape.float8_cache) keys.settle(batch, qkv);
      Rig rig(*backend_);
      Rig exact(*reference_);
      ASSERT_TRUE(agrees(rig, tested.attend(rig, batch, qkv, window, test.float8_output),
                         exact.read(reference.attend(exact, batch, qkv, window, false)), tolerance(test)))
          << "step " << index << ", window " << window << ", past+new tokens" << contents;
    }
  }

 private:
  // In BF16, rounding queries, weights and results each moves an output by about one roundoff of its row's
  // typical size. In FP32 the error is that of summing scores, unless a norm comes first: its last bit can
  // tip a key's channel to the neighbouring FP16. An FP8 cache adds nothing to either; see KeySettler.
  Tolerance tolerance(const AttentionCase& test) const {
    if (backend_->activation_type() == DType::kBFloat16)
      return {.of_row_peak = 4 * roundoff(DType::kBFloat16)};
    const bool can_tip = test.normalised && !test.shape.float8_cache;
    return {.of_row_peak = can_tip ? roundoff(DType::kFloat16) : 256 * roundoff(DType::kFloat32)};
  }
};
KATYDID_ON_BACKENDS(AttentionConformance, every_multiplier());

TEST_P(AttentionConformance, HeadSizes) {
  for (const int32_t size : {8, 16, 24, 32, 40, 64, 80, 96, 112, 128, 136, 192, 256}) check({{4, 2, size}});
}

TEST_P(AttentionConformance, Groups) {
  for (const AttentionShape& shape : std::vector<AttentionShape>{{3, 3, 64},
                                                                 {9, 3, 64},
                                                                 {8, 2, 128},
                                                                 {14, 2, 64},
                                                                 {8, 1, 128},
                                                                 {16, 1, 64},
                                                                 {32, 1, 64},
                                                                 {71, 1, 16}}) {
    check({shape});
  }
}

TEST_P(AttentionConformance, PageSizes) {
  for (const int32_t page_size : {1, 2, 8, 32, 64, 256}) {
    check({{6, 2, 64}, page_size});
    check({{2, 2, 128}, page_size});
  }
}

TEST_P(AttentionConformance, Windows) {
  for (const int32_t window : {1, 2, 5, 16, 17, 64, 100, 4096})
    check({.shape = {4, 2, 64}, .window = window});
  check({.shape = {4, 1, 128}, .page_size = 1, .window = 37});
}

TEST_P(AttentionConformance, NormsAndPartialRotation) {
  for (const bool normalised : {false, true}) {
    for (const auto& [size, rotary_size] : {std::pair(64, 0), std::pair(64, 16), std::pair(80, 20),
                                            std::pair(24, 2), std::pair(128, 128), std::pair(256, 64)}) {
      check({.shape = {4, 2, size}, .rotary_size = rotary_size, .normalised = normalised});
    }
  }
}

TEST_P(AttentionConformance, Float8Output) {
  for (const AttentionShape& shape :
       std::vector<AttentionShape>{{4, 2, 64}, {9, 3, 64}, {8, 2, 128}, {4, 2, 256}, {6, 2, 80}}) {
    check({.shape = shape, .float8_output = true});
    // Long enough for a decode to be split.
    check({.shape = shape, .steps = {{{1100, 2}, true}, {{1, 1}}, {{3, 1}}}, .float8_output = true});
  }
}

TEST_P(AttentionConformance, Bidirectional) {
  const std::vector<Step> whole = {{{1, 2, 8, 9, 70, 128, 129, 300}}};
  for (const AttentionShape& shape : std::vector<AttentionShape>{{3, 3, 32}, {4, 2, 64}, {2, 2, 128}}) {
    check({.shape = shape, .rotary_size = 0, .steps = whole, .bidirectional = true});
  }
  check({.shape = {4, 2, 64}, .bidirectional = true});
  check({.shape = {2, 2, 64}, .steps = whole, .float8_output = true, .bidirectional = true});
}

TEST_P(AttentionConformance, SharedPages) {
  for (const int32_t page_size : {1, 16, 64}) {
    check({.shape = {4, 2, 64},
           .page_size = page_size,
           .steps = {{{70, 0, 0}}, {{1, 20, 1}}, {{1, 1, 1}}},
           .shared_pages = 64 / page_size});
  }
}

TEST_P(AttentionConformance, LongPrefill) {
  check({.shape = {2, 1, 64}, .steps = {{{530, 129}}, {{1, 1}}}});
  check({.shape = {1, 1, 128}, .window = 150, .steps = {{{530}}, {{200}}}});
}

TEST_P(AttentionConformance, LongContexts) {
  const std::vector<Step> steps = {
      {{4095, 1500, 0}, true}, {{1, 0, 0}}, {{1, 1, 1}}, {{4, 1, 2}}, {{19, 1, 1}}};
  check({.shape = {8, 2, 128}, .steps = steps});
  check({.shape = {3, 1, 64}, .page_size = 1, .steps = steps});
  check({.shape = {4, 1, 64}, .page_size = 64, .window = 1300, .steps = steps});
}

TEST_P(AttentionConformance, ManySequences) {
  std::vector<int32_t> lengths = random_indices(200, 40, 1);
  lengths[77] = 900;
  check({.shape = {8, 2, 128},
         .steps = {{lengths, true}, {std::vector<int32_t>(200, 1)}, {random_indices(200, 4, 2)}}});
}

// Scales that are no powers of two, and so change how values round.
AttentionCase with_float8_cache(AttentionCase test, float key_scale = 0.37F, float value_scale = 0.023F) {
  test.shape.float8_cache = true;
  test.key_scale = key_scale;
  test.value_scale = value_scale;
  return test;
}

// From one that changes nothing, through those that rival a few keys or thousands, to one that takes all.
AttentionCase with_sinks(AttentionCase test) {
  test.sinks = {3, -1, 8.5F, -200, 0, 200, 5.25F};
  return test;
}

// Decodes long enough to be split, a few drafts, and a chunk after a long past.
std::vector<Step> long_steps() { return {{{2100, 700, 0}, true}, {{1, 0, 0}}, {{1, 1, 1}}, {{4, 19, 2}}}; }

TEST_P(AttentionConformance, Float8CacheHeadSizes) {
  for (const int32_t size : {16, 48, 64, 80, 128, 256}) check(with_float8_cache({{4, 2, size}}));
}

TEST_P(AttentionConformance, Float8CacheScales) {
  // None; some that use all the range; some that saturate half the elements; and some that leave subnormals.
  for (const auto& [key_scale, value_scale] : {std::pair(1.0F, 1.0F), std::pair(0.0033F, 0.0023F),
                                               std::pair(0.0011F, 0.0013F), std::pair(37.0F, 53.0F)}) {
    for (const int32_t size : {64, 80, 128}) check(with_float8_cache({{4, 1, size}}, key_scale, value_scale));
  }
}

TEST_P(AttentionConformance, Float8CachePagesAndGroups) {
  for (const int32_t page_size : {1, 2, 8, 32, 64, 256}) check(with_float8_cache({{3, 1, 64}, page_size}));
  for (const AttentionShape& shape :
       std::vector<AttentionShape>{{8, 2, 128}, {2, 2, 128}, {7, 1, 64}, {2, 1, 256}}) {
    check(with_float8_cache({shape, 64}));
  }
}

TEST_P(AttentionConformance, Float8CacheWithEveryOtherSetting) {
  for (const int32_t size : {64, 128}) {
    check(with_float8_cache({.shape = {4, 2, size}, .page_size = 64, .window = 37}));
    check(with_float8_cache({.shape = {4, 2, size}, .page_size = 64, .normalised = true}));
    check(with_float8_cache({.shape = {4, 2, size}, .page_size = 64, .float8_output = true}));
  }
  check(with_float8_cache({.shape = {4, 2, 80}, .rotary_size = 20, .normalised = true}));
  check(with_float8_cache({.shape = {4, 2, 64}, .rotary_size = 0, .bidirectional = true}, 1, 1));
}

TEST_P(AttentionConformance, Float8CacheLongSequences) {
  check(with_float8_cache({.shape = {4, 1, 128}, .page_size = 64, .steps = long_steps()}));
  check(with_float8_cache({.shape = {3, 1, 64}, .window = 1300, .steps = long_steps()}));
  check(with_float8_cache({.shape = {2, 1, 256}, .page_size = 64, .steps = long_steps()}));
  check(with_float8_cache({.shape = {1, 1, 128}, .page_size = 64, .steps = {{{400, 129}}, {{140, 1}}}}));
}

// A lone token's output is its cached value. These are all of BF16 from 2^-12 to 2^20, so every FP8 value and
// every tie between two is among them.
TEST_P(AttentionConformance, Float8CacheRoundsToNearestEvenAndSaturates) {
  constexpr int32_t kSize = 128;
  constexpr int32_t kTokens = 64;
  const AttentionShape shape{1, 1, kSize, true};
  Capacity capacity = plain_capacity(kTokens, kTokens);
  capacity.attention_shapes = {shape};
  reserve(capacity);
  Matrix qkv{kTokens, 3 * kSize, {}};
  Matrix expected{kTokens, kSize, {}};
  for (int32_t row = 0; row < kTokens; ++row) {
    qkv.values.insert(qkv.values.end(), size_t{2} * kSize, 0.0F);
    for (int32_t i = 0; i < kSize; ++i) {
      const float value = widen_bfloat16(row % 2 << 15 | (127 - 12 + row / 2) << 7 | i);
      qkv.values.push_back(value);
      expected.values.push_back(widen_float8(narrow_to_float8(value)));
    }
  }
  Rig rig(*backend_);
  const Attention op{.qkv = rig.input(qkv),
                     .shape = shape,
                     .scale = 1,
                     .cache = rig.poisoned(shape.cache_bytes_per_token() * kTokens * capacity.page_size),
                     .out = rig.output(kTokens, kSize)};
  rig.run(decode_batch(kTokens), op);
  EXPECT_TRUE(agrees(rig, op.out, expected));
}

TEST_P(AttentionConformance, Sinks) {
  for (const int32_t size : {64, 80, 128, 256}) {
    for (const int32_t window : {0, 17}) {
      check(with_sinks({.shape = {size == 64 ? 8 : 4, 2, size}, .page_size = 64, .window = window}));
    }
  }
  check(with_sinks({.shape = {9, 3, 64}, .page_size = 1, .window = 1}));
  check(with_sinks({.shape = {4, 2, 128}, .float8_output = true}));
  check(with_sinks({.shape = {4, 2, 64}, .bidirectional = true}));
}

// However a sequence is split, its sink counts once.
TEST_P(AttentionConformance, SinksOfLongSequences) {
  check(with_sinks({.shape = {8, 1, 64}, .page_size = 64, .steps = long_steps()}));
  check(with_sinks({.shape = {4, 1, 128}, .window = 1300, .steps = long_steps()}));
  check(with_sinks({.shape = {3, 1, 64}, .page_size = 64, .window = 128, .steps = {{{400}}, {{140}}}}));
}

TEST_P(AttentionConformance, SinksWithAFloat8Cache) {
  for (const int32_t size : {64, 80, 128, 256}) {
    check(with_sinks(
        with_float8_cache({.shape = {4, 2, size}, .page_size = 64, .window = size == 64 ? 37 : 0})));
  }
  check(with_sinks(with_float8_cache({.shape = {4, 1, 128}, .page_size = 64, .steps = long_steps()})));
}

}  // namespace
}  // namespace katydid::testing
