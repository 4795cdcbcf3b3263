#include <algorithm>
#include <cmath>
#include <numeric>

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
};

// One backend's side of a case.
class Layer {
 public:
  Layer(Backend& backend, const AttentionCase& test, int32_t context, int32_t pages) : rig_(backend) {
    const int32_t size = test.shape.head_size;
    // Scores get a deviation of two, so that single keys matter however many there are.
    op_ = {.shape = test.shape,
           .rotary_size = test.rotary_size,
           .scale = 6 / std::sqrt(static_cast<float>(size)),
           .bidirectional = test.bidirectional};
    op_.cache = rig_.poisoned(test.shape.cache_bytes_per_token() * pages * test.page_size);
    if (test.rotary_size > 0) op_.rotary_table = rig_.vector(random_rotary_table(context, test.rotary_size));
    if (test.normalised) {
      op_.query_gain = rig_.vector(random_matrix(1, size, 1, 0.25, 0.625));
      op_.key_gain = rig_.vector(random_matrix(1, size, 2, 0.25, 0.625));
      op_.norm_epsilon = 0.05F;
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

class AttentionConformance : public Conformance {
 protected:
  void check(const AttentionCase& test) {
    const AttentionShape& shape = test.shape;
    SCOPED_TRACE(formatted("{}/{} heads of {}, page {}, rotary {}, window {}, norm {}", shape.query_heads,
                           shape.key_value_heads, shape.head_size, test.page_size, test.rotary_size,
                           test.window, test.normalised));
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
  // tip a key's channel to the neighbouring FP16.
  Tolerance tolerance(const AttentionCase& test) const {
    if (backend_->activation_type() == DType::kBFloat16)
      return {.of_row_peak = 4 * roundoff(DType::kBFloat16)};
    return {.of_row_peak = test.normalised ? roundoff(DType::kFloat16) : 256 * roundoff(DType::kFloat32)};
  }
};
KATYDID_ON_EVERY_BACKEND(AttentionConformance);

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

}  // namespace
}  // namespace katydid::testing
