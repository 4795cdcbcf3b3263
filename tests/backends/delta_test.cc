// GatedDelta. The answers come from running each sequence alone and without drafts, so they owe nothing to
// the way in which a backend batches sequences or holds tentative tokens apart.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "tests/backends/conformance.h"

namespace katydid::testing {
namespace {

constexpr int32_t kPageSize = 64;
constexpr int32_t kContext = 2048;
constexpr int32_t kMostTokens = 1200;
constexpr int32_t kChunk = 64;
constexpr int32_t kSame = -1;
constexpr int32_t kAnew = -2;

// One sequence's share of a step.
struct Piece {
  int32_t state = 0;
  int32_t tokens = 1;
  int32_t tentative = 0;
  int32_t kept = 0;
  int32_t source = kSame;
};

using Steps = std::vector<std::vector<Piece>>;

struct DeltaCase {
  DeltaShape shape;
  Steps steps;
  int32_t draft_tokens = 0;
  int32_t states = 8;
  float fastest_decay = 2;  // each head's rate is a quarter of the one's before, in fives
  float rate_amplitude = 3;
  float strength_centre = 0;  // of b
  bool one_token_repeats = false;
  bool recorded = false;

  // The norm would blow up the slightest error where a query happens to be orthogonal to the recent keys.
  // This is the square of what one token typically adds to y, so no error grows beyond its share of that.
  float norm_epsilon() const { return std::pow(0.3F / static_cast<float>(shape.key_size), 2.0F); }
  int32_t outputs() const { return shape.value_heads * shape.value_size; }
};

void append(Matrix& matrix, const Matrix& more, int32_t first = 0, int32_t count = -1) {
  count = count < 0 ? more.rows - first : count;
  const auto start = more.values.begin() + int64_t{first} * more.columns;
  matrix.values.insert(matrix.values.end(), start, start + int64_t{count} * more.columns);
  matrix.rows += count;
  matrix.columns = std::max(matrix.columns, more.columns);
}

struct Inputs {
  Matrix projected;
  Matrix rates;

  int32_t count() const { return rates.rows; }
  Inputs& add(const Inputs& more, int32_t first = 0, int32_t count = -1) {
    append(projected, more.projected, first, count);
    append(rates, more.rates, first, count);
    return *this;
  }
};

Inputs random_inputs(const DeltaCase& test, int32_t count, uint64_t seed) {
  const int32_t heads = test.shape.value_heads;
  const int32_t distinct = test.one_token_repeats ? 1 : count;
  if (test.one_token_repeats) seed = 0;
  Inputs inputs{random_matrix(distinct, test.shape.channels() + test.outputs(), 2 * seed + 10, 2),
                random_matrix(distinct, 2 * heads, 2 * seed + 11, test.rate_amplitude)};
  for (size_t i = 0; i < inputs.rates.values.size(); ++i)
    inputs.rates.values[i] += i / heads % 2 == 0 ? test.strength_centre : 0;
  while (inputs.count() < count)
    inputs.add(Inputs(inputs), 0, std::min(inputs.count(), count - inputs.count()));
  return inputs;
}

Matrix norm_gain(const DeltaShape& shape) { return random_matrix(1, shape.value_size, 3, 0.5, 1); }

void add_piece(Batch& batch, const BatchSequence& piece) {
  std::vector<int32_t> pages(kContext / kPageSize);
  std::iota(pages.begin(), pages.end(), static_cast<int32_t>(batch.pages.size()));
  add_sequence(batch, piece.past_tokens, std::vector<int32_t>(piece.new_tokens), pages, kPageSize);
  const int32_t first_page = batch.sequences.back().first_page;
  (batch.sequences.back() = piece).first_page = first_page;
}

// One backend's side of a case. It has one more state than the case uses.
class Layer {
 public:
  Layer(Backend& backend, const DeltaCase& test, int32_t draft_tokens, int32_t rows)
      : rig_(backend), state_bytes_(test.shape.state_bytes(draft_tokens)) {
    const DeltaShape& shape = test.shape;
    Capacity capacity = plain_capacity(rows, std::min(rows, test.states));
    capacity.context = kContext;
    capacity.page_size = kPageSize;
    capacity.delta_shape = shape;
    capacity.draft_tokens = draft_tokens;
    backend.reserve(capacity);
    Matrix rates{1, shape.value_heads, {}};
    for (int32_t head = 0; head < shape.value_heads; ++head)
      rates.values.push_back(std::ldexp(test.fastest_decay, -2 * (head % 5)));
    op_ = {
        .shape = shape,
        .filter = rig_.vector(random_matrix(shape.channels(), shape.taps, 1, 1.5F / std::sqrt(shape.taps))),
        .decay_rate = rig_.vector(rates),
        .decay_bias = rig_.vector(random_matrix(1, shape.value_heads, 2, 1, -1)),
        .norm_gain = rig_.vector(norm_gain(shape)),
        .norm_epsilon = test.norm_epsilon(),
        .states = rig_.poisoned(state_bytes_ * (test.states + 1))};
  }

  // Has the backend record its steps, which then all use the same tensors.
  void record(int32_t rows) {
    recorded_ = with_tensors(rig_, rows);
    rig_.backend().warm_up([this](const StepShape& shape) { issue(*recorded_, shape); });
  }

  Matrix run(const Batch& batch, const Inputs& inputs) const {
    Rig tensors(rig_.backend());
    const GatedDelta op = recorded_ ? *recorded_ : with_tensors(tensors, inputs.count());
    std::vector<int32_t> order(inputs.count());
    std::iota(order.begin(), order.end(), 0);
    rig_.write(op.projected, inputs.projected, order);
    rig_.write(op.rates, inputs.rates, order);
    rig_.write(op.out, {}, {});
    rig_.step(batch, [&](const StepShape& shape) { issue(op, shape); });
    rig_.check_guards();
    return tensors.read(first_rows(op.out, inputs.count()));
  }

  std::string state(int32_t index) const {
    std::string bytes(state_bytes_, '\0');
    rig_.backend().download(bytes.data(), static_cast<std::byte*>(op_.states) + index * state_bytes_,
                            state_bytes_);
    return bytes;
  }

 private:
  GatedDelta with_tensors(Rig& rig, int32_t rows) const {
    GatedDelta op = op_;
    op.out = rig.output(rows, op.shape.value_heads * op.shape.value_size);
    op.projected = rig.output(rows, op.shape.channels() + op.out.columns);
    op.rates = rig.output(rows, 2 * op.shape.value_heads, DType::kFloat32);
    return op;
  }

  void issue(GatedDelta op, const StepShape& shape) const {
    if (recorded_) op.projected.rows = op.rates.rows = op.out.rows = shape.token_rows;
    rig_.backend().run(op);
  }

  Rig rig_;
  size_t state_bytes_;
  GatedDelta op_;
  std::optional<GatedDelta> recorded_;
};

// Follows the pieces with plain steps of one sequence, and of at most `stride` tokens.
class PlainRun {
 public:
  PlainRun(Backend& backend, const DeltaCase& test, int32_t stride)
      : layer_(backend, test, 0, kMostTokens), stride_(stride), lengths_(test.states), drafts_(test.states) {}

  BatchSequence sequence_of(const Piece& piece) const {
    const int32_t source = piece.source < 0 ? piece.state : piece.source;
    return {.past_tokens = piece.source == kAnew ? 0 : lengths_[source] + piece.kept,
            .new_tokens = piece.tokens,
            .source_state = source,
            .target_state = piece.state,
            .tentative_tokens = piece.tentative,
            .kept_tokens = piece.kept};
  }

  void append_answers(const Piece& piece, const Inputs& inputs, Matrix& answers) {
    const BatchSequence sequence = sequence_of(piece);
    const int32_t settled = piece.tokens - piece.tentative;
    const Inputs first = Inputs().add(drafts_[sequence.source_state], 0, piece.kept).add(inputs, 0, settled);
    append(answers, run(sequence.past_tokens - piece.kept, sequence.source_state, piece.state, first),
           piece.kept);
    lengths_[piece.state] = sequence.past_tokens + settled;
    drafts_[piece.state] = Inputs().add(inputs, settled);
    const auto spare = static_cast<int32_t>(lengths_.size());
    append(answers, run(lengths_[piece.state], piece.state, spare, drafts_[piece.state]));
  }

 private:
  Matrix run(int32_t past, int32_t source, int32_t target, const Inputs& inputs) const {
    Matrix out;
    for (int32_t done = 0; done < inputs.count(); done += stride_, source = target) {
      const int32_t count = std::min(stride_, inputs.count() - done);
      Batch batch;
      add_piece(
          batch,
          {.past_tokens = past + done, .new_tokens = count, .source_state = source, .target_state = target});
      append(out, layer_.run(batch, Inputs().add(inputs, done, count)));
    }
    return out;
  }

  Layer layer_;
  int32_t stride_;
  std::vector<int32_t> lengths_;
  std::vector<Inputs> drafts_;
};

// What each normalised y, which is typically 1 in size, is multiplied by.
Matrix gates_of(const DeltaCase& test, const Matrix& projected) {
  const Matrix gain = norm_gain(test.shape);
  Matrix gates{projected.rows, test.outputs(), {}};
  for (int64_t row = 0; row < gates.rows; ++row) {
    for (int32_t i = 0; i < gates.columns; ++i) {
      const float z = projected.values[row * projected.columns + test.shape.channels() + i];
      gates.values.push_back(std::fabs(gain.values[i % gain.columns] * z / (1 + std::exp(-z))));
    }
  }
  return gates;
}

// A chunked product rounds about ten operands on the way to y (q, k, v, the chunk's inverse and both its
// products, the matrix, the changes, the scores and y itself), each typically by 0.4 of a roundoff.
// Cancellation can double that, which makes 2.5 roundoffs of a normalised y in the root mean square of a
// whole case. Errors scale with the values, whose tails are long, so one element may be ten times as far off.
constexpr double kTypicalRoundoffs = 2.5;

::testing::AssertionResult agrees_within(double roundoff, const Matrix& actual, const Matrix& expected,
                                         Matrix gates) {
  for (float& gate : gates.values) gate *= static_cast<float>(10 * kTypicalRoundoffs * roundoff);
  return agrees(actual, expected, {.of_element = 2 * kTypicalRoundoffs * roundoff, .each = &gates});
}

// Prompts, chunks and decoding in several mixtures. Some are shorter than the convolution.
Steps ragged_steps() {
  return {{{5, 1}, {0, 70}, {3, 2}, {1, 16}},
          {{0, 63}, {5, 1}, {3, 1}, {1, 5}, {6, 3}},
          {{0}, {1}, {3}, {5}, {6}},
          {{6, 33}, {5, 2}, {1}},
          {{3}}};
}

// A snapshot stays in state 0 while others start from it, and a slot is used again for a new sequence.
Steps snapshot_steps() {
  return {{{0, 67}, {7, 2}},
          {{.state = 1, .source = 0},
           {.state = 2, .tokens = 70, .source = 0},
           {.state = 3, .tokens = 2, .source = 7}},
          {{.state = 4, .source = 1}, {2}, {.state = 5, .source = 0}},
          {{.state = 2, .tokens = 5, .source = kAnew},
           {.state = 4, .source = kAnew},
           {.state = 1, .tokens = 9, .source = 3}},
          {{0}, {1}, {2}, {4}, {5}, {7}}};
}

// Every number of drafts is kept, after every number has been offered.
Steps draft_steps(int32_t most) {
  Steps steps = {{{0, 1}, {1, 70, most}, {2, most + 1, most}, {3, 64 + most / 2, most}}};
  for (int32_t round = 0; round < 3 * most + 3; ++round) {
    std::vector<Piece> step = steps.back();
    for (Piece& piece : step) {
      const uint64_t key = random_bits(round, piece.state);
      piece.kept = static_cast<int32_t>(piece.state == 0 ? piece.tentative : key % (piece.tentative + 1));
      piece.tentative = piece.state == 1 ? most : (round + piece.state) % (most + 1);
      piece.tokens = piece.tentative + 1;
    }
    steps.push_back(step);
  }
  // Drafts are kept by a long chunk, by a lone token, and differently by two that share a snapshot.
  steps.push_back({{.state = 4, .tokens = 70, .tentative = 1, .kept = most, .source = 1},
                   {.state = 5, .kept = most / 2, .source = 1},
                   {.state = 2, .tokens = 2, .tentative = 1, .source = kAnew}});
  steps.push_back({{.state = 1, .kept = 1}, {.state = 4, .kept = 1}, {5}, {2}});
  return steps;
}

class DeltaTest : public Conformance {
 protected:
  // `roundoff` is 0 for the same bits.
  void check_against(Backend& other, int32_t stride, double roundoff, const DeltaCase& test) {
    const DeltaShape& shape = test.shape;
    SCOPED_TRACE(formatted("{}/{} heads of {} x {}, {} taps, {} drafts", shape.value_heads, shape.key_heads,
                           shape.key_size, shape.value_size, shape.taps, test.draft_tokens));
    const int32_t rows = test.recorded ? 256 : kMostTokens;
    Layer tested(*backend_, test, test.draft_tokens, rows);
    PlainRun plain(other, test, stride);
    std::vector<std::string> states;
    for (int32_t state = 0; state <= test.states; ++state) states.push_back(tested.state(state));
    if (test.recorded) tested.record(rows);

    uint64_t seed = 0;
    double squared_errors = 0;
    double squared_gates = 0;
    for (size_t index = 0; index < test.steps.size(); ++index) {
      Batch batch;
      Inputs all;
      Matrix expected;
      for (const Piece& piece : test.steps[index]) {
        const Inputs inputs = random_inputs(test, piece.tokens, ++seed);
        add_piece(batch, plain.sequence_of(piece));
        plain.append_answers(piece, inputs, expected);
        all.add(inputs);
      }
      const Matrix actual = tested.run(batch, all);
      const Matrix gates = gates_of(test, all.projected);
      ASSERT_TRUE(agrees_within(roundoff, actual, expected, gates)) << "step " << index;
      for (size_t i = 0; i < gates.values.size(); ++i) {
        squared_errors += std::pow(double{actual.values[i]} - expected.values[i], 2);
        squared_gates += std::pow(gates.values[i], 2);
      }
      for (const Piece& piece : test.steps[index]) states[piece.state] = tested.state(piece.state);
      for (int32_t state = 0; state <= test.states; ++state)
        ASSERT_TRUE(tested.state(state) == states[state]) << "step " << index << " wrote state " << state;
    }
    EXPECT_LE(std::sqrt(squared_errors / squared_gates), kTypicalRoundoffs * roundoff);
  }
};

class DeltaConformance : public DeltaTest {
 protected:
  // In FP32 it is the decays that count, whose errors compound over the tokens that a matrix remembers.
  void check(const DeltaCase& test, double coherence = 1) {
    const bool wide = backend_->activation_type() == DType::kFloat32;
    check_against(*reference_, kMostTokens, (wide ? 16 : 1) * coherence * activation_roundoff(), test);
  }
};

KATYDID_ON_BACKENDS(DeltaConformance, and_the_reference(every_multiplier()));

constexpr DeltaShape kSmall = {2, 6, 32, 16, 4};
constexpr DeltaShape kHalf = {2, 2, 64, 64, 4};
constexpr DeltaShape kFull = {1, 3, 128, 128, 4};

TEST_P(DeltaConformance, Shapes) {
  for (const DeltaShape& shape :
       {kSmall, kHalf, kFull, DeltaShape{1, 1, 16, 16, 2}, DeltaShape{3, 3, 16, 128, 3},
        DeltaShape{1, 2, 128, 48, 2}, DeltaShape{1, 5, 80, 112, 3}}) {
    check({shape, ragged_steps()});
  }
}

TEST_P(DeltaConformance, TheHeadsOfRealModels) {
  const Steps steps = {{{0, 67}, {1, 3}}, {{0, 4, 3}, {1}}, {{.state = 0, .kept = 2}, {1}}};
  for (const int32_t heads : {16, 32, 48})
    check({.shape = {16, heads, 128, 128, 4}, .steps = steps, .draft_tokens = 3, .states = 2});
}

TEST_P(DeltaConformance, ChunkBorders) {
  const Steps steps = {{{0, 63}, {1, 64}, {2, 65}, {3, 127}, {4, 128}, {5, 129}, {6, 15}, {7, 17}},
                       {{0, 2}, {1, 64}, {2, 1}, {3, 66}, {4, 3}, {5, 8}, {6, 9}, {7, 16}},
                       {{0}, {1}, {2}, {3}, {4}, {5}, {6}, {7}}};
  for (const DeltaShape& shape : {kHalf, kFull}) check({shape, steps});
}

TEST_P(DeltaConformance, LongSequences) {
  const Steps steps = {{{0, 1030}, {1, 1}}, {{1, 200}, {0, 321}}, {{0}, {1}}};
  for (const DeltaShape& shape : {kSmall, kFull})
    check({.shape = shape, .steps = steps, .fastest_decay = 0.05F});
}

TEST_P(DeltaConformance, ManySequences) {
  constexpr int32_t kSequences = 150;
  Steps steps(3);
  for (const int32_t state : shuffled_indices(kSequences, 1)) {
    steps[0].push_back({state, state == 77 ? 130 : 1 + state % 5});
    steps[1].push_back({state});
    if (state % 3 != 0) steps[2].push_back({state, 1 + state % 2});
  }
  check({.shape = {1, 2, 128, 128, 4}, .steps = steps, .states = kSequences});
}

TEST_P(DeltaConformance, Snapshots) {
  for (const DeltaShape& shape : {kSmall, kHalf, kFull}) check({shape, snapshot_steps()});
}

TEST_P(DeltaConformance, Drafts) {
  check({kFull, draft_steps(3), 3});
  check({kHalf, draft_steps(1), 1});
  check({kSmall, draft_steps(kMaxDraftTokens), kMaxDraftTokens});
  check({{1, 2, 128, 128, 2}, draft_steps(7), 7});
}

TEST_P(DeltaConformance, RecordedSteps) {
  for (const DeltaShape& shape : {kSmall, kFull}) {
    check({.shape = shape, .steps = ragged_steps(), .recorded = true});
    check({.shape = shape, .steps = snapshot_steps(), .draft_tokens = 2, .recorded = true});
    check({.shape = shape, .steps = draft_steps(3), .draft_tokens = 3, .recorded = true});
  }
}

// Decays far beyond what an exponential can undo, beside none at all, and strengths of 0 and 1.
TEST_P(DeltaConformance, ExtremeRates) {
  for (const DeltaShape& shape : {kSmall, kFull})
    check({.shape = shape, .steps = ragged_steps(), .fastest_decay = 16, .rate_amplitude = 100});
}

// Were a matrix rounded to 16 bits between steps, these faint changes would drown in that.
TEST_P(DeltaConformance, StatesKeepThePrecisionOfFloats) {
  Steps steps(400, {{0}});
  steps.front() = {{0, 100}};
  check({.shape = {1, 1, 128, 128, 4},
         .steps = steps,
         .states = 1,
         .fastest_decay = 1e-4F,
         .rate_amplitude = 1,
         .strength_centre = -6});
}

// With equal keys, the powers of a chunk's matrix are huge and its inverse is not. Equal roundings then add
// up over a chunk, where random ones grow with the root of its length.
TEST_P(DeltaConformance, OneTokenOverAndOver) {
  for (const DeltaShape& shape : {kHalf, kFull}) {
    check({.shape = shape,
           .steps = {{{0, 200}}, {{0}}},
           .fastest_decay = 0.01F,
           .strength_centre = 3,
           .one_token_repeats = true},
          std::sqrt(kChunk));
  }
}

TEST_P(DeltaConformance, ANanSequenceHarmsNoOther) {
  const DeltaCase test{kFull};
  for (const int32_t tokens : {1, 3, 70}) {
    const Layer tested(*backend_, test, 0, kMostTokens);
    PlainRun plain(*reference_, test, kMostTokens);
    for (int32_t step = 0; step < 2; ++step) {
      const Inputs inputs = random_inputs(test, tokens, step);
      Inputs broken = inputs;
      std::ranges::fill(broken.projected.values, NAN);
      std::ranges::fill(broken.rates.values, NAN);
      Batch batch;
      for (const int32_t state : {0, 1, 2})
        add_piece(batch, {.past_tokens = step * tokens,
                          .new_tokens = tokens,
                          .source_state = state,
                          .target_state = state});
      Matrix expected;
      plain.append_answers({1, tokens}, inputs, expected);
      Matrix middle;
      append(middle, tested.run(batch, Inputs(broken).add(inputs).add(broken)), tokens, tokens);
      const double roundoff = (backend_->is_gpu() ? 1 : 16) * activation_roundoff();
      EXPECT_TRUE(agrees_within(roundoff, middle, expected, gates_of(test, inputs.projected)))
          << tokens << " tokens";
    }
  }
}

std::vector<BackendChoice> repeatable_backends() {
  std::vector<BackendChoice> choices = every_multiplier();
  std::erase_if(choices,
                [](const BackendChoice& choice) { return choice.cuda && !choice.cuda->deterministic; });
  return choices;
}

using RepeatableDelta = DeltaTest;
KATYDID_ON_BACKENDS(RepeatableDelta, repeatable_backends());

TEST_P(RepeatableDelta, ATokenHasTheSameBitsWhateverItsBatchChunksAndDrafts) {
  const std::unique_ptr<Backend> other = GetParam().make();
  for (const DeltaShape& shape : {kFull, DeltaShape{1, 2, 48, 80, 3}}) {
    check_against(*other, 1, 0, {shape, ragged_steps()});
    check_against(*other, 7, 0, {shape, snapshot_steps()});
    check_against(*other, kMostTokens, 0, {shape, draft_steps(3), 3});
  }
}

}  // namespace
}  // namespace katydid::testing
