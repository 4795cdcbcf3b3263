#include "backends/cpu/latent_attention.h"

#include <algorithm>
#include <array>

#include "backends/cpu/top_k.h"

namespace katydid {
namespace {

// Both bound the scratch. Tokens go through the projections a pass at a time, which is enough to repay
// reading the weights, and meet their keys a wave at a time.
constexpr int32_t kPassTokens = 96;
constexpr int32_t kWaveTokens = 16;
constexpr int32_t kScoreTaskKeys = 480;

// A token's keys are cut into segments, so that even one token occupies many threads. The cuts decide its
// roundings, and so depend on nothing but the number of keys.
int32_t segment_length(int32_t keys) { return std::max(240, divide_up(keys, kMaxLatentSegments)); }

// Tensors have a row for each token of a pass, or for each head and then each token.
struct Scratch {
  Tensor index_projections;  // of the whole step
  Tensor normalised;
  Tensor index_queries;
  Tensor queries;
  Tensor head_keys;     // n_h
  Tensor latents;       // the absorbed queries, and then what they gathered
  Tensor head_values;   // out_h
  Tensor index_panels;  // a row for each token of a wave
  Tensor partials;      // a row for each token of a wave, panel of heads and segment
  size_t bytes = 0;
};

Scratch lay_out(const LatentAttention& op, const Kernels& kernels, int32_t tokens) {
  const LatentShape& shape = op.shape;
  const int32_t width = 2 * kernels.lanes;
  const int32_t wave = std::min(tokens, kWaveTokens);
  Scratch scratch;
  const auto take = [&](int32_t rows, int32_t columns) {
    const Tensor tensor{op.scratch != nullptr ? static_cast<std::byte*>(op.scratch) + scratch.bytes : nullptr,
                        DType::kFloat32, rows, columns};
    scratch.bytes += round_up(tensor.bytes(), 256);
    return tensor;
  };
  // The projections come first, and so have the same place in every pass.
  if (op.indexer.present()) {
    scratch.index_projections = take(op.projected.rows, shape.index_size + shape.index_heads);
    scratch.index_queries = take(tokens, shape.index_heads * shape.index_size);
    scratch.index_panels = take(wave, round_up(shape.index_heads, width) * (shape.index_size + 1));
  }
  if (op.query_up != nullptr) {
    scratch.normalised = take(tokens, op.query_up->columns);
    scratch.queries = take(tokens, op.query_up->rows);
  }
  scratch.head_keys = take(shape.heads * tokens, op.key_up->columns);
  scratch.latents = take(shape.heads * tokens, shape.rank);
  scratch.head_values = take(shape.heads * tokens, op.value_up->rows);
  scratch.partials = take(wave * divide_up(shape.heads, width) * kMaxLatentSegments,
                          (shape.rank + kLatentPartialExtra) * width);
  return scratch;
}

float* row_of(const Tensor& tensor, int64_t row) { return tensor.as<float>() + row * tensor.columns; }

// Some consecutive rows of a step, numbered from 0 as its tokens.
class Pass {
 public:
  Pass(const Multiplier& multiplier, const LatentAttention& op, std::span<const TokenRow> rows,
       int32_t page_size, int32_t first_row, int32_t tokens)
      : multiplier_(multiplier),
        op_(op),
        rows_(rows),
        page_size_(page_size),
        first_row_(first_row),
        tokens_(tokens),
        scratch_(lay_out(op, multiplier.kernels, tokens)) {}

  // For the whole step.
  void fill_caches() const {
    const Indexer& indexer = op_.indexer;
    if (indexer.present())
      multiply_exactly(indexer.input, indexer.key_and_weights, scratch_.index_projections);
    for_each_row(pool(), op_.projected.rows, int64_t{4} * op_.shape.rank, [&](int32_t row) {
      const LatentToken token = token_at(row - first_row_);
      kernels().cache_latent(token);
      if (indexer.present()) kernels().cache_index_key(token, row_of(scratch_.index_projections, row));
    });
  }

  // `scores` has a row for each token of a wave.
  void attend(const Tensor& scores) const {
    project_queries();
    if (op_.indexer.present()) select(scores);
    const int32_t key_size = op_.key_up->columns;
    for_each_head(key_size, [&](int32_t token, int32_t head, int32_t row) {
      std::copy_n(query_head(token, head), key_size, row_of(scratch_.head_keys, row));
    });
    multiply(scratch_.head_keys, op_.key_up, scratch_.latents);
    for (int32_t first = 0; first < tokens_; first += kWaveTokens) {
      attend_wave(first, std::min(kWaveTokens, tokens_ - first));
    }
    multiply(scratch_.latents, op_.value_up, scratch_.head_values);
    const int64_t value_size = op_.value_up->rows;
    for_each_head(value_size, [&](int32_t token, int32_t head, int32_t row) {
      std::copy_n(row_of(scratch_.head_values, row), value_size,
                  row_of(op_.out, first_row_ + token) + head * value_size);
    });
  }

 private:
  const Kernels& kernels() const { return multiplier_.kernels; }
  ThreadPool& pool() const { return multiplier_.pool; }

  LatentToken token_at(int32_t token) const {
    const int32_t row = first_row_ + token;
    return {&op_, row, rows_[row].position, rows_[row].pages, page_size_};
  }

  // Null for a token that sees all before it.
  int32_t* selection_of(int32_t token) const {
    const int64_t top_k = op_.shape.top_k;
    return top_k > 0 && token_at(token).position >= top_k ? op_.selection + (first_row_ + token) * top_k
                                                          : nullptr;
  }

  int32_t keys_of(int32_t token) const {
    return selection_of(token) != nullptr ? op_.shape.top_k : token_at(token).position + 1;
  }

  int64_t query_size() const { return op_.key_up->columns + op_.shape.rotary_size; }

  const float* query_head(int32_t token, int32_t head) const {
    return head * query_size() + (op_.query_up != nullptr ? row_of(scratch_.queries, token)
                                                          : row_of(op_.projected, first_row_ + token));
  }

  template <typename Body>
  void for_each_head(int64_t width, const Body& body) const {
    for_each_row(pool(), op_.shape.heads * tokens_, width,
                 [&](int32_t row) { body(row % tokens_, row / tokens_, row); });
  }

  // Each expert of the weight makes an equal share of the rows of `out`.
  void multiply(const Tensor& input, const Weight* weight, const Tensor& out,
                const int32_t* sources = nullptr) const {
    const int32_t rows = out.rows / weight->experts;
    std::array<RowGroup, kMaxExperts> groups;
    for (int32_t expert = 0; expert < weight->experts; ++expert)
      groups[expert] = {expert, expert * rows, rows};
    run_linear(multiplier_, {.input = input, .weight = weight, .out = out},
               std::span(groups).first(weight->experts), sources);
  }

  // For the indexer, where a rounded input could change which keys are selected.
  void multiply_exactly(const Tensor& input, const Weight* weight, const Tensor& out,
                        const int32_t* sources = nullptr) const {
    Kernels exact = kernels();
    if (exact.exact_pairs.multiply != nullptr) exact.pairs = exact.exact_pairs;
    const RowGroup group{0, 0, out.rows};
    run_linear({exact, pool(), multiplier_.tiles}, {.input = input, .weight = weight, .out = out},
               {&group, 1}, sources);
  }

  void project_queries() const {
    if (op_.query_up == nullptr) return;
    const int32_t rank = op_.query_up->columns;
    for_each_row(pool(), tokens_, rank, [&](int32_t token) {
      kernels().add_norm({.residual = {row_of(op_.projected, first_row_ + token), DType::kFloat32, 1, rank},
                          .gain = op_.query_gain,
                          .epsilon = op_.norm_epsilon,
                          .out = {row_of(scratch_.normalised, token), DType::kFloat32, 1, rank}},
                         0);
    });
    multiply(scratch_.normalised, op_.query_up, scratch_.queries);
  }

  void select(const Tensor& scores) const {
    std::array<int32_t, kPassTokens> sparse{};
    Tensor queries = scratch_.index_queries;
    queries.rows = 0;
    for (int32_t token = 0; token < tokens_; ++token) {
      if (selection_of(token) != nullptr) sparse[queries.rows++] = token;
    }
    multiply_exactly(scratch_.normalised, op_.indexer.query, queries, sparse.data());
    for (int32_t first = 0; first < queries.rows; first += kWaveTokens) {
      select_wave(std::span(sparse).subspan(first, std::min(kWaveTokens, queries.rows - first)), first,
                  scores);
    }
  }

  void select_wave(std::span<const int32_t> wave, int32_t first_query, const Tensor& scores) const {
    const int64_t count = std::ssize(wave);
    pool().run(count, [&](int64_t index, int32_t /*thread*/) {
      const LatentToken token = token_at(wave[index]);
      kernels().make_index_panels(token, row_of(scratch_.index_queries, first_query + index),
                                  row_of(scratch_.index_projections, token.row) + op_.shape.index_size,
                                  row_of(scratch_.index_panels, index));
    });
    int32_t longest = 0;
    for (const int32_t token : wave) longest = std::max(longest, token_at(token).position + 1);
    // Neighbouring tasks take the same keys for different tokens, which in a prefill finds them in the cache.
    pool().run(count * divide_up(longest, kScoreTaskKeys), [&](int64_t task, int32_t /*thread*/) {
      const int64_t index = task % count;
      const LatentToken token = token_at(wave[index]);
      const auto begin = static_cast<int32_t>(task / count * kScoreTaskKeys);
      kernels().score_index_keys(token, row_of(scratch_.index_panels, index), begin,
                                 std::min(begin + kScoreTaskKeys, token.position + 1), row_of(scores, index));
    });
    pool().run(count, [&](int64_t index, int32_t /*thread*/) {
      const LatentToken token = token_at(wave[index]);
      const std::span selection(selection_of(wave[index]), op_.shape.top_k);
      select_best(std::span(row_of(scores, index), token.position + 1), selection);
      for (int32_t& chosen : selection) chosen = slot_at(token.pages, page_size_, chosen);
    });
  }

  void attend_wave(int32_t first, int32_t count) const {
    const int32_t width = 2 * kernels().lanes;
    const int32_t panels = divide_up(op_.shape.heads, width);
    const auto token_of = [&](int64_t index) { return first + static_cast<int32_t>(index / panels); };
    const auto task_at = [&](int64_t index) {
      const int32_t token = token_of(index);
      const auto head = static_cast<int32_t>(index % panels * width);
      return LatentTask{.token = token_at(token),
                        .selection = selection_of(token),
                        .heads = std::min(width, op_.shape.heads - head),
                        .latents = row_of(scratch_.latents, head * tokens_ + token),
                        .latent_stride = int64_t{tokens_} * op_.shape.rank,
                        .rotary = query_head(token, head) + op_.key_up->columns,
                        .rotary_stride = query_size()};
    };
    const int64_t tasks = int64_t{count} * panels;
    pool().run(tasks * kMaxLatentSegments, [&](int64_t task, int32_t /*thread*/) {
      const int64_t index = task / kMaxLatentSegments;
      const int32_t keys = keys_of(token_of(index));
      const auto begin = static_cast<int32_t>(task % kMaxLatentSegments * segment_length(keys));
      if (begin >= keys) return;
      kernels().attend_latent(task_at(index), begin, std::min(keys, begin + segment_length(keys)),
                              row_of(scratch_.partials, task));
    });
    pool().run(tasks, [&](int64_t index, int32_t /*thread*/) {
      const int32_t keys = keys_of(token_of(index));
      kernels().merge_latent(task_at(index), row_of(scratch_.partials, index * kMaxLatentSegments),
                             divide_up(keys, segment_length(keys)));
    });
  }

  const Multiplier& multiplier_;
  const LatentAttention& op_;
  std::span<const TokenRow> rows_;
  int32_t page_size_;
  int32_t first_row_;
  int32_t tokens_;
  Scratch scratch_;
};

Tensor lay_out_scores(const Capacity& capacity, float* scores) {
  return {scores, DType::kFloat32, std::min(capacity.tokens, kWaveTokens), capacity.context};
}

}  // namespace

size_t latent_scratch_bytes(const LatentAttention& op, const Kernels& kernels) {
  return lay_out(op, kernels, std::min(op.projected.rows, kPassTokens)).bytes;
}

size_t index_score_bytes(const Capacity& capacity) {
  const bool sparse = capacity.latent_shape && capacity.latent_shape->top_k > 0;
  return sparse ? round_up(lay_out_scores(capacity, nullptr).bytes(), 256) : 0;
}

void run_latent_attention(const Multiplier& multiplier, const LatentAttention& op,
                          std::span<const TokenRow> rows, const Capacity& capacity, float* scores) {
  const int32_t count = op.projected.rows;
  const int32_t pass_tokens = divide_up(count, divide_up(count, kPassTokens));
  for (int32_t first = 0; first < count; first += pass_tokens) {
    const Pass pass(multiplier, op, rows, capacity.page_size, first, std::min(pass_tokens, count - first));
    // A sequence may share pages that a later one of the same step fills.
    if (first == 0) pass.fill_caches();
    pass.attend(lay_out_scores(capacity, scores));
  }
}

}  // namespace katydid
