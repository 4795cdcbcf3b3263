// Attention's gates, and windows that have pages of their own.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "tests/backends/conformance.h"

namespace katydid::testing {
namespace {

using Steps = std::vector<std::vector<int32_t>>;  // each sequence's new tokens, which may be none

constexpr int32_t kContext = 2304;

struct GatedCase {
  AttentionShape shape;
  int32_t page_size = 64;
  int32_t window = 0;
  bool gates = false;
  bool sinks = false;
  bool window_pages = false;
  bool recorded = false;
  Steps steps = {{1, 70, 16, 0}, {1, 63, 1, 5}, {1, 1, 1, 1}, {133, 4, 0, 1},
                 {1, 1, 4, 4},   {0, 1, 0, 0},  {1, 1, 1, 0}};
  int32_t unchecked_steps = 0;  // the reference only fills its cache in these

  int32_t sequences() const { return static_cast<int32_t>(steps.front().size()); }
  int32_t pages_each() const { return kContext / page_size; }
};

// Hands out a window's pages as a cache does: those that have left it go to whoever asks next.
class WindowPages {
 public:
  explicit WindowPages(const GatedCase& test)
      : test_(test),
        tables_(test.sequences()),
        free_(shuffled_indices(test.sequences() * test.pages_each(), 3)) {}

  void add_table(Batch& batch, int32_t index) {
    BatchSequence& sequence = batch.sequences.back();
    std::vector<int32_t>& table = tables_[index];
    const int32_t unseen =
        test_.window > 0 ? std::max(0, sequence.past_tokens - test_.window + 1) : INT32_MAX;
    table.resize(divide_up(sequence.past_tokens + sequence.new_tokens, test_.page_size), kFreedPage);
    for (int32_t page = 0; page < std::ssize(table); ++page) {
      const bool seen = page >= unseen / test_.page_size;
      if (seen && table[page] == kFreedPage) {
        table[page] = free_.back();
        free_.pop_back();
      } else if (!seen && table[page] != kFreedPage) {
        free_.push_back(std::exchange(table[page], kFreedPage));
      }
    }
    sequence.window_pages = static_cast<int32_t>(batch.pages.size());
    batch.pages.insert(batch.pages.end(), table.begin(), table.end());
  }

 private:
  const GatedCase& test_;
  std::vector<std::vector<int32_t>> tables_;
  std::vector<int32_t> free_;
};

// One backend's side of a case.
class Layer {
 public:
  Layer(Backend& backend, const GatedCase& test, bool window_pages) : rig_(backend) {
    const AttentionShape& shape = test.shape;
    int32_t rows = 64;
    for (const std::vector<int32_t>& step : test.steps)
      rows = std::max(rows, std::reduce(step.begin(), step.end()));
    Capacity capacity{rows, test.sequences(), test.sequences(), kContext, test.page_size, 64, {shape}};
    capacity.window_pages = window_pages;
    capacity.draft_tokens = 3;
    backend.reserve(capacity);
    const int32_t width = shape.query_heads * shape.head_size;
    op_ = {.qkv = rig_.output(rows, width + 2 * shape.key_value_heads * shape.head_size),
           .shape = shape,
           .scale = 6 / std::sqrt(static_cast<float>(shape.head_size)),
           .window = test.window,
           .cache = rig_.poisoned(shape.cache_bytes_per_token() * test.sequences() * kContext),
           .out = rig_.output(rows, width),
           .sinks = test.sinks ? rig_.vector(random_matrix(1, shape.query_heads, 1, 3, 2)) : nullptr,
           .gates = test.gates ? rig_.output(rows, width) : Tensor{}};
    if (test.recorded) backend.warm_up([this](const StepShape& rows) { issue(op_, rows.token_rows); });
  }

  Matrix run(const Batch& batch, const Matrix& qkv, const Matrix& gates, bool only_fill = false) const {
    std::vector<int32_t> order(qkv.rows);
    std::iota(order.begin(), order.end(), 0);
    rig_.write(op_.qkv, qkv, order);
    if (op_.gates.present()) rig_.write(op_.gates, gates, order);
    rig_.write(op_.out, {}, {});
    Attention op = op_;
    if (only_fill) op.window = 1;
    rig_.step(batch, [&](const StepShape& shape) { issue(op, shape.token_rows); });
    return rig_.read(first_rows(op_.out, qkv.rows));
  }

 private:
  void issue(Attention op, int32_t rows) const {
    op.qkv.rows = op.out.rows = op.gates.rows = rows;
    rig_.backend().run(op);
  }

  Rig rig_;
  Attention op_;
};

// The reference has neither gates nor a second table. Its answers are multiplied here.
class GatesAndWindows : public Conformance {
 protected:
  void check(const GatedCase& test) {
    const AttentionShape& shape = test.shape;
    SCOPED_TRACE(formatted("{}/{} heads of {}, page {}, window {}, FP8 {}", shape.query_heads,
                           shape.key_value_heads, shape.head_size, test.page_size, test.window,
                           shape.float8_cache));
    GatedCase plain = test;
    plain.gates = plain.recorded = false;
    const Layer tested(*backend_, test, test.window_pages);
    const Layer reference(*reference_, plain, false);
    const std::vector<int32_t> pages = shuffled_indices(test.sequences() * test.pages_each(), 7);
    WindowPages windows(test);
    std::vector<int32_t> past(test.sequences());
    for (int32_t step = 0; step < std::ssize(test.steps); ++step) {
      Batch batch;
      Batch plain_batch;
      for (int32_t index = 0; index < test.sequences(); ++index) {
        const std::vector<int32_t> tokens(test.steps[step][index]);
        if (tokens.empty()) continue;
        const auto table = pages.begin() + index * test.pages_each();
        for (Batch* each : {&batch, &plain_batch})
          add_sequence(*each, past[index], tokens, {table, table + test.pages_each()}, test.page_size);
        if (test.window_pages) windows.add_table(batch, index);
        past[index] += test.steps[step][index];
      }
      const auto rows = static_cast<int32_t>(batch.tokens.size());
      const Matrix qkv =
          random_matrix(rows, (shape.query_heads + 2 * shape.key_value_heads) * shape.head_size, step);
      Matrix gates = random_matrix(rows, shape.query_heads * shape.head_size, 100 + step, 4);
      gates.values.front() = -1e30F;
      gates.values.back() = 1e30F;
      const Matrix actual = tested.run(batch, qkv, gates);
      const Matrix ungated = reference.run(plain_batch, qkv, gates, step < test.unchecked_steps);
      if (step < test.unchecked_steps) continue;
      ASSERT_TRUE(agrees_gated(actual, ungated, test.gates ? &gates : nullptr)) << "step " << step;
    }
  }

 private:
  // Attention's own tolerance, through the gate, and one more rounding.
  ::testing::AssertionResult agrees_gated(const Matrix& actual, Matrix expected, const Matrix* gates) const {
    const double of_peak = (backend_->is_gpu() ? 4 : 256) * activation_roundoff();
    if (gates == nullptr) return agrees(actual, expected, {.of_row_peak = of_peak});
    Matrix allowed = expected;
    for (int64_t start = 0; start < std::ssize(expected.values); start += expected.columns) {
      float peak = 0;
      for (int64_t i = start; i < start + expected.columns; ++i)
        peak = std::max(peak, std::fabs(expected.values[i]));
      for (int64_t i = start; i < start + expected.columns; ++i) {
        const float gate = 1 / (1 + std::exp(-gates->values[i]));
        expected.values[i] *= gate;
        // A hardware tanh has 11 good bits, of the whole and not of a small sigmoid.
        allowed.values[i] = static_cast<float>(peak * (of_peak * gate + activation_roundoff() / 8));
      }
    }
    return agrees(actual, expected, {.of_element = activation_roundoff(), .each = &allowed});
  }
};

KATYDID_ON_BACKENDS(GatesAndWindows, and_the_reference(every_multiplier()));

// The reference would take half a minute.
using LongGatesAndWindows = GatesAndWindows;
KATYDID_ON_BACKENDS(LongGatesAndWindows, every_multiplier());

// Decodes long enough to be split, a few drafts, and a chunk after a long past.
GatedCase after_a_long_past(GatedCase test) {
  test.steps = {{2100, 700, 0}, {1, 0, 0}, {1, 1, 1}, {4, 19, 2}, {1, 1, 1}};
  test.unchecked_steps = 1;
  return test;
}

TEST_P(GatesAndWindows, Gates) {
  for (const AttentionShape& shape : std::vector<AttentionShape>{
           {6, 1, 256}, {4, 2, 128}, {8, 1, 64}, {3, 3, 24}, {4, 2, 80}, {2, 1, 256, true}}) {
    check({.shape = shape, .gates = true});
  }
  check({.shape = {4, 2, 64}, .page_size = 1, .window = 37, .gates = true, .sinks = true});
  check({.shape = {4, 1, 256}, .gates = true, .recorded = true});
}

TEST_P(LongGatesAndWindows, Gates) {
  for (const AttentionShape& shape : std::vector<AttentionShape>{{4, 1, 256}, {4, 1, 128}, {3, 1, 40}})
    check(after_a_long_past({.shape = shape, .gates = true}));
}

TEST_P(GatesAndWindows, WindowPages) {
  for (const int32_t page_size : {1, 16, 64}) {
    for (const int32_t window : {1, 16, 17, 65})
      check({.shape = {2, 1, 64}, .page_size = page_size, .window = window, .window_pages = true});
  }
  check({.shape = {8, 1, 64}, .window = 128, .sinks = true, .window_pages = true});
  check({.shape = {2, 1, 256, true}, .page_size = 16, .window = 37, .window_pages = true});
  check({.shape = {4, 2, 40}, .page_size = 8, .window = 37, .window_pages = true});
}

TEST_P(LongGatesAndWindows, WindowPages) {
  for (const int32_t window : {128, 1300}) {
    check(after_a_long_past({.shape = {2, 1, 64}, .window = window, .sinks = true, .window_pages = true}));
    check(after_a_long_past({.shape = {1, 1, 128}, .page_size = 16, .window = window, .window_pages = true}));
  }
}

// The second table then holds nothing but freed pages.
TEST_P(GatesAndWindows, ALayerWithNoWindowKeepsToTheFirstTable) {
  check({.shape = {4, 2, 64}, .window_pages = true});
}

TEST_P(GatesAndWindows, RecordedStepsFollowTheWindowPages) {
  GatedCase test{.shape = {8, 1, 64}, .page_size = 16, .window = 20, .window_pages = true, .recorded = true};
  test.steps.insert(test.steps.end(), 40, {1, 1, 1, 0});
  test.steps.insert(test.steps.end(), 10, {4, 2, 0, 4});
  check(test);
}

}  // namespace
}  // namespace katydid::testing
