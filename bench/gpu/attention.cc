#include "bench/gpu/attention.h"

#include <algorithm>
#include <cmath>
#include <span>

#include "backends/cuda/attention.h"
#include "base/error.h"
#include "bench/random_cache.h"
#include "ops/reference/reference_backend.h"

namespace katydid::bench {
namespace {

// The weights of the softmax and the output are each rounded to BF16.
constexpr double kTolerance = 0x1p-7;

Capacity capacity_for(int32_t sequences, int32_t tokens, int32_t context, const AttentionShape& shape) {
  return {.tokens = tokens,
          .slots = sequences,
          .logit_rows = sequences,
          .context = context,
          .page_size = kPageSize,
          .vocabulary = 1,
          .attention_shapes = {shape}};
}

Tensor rows_of(const Tensor& tensor, int32_t first, int32_t count) {
  return {tensor.as<uint16_t>() + int64_t{first} * tensor.columns, tensor.type, count, tensor.columns};
}

// Sequence s reads the same text as sequence 0, but from row s on, so no two have the same keys at a
// position.
class AttentionTrial {
 public:
  AttentionTrial(TestBench& bench, const AttentionCase& test)
      : bench_(bench),
        device_(bench.device()),
        test_(test),
        capacity_(capacity_for(test.batch, std::max(test.context, rows()), test.context, test.shape)),
        batch_(shuffled_batch(test.batch, test.context - test.queries, test.queries)),
        planner_(device_, capacity_, test.deterministic),
        runner_(device_, capacity_, test.deterministic),
        text_(bench.random_input(
            DType::kBFloat16, test.context + test.batch,
            (test.shape.query_heads + 2 * test.shape.key_value_heads) * test.shape.head_size)) {
    const size_t cache_bytes = batch_.pages.size() * kPageSize * test.shape.cache_bytes_per_token();
    do {
      Set& set = sets_.emplace_back(
          Set{bench.output(DType::kBFloat16, rows(), text_.columns),
              bench.output(DType::kBFloat16, rows(), test.shape.query_heads * test.shape.head_size),
              cuda::allocate_device(cache_bytes)});
      for (int32_t sequence = 0; sequence < test.batch; ++sequence) {
        copy(rows_of(set.qkv, sequence * test.queries, test.queries), sequence + test.context - test.queries);
      }
      if (sets_.size() == 1) {
        fill_cache(set);
      } else {
        device_.copy(set.cache.get(), sets_[0].cache.get(), cache_bytes);
      }
    } while (std::ssize(sets_) < TestBench::sets_for(cache_bytes + sets_[0].qkv.bytes()));
  }

  double microseconds(const std::string& name) {
    const cuda::StepPlan plan = planner_.plan(
        batch_, {rows(), 0}, test_.queries == 1 ? cuda::StepForm::kDecode : cuda::StepForm::kExact);
    const bool whole = test_.queries == 1 && !test_.deterministic;
    for (const Set& set : sets_) {
      if (!whole) cuda::portable::rotate_and_store(device_, op_for(set), plan);
    }
    const double time = bench_.microseconds(std::ssize(sets_), [&](int32_t call) {
      const Attention op = op_for(sets_[call % sets_.size()]);
      whole ? runner_.run(op, plan) : runner_.attend(op, plan);
    });
    // The far corner, where edges are, and places at random.
    check(rows() - 1, test_.shape.query_heads - 1, name);
    for (uint64_t sample = 0; sample < 2; ++sample) {
      check(static_cast<int32_t>(random_bits(sample, 0) % rows()),
            static_cast<int32_t>(random_bits(sample, 1) % test_.shape.query_heads), name);
    }
    return time;
  }

 private:
  struct Set {
    OwnedTensor qkv;
    OwnedTensor out;
    Buffer cache;
  };

  int32_t rows() const { return test_.batch * test_.queries; }
  float scale() const { return 1 / std::sqrt(static_cast<float>(test_.shape.head_size)); }

  Attention op_for(const Set& set) const {
    return {.qkv = set.qkv, .shape = test_.shape, .scale = scale(), .cache = set.cache.get(), .out = set.out};
  }

  void copy(const Tensor& destination, int32_t first_row) const {
    device_.copy(destination.data, rows_of(text_, first_row, 1).data, destination.bytes());
  }

  void fill_cache(const Set& set) {
    const int32_t past = test_.context - test_.queries;
    if (past == 0) return;
    const OwnedTensor scratch = bench_.output(DType::kBFloat16, past, text_.columns);
    Attention op = op_for(set);
    op.qkv = scratch;
    Batch one{.tokens = std::vector<int32_t>(past), .pages = batch_.pages};
    for (int32_t sequence = 0; sequence < test_.batch; ++sequence) {
      one.sequences = {{0, past, batch_.sequences[sequence].first_page}};
      copy(scratch, sequence);
      cuda::portable::rotate_and_store(device_, op, planner_.plan(one, {past, 0}));
      device_.synchronize();
    }
  }

  // One query head with its key and value heads, for each of a sequence's first tokens.
  std::vector<float> read_heads(int32_t sequence, int32_t tokens, int32_t head) const {
    const AttentionShape& shape = test_.shape;
    const int32_t key_head = shape.query_heads + head / (shape.query_heads / shape.key_value_heads);
    const size_t head_bytes = shape.head_size * sizeof(uint16_t);
    std::vector<uint16_t> narrow(size_t{3} * tokens * shape.head_size);
    uint16_t* destination = narrow.data();
    for (const int32_t part : {head, key_head, key_head + shape.key_value_heads}) {
      cuda::check(cudaMemcpy2D(destination, 3 * head_bytes,
                               rows_of(text_, sequence, 1).as<std::byte>() + part * head_bytes,
                               text_.columns * sizeof(uint16_t), head_bytes, tokens, cudaMemcpyDeviceToHost),
                  "reading keys");
      destination += shape.head_size;
    }
    std::vector<float> wide(narrow.size());
    std::ranges::transform(narrow, wide.begin(), widen_bfloat16);
    return wide;
  }

  void check(int32_t row, int32_t head, const std::string& name) const {
    const int32_t size = test_.shape.head_size;
    const int32_t position = test_.context - test_.queries + row % test_.queries;
    std::vector<float> qkv = read_heads(row / test_.queries, position + 1, head);
    const AttentionShape shape{1, 1, size, test_.shape.float8_cache};
    const auto reference = make_reference_backend({.cache_type = DType::kBFloat16});
    reference->reserve(capacity_for(1, test_.context, test_.context, shape));
    const Buffer cache =
        reference->allocate(round_up(test_.context, kPageSize) * shape.cache_bytes_per_token());
    std::vector<float> out(size_t{1} * test_.context * size);
    Batch batch = shuffled_batch(1, 0, position + 1);
    const auto step = [&](int32_t past, int32_t tokens, int32_t window) {
      batch.sequences = {{past, tokens}};
      batch.tokens.resize(tokens);
      reference->launch(batch, [&](const StepShape& /*shape*/) {
        reference->run(Attention{.qkv = {&qkv[size_t{3} * past * size], DType::kFloat32, tokens, 3 * size},
                                 .shape = shape,
                                 .scale = scale(),
                                 .window = window,
                                 .cache = cache.get(),
                                 .out = {out.data(), DType::kFloat32, tokens, size}});
      });
      reference->collect();
    };
    // A window of one makes filling the cache cheap.
    if (position > 0) step(0, position, 1);
    step(position, 1, 0);
    const std::vector<float> actual = bench_.read_row(sets_[0].out, row);
    require_close(std::span(actual).subspan(size_t{1} * head * size), std::span(out).first(size), kTolerance,
                  name);
  }

  TestBench& bench_;
  const cuda::Device& device_;
  AttentionCase test_;
  Capacity capacity_;
  Batch batch_;
  cuda::StepPlanner planner_;
  cuda::AttentionRunner runner_;
  OwnedTensor text_;
  std::vector<Set> sets_;
};

}  // namespace

double time_attention(TestBench& bench, const AttentionCase& test, const std::string& name) {
  if (test.queries > test.context) fail("{} has more queries than context", name);
  if (test.shape.query_heads % test.shape.key_value_heads != 0)
    fail("{} has heads that kv_heads does not divide", name);
  return AttentionTrial(bench, test).microseconds(name);
}

}  // namespace katydid::bench
